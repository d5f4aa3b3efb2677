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
from raytrack.engine import ports
from raytrack.engine.events import Committed, Event, Scored
from raytrack.engine.rows import BEFORE_TRAINING, Row, step_of
from raytrack.metrics.lookup import MISSING, find
from raytrack.policy.plan import ValidationPlan
from raytrack.tune.run import TuneRun, current_run

SAVE_AFTER = 3  # The step at which a checkpoint is asked for.
COMPARED = 3  # How many steps after it are compared.
# How long the first attempt goes on for, while a checkpoint or a metric is missing.
MOST_STEPS = 100
MOST_SECONDS = 180.0
_NEVER = 10**9


@dataclass
class Take:
    """One attempt."""

    began: float
    rows: list[Row] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    looked: bool | None = None  # Whether the loop asked for its checkpoint, where that is known.
    has_logged: bool = False  # A row came from a program's ``wandb.log``.
    has_session: bool = False  # A row came from ``session.report`` or a trainer.

    @property
    def is_overdue(self) -> bool:
        """Whether it has gone on for too long to wait any more for a checkpoint or a metric."""
        if len(self.rows) >= MOST_STEPS:
            return True
        return len(self.rows) > 2 * SAVE_AFTER and self.times[-1] - self.times[0] > MOST_SECONDS

    @property
    def last_heard(self) -> float:
        if self.times:
            return self.times[-1]
        return self.began


@dataclass
class Record:
    """What the rehearsal has seen. ``rehearse`` draws its problems and figures from it."""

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
    def first_rows(self) -> list[Row]:
        """The reports of the first attempt."""
        if not self.takes:
            return []
        return self.takes[0].rows

    @property
    def only_logs(self) -> bool:
        """Whether it is a program that reports by ``wandb.log`` alone, and so cannot be asked to save."""
        return bool(self.takes) and self.takes[0].has_logged and not self.takes[0].has_session

    def has_metric(self, name: str) -> bool:
        return any(find(name, row) is not MISSING for row in (*self.first_rows, *self.scores))

    @property
    def step_seconds(self) -> float | None:
        gaps = [later - earlier for take in self.takes for earlier, later in pairwise(take.times)]
        if not gaps:
            return None
        return median(gaps)


class Director(FIFOScheduler):
    supports_buffered_results = False

    def __init__(self, metrics: list[str], plan: ValidationPlan | None) -> None:
        super().__init__()
        self.record = Record()
        self._metrics = metrics
        self._plan = None
        if plan:
            self._plan = replace(plan, at=(SAVE_AFTER, _NEVER), every=_NEVER)

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        run = current_run()
        run.driver.tune.end_search()
        run.driver.subscribe(self._heard)
        self.record.takes = [Take(time.time())]
        self.record.gpus = trial.placement_group_factory.required_resources.get("GPU", 0)
        if self._plan:
            trials.send_plan(trial, asdict(self._plan))

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Row) -> str:
        run = current_run()
        if run.result.get(BEFORE_TRAINING) is True:
            self.record.scores.append(dict(run.result))
            return str(self.CONTINUE)
        take = self.record.takes[-1]
        take.rows.append(dict(run.result))
        take.times.append(time.time())
        take.looked = take.looked or run.note.looked
        if run.note.looked is not None:
            take.has_session = True
        elif not run.note.may_save:
            take.has_logged = True
        if len(self.record.takes) == 1:
            return self._direct_first_take(run, trial, take)
        if len(take.rows) >= COMPARED:
            return self._next_take()
        return str(self.CONTINUE)

    def _direct_first_take(self, run: TuneRun, trial: Trial, take: Take) -> str:
        """Ask for a save, and go on after it until there are steps to compare and every metric has been seen."""
        tracked = run.driver.trials[trial.trial_id]
        steps = len(take.rows)
        if tracked.is_class:
            run.result["should_checkpoint"] = steps == SAVE_AFTER
        if run.note.name or run.result.get("should_checkpoint"):
            self.record.saves.append(steps)
        saved_at = next((step for step in self.record.saves if step >= SAVE_AFTER), None)
        if saved_at is None:
            if steps >= SAVE_AFTER - 1:
                run.driver.need_save(tracked)
            if take.is_overdue:
                return str(self.STOP)
            return str(self.CONTINUE)
        all_seen = all(self.record.has_metric(name) for name in self._metrics)
        if steps >= saved_at + COMPARED and (all_seen or take.is_overdue):
            return self._next_take()
        return str(self.CONTINUE)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Point each resume at the same checkpoint, as the loop may have saved again since."""
        for trial in tune_controller.get_trials():
            if trial.status != Trial.PAUSED:
                continue
            saved = self.record.checkpoint
            if saved:
                trials.manager_of(trial).resume_from(f"{trial.path}/{saved.name}", dict(saved.metrics))
            else:
                tune_controller.stop_trial(trial)
        return super().choose_trial_to_run(tune_controller)

    def _next_take(self) -> str:
        if len(self.record.takes) == 3:
            return str(self.STOP)
        self.record.takes.append(Take(time.time()))
        return str(self.PAUSE)

    def _heard(self, tracked: ports.Trial, event: Event, metrics: Row) -> None:
        if isinstance(event, Scored):
            self.record.scores.append(event.metrics)
        elif isinstance(event, Committed) and self.record.checkpoint is None:
            self._consider_checkpoint(tracked, event, step_of(metrics))

    def _consider_checkpoint(self, tracked: ports.Trial, event: Committed, step: int) -> None:
        """Choose the checkpoint to resume from, unless it was saved before one was asked for."""
        record = self.record
        first = record.takes[0]
        steps = [step_of(row) for row in first.rows]
        if step not in steps[SAVE_AFTER - 1 :]:
            return
        ledger = current_run().driver.ledger
        record.checkpoint = event
        record.save_seconds = time.time() - first.times[steps.index(step) - 1]
        if ledger:
            files = ledger[tracked].checkpoints[event.name].files or {}
            record.size = sum(files.values())


class Deadline(Callback):
    """Ends a rehearsal whose trial has made no report for this long, and notes what a scheduler does not hear of."""

    def __init__(self, record: Record, seconds: float) -> None:
        self._record = record
        self._seconds = seconds

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._record.placed = True
        self._record.scratch = trial.local_path

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        run = current_run()
        assert run.tracker is not None
        self._record.unwatched = run.tracker.notices.failure
        takes = self._record.takes
        if takes and time.time() - takes[-1].last_heard > self._seconds:
            self._record.stuck = True
            run.controller.kill_all()
            run.interruption.set()
