"""All that can happen to a trial or a sweep. ``store/format.py`` says how each is stored."""

from dataclasses import dataclass, field
from typing import Any

from raytrack.engine.manifests import Files
from raytrack.engine.rows import Row
from raytrack.policy.stop_rule import Decision


@dataclass(frozen=True)
class Named:
    """Whose journal this is. ``tag`` is Ray's ``experiment_tag``."""

    trial_id: str
    name: str
    tag: str = ""


@dataclass(frozen=True)
class Added:
    """``raytrack add`` asked for this trial. Its ``config`` is that of the trial ``like``, with ``changes``.

    A fork has a ``source``, as in ``Started``. The driver adds ``t``, that checkpoint's place by the scheduler's count.
    """

    trial_id: str
    like: str
    config: Row
    changes: Row
    time: float
    source: Row | None = None
    t: float | None = None


@dataclass(frozen=True)
class Started:
    """An attempt begins after ``step``, from the ``source`` in another trial if it is a clone or a fork."""

    step: float
    config: Row
    time: float
    source: Row | None = None
    gpus: float | None = None
    held_since: float | None = None  # When its resources were granted.
    nodes: list[str] = field(default_factory=list)  # Ray's ids of the nodes that it holds.


@dataclass(frozen=True)
class Reported:
    """A result. ``saving`` and ``validating`` are seconds since the last one, where the loop's side knows them."""

    metrics: Row
    time: float | None = None
    saving: float | None = None
    validating: float | None = None


@dataclass(frozen=True)
class SaveBegan:
    """The last report is to have this folder for its checkpoint."""

    name: str
    time: float


@dataclass(frozen=True)
class Committed:
    """Storage holds the checkpoint. ``files`` is its manifest, and ``protected`` is why it must never be deleted."""

    name: str
    metrics: Row
    time: float
    files: Files | None = None
    protected: str | None = None
    resumable: bool = True
    doubt: str | None = None
    scored_later: bool = False
    arrived: float | None = None  # When the driver heard that its upload had ended. ``time`` is when it began.


@dataclass(frozen=True)
class Abandoned:
    """The folder will never be a checkpoint. ``cut_short`` if that is because its attempt ended."""

    name: str
    reason: str
    cut_short: bool = False


@dataclass(frozen=True)
class Evicted:
    """The checkpoint has lost its place. Its folder is deleted once this is stored."""

    name: str


@dataclass(frozen=True)
class Deleted:
    """The folder is gone. This is not stored, as a listing shows it."""

    name: str


@dataclass(frozen=True)
class FoundDamaged:
    """The folder no longer matches its manifest. This is not stored, as the files may be put back."""

    name: str
    problem: str


@dataclass(frozen=True)
class Diagnosed:
    """The checkpoint was saved while training was not finite, as ``problem`` says. ``None`` takes that back."""

    name: str
    problem: str | None = None


@dataclass(frozen=True)
class Spoilt:
    """Training has not been finite since the report at Ray's ``step``, which voids its scores. ``None`` ends that."""

    step: float | None = None


OWN_LOOP = ""  # The ``evaluator`` of metrics that the trial itself reported after their checkpoint.


@dataclass(frozen=True)
class Scored:
    """Metrics that came after their checkpoint, or the ``problem`` that kept an evaluator from giving any."""

    name: str
    evaluator: str
    metrics: Row
    problem: str | None = None


@dataclass(frozen=True)
class Counted:
    """The per-prompt outcomes of the last report, or of a late score of the checkpoint ``name``.

    ``prompt_set`` stands for the prompts' ids, which only its first event has. ``counting.py`` packs the bytes.
    """

    metric: str
    prompt_set: str = ""
    counts: bytes = b""
    prompts: bytes | None = None
    name: str | None = None
    completions: bytes | None = None


@dataclass(frozen=True)
class Decided(Decision):
    """A decision on the trial, and when it was made. ``t`` is in the units of the scheduler's ``time_attr``."""

    t: float | None = None
    time: float = 0.0
    global_step: int | None = None


# The kinds of failure.
ERROR = "error"  # The trial's code raised, or its program did not end well.
KILLED = "killed"  # A signal from outside ended its process, and left no error.
LOST = "lost"  # Its node died, or was preempted.
STALL = "stall"  # It made no progress, so raytrack ended it.
REFUSAL = "refusal"  # raytrack itself refused a setting or a report.


@dataclass(frozen=True)
class Failed:
    """An attempt's error on one line, and the end of its traceback. Before format 4 that and the time are all."""

    error: str
    time: float
    trace: str = ""
    kind: str = ERROR
    step: float | None = None  # Ray's count at the last report, or at the checkpoint that the attempt began from.
    global_step: int | None = None  # The loop's own count there.
    reports: int = 0  # How many the attempt made.
    saved: float | None = None  # The step of the trial's resume point, by the loop's own count if it has one.
    nodes: list[str] = field(default_factory=list)
    log: str | None = None  # The file in the trial's folder that has the attempt's output.
    silent: float | None = None  # The seconds for which a stalled attempt had made no progress.
    final: str | None = None  # Why the trial is not tried again.

    @property
    def shown_step(self) -> float | None:
        """The last step before the failure, as a user counts."""
        if self.global_step is not None:
            return self.global_step
        return self.step


@dataclass(frozen=True)
class StateChanged:
    """The trial is now queued, paused, finished, failed, halted or replaced. ``Started`` makes it running."""

    state: str
    time: float


@dataclass(frozen=True)
class SessionBegan:
    """A driver has started or resumed the sweep, with these settings."""

    time: float
    retention: Row
    scheduler: Row
    metric: str | None = None
    mode: str | None = None
    trials: int = 0
    evaluators: list[str] = field(default_factory=list)
    stopper: str | None = None
    samples: int | None = None
    space: Row | None = None  # The search space, if it has only constants and grids.
    resumed: bool = True
    snapshot: str = ""  # The name that Ray gives this session's files.
    replaced: list[str] = field(default_factory=list)  # The folders of trials that a resume started afresh.


@dataclass(frozen=True)
class Revalidated:
    """One finalist on fresh rollouts. A round's winner comes first."""

    round: int
    metric: str
    trial_id: str
    step: Any
    time: float
    entrant: int
    score: float
    low: float
    high: float
    rollouts_per_prompt: int
    tied: bool
    mode: str = "max"
    name: str | None = None
    k: int | None = None


CheckpointEvent = SaveBegan | Committed | Abandoned | Evicted | Deleted | FoundDamaged
SweepEvent = SessionBegan | Revalidated
TrialEvent = (
    Named | Added | Started | Reported | Scored | Diagnosed | Spoilt | Counted | Decided | Failed | StateChanged
)
Event = TrialEvent | CheckpointEvent | SweepEvent
