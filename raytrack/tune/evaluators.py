"""Score saved checkpoints while training goes on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import ray

from raytrack.engine.bookkeeping import Engine
from raytrack.engine.rows import Row
from raytrack.engine.trial import Checkpoint
from raytrack.inside import signs
from raytrack.metrics.checks import whole_number
from raytrack.metrics.plain import plain
from raytrack.results.checkpoint import TrackedCheckpoint, tracked
from raytrack.store.folder import Folder
from raytrack.tune import tasks, watching


@dataclass(frozen=True)
class Evaluator:
    """A function from a ``TrackedCheckpoint`` to a dict of metrics, which join that checkpoint's own.

    A skipped or failed evaluation leaves its checkpoint unscored. Pending evaluations run again after a restore, and
    finish before the sweep returns. ``eval/queue_seconds`` is how long the checkpoint waited, and
    ``eval/staleness_steps`` is how far the trial had moved on when the score came. A searcher gets only the scores that
    arrive before the trial ends. Resources that no live node has are an error, also on a cluster that could scale up.

    An evaluation that raises or stalls is run again. It fails when it has the same error twice, or at its third error
    or stall. A ``Timer`` in it shows the watchdog its progress.

    Args:
        function: It runs as a Ray task, while training goes on.
        name: Tells evaluators apart in the journal. Defaults to the function's.
        resources: For each evaluation, by Ray's names.
        max_backlog: A trial's checkpoints are evaluated one at a time, oldest first. When more than
            this many wait, the oldest of them is skipped.
    """

    function: Callable[[TrackedCheckpoint], Mapping[str, Any]]
    _: KW_ONLY
    name: str = ""
    resources: Mapping[str, float] = field(default_factory=lambda: {"CPU": 1})
    max_backlog: int = 16

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"an evaluator must be a function of a checkpoint, got {self.function!r}")
        whole_number("max_backlog", self.max_backlog)
        tasks.check_resources(self.resources)
        object.__setattr__(self, "name", self.name or getattr(self.function, "__name__", "evaluator"))


def as_evaluators(items: Iterable[Evaluator | Callable[..., Any]]) -> list[Evaluator]:
    """Wrap the plain functions among them, and refuse two of one name."""
    evaluators = []
    for item in items:
        if isinstance(item, Evaluator):
            evaluators.append(item)
        else:
            evaluators.append(Evaluator(item))
    names = [evaluator.name for evaluator in evaluators]
    repeated = {name for name in names if names.count(name) > 1}
    if repeated:
        raise ValueError(f"two evaluators are named {min(repeated)!r}; use Evaluator(function, name=...)")
    return evaluators


class EvaluatorTasks:
    """Runs evaluations as Ray tasks. It is the driver's ``ports.Tasks``."""

    def __init__(self, evaluators: list[Evaluator], engine: Engine, experiment: Folder) -> None:
        self._evaluators = {evaluator.name: evaluator for evaluator in evaluators}
        self._engine = engine
        self._experiment = experiment
        self.check_feasible()

    def check_feasible(self) -> None:
        for name, evaluator in self._evaluators.items():
            tasks.check_feasible(f"The evaluator {name!r}", {"CPU": 1, **evaluator.resources})

    def submit(self, evaluator: str, key: str, checkpoint: Checkpoint, stamp: str | None) -> Any:
        chosen = self._evaluators[evaluator]
        saved = tracked(self._experiment / key, self._engine[key].trial_id, checkpoint)
        return tasks.submit(partial(_evaluate, chosen.function, stamp), chosen.resources, saved)

    def finished(self, tasks: list[Any], timeout: float) -> list[Any]:
        return list(ray.wait(tasks, num_returns=len(tasks), timeout=timeout)[0])

    def result(self, task: Any) -> tuple[float, Row] | str:
        try:
            return ray.get(task)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            return f"{type(cause).__name__}: {cause}"

    def cancel(self, task: Any) -> None:
        ray.cancel(task, force=True)  # Otherwise it is only interrupted, which native code ignores.


def _evaluate(function: Callable[[TrackedCheckpoint], Any], stamp: str | None, checkpoint: TrackedCheckpoint) -> Row:
    if stamp:
        watching.join(stamp)
        signs.send_now()
    try:
        metrics = plain(function(checkpoint))
    finally:
        signs.stop_forwarding()
    if taken := metrics.keys() & {"training_iteration", "trial_id", "config", "done"}:
        raise ValueError(f"{min(taken)!r} is one of Ray's own names, and cannot be an evaluator's")
    return metrics
