"""What the driver needs of the world. Ray, storage and the clock are behind these, and so is the simulation."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from raytrack.engine.attempt import Order
from raytrack.engine.rows import Row
from raytrack.engine.trial import Checkpoint


class Clock(Protocol):
    """Tells the time, and sleeps. The ``time`` module is one."""

    def time(self) -> float: ...

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class Trial(Protocol):
    """One of Tune's trials."""

    id: str
    request: str | None  # The id that ``raytrack add`` gave it. The searcher made those that have none.

    @property
    def key(self) -> str:
        """The name of its folder, by which the engine knows it."""

    @property
    def state(self) -> str:
        """One of queued, running, paused, finished and failed."""

    @property
    def last(self) -> Row:
        """Its last result."""

    @property
    def is_class(self) -> bool:
        """Whether it is a class, which saves when Tune says. A function's checkpoint comes with its report."""

    @property
    def saving(self) -> bool:
        """Whether Tune is busy with one of its checkpoints."""

    @property
    def saved(self) -> bool:
        """Whether its last result has a checkpoint."""

    def save(self) -> None: ...

    def carry_out(self, order: Order) -> None:
        """Continue or pause it while it is held, or stop it at any time."""

    def has_workers(self) -> bool:
        """Tell whether its workers live. Keep asking while it is held: Tune hears of a death only through a call."""

    def put_in(self, state: str) -> None:
        """Make a trial that has no actor queued, paused or finished."""

    def number_saves(self, last_index: int) -> None:
        """Have its next actor number its folders from here."""


class Tune(Protocol):
    """The sweep, as Tune runs it."""

    @property
    def unmade(self) -> int:
        """How many trials the searcher has yet to make."""

    @property
    def unplaced(self) -> bool:
        """Whether a queued trial has no resources yet."""

    @property
    def has_idle(self) -> bool:
        """Whether an actor waits to be reused."""

    @property
    def reuses_actors(self) -> bool: ...

    def end_search(self) -> None: ...

    def release(self, groups: Sequence[Any]) -> None:
        """Remove these placement groups, and end the actors that wait to be reused."""


class Processes(Protocol):
    """Reaches the processes of attempts and evaluations that hang. No call waits."""

    def watch(self, trial: Trial, stamp: str) -> None:
        """Have the processes of a new attempt post their signs under this stamp."""

    def write_stacks(self, trial: Trial) -> None:
        """Begin to write the stacks of a stalled attempt to its trial's log."""

    def has_stacks(self, trial: Trial) -> bool:
        """Tell whether that is done. A command's trial never says so, but ends its attempt itself."""

    def fail(self, trial: Trial, error: str) -> None:
        """Have Tune take the attempt as failed, in the middle of its step."""

    def kill(self, trial: Trial) -> bool:
        """Kill what is left of the trial's actor and its processes in a moment. Returns whether it has any."""

    def forget(self, trial: Trial) -> None: ...

    def kill_evaluation(self, trial_key: str, stamp: str, node: str, cancel: Callable[[], None]) -> None:
        """Write an evaluation's stacks to that trial's log, kill its processes, and then ``cancel`` its task."""


class Storage(Protocol):
    """Carries out the engine's commands."""

    def flush(self, trial_key: str) -> object: ...

    def step(self) -> None: ...


class Tasks(Protocol):
    """Runs the evaluators."""

    def submit(self, evaluator: str, trial_key: str, checkpoint: Checkpoint, stamp: str | None) -> Any:
        """Start an evaluation. With a ``stamp`` it posts a sign as it begins, and then its signs of progress."""

    def finished(self, tasks: list[Any], timeout: float) -> list[Any]: ...

    def result(self, task: Any) -> tuple[float, Row] | str:
        """Return when the task began and its metrics, or what went wrong."""

    def cancel(self, task: Any) -> None: ...


def is_over(trial: Trial) -> bool:
    return trial.state in ("finished", "failed")
