"""Score saved checkpoints while training goes on."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from raytrack._log import Once, logger
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.events import Scored
from raytrack.engine.ports import Tasks
from raytrack.engine.rows import step_of
from raytrack.engine.trial import Checkpoint


@dataclass
class _Lane:
    """One evaluator's work for one trial."""

    waiting: deque[Checkpoint] = field(default_factory=deque)
    running: tuple[Checkpoint, Any] | None = None


class Evaluations:
    """What is pending follows from the journal: a kept checkpoint that an evaluator has not scored.

    ``backlogs`` has, by evaluator, how many of a trial's checkpoints may wait for it.
    """

    def __init__(self, backlogs: Mapping[str, int], engine: Engine, tasks: Tasks) -> None:
        self._backlogs, self._engine, self._tasks = backlogs, engine, tasks
        self._lanes: dict[tuple[str, str], _Lane] = {}
        self._once = Once()

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def busy_with(self, key: str) -> bool:
        """Whether a score is to come for a checkpoint of this trial, or for a save in flight."""
        return any((key, name) in self._lanes or self._engine[key].saving for name in self._backlogs)

    def add(self, key: str, checkpoint: Checkpoint) -> None:
        for name in self._engine.pins.awaited(checkpoint):
            lane = self._lanes.setdefault((key, name), _Lane())
            lane.waiting.append(checkpoint)
            if len(lane.waiting) > self._backlogs[name] + (lane.running is None):
                self._engine.record(key, Scored(lane.waiting.popleft().name, name, {}, "skipped: the backlog was full"))
                self._once.warn(
                    name,
                    f"The evaluator {name!r} is more than {self._backlogs[name]} checkpoints behind a trial, and "
                    "skips the oldest. Leave it free resources, or raise its max_backlog.",
                )

    def poll(self, timeout: float) -> Iterator[tuple[str, Scored]]:
        """Start what can start, and yield what has finished. A failure has no metrics."""
        running = {}
        for (key, name), lane in self._lanes.items():
            if lane.running is None:
                lane.running = lane.waiting[0], self._tasks.submit(name, key, lane.waiting.popleft())
            running[lane.running[1]] = key, name, lane.running[0]
        for task in self._tasks.finished(list(running), timeout) if running else ():
            key, name, checkpoint = running[task]
            self._lanes[key, name].running = None
            if not self._lanes[key, name].waiting:
                del self._lanes[key, name]
            yield key, self._scored(key, name, checkpoint, task)

    def cancel(self) -> None:
        for lane in self._lanes.values():
            if lane.running is not None:
                self._tasks.cancel(lane.running[1])
        self._lanes.clear()

    def _scored(self, key: str, name: str, checkpoint: Checkpoint, task: Any) -> Scored:
        if isinstance(outcome := self._tasks.result(task), str):
            logger.warning(f"The evaluator {name!r} on {key}/{checkpoint.name} failed: {outcome}")
            return Scored(checkpoint.name, name, {}, f"failed: {outcome}")
        began, metrics = outcome
        metrics["eval/queue_seconds"] = max(0.0, began - checkpoint.time)
        metrics["eval/staleness_steps"] = max(0, step_of(self._engine[key].last_row or {}) - checkpoint.step)
        return Scored(checkpoint.name, name, metrics)
