"""The scheduler of a rehearsal. Its one trial saves and goes on, and is then resumed twice from that checkpoint."""

import time
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from statistics import median
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from raytrack._ray import trials
from raytrack.engine.events import Committed, Event, Scored
from raytrack.engine.rows import BEFORE_TRAINING, Row, step_of
from raytrack.metrics.lookup import MISSING, find
from raytrack.policy.plan import ValidationPlan
from raytrack.tune.run import current_run

SAVE_AFTER, COMPARED = 3, 3  # Steps.
MOST_STEPS, MOST_SECONDS = 100, 180.0  # That the first attempt goes on for, while a checkpoint or a metric is missing.
_NEVER = 10**9


@dataclass
class Take:
    """One attempt."""

    began: float
    rows: list[Row] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    looked: bool | None = None  # Whether the loop asked for its checkpoint, where that is known.


@dataclass
class Record:
    takes: list[Take] = field(default_factory=list)
    scores: list[Row] = field(default_factory=list)  # Those that came late.
    checkpoint: Committed | None = None  # The one that is resumed from.
    size: int = 0
    saves: list[int] = field(default_factory=list)  # The steps whose report had a checkpoint.
    save_seconds: float = 0.0  # From the report before that checkpoint's to its commit.
    gpus: float = 0.0
    stuck: bool = False
    placed: bool = False  # The trial has had its resources.
    unwatched: str | None = None  # Why a node could not be asked for a notice.
    scratch: str = ""  # The trial's folder among Ray's temporary files.

    @property
    def step_seconds(self) -> float | None:
        gaps = [later - earlier for take in self.takes for earlier, later in pairwise(take.times)]
        return median(gaps) if gaps else None


class Director(FIFOScheduler):
    _supports_buffered_results = False

    def __init__(self, metrics: list[str], plan: ValidationPlan | None) -> None:
        super().__init__()
        self.record, self._metrics = Record(), metrics
        self._plan = plan and replace(plan, at=(SAVE_AFTER, _NEVER), every=_NEVER)

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        run = current_run()
        run.driver.tune.end_search()
        run.driver.subscribe(self._heard)
        self.record.takes, self.record.gpus = (
            [Take(time.time())],
            trial.placement_group_factory.required_resources.get("GPU", 0),
        )
        if self._plan:
            trials.send_plan(trial, asdict(self._plan))

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Row) -> str:
        run, record, take = current_run(), self.record, self.record.takes[-1]
        own, first = run.driver.trials[trial.trial_id], len(record.takes) == 1
        if run.result.get(BEFORE_TRAINING) is True:
            record.scores.append(dict(run.result))
            return str(self.CONTINUE)
        take.rows.append(dict(run.result))
        take.times.append(time.time())
        take.looked = take.looked or run.note.looked
        if not first:
            return self._next_take() if len(take.rows) >= COMPARED else str(self.CONTINUE)
        if own.is_class:
            run.result["should_checkpoint"] = len(take.rows) == SAVE_AFTER
        if run.note.name or run.result.get("should_checkpoint"):
            record.saves.append(len(take.rows))
        saved_at = next((step for step in record.saves if step >= SAVE_AFTER), None)
        if saved_at is None and len(take.rows) >= SAVE_AFTER - 1:
            run.driver.need_save(own)
        late = len(take.rows) >= MOST_STEPS or (
            len(take.rows) > 2 * SAVE_AFTER and take.times[-1] - take.times[0] > MOST_SECONDS
        )
        if saved_at is None:
            return str(self.STOP if late else self.CONTINUE)
        seen = all(
            any(find(name, row) is not MISSING for row in (*take.rows, *record.scores)) for name in self._metrics
        )
        return self._next_take() if len(take.rows) >= saved_at + COMPARED and (seen or late) else str(self.CONTINUE)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """The loop may have saved again since, so each resume is pointed at the same checkpoint."""
        for trial in tune_controller.get_trials():
            if trial.status == Trial.PAUSED and (saved := self.record.checkpoint):
                trials.manager_of(trial).resume_from(f"{trial.path}/{saved.name}", dict(saved.metrics))
            elif trial.status == Trial.PAUSED:
                tune_controller.stop_trial(trial)
        return super().choose_trial_to_run(tune_controller)

    def _next_take(self) -> str:
        if len(self.record.takes) == 3:
            return str(self.STOP)
        self.record.takes.append(Take(time.time()))
        return str(self.PAUSE)

    def _heard(self, trial: Any, event: Event, metrics: Row) -> None:
        record, first = self.record, self.record.takes[0]
        steps = [step_of(row) for row in first.rows]
        if isinstance(event, Scored):
            record.scores.append(event.metrics)
        elif isinstance(event, Committed) and record.checkpoint is None and step_of(metrics) in steps[SAVE_AFTER - 1 :]:
            ledger = current_run().driver.ledger
            record.checkpoint, record.save_seconds = event, time.time() - first.times[steps.index(step_of(metrics)) - 1]
            record.size = sum((ledger[trial].checkpoints[event.name].files or {}).values()) if ledger else 0


class Deadline(Callback):
    """Ends a rehearsal whose trial has made no report for this long, and notes what a scheduler does not hear of."""

    def __init__(self, record: Record, seconds: float) -> None:
        self._record, self._seconds = record, seconds

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._record.placed, self._record.scratch = True, trial.local_path

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._record.unwatched = current_run().tracker.notices.failure
        if (takes := self._record.takes) and time.time() - [takes[-1].began, *takes[-1].times][-1] > self._seconds:
            self._record.stuck, run = True, current_run()
            run.controller.kill_all()
            run.interruption.set()
