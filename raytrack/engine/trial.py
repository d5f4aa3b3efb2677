"""What a trial's events add up to. The live sweep, a restore and every reader use this one fold."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from raytrack.engine import life, manifests
from raytrack.engine.events import (
    OWN_LOOP,
    Abandoned,
    Added,
    CheckpointEvent,
    Committed,
    Counted,
    Decided,
    Deleted,
    Event,
    Evicted,
    Failed,
    FoundDamaged,
    Named,
    Reported,
    SaveBegan,
    Scored,
    Started,
    StateChanged,
)
from raytrack.engine.life import Life
from raytrack.engine.manifests import Files
from raytrack.engine.rows import Row, checkpoint_name, index_of, step_of, without_config
from raytrack.metrics.shape import merged
from raytrack.policy.objective import Objective
from raytrack.policy.retention import Candidate

ENDED = ("finished", "failed", "halted", "replaced")  # The states in which a trial writes nothing more.
# A trial that is stopped for one of these gets to make its last checkpoint again, if its attempt fails first.
NEED_THEIR_SAVE = ("target", "patience", "collapse", "max_t", "scheduler")


@dataclass
class Checkpoint:
    """``metrics`` are those of its own report, with any late scores."""

    name: str
    metrics: Row
    config: Row
    time: float
    files: Files | None = None
    protected: str | None = None
    resumable: bool = True
    doubt: str | None = None
    scored_later: bool = False
    damage: str | None = None
    left_behind: bool = False  # An attempt has begun from an earlier step, so history no longer leads to this one.
    evaluated: dict[str, str | None] = field(default_factory=dict)  # By evaluator: what went wrong, if anything.

    @property
    def step(self) -> Any:
        return step_of(self.metrics)

    @property
    def awaits_its_loop(self) -> bool:
        return self.scored_later and OWN_LOOP not in self.evaluated

    @property
    def usable(self) -> bool:
        return self.resumable and self.damage is None


class TrialState:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.trial_id = self.name = self.tag = ""
        self.state = "queued"
        self.config: Row = {}
        self.added: Added | None = None
        self.started_at = 0.0
        self.seconds_held = 0.0  # Up to each attempt's last report.
        self.interruptions = 0  # Attempts that ended in a crash or a failure.
        self.save_seconds: float | None = None  # The least that a save has stopped its loop for.
        self.last_seen = 0.0  # When the newest attempt is last known to have been running.
        self.source: Row | None = None  # Another trial's checkpoint that this one would resume from.
        self.last_row: Row | None = None
        self.done = False  # Whether the present attempt has made its last report.
        self.unsaved = False  # Whether the present attempt's last report has begun no save.
        self.counted: set[str] = set()  # The metrics that have outcomes.
        self.prompt_sets: set[str] = set()
        self.decisions: list[Decided] = []
        self.failures: list[Failed] = []
        self.stop: Decided | None = None  # The decision that ended the present attempt.
        self.saving: dict[str, Checkpoint] = {}
        self.checkpoints: dict[str, Checkpoint] = {}  # The committed ones.
        self.discarded: dict[str, Life] = {}  # Evicted or abandoned, and not yet known to be gone.
        self.abandoned: set[str] = set()  # Ever: a writer that outlived its attempt may make the folder again.
        self.last_index = -1
        self.last_saved_at = 0.0
        self.damage: list[str] = []  # What is wrong with the journal.
        self._latest: Checkpoint | None = None
        self._last_undoubted: Checkpoint | None = None  # Even if it has been evicted.
        self._index_at_start = -1
        for event in events:
            self.replay(event)

    @property
    def number(self) -> float:
        """Its place in the order in which the searcher made the trials. One that a user added comes after those."""
        digits = self.tag.partition("_")[0]
        if digits.isdecimal():
            return int(digits)
        return math.inf

    @property
    def next_name(self) -> str:
        return checkpoint_name(self.last_index + 1)

    @property
    def latest(self) -> Checkpoint | None:
        """The checkpoint of its own to resume from."""
        if self._latest is None:
            self._latest = _newest(self._resume_points())
        return self._latest

    @property
    def latest_undoubted(self) -> Checkpoint | None:
        if self.latest is None or self.latest.doubt is None:
            return self.latest
        return _newest(one for one in self._resume_points() if one.doubt is None)

    @property
    def usable(self) -> list[Checkpoint]:
        return [one for one in self.checkpoints.values() if one.usable]

    def life_of(self, name: str) -> Life:
        if name in self.checkpoints:
            return Life.COMMITTED
        return Life.SAVING if name in self.saving else self.discarded.get(name, Life.GONE)

    def candidates(self, key: str, objective: Objective, without: Collection[str] = ()) -> list[Candidate]:
        """The checkpoints that compete for a place, as they would if the trial lacked those named in ``without``."""
        finished, latest, undoubted = self.state in ("finished", "replaced"), self.latest, self.latest_undoubted
        if without:
            points = [point for point in self._resume_points() if point.name not in without]
            latest = _newest(points)
            undoubted = _newest(point for point in points if point.doubt is None)
        return [
            Candidate(
                key,
                name,
                objective.score(one.metrics),
                one.time,
                one is latest or one is undoubted,
                finished,
                bool(one.doubt),
                self.number,
            )
            for name, one in self.checkpoints.items()
            if one.usable and name not in without
        ]

    def with_doubts(self, commit: Committed, rivals: Iterable[Checkpoint] = ()) -> Committed:
        """For a checkpoint whose source is unknown, the one before it is the only sign of what it should hold.

        A trial's first has only the ``rivals`` of other trials that it could push out, which may rightly differ.
        """
        before, found = self.latest_undoubted or self._last_undoubted, commit.files or {}
        if before is None:
            lacks = [manifests.lacking(found, one.files) for one in rivals if one.files and one.doubt is None]
            doubted = bool(lacks) and all(lacks)
            return replace(commit, doubt=f"it lacks {lacks[0]}, which another trial saved") if doubted else commit
        if not before.files or (lacking := manifests.lacking(found, before.files)) is None:
            return commit
        # A failed upload only takes files away. A loop that saves less on purpose does the same again.
        shape = manifests.shape(found)
        intended = bool(shape - manifests.shape(before.files)) or any(
            one.doubt and manifests.shape(one.files or {}) == shape for one in self.checkpoints.values()
        )
        doubt = f"it lacks {lacking}, which {before.name} has"
        return replace(commit, doubt=doubt, resumable=commit.resumable and intended)

    def replay(self, event: Event) -> None:
        """Apply a stored event, which may be out of place if a record before it is lost."""
        try:
            self.apply(event)
        except life.IllegalMove as error:
            self.damage.append(str(error))

    def apply(self, event: Event) -> None:
        match event:
            case Reported():
                self.last_row = {**event.metrics, "config": self.config}
                self.done, self.unsaved = event.metrics.get("done") is True, True
                self.save_seconds = min(filter(None, [self.save_seconds, event.saving]), default=None)
                if event.time is not None:
                    self.seconds_held += max(0.0, event.time - self.last_seen)
                    self.last_seen = event.time
            case SaveBegan() | Committed() | Abandoned() | Evicted() | Deleted() | FoundDamaged():
                self._move(event)
            case Scored() if checkpoint := self.checkpoints.get(event.name):
                checkpoint.evaluated[event.evaluator] = event.problem
                checkpoint.metrics = merged(checkpoint.metrics, event.metrics)
            case Counted():
                self.counted.add(event.metric)
                self.prompt_sets.update([event.prompt_set] if event.prompts else [])
            case Started():
                self._start(event)
            case Decided():
                self.decisions.append(event)
                self.stop = event if event.action == "stop" else self.stop
            case Failed():
                self.failures.append(event)
            case StateChanged():
                self.interruptions += self.state == "running" and event.state in ("queued", "failed")
                self.state = event.state
            case Added():
                self.added, self.config = event, self.config or event.config
            case Named():
                self.trial_id, self.name, self.tag = event.trial_id, event.name, event.tag

    def _resume_points(self) -> Iterable[Checkpoint]:
        return (one for one in self.checkpoints.values() if one.usable and not one.left_behind)

    def _start(self, event: Started) -> None:
        for checkpoint in (*self.checkpoints.values(), *self.saving.values()):
            checkpoint.left_behind |= checkpoint.step > event.step
        self.interruptions += self.state == "running"
        self.last_seen = event.time
        self._latest, self._index_at_start = None, self.last_index
        if self.last_row is not None and step_of(self.last_row) > event.step:
            back = _newest(one for one in self.checkpoints.values() if one.step == event.step)
            metrics = event.source["metrics"] if event.source else back and back.metrics
            self.last_row = {**metrics, "config": self.config} if metrics else None
        self.state, self.config, self.source, self.started_at = "running", event.config, event.source, event.time
        self.stop, self.done, self.unsaved = None, False, False

    def _move(self, event: CheckpointEvent) -> None:
        name, index = event.name, index_of(event.name)
        now = life.after(self.life_of(name), event)
        began = self.saving.pop(name, None)
        self.discarded.pop(name, None)
        if self._latest is not None and self._latest.name == name:
            self._latest = None
        match event:
            case SaveBegan():
                self.saving[name] = Checkpoint(name, without_config(self.last_row or {}), self.config, event.time)
                self.unsaved, self.last_saved_at = False, max(self.last_saved_at, event.time)
            case Committed():
                self._commit(event, began)
            case FoundDamaged():
                self.checkpoints[name].damage = event.problem
            case _:
                self.checkpoints.pop(name, None)
                if now is not Life.GONE:
                    self.discarded[name] = now
        if isinstance(event, Abandoned):
            self.abandoned.add(name)
            if event.cut_short and self.state != "finished":
                self._void_stop()
        self.last_index = max(self.last_index, index)

    def _commit(self, event: Committed, began: Checkpoint | None) -> None:
        config = began.config if began else self.config
        checkpoint = self.checkpoints[event.name] = Checkpoint(
            event.name, event.metrics, config, event.time, event.files, event.protected, event.resumable, event.doubt
        )
        checkpoint.scored_later = event.scored_later
        self.abandoned.discard(event.name)
        if checkpoint.resumable and checkpoint.doubt is None:
            self._last_undoubted = checkpoint
        self.unsaved &= began is not None
        self.last_saved_at = max(self.last_saved_at, event.time)
        checkpoint.left_behind = began is not None and began.left_behind
        if checkpoint.resumable and index_of(event.name) > self._index_at_start:
            self.source = None
        if checkpoint.resumable and not checkpoint.left_behind and self._latest is not None:
            self._latest = _newest([self._latest, checkpoint])

    def _void_stop(self) -> None:
        """A stop takes effect only with the checkpoint that it needs, so the trial gets to make that again."""
        self.done = False
        if self.stop and self.stop.cause in NEED_THEIR_SAVE:
            self.decisions, self.stop = [one for one in self.decisions if one is not self.stop], None


def _newest(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    return max(checkpoints, key=lambda one: (index_of(one.name), one.time), default=None)
