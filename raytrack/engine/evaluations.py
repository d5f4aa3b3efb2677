"""Score saved checkpoints while training goes on. The driver adds each commit, and the ledger polls for scores."""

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
    """One evaluator's work for one trial. It scores one checkpoint at a time."""

    trial_key: str
    evaluator: str
    waiting: deque[Checkpoint] = field(default_factory=deque)
    scoring: Checkpoint | None = None
    task: Any = None  # What ``Tasks.submit`` gave for the checkpoint that it is ``scoring``.


class Evaluations:
    """The checkpoints that evaluators have yet to score. It is true while there are any.

    What is pending follows from the journal: a kept checkpoint that an evaluator has not scored.
    ``backlogs`` has, by evaluator, how many of a trial's checkpoints may wait for it.
    """

    def __init__(self, backlogs: Mapping[str, int], engine: Engine, tasks: Tasks) -> None:
        self._backlogs = backlogs
        self._engine = engine
        self._tasks = tasks
        self._lanes: dict[tuple[str, str], _Lane] = {}  # By trial and evaluator. An idle lane is removed.
        self._once = Once()

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def busy_with(self, trial_key: str) -> bool:
        """Tell whether a score is to come for a checkpoint of this trial, or for a save in flight."""
        if self._backlogs and self._engine[trial_key].saving:
            return True
        return any((trial_key, evaluator) in self._lanes for evaluator in self._backlogs)

    def add(self, trial_key: str, checkpoint: Checkpoint) -> None:
        """Queue a checkpoint for each evaluator that has yet to score it."""
        for evaluator in self._engine.pins.awaited(checkpoint):
            lane = self._lanes.setdefault((trial_key, evaluator), _Lane(trial_key, evaluator))
            lane.waiting.append(checkpoint)
            room = self._backlogs[evaluator]
            if lane.scoring is None:  # The first in line is about to start.
                room += 1
            if len(lane.waiting) > room:
                self._skip_oldest(lane)

    def poll(self, timeout: float) -> Iterator[tuple[str, Scored]]:
        """Start what can start, and yield what has finished, each with its trial's key. A failure has no metrics."""
        if not self._lanes:
            return
        lanes_by_task = {}
        for lane in self._lanes.values():
            if lane.scoring is None:
                checkpoint = lane.waiting.popleft()
                lane.task = self._tasks.submit(lane.evaluator, lane.trial_key, checkpoint)
                lane.scoring = checkpoint
            lanes_by_task[lane.task] = lane
        for task in self._tasks.finished(list(lanes_by_task), timeout):
            lane = lanes_by_task[task]
            yield lane.trial_key, self._finish(lane)

    def cancel(self) -> None:
        for lane in self._lanes.values():
            if lane.scoring is not None:
                self._tasks.cancel(lane.task)
        self._lanes.clear()

    def _skip_oldest(self, lane: _Lane) -> None:
        oldest = lane.waiting.popleft()
        self._engine.record(lane.trial_key, Scored(oldest.name, lane.evaluator, {}, "skipped: the backlog was full"))
        self._once.warn(
            lane.evaluator,
            f"The evaluator {lane.evaluator!r} is more than {self._backlogs[lane.evaluator]} checkpoints behind a "
            "trial, and skips the oldest. Leave it free resources, or raise its max_backlog.",
        )

    def _finish(self, lane: _Lane) -> Scored:
        """Free a lane whose task has ended, and make an event of the task's result."""
        checkpoint = lane.scoring
        task = lane.task
        assert checkpoint is not None
        lane.scoring = None
        lane.task = None
        if not lane.waiting:
            del self._lanes[lane.trial_key, lane.evaluator]

        outcome = self._tasks.result(task)
        if isinstance(outcome, str):
            logger.warning(f"The evaluator {lane.evaluator!r} on {lane.trial_key}/{checkpoint.name} failed: {outcome}")
            return Scored(checkpoint.name, lane.evaluator, {}, f"failed: {outcome}")
        began, metrics = outcome
        newest_step = step_of(self._engine[lane.trial_key].last_row or {})
        metrics["eval/queue_seconds"] = max(0.0, began - checkpoint.time)
        metrics["eval/staleness_steps"] = max(0, newest_step - checkpoint.step)
        return Scored(checkpoint.name, lane.evaluator, metrics)
