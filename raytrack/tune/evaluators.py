"""Score saved checkpoints while training goes on."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import ray

from raytrack._log import Once, logger
from raytrack.engine.events import Scored
from raytrack.engine.rows import Row, step_of
from raytrack.engine.sweep import Engine
from raytrack.engine.trial import Checkpoint
from raytrack.metrics.checks import whole_number
from raytrack.metrics.plain import plain
from raytrack.passk.outcomes import take_outcomes
from raytrack.results.checkpoint import TrackedCheckpoint, tracked
from raytrack.store.folder import Folder
from raytrack.store.outcomes import record_outcomes
from raytrack.tune import tasks


@dataclass(frozen=True)
class Evaluator:
    """A function from a ``TrackedCheckpoint`` to a dict of metrics, which join that checkpoint's own.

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


def as_evaluators(given: Iterable[Any]) -> list[Evaluator]:
    evaluators = [one if isinstance(one, Evaluator) else Evaluator(one) for one in given]
    names = [evaluator.name for evaluator in evaluators]
    if twice := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"two evaluators are named {min(twice)!r}; use Evaluator(function, name=...)")
    return evaluators


@dataclass
class _Lane:
    """One evaluator's work for one trial."""

    evaluator: Evaluator
    key: str
    waiting: deque[Checkpoint] = field(default_factory=deque)
    running: tuple[Checkpoint, Any] | None = None


class Evaluations:
    """What is pending is derived from the journal: a kept checkpoint that an evaluator has not scored."""

    def __init__(self, evaluators: list[Evaluator], engine: Engine, experiment: Folder) -> None:
        self._evaluators = evaluators
        self._engine = engine
        self._experiment = experiment
        self._lanes: dict[tuple[str, str], _Lane] = {}
        self._once = Once()
        self._answered: set[str] = set()
        self.check_feasible()

    def __bool__(self) -> bool:
        return bool(self._lanes)

    @property
    def all_answered(self) -> bool:
        return len(self._answered) == len(self._evaluators)

    def check_feasible(self) -> None:
        for evaluator in self._evaluators:
            tasks.check_feasible(f"The evaluator {evaluator.name!r}", {"CPU": 1, **evaluator.resources})

    def busy_with(self, key: str) -> bool:
        return any((key, evaluator.name) in self._lanes for evaluator in self._evaluators)

    def add(self, key: str, checkpoint: Checkpoint) -> None:
        awaited = self._engine.pins.awaited(checkpoint)
        for evaluator in self._evaluators:
            if evaluator.name not in awaited:
                continue
            lane = self._lanes.setdefault((key, evaluator.name), _Lane(evaluator, key))
            lane.waiting.append(checkpoint)
            if len(lane.waiting) > evaluator.max_backlog + (lane.running is None):
                skipped = Scored(lane.waiting.popleft().name, evaluator.name, {}, "skipped: the backlog was full")
                self._engine.record(key, skipped)
                self._once.warn(
                    evaluator.name,
                    f"The evaluator {evaluator.name!r} is more than {evaluator.max_backlog} checkpoints behind a "
                    "trial, and skips the oldest. Leave it free resources, or raise its max_backlog.",
                )

    def poll(self, timeout: float = 0) -> Iterator[tuple[str, Checkpoint, Scored]]:
        """Start what can start, and record and yield what has finished. A failure has no metrics."""
        running = {}
        for name, lane in self._lanes.items():
            if lane.running is None:
                checkpoint = lane.waiting.popleft()
                argument = tracked(self._experiment / lane.key, self._engine[lane.key].trial_id, checkpoint)
                function = partial(_evaluate, lane.evaluator.function)
                lane.running = checkpoint, tasks.submit(function, lane.evaluator.resources, argument)
            running[lane.running[1]] = name
        for task in ray.wait(list(running), num_returns=len(running), timeout=timeout)[0]:
            lane = self._lanes[running[task]]
            assert lane.running is not None
            checkpoint, lane.running = lane.running[0], None
            if not lane.waiting:
                del self._lanes[running[task]]
            scored = self._collect(lane, checkpoint, task)
            self._engine.record(lane.key, scored)
            if scored.metrics:
                self._answered.add(lane.evaluator.name)
            yield lane.key, checkpoint, scored

    def cancel(self) -> None:
        for lane in self._lanes.values():
            if lane.running is not None:
                ray.cancel(lane.running[1])
        self._lanes.clear()

    def _collect(self, lane: _Lane, checkpoint: Checkpoint, task: Any) -> Scored:
        name = lane.evaluator.name
        try:
            began, metrics = ray.get(task)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            problem = f"failed: {type(cause).__name__}: {cause}"
            logger.warning(
                f"The evaluator {name!r} on {(self._experiment / lane.key / checkpoint.name).path} {problem}"
            )
            return Scored(checkpoint.name, name, {}, problem)
        record_outcomes(self._engine, lane.key, take_outcomes(metrics), checkpoint.name)
        metrics["eval/queue_seconds"] = max(0.0, began - checkpoint.time)
        metrics["eval/staleness_steps"] = max(0, step_of(self._engine[lane.key].last_row or {}) - checkpoint.step)
        return Scored(checkpoint.name, name, metrics)


def _evaluate(function: Callable[[TrackedCheckpoint], Any], checkpoint: TrackedCheckpoint) -> Row:
    metrics = plain(function(checkpoint))
    if taken := metrics.keys() & {"training_iteration", "trial_id", "config", "done"}:
        raise ValueError(f"{min(taken)!r} is one of Ray's own names, and cannot be an evaluator's")
    return metrics
