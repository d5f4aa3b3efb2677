"""raytrack's hold on one call of ``tune.run``. Its callbacks, schedulers and searchers get it by ``current_run``.

Each result passes through in this order:

1. The stopper's wrapper calls ``_saw``, which takes the note out and tells the driver.
2. The scheduler's wrapper calls ``answer``, which turns the driver's order into one of Tune's actions. If a stopping
   criterion is met, Tune skips the scheduler, and ``Tracker`` calls ``answer_criteria`` instead.
3. Once in each of Tune's steps, the stopper's wrapper calls ``_after_step``, which runs the driver's step.

In this folder ``trial`` is Ray's ``Trial``, and ``tracked`` is the same trial as the driver sees it.
"""

import sys
import threading
import time
from collections.abc import Collection
from functools import cached_property
from types import FrameType
from typing import TYPE_CHECKING, Any

from ray.tune import ResumeConfig, Stopper, Trainable
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import SearchAlgorithm

from raytrack import _ray
from raytrack._log import Once
from raytrack._ray import search
from raytrack._ray.controller import Controller, find
from raytrack._ray.post import NOTE
from raytrack.engine import ports
from raytrack.engine.attempt import Input, Order, Phase
from raytrack.engine.driver import Driver
from raytrack.engine.mailbox import Note
from raytrack.engine.rows import Row
from raytrack.metrics.watch import NameWatch
from raytrack.passk.outcomes import Outcomes, take_outcomes
from raytrack.policy.objective import Objectives, OneK
from raytrack.policy.stop_rule import Decision
from raytrack.scheduling.judge import Judge
from raytrack.tune import wrappers
from raytrack.tune.ray_trial import ACTIONS, RayTrial

if TYPE_CHECKING:
    from raytrack.tune.tracker import Tracker


def current_run() -> "TuneRun":
    """Return the run that is calling us, and make it on first use."""
    controller, frame = find()
    if controller is None:
        raise RuntimeError("raytrack's callbacks and schedulers work only in tune.run or a Tuner")
    scheduler = controller.scheduler_alg
    if isinstance(scheduler, wrappers.SchedulerWrapper):
        return scheduler.run
    return TuneRun(controller, frame)


class Restart(ResumeConfig):
    """Marks a resume by ``fit_or_resume``.

    The script that began the sweep runs again, so a setting that it leaves out is meant to be unset.
    """


class TuneRun:
    """Shared by raytrack's callbacks and scheduler."""

    def __init__(self, tune: TuneController, frame: FrameType | None) -> None:
        self.arguments: dict[str, Any] = {}  # The arguments of ``tune.run``, and its other local variables.
        if frame:
            self.arguments = dict(frame.f_locals)
        reuses_actors = bool(self.arguments.get("reuse_actors"))
        _ray.warn_if_untested()
        _ray.require("its callbacks and schedulers")
        if reuses_actors:
            _ray.require("reuse_actors")

        self.controller = Controller(tune, reuses_actors)
        self.folder = self.controller.folder
        self.driver = Driver(self.controller, time)
        self.resume_config: ResumeConfig | None = self.arguments.get("resume_config")
        self.trials: dict[str, Trial] = {}  # By id.
        self.result: Row = {}  # The one being processed, as it was reported.
        self.note = Note()  # What came with it.
        self.outcomes: dict[str, Outcomes] = {}  # The outcomes that came with it.
        self.in_use: dict[tuple[str, str], str] = {}  # Checkpoints that a callback still needs, and why.
        self.tracker: Tracker | None = None  # TrackingCallback's, if there is one.
        self._frame = frame
        self._thread = threading.get_ident()
        self._unchecked: list[Trial] = []  # Trials that reported while an expected name was still missing.
        self._going_on: list[ports.Trial] = []  # Tune would stop them, but they go on after this step of Tune's.
        self._once = Once()
        self._one_k = OneK()

        users_scheduler = tune.scheduler_alg
        self.scheduler = search.base_of(users_scheduler)
        self.judge: Judge | None = None
        if isinstance(self.scheduler, Judge):
            self.judge = self.scheduler
        self.names = self._watch_names(users_scheduler, tune.search_alg)
        self.search = wrappers.SearchWrapper(tune.search_alg, self)
        self.controller.interpose(wrappers.SchedulerWrapper(users_scheduler, self), self.search)
        self.wrap_stopper(self.controller.stopper)
        if self.judge:
            self._join(self.judge)
        for trial in tune.get_trials():
            self.trial_added(trial)

    def _watch_names(self, scheduler: TrialScheduler, searcher: SearchAlgorithm) -> NameWatch:
        """Make the watch that notices when no report has a metric that the sweep goes by."""
        names = NameWatch()
        if self.judge:
            names = NameWatch(self.judge.objective.metric, self.judge.metric_need)
        names.expect(self.arguments.get("metric"), "the sweep's metric", fatal=True)
        for owner in (scheduler, searcher):
            for name in wrappers.metrics_of(owner):
                names.expect(name, f"the metric of {type(wrappers.innermost(owner)).__name__}", fatal=True)
        return names

    def _join(self, judge: Judge) -> None:
        judge.join(self.driver)
        for setting in ("metric", "time_attr"):
            self.names.expect(judge.describe()[setting], f"the {setting} of {type(judge).__name__}", fatal=True)

    def wrap_stopper(self, stopper: Stopper) -> None:
        """Hook this run in before the stopper. Call it again after a resume, which brings the snapshot's stopper."""
        if isinstance(stopper, wrappers.StopperWrapper):
            stopper = stopper.inner
        for part in search.stoppers_in(stopper):
            for name in search.metrics_of_stopper(part):
                self.names.expect(name, f"the metric of {type(part).__name__}", fatal=True)
        self.controller.set_stopper(wrappers.StopperWrapper(stopper, self._saw, self._after_step))

    def trial_added(self, trial: Trial) -> None:
        """Show a trial to the driver and the tracker, unless they know it."""
        if self.trials.get(trial.trial_id) is trial:
            return
        tracked = RayTrial(trial, self.controller)
        self.trials[trial.trial_id] = trial
        self.driver.trials[trial.trial_id] = tracked
        if tracked.request:
            self.search.added[trial.trial_id] = trial
        else:
            self.search.made[trial.trial_id] = trial
        if self.tracker is not None:
            self.tracker.add(trial)

    def answer(self, trial_id: str, action: str) -> str:
        """Return what Tune is to do after the result being processed, where its scheduler says ``action``."""
        tracked = self.driver.trials[trial_id]
        if action == TrialScheduler.STOP and trial_id not in self.driver.stops:
            stop = Decision("stop", "scheduler", f"stopped by {type(self.scheduler).__name__}")
            self.driver.decide(tracked, stop, self.result)
        order = self.driver.answer(tracked, self._verdict_of(action), self.result)
        phase = self.driver.attempts[trial_id].phase
        if order is Order.HOLD:
            return self._hold(trial_id, phase)
        if order is Order.CONTINUE and action == TrialScheduler.NOOP:
            return str(TrialScheduler.NOOP)
        return str(ACTIONS[order])

    def _verdict_of(self, action: str) -> Input | None:
        """Put a scheduler's action in the driver's words."""
        if action == TrialScheduler.PAUSE:
            return Input.PAUSE
        if action != TrialScheduler.NOOP:
            return None
        if self.judge:
            return Input.WAIT
        return Input.REPORT  # Any other scheduler that says NOOP has dealt with the trial itself.

    def _hold(self, trial_id: str, phase: Phase) -> str:
        """Return the action that keeps a trial where it is.

        Ray's schedulers take a running trial for the one that is reporting, unless that trial is saving. So a stop,
        or a pause by one of them, is given to Tune at once, and is kept back as if the trial were saving.
        """
        if phase is Phase.STOPPING:
            self.controller.hold(self.trials[trial_id])
            return str(TrialScheduler.STOP)
        if phase is Phase.PAUSING and not self.judge:
            self.controller.hold(self.trials[trial_id])
            return str(TrialScheduler.PAUSE)
        return str(TrialScheduler.NOOP)

    def answer_criteria(self, tracked: ports.Trial) -> None:
        """Tell the driver that Tune has decided to stop the trial, without asking its scheduler."""
        order = self.driver.answer(tracked, Input.STOP, self.result)
        if order in (Order.HOLD, Order.CONTINUE):
            self.controller.hold(self.trials[tracked.id])
        if order is Order.CONTINUE:
            self._going_on.append(tracked)

    def observe(self, trial_id: str, metrics: Row, stored: bool = False) -> None:
        """Check the names in a row, and its k. A ``stored`` row comes from the journal, on a resume."""
        mistake = self.names.observe(metrics)
        if mistake and not stored:  # A user who resumes without mending the name knows better.
            self.driver.refuse(mistake)
        self._one_k.see(trial_id, metrics, self._ranked_by, stored)

    @cached_property
    def _ranked_by(self) -> Collection[str]:
        """The metrics that rank the sweep. It is first read after a resume has applied its settings."""
        return self.objectives.metrics or ["val/pass_k"]

    def is_running(self) -> bool:
        """Whether ``tune.run`` is still on its thread's stack.

        Ray calls no hook when it is left by a second Ctrl-C, or by an error in a callback's setup.
        """
        frame = sys._current_frames().get(self._thread)
        while frame is not None and frame is not self._frame:
            frame = frame.f_back
        return frame is self._frame

    @property
    def resumed(self) -> bool:
        return bool(self.controller.tune.resumed)

    @property
    def objectives(self) -> Objectives:
        config = self.controller.checkpoint_config
        of_checkpoints = (config.checkpoint_score_attribute, config.checkpoint_score_order)
        of_sweep = (self.arguments.get("metric"), self.arguments.get("mode"))
        if not self.judge:
            return Objectives(of_checkpoints, of_sweep, (None, None))
        objective = self.judge.objective
        return Objectives(of_checkpoints, of_sweep, (objective.metric, objective.mode))

    @property
    def interruption(self) -> threading.Event:
        """Tune ends the sweep at its next step once this is set, as by Ctrl-C."""
        return self.arguments["experiment_interrupted_event"]

    @property
    def halts(self) -> bool:
        """Whether Tune would stop the whole sweep now."""
        return self.controller.fails_fast or bool(self.controller.stopper.inner.stop_all())

    def _saw(self, trial_id: str, result: Row) -> None:
        """Take raytrack's parts out of a result, before anything else sees it, and tell the driver of it."""
        trial = self.trials[trial_id]
        self.result = result
        self.note = result.pop(NOTE, None) or Note()
        self.outcomes = take_outcomes(result)
        if self.tracker is None:
            self._warn_of_no_tracker()
        self.observe(trial_id, result)
        if self.names.missing and trial not in self._unchecked:
            self._unchecked.append(trial)
        self.driver.heard(self.driver.trials[trial_id], self.note, self._can_save(trial, result))

    def _warn_of_no_tracker(self) -> None:
        if self.outcomes:
            self._once.warn("outcomes", "keep_outcomes=True needs TrackingCallback, so these outcomes are not kept.")
        if self.resumed and self.judge:
            self._once.warn("untracked", "Without TrackingCallback, the scheduler starts afresh after a restore.")

    def _can_save(self, trial: Trial, result: Row) -> bool:
        """Whether Ray can get a checkpoint of this result. It cannot make a function save, only take what came."""
        if self.driver.trials[trial.trial_id].is_class:
            return trial.get_trainable_cls().save_checkpoint is not Trainable.save_checkpoint
        return bool(result.get("should_checkpoint"))

    def _check_names(self) -> None:
        """Tell the watch of trials that have ended. The driver's step has taken their last late scores."""
        ended = [trial for trial in self._unchecked if trial.status == Trial.TERMINATED]
        if not ended or self.names.more_may_come:
            return
        self._unchecked = [trial for trial in self._unchecked if trial not in ended]
        causes = {self.driver.stops.get(trial.trial_id) for trial in ended}
        self.names.trial_ended(whole=bool(causes & {None, "max_t"}))

    def _after_step(self, stop_all: bool) -> bool:
        """Run the driver's step, as Tune asks its stopper whether to stop all. The answer is passed on unchanged."""
        while self._going_on:
            tracked = self._going_on.pop()
            if tracked.state == "running":
                tracked.carry_out(Order.CONTINUE)
        self.driver.step()
        self._check_names()
        if self.tracker is not None and (stop_all or self.controller.fails_fast):
            self.driver.wait_for_saves(list(self.driver.attempts), self.tracker.grace_seconds)
        return stop_all
