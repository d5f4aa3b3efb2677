"""Score saved checkpoints while training goes on. The driver adds each commit, and the ledger polls for scores."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from raytrack._log import Once, logger
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.events import STALL, Failed, Scored
from raytrack.engine.ports import Tasks
from raytrack.engine.retrying import stalls_at, why_final
from raytrack.engine.rows import step_of
from raytrack.engine.trial import Checkpoint
from raytrack.engine.watch import Watch
from raytrack.engine.watchdog import Watchdog

_RETRIES = 2  # After errors that differ. One may be a judge's service that is away.


@dataclass
class _Lane:
    """One evaluator's work for one trial. It scores one checkpoint at a time."""

    trial_key: str
    evaluator: str
    waiting: deque[Checkpoint] = field(default_factory=deque)
    scoring: Checkpoint | None = None
    task: Any = None  # What ``Tasks.submit`` gave for the checkpoint that it is ``scoring``.
    watch: Watch | None = None  # Of that task.
    failures: list[Failed] = field(default_factory=list)  # Of the earlier tasks for that checkpoint.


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
        self._watchdog: Watchdog | None = None
        self._given_up: set[str] = set()  # The evaluators whose last evaluation stalled for good.

    def watch_with(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog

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
                lane.failures = []
                self._submit(lane, lane.waiting.popleft())
            lanes_by_task[lane.task] = lane
        for task in self._tasks.finished(list(lanes_by_task), timeout):
            lane = lanes_by_task.pop(task)
            scored = self._finish(lane)
            if scored:
                yield lane.trial_key, scored
        for lane in lanes_by_task.values():
            failure = self._look_at(lane)
            if failure:
                yield lane.trial_key, failure

    def cancel(self) -> None:
        for lane in self._lanes.values():
            if lane.scoring is not None:
                self._tasks.cancel(lane.task)
        self._lanes.clear()

    def _submit(self, lane: _Lane, checkpoint: Checkpoint) -> None:
        stamp = None
        if self._watchdog:
            lane.watch = self._watchdog.begin()
            stamp = lane.watch.stamp
        lane.task = self._tasks.submit(lane.evaluator, lane.trial_key, checkpoint, stamp)
        lane.scoring = checkpoint

    def _look_at(self, lane: _Lane) -> Scored | None:
        """Kill the lane's task if it has stalled. Return the failure if that is final."""
        watchdog = self._watchdog
        watch = lane.watch
        if watchdog is None or watch is None:
            return None
        if not watchdog.evaluation_has_stalled(watch, lane.evaluator, stalls_at(lane.failures, 0)):
            return None
        assert watch.sign is not None and watch.stall is not None
        cancel = partial(self._tasks.cancel, lane.task)
        watchdog.processes.kill_evaluation(lane.trial_key, watch.stamp, watch.sign.node, cancel)
        return self._failed(lane, Failed(watch.stall, 0.0, kind=STALL, step=0, silent=watch.silent))

    def _skip_oldest(self, lane: _Lane) -> None:
        oldest = lane.waiting.popleft()
        self._engine.record(lane.trial_key, Scored(oldest.name, lane.evaluator, {}, "skipped: the backlog was full"))
        self._once.warn(
            lane.evaluator,
            f"The evaluator {lane.evaluator!r} is more than {self._backlogs[lane.evaluator]} checkpoints behind a "
            "trial, and skips the oldest. Leave it free resources, or raise its max_backlog.",
        )

    def _free(self, lane: _Lane) -> None:
        lane.scoring = None
        lane.task = None
        if not lane.waiting:
            del self._lanes[lane.trial_key, lane.evaluator]

    def _failed(self, lane: _Lane, failure: Failed) -> Scored | None:
        """Start the lane's task again, by the rules for a trial, or make an event of its final failure."""
        checkpoint = lane.scoring
        assert checkpoint is not None
        if self._watchdog and lane.watch:
            self._watchdog.forget(lane.watch)
        who = f"The evaluator {lane.evaluator!r} on {lane.trial_key}/{checkpoint.name}"
        # An evaluator that always hangs must not take the longest time for every checkpoint.
        is_hopeless = failure.kind == STALL and lane.evaluator in self._given_up
        if not is_hopeless and why_final(lane.failures, failure, _RETRIES) is None:
            logger.info(f"{who} is tried again after: {failure.error}")
            lane.failures.append(failure)
            self._submit(lane, checkpoint)
            return None
        if failure.kind == STALL:
            self._given_up.add(lane.evaluator)
        logger.warning(f"{who} failed: {failure.error}")
        self._free(lane)
        return Scored(checkpoint.name, lane.evaluator, {}, f"failed: {failure.error}")

    def _finish(self, lane: _Lane) -> Scored | None:
        """Make an event of the result of a task that has ended, unless it is tried again."""
        checkpoint = lane.scoring
        assert checkpoint is not None
        outcome = self._tasks.result(lane.task)
        if isinstance(outcome, str):
            return self._failed(lane, Failed(outcome, 0.0, step=0))
        if self._watchdog and lane.watch:
            self._watchdog.evaluated(lane.watch, lane.evaluator)
        self._given_up.discard(lane.evaluator)
        self._free(lane)
        began, metrics = outcome
        newest_step = step_of(self._engine[lane.trial_key].last_row or {})
        metrics["eval/queue_seconds"] = max(0.0, began - checkpoint.time)
        metrics["eval/staleness_steps"] = max(0, newest_step - checkpoint.step)
        return Scored(checkpoint.name, lane.evaluator, metrics)
