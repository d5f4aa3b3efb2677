"""What a trial's events add up to. The live sweep and every reader use this one fold."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from raytrack.metrics.lookup import as_score, score
from raytrack.metrics.shape import merged
from raytrack.policy.retention import Candidate, Retention
from raytrack.store.records import Event

JOURNAL = "journal"
RAY_STATES = {
    "PENDING": "queued",
    "RUNNING": "running",
    "PAUSED": "paused",
    "TERMINATED": "finished",
    "ERROR": "failed",
}
Row = dict[str, Any]


def step_of(metrics: Row) -> Any:
    step = metrics.get("training_iteration")
    return step if type(step) is int else as_score(step) or 0


def index_of(name: str) -> int:
    return int(name.rpartition("_")[2])


def checkpoint_name(index: int) -> str:
    return f"checkpoint_{index:06d}"


@dataclass
class Saved:
    """A committed checkpoint. ``protected`` is why it must never be deleted."""

    name: str
    metrics: Row
    config: Row
    time: float
    protected: str | None = None
    resumable: bool = True
    evaluated: dict[str, str | None] = field(default_factory=dict)  # By evaluator: what went wrong, if anything.
    row: Row | None = None

    @property
    def step(self) -> Any:
        return step_of(self.metrics)


class TrialLog:
    def __init__(self, events: Iterable[Event] = (), keep_rows: bool = True) -> None:
        self.trial_id = ""
        self.name = ""
        self.state = "queued"
        self.config: Row = {}
        self.source: Row | None = None  # Another trial's checkpoint that this one would resume from.
        self.saved: dict[str, Saved] = {}
        self.evicted: set[str] = set()
        self.last_index = -1
        self.last_row: Row | None = None
        self.rows: list[Row] = []
        self.superseded: list[Row] = []
        self.decisions: list[Event] = []
        self.stop: Event | None = None  # The decision that ended the present attempt.
        self.unsaved: Row | None = None  # The last report of the present attempt, until it has a checkpoint.
        self.done = False  # Whether the present attempt has made its last report.
        self._keep_rows = keep_rows
        self._latest: Saved | None = None
        for event in events:
            self.apply(event)

    @property
    def latest(self) -> Saved | None:
        if self._latest is None or self._latest.name not in self.saved:
            resumable = (saved for saved in self.saved.values() if saved.resumable)
            self._latest = max(resumable, key=lambda saved: index_of(saved.name), default=None)
        return self._latest

    def candidates(self, retention: Retention) -> list[Candidate]:
        finished, latest = self.state == "finished", self.latest
        return [
            Candidate(
                self.trial_id,
                name,
                score(retention.metric, saved.metrics),
                saved.time,
                saved is latest,
                finished,
                saved.protected,
            )
            for name, saved in self.saved.items()
        ]

    def apply(self, event: Event) -> None:
        match event["event"]:
            case "row":
                self.last_row = self.unsaved = {**event["metrics"], "config": self.config}
                self.done = self.last_row.get("done") is True
                if self._keep_rows:
                    self.rows.append(self.last_row)
            case "checkpoint":
                self._save(event)
            case "evict":
                self.saved.pop(event["name"], None)
                self.evicted.add(event["name"])
                self.last_index = max(self.last_index, index_of(event["name"]))
            case "evaluation" if saved := self.saved.get(event["name"]):
                saved.evaluated[event["evaluator"]] = event.get("problem")
                saved.metrics = merged(saved.metrics, event["metrics"])
                if saved.row is not None:
                    saved.row.update(merged(saved.row, event["metrics"]))
            case "start":
                self.state, self.config, self.source = "running", event["config"], event["source"]
                self.stop, self.unsaved, self.done = None, None, False
                while self.rows and step_of(self.rows[-1]) > event["step"]:
                    self.superseded.append(self.rows.pop())
                if self.last_row is not None and step_of(self.last_row) > event["step"]:
                    self.last_row = self.rows[-1] if self.rows else None
            case "decision":
                self.decisions.append(event)
                self.stop = event if event["action"] == "stop" else self.stop
            case "state":
                self.state = event["state"]
            case "trial":
                self.trial_id, self.name = event["trial_id"], event["name"]

    def _save(self, event: Event) -> None:
        name = event["name"]
        saved = self.saved[name] = Saved(
            name, event["metrics"], self.config, event["time"], event.get("protected"), event.get("resumable", True)
        )
        if self._keep_rows:
            row = next((row for row in reversed(self.rows) if step_of(row) <= saved.step), None)
            saved.row = row if row is not None and step_of(row) == saved.step else None
        self.evicted.discard(name)
        self.unsaved = None
        if saved.resumable and index_of(name) > self.last_index:
            self._latest, self.source = saved, None
        else:
            self._latest = None
        self.last_index = max(self.last_index, index_of(name))

    def summary(self, events: list[Event]) -> list[Event]:
        """The ``events`` that give this same state, but for the rows before the last."""
        gone = ("checkpoint", "evaluation")
        kept = [
            event
            for event in events
            if event["event"] != "row" and not (event["event"] in gone and event["name"] in self.evicted)
        ]
        return kept + ([{"event": "row", "metrics": without_config(self.last_row)}] if self.last_row else [])


def without_config(metrics: Row) -> Row:
    """Ray repeats the config in every result; the journal has it once for each attempt."""
    metrics = dict(metrics)
    metrics.pop("config", None)
    return metrics
