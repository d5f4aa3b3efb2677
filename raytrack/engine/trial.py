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
    Diagnosed,
    Event,
    Evicted,
    Failed,
    FoundDamaged,
    Named,
    Reported,
    SaveBegan,
    Scored,
    Spoilt,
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
NEVER_RESUMED = ("finished", "replaced")  # Those of them in which it needs no resume point.
# A trial that is stopped for one of these gets to make its last checkpoint again, if its attempt fails first.
NEED_THEIR_SAVE = ("target", "patience", "collapse", "max_t", "scheduler")


@dataclass
class Checkpoint:
    """A save, committed or on its way. ``metrics`` are those of its own report, with any late scores."""

    name: str
    metrics: Row
    config: Row
    time: float
    files: Files | None = None
    protected: str | None = None  # Why it must never be deleted.
    resumable: bool = True
    doubt: str | None = None  # Why it may have been incomplete when it was committed.
    scored_later: bool = False
    damage: str | None = None  # What has happened to its files since.
    diverged: str | None = None  # What was not finite when it was saved.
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
        return self.resumable and self.damage is None and self.diverged is None


@dataclass
class Stay:
    """Where an attempt ran, and how it fared there."""

    nodes: list[str]
    last_seen: float
    reports: int = 0
    failed: bool = False


class TrialState:
    """A trial as its events leave it. ``apply`` takes the next event."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.trial_id = ""
        self.name = ""
        self.tag = ""
        self.state = "queued"
        self.config: Row = {}
        self.added: Added | None = None
        self.started_at = 0.0
        self.stays: list[Stay] = []  # One for each attempt. A summary has no rows, and so not their counts.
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
        self.spoilt_from: float | None = None  # Ray's step, from which its training has not been finite.
        self.saving: dict[str, Checkpoint] = {}
        self.checkpoints: dict[str, Checkpoint] = {}  # The committed ones.
        self.discarded: dict[str, Life] = {}  # Evicted or abandoned, and not yet known to be gone.
        self.abandoned: set[str] = set()  # Ever: a writer that outlived its attempt may make the folder again.
        self.last_index = -1
        self.last_saved_at = 0.0
        self.damage: list[str] = []  # What is wrong with the journal.
        self._latest: Checkpoint | None = None  # A cache. ``None`` has ``latest`` look again.
        self._last_undoubted: Checkpoint | None = None  # Even if it has been evicted.
        self._index_at_start = -1  # The ``last_index`` when the present attempt began.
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
    def has_diverged(self) -> bool:
        return self.stop is not None and self.stop.cause == "diverged"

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
        """The newest resume point that is not in doubt."""
        if self.latest is None or self.latest.doubt is None:
            return self.latest
        return _newest(point for point in self._resume_points() if point.doubt is None)

    @property
    def usable(self) -> list[Checkpoint]:
        """The checkpoints that may be ranked."""
        return [checkpoint for checkpoint in self.checkpoints.values() if checkpoint.usable]

    def life_of(self, name: str) -> Life:
        if name in self.checkpoints:
            return Life.COMMITTED
        if name in self.saving:
            return Life.SAVING
        return self.discarded.get(name, Life.GONE)

    def accuracies(self, objective: Objective) -> dict[float | None, float]:
        return objective.accuracies(checkpoint.metrics for checkpoint in self.checkpoints.values() if checkpoint.usable)

    def candidates(self, trial_key: str, objective: Objective, without: Collection[str] = ()) -> list[Candidate]:
        """List the checkpoints that compete for a place, as they would if the trial lacked those in ``without``."""
        finished = self.state in NEVER_RESUMED
        number = self.number
        latest = self.latest
        undoubted = self.latest_undoubted
        if without:
            points = [point for point in self._resume_points() if point.name not in without]
            latest = _newest(points)
            undoubted = _newest(point for point in points if point.doubt is None)
        accuracies = self.accuracies(objective)
        candidates = []
        for name, checkpoint in self.checkpoints.items():
            if not checkpoint.usable or name in without:
                continue
            score = objective.score(checkpoint.metrics)
            candidate = Candidate(
                trial_key,
                name,
                score,
                checkpoint.time,
                latest=checkpoint is latest or checkpoint is undoubted,
                finished=finished,
                doubted=bool(checkpoint.doubt),
                trial_number=number,
                accuracy=accuracies.get(score, 0.0),
            )
            candidates.append(candidate)
        return candidates

    def with_doubts(self, commit: Committed, rivals: Iterable[Checkpoint] = ()) -> Committed:
        """Add a doubt to the commit of a checkpoint that has no manifest, if it seems to lack a file.

        The checkpoint before it is the only sign of what it should hold. A trial's first has only the ``rivals`` of
        other trials that it could push out, which may rightly differ.
        """
        listed = commit.files or {}
        before = self.latest_undoubted or self._last_undoubted
        if before is None:
            lacking = _lacking_against_all(listed, rivals)
            if lacking is None:
                return commit
            return replace(commit, doubt=f"it lacks {lacking}, which another trial saved")

        if not before.files:
            return commit
        lacking = manifests.lacking(listed, before.files)
        if lacking is None:
            return commit
        resumable = commit.resumable and self._saves_less_on_purpose(listed, before.files)
        return replace(commit, doubt=f"it lacks {lacking}, which {before.name} has", resumable=resumable)

    def replay(self, event: Event) -> None:
        """Apply a stored event, which may be out of place if a record before it is lost."""
        try:
            self.apply(event)
        except life.IllegalMove as error:
            self.damage.append(str(error))

    def apply(self, event: Event) -> None:
        """Take the trial's next event. One that cannot follow a checkpoint's present life raises ``IllegalMove``."""
        match event:
            case Reported():
                self._report(event)
            case SaveBegan() | Committed() | Abandoned() | Evicted() | Deleted() | FoundDamaged():
                self._move(event)
            case Scored() if event.name in self.checkpoints:
                checkpoint = self.checkpoints[event.name]
                checkpoint.evaluated[event.evaluator] = event.problem
                checkpoint.metrics = merged(checkpoint.metrics, event.metrics)
            case Diagnosed():
                self._diagnose(event)
            case Spoilt():
                self.spoilt_from = event.step
            case Counted():
                self.counted.add(event.metric)
                if event.prompts:
                    self.prompt_sets.add(event.prompt_set)
            case Started():
                self._start(event)
            case Decided():
                self.decisions.append(event)
                if event.action == "stop":
                    self.stop = event
            case Failed():
                self.failures.append(event)
                if self.stays and self.state == "running":
                    self.stays[-1].failed = True
            case StateChanged():
                if self.state == "running" and event.state in ("queued", "failed"):
                    self.interruptions += 1
                self.state = event.state
            case Added():
                self.added = event
                self.config = self.config or event.config
            case Named():
                self.trial_id = event.trial_id
                self.name = event.name
                self.tag = event.tag

    def _resume_points(self) -> Iterable[Checkpoint]:
        checkpoints = self.checkpoints.values()
        return (checkpoint for checkpoint in checkpoints if checkpoint.usable and not checkpoint.left_behind)

    def _saves_less_on_purpose(self, listed: Files, earlier: Files) -> bool:
        """Tell a loop that saves less from a failed upload, which only takes files away and is not repeated alike."""
        shape = manifests.shape(listed)
        if shape - manifests.shape(earlier):
            return True
        doubted = (checkpoint for checkpoint in self.checkpoints.values() if checkpoint.doubt)
        return any(manifests.shape(checkpoint.files or {}) == shape for checkpoint in doubted)

    def _report(self, event: Reported) -> None:
        self.last_row = {**event.metrics, "config": self.config}
        self.done = event.metrics.get("done") is True
        self.unsaved = True
        if event.saving:
            self.save_seconds = min(self.save_seconds or event.saving, event.saving)
        if event.time is not None:
            self.seconds_held += max(0.0, event.time - self.last_seen)
            self.last_seen = event.time
        if self.stays:
            self.stays[-1].reports += 1
            self.stays[-1].last_seen = self.last_seen

    def _diagnose(self, event: Diagnosed) -> None:
        checkpoint = self.saving.get(event.name) or self.checkpoints.get(event.name)
        if checkpoint is not None:
            checkpoint.diverged = event.problem
            self._latest = None

    def _start(self, event: Started) -> None:
        for checkpoint in (*self.checkpoints.values(), *self.saving.values()):
            if checkpoint.step > event.step:
                checkpoint.left_behind = True
        self._latest = None
        if self.last_row is not None and step_of(self.last_row) > event.step:
            self.last_row = self._row_at_start(event)
        if self.state == "running":  # The attempt before this one ended with its driver.
            self.interruptions += 1

        self.state = "running"
        self.config = event.config
        self.source = event.source
        self.stays.append(Stay(event.nodes, event.time))
        self.started_at = event.time
        self.last_seen = event.time
        self.stop = None
        self.spoilt_from = None
        self.done = False
        self.unsaved = False
        self._index_at_start = self.last_index

    def _row_at_start(self, start: Started) -> Row | None:
        """Rebuild the report that an attempt goes back to, from the checkpoint that it starts from."""
        if start.source:
            metrics = start.source["metrics"]
        else:
            resumed = _newest(checkpoint for checkpoint in self.checkpoints.values() if checkpoint.step == start.step)
            if resumed is None:
                return None
            metrics = resumed.metrics
        if not metrics:
            return None
        return {**metrics, "config": self.config}

    def _move(self, event: CheckpointEvent) -> None:
        """Take a folder to the next stage of its life."""
        name = event.name
        new_life = life.after(self.life_of(name), event)
        began = self.saving.pop(name, None)
        self.discarded.pop(name, None)
        if self._latest is not None and self._latest.name == name:
            self._latest = None
        match event:
            case SaveBegan():
                self.saving[name] = Checkpoint(name, without_config(self.last_row or {}), self.config, event.time)
                self.unsaved = False
                self.last_saved_at = max(self.last_saved_at, event.time)
            case Committed():
                self._commit(event, began)
            case FoundDamaged():
                self.checkpoints[name].damage = event.problem
            case Abandoned() | Evicted() | Deleted():
                self.checkpoints.pop(name, None)
                if new_life is not Life.GONE:
                    self.discarded[name] = new_life
        if isinstance(event, Abandoned):
            self.abandoned.add(name)
            if event.cut_short and self.state != "finished":
                self._void_stop()
        self.last_index = max(self.last_index, index_of(name))

    def _commit(self, event: Committed, began: Checkpoint | None) -> None:
        """Add a committed checkpoint. ``began`` is its save, if the journal saw that begin."""
        checkpoint = Checkpoint(
            event.name,
            event.metrics,
            self.config,
            event.time,
            files=event.files,
            protected=event.protected,
            resumable=event.resumable,
            doubt=event.doubt,
            scored_later=event.scored_later,
        )
        if began is None:
            self.unsaved = False
        else:
            checkpoint.config = began.config
            checkpoint.left_behind = began.left_behind
            checkpoint.diverged = began.diverged
        self.checkpoints[event.name] = checkpoint
        self.abandoned.discard(event.name)
        self.last_saved_at = max(self.last_saved_at, event.time)

        if not checkpoint.usable:
            return
        if checkpoint.doubt is None:
            self._last_undoubted = checkpoint
        if index_of(event.name) > self._index_at_start:  # A clone or a fork now has a resume point of its own.
            self.source = None
        if not checkpoint.left_behind and self._latest is not None:
            self._latest = _newest([self._latest, checkpoint])

    def _void_stop(self) -> None:
        """Take back a stop whose checkpoint was cut short, so that the trial gets to make that again."""
        self.done = False
        if self.stop and self.stop.cause in NEED_THEIR_SAVE:
            self.decisions = [decision for decision in self.decisions if decision is not self.stop]
            self.stop = None


def _lacking_against_all(listed: Files, rivals: Iterable[Checkpoint]) -> str | None:
    """Name a file that the first sound rival has and ``listed`` lacks, if it lacks something of every such rival."""
    lacks = [manifests.lacking(listed, rival.files) for rival in rivals if rival.files and rival.doubt is None]
    if lacks and all(lacks):
        return lacks[0]
    return None


def _newest(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    return max(checkpoints, key=lambda checkpoint: (index_of(checkpoint.name), checkpoint.time), default=None)
