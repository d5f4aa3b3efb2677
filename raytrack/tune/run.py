"""raytrack's hold on one call of ``tune.run``: it shows the driver Tune's trials, and passes Tune's results on."""

import sys
import threading
import time
from collections.abc import Collection
from functools import cached_property
from types import FrameType
from typing import Any

from ray.tune import ResumeConfig, Trainable
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from raytrack import _ray
from raytrack._log import Once
from raytrack._ray import search, trials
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
from raytrack.results.listed import RAY_STATES
from raytrack.scheduling.judge import Judge
from raytrack.store.requests import ADDED_ID
from raytrack.tune import wrappers

_STATUS = {state: status for status, state in RAY_STATES.items()}
_ACTIONS = {Order.CONTINUE: TrialScheduler.CONTINUE, Order.PAUSE: TrialScheduler.PAUSE, Order.STOP: TrialScheduler.STOP}


def current_run() -> "TuneRun":
    """The run that is calling us, made on first use."""
    controller, frame = find()
    if controller is None:
        raise RuntimeError("raytrack's callbacks and schedulers work only in tune.run or a Tuner")
    wrapper = controller.scheduler_alg
    return wrapper.run if isinstance(wrapper, wrappers.SchedulerWrapper) else TuneRun(controller, frame)


class Restart(ResumeConfig):
    """The script that began the sweep runs again, so a setting that it leaves out is meant to be unset."""


class RayTrial:
    """A trial as the driver sees it."""

    def __init__(self, trial: Trial, controller: Controller) -> None:
        self.ray, self.id, self._controller = trial, trial.trial_id, controller
        self.is_class = not trials.is_function(trial)
        self.request = trial.experiment_tag if ADDED_ID.fullmatch(trial.experiment_tag or "") else None

    @property
    def key(self) -> str:
        return trials.key_of(self.ray)

    @property
    def state(self) -> str:
        return RAY_STATES[self.ray.status]

    @property
    def last(self) -> Row:
        return self.ray.run_metadata.last_result

    @property
    def saving(self) -> bool:
        return self._controller.is_saving(self.ray)

    @property
    def saved(self) -> bool:
        return trials.is_saved(self.ray)

    def save(self) -> None:
        self._controller.save(self.ray)

    def carry_out(self, order: Order) -> None:
        self._controller.carry_out(self.ray, _ACTIONS[order])

    def has_workers(self) -> bool:
        return self._controller.has_workers(self.ray)

    def put_in(self, state: str) -> None:
        tune = self._controller.tune
        if state == "finished":  # ``stop_trial`` would call callbacks that are not yet set up.
            tune.scheduler_alg.on_trial_remove(tune, self.ray)
            tune.search_alg.restored.add(self.id)
            tune.search_alg.on_trial_complete(self.id)
        self._controller.set_status(self.ray, _STATUS[state])

    def number_saves(self, last_index: int) -> None:
        if trials.manager_of(self.ray).names_are_rays:
            trials.set_checkpoint_index(self.ray, last_index)


class TuneRun:
    """Shared by raytrack's callbacks and scheduler."""

    def __init__(self, tune: Any, frame: FrameType | None) -> None:
        self.arguments: dict[str, Any] = dict(frame.f_locals) if frame else {}
        _ray.warn_if_untested()
        for feature in ["its callbacks and schedulers", *["reuse_actors"] * bool(self.arguments.get("reuse_actors"))]:
            _ray.require(feature)
        self.controller = Controller(tune, bool(self.arguments.get("reuse_actors")))
        self.folder, self.driver = self.controller.folder, Driver(self.controller, time)
        self.resume_config: ResumeConfig | None = self.arguments.get("resume_config")
        self.trials: dict[str, Trial] = {}
        self.result: Row = {}  # The one being processed, as it was reported.
        self.note = Note()  # What came with it.
        self.outcomes: dict[str, Outcomes] = {}
        self.in_use: dict[tuple[str, str], str] = {}  # Checkpoints that a callback still needs, and why.
        self.tracker: Any = None  # TrackingCallback's, if there is one.
        self._frame, self._thread = frame, threading.get_ident()
        self._unchecked: list[Trial] = []
        self._going_on: list[ports.Trial] = []
        self._once, self._one_k = Once(), OneK()

        outer = tune.scheduler_alg
        self.scheduler = search.base_of(outer)
        self.judge = self.scheduler if isinstance(self.scheduler, Judge) else None
        self.names = NameWatch(self.judge.objective.metric, self.judge.metric_need) if self.judge else NameWatch()
        self.names.expect(self.arguments.get("metric"), "the sweep's metric", fatal=True)
        for owner in (outer, tune.search_alg):
            for name in wrappers.metrics_of(owner):
                self.names.expect(name, f"the metric of {type(wrappers.innermost(owner)).__name__}", fatal=True)
        self.search = wrappers.SearchWrapper(tune.search_alg, self)
        self.controller.interpose(wrappers.SchedulerWrapper(outer, self), self.search)
        self.wrap_stopper(self.controller.stopper)
        if self.judge:
            self.judge.join(self.driver)
            for what in ("metric", "time_attr"):
                self.names.expect(self.judge.describe()[what], f"the {what} of {type(self.judge).__name__}", fatal=True)
        for trial in tune.get_trials():
            self.trial_added(trial)

    def wrap_stopper(self, stopper: Any) -> None:
        """Also needed after a resume, which replaces the stopper with the snapshot's."""
        stopper = stopper.inner if isinstance(stopper, wrappers.StopperWrapper) else stopper
        for part in search.stoppers_in(stopper):
            for name in search.metrics_of_stopper(part):
                self.names.expect(name, f"the metric of {type(part).__name__}", fatal=True)
        self.controller.set_stopper(wrappers.StopperWrapper(stopper, self._saw, self._after_step))

    def trial_added(self, trial: Trial) -> None:
        if self.trials.get(trial.trial_id) is not trial:
            self.trials[trial.trial_id], self.driver.trials[trial.trial_id] = trial, RayTrial(trial, self.controller)
            (self.search.added if self.driver.trials[trial.trial_id].request else self.search.made)[trial.trial_id] = (
                trial
            )
            if self.tracker is not None:
                self.tracker.add(trial)

    def answer(self, trial_id: str, action: str) -> str:
        """What Tune is to do after the result being processed, where its scheduler says ``action``."""
        driver, trial = self.driver, self.driver.trials[trial_id]
        if action == TrialScheduler.STOP and trial_id not in driver.stops:
            stop = Decision("stop", "scheduler", f"stopped by {type(self.scheduler).__name__}")
            driver.decide(trial, stop, self.result)
        # Any other scheduler that says NOOP has dealt with the trial itself.
        verdicts = {TrialScheduler.PAUSE: Input.PAUSE, TrialScheduler.NOOP: Input.WAIT if self.judge else Input.REPORT}
        order = driver.answer(trial, verdicts.get(action), self.result)
        phase = driver.attempts[trial_id].phase
        # Ray's schedulers take a running trial for the one that is reporting, unless that trial is saving.
        if order is Order.HOLD and (phase is Phase.STOPPING or (phase is Phase.PAUSING and not self.judge)):
            self.controller.hold(self.trials[trial_id])
            return str(TrialScheduler.STOP if phase is Phase.STOPPING else TrialScheduler.PAUSE)
        held = order is Order.HOLD or (order is Order.CONTINUE and action == TrialScheduler.NOOP)
        return str(TrialScheduler.NOOP if held else _ACTIONS[order])

    def answer_criteria(self, trial: ports.Trial) -> None:
        """Tune has decided to stop the trial, without asking its scheduler."""
        if (order := self.driver.answer(trial, Input.STOP, self.result)) in (Order.HOLD, Order.CONTINUE):
            self.controller.hold(self.trials[trial.id])
            self._going_on += [trial] * (order is Order.CONTINUE)

    def observe(self, trial_id: str, metrics: Row, stored: bool = False) -> None:
        mistake = self.names.observe(metrics)
        if mistake and not stored:  # A user who resumes without mending the name knows better.
            self.driver.refuse(mistake)
        self._one_k.see(trial_id, metrics, self._ranked_by, stored)

    @cached_property
    def _ranked_by(self) -> Collection[str]:
        """A resume has applied its settings by the time that anything is observed."""
        return self.objectives.metrics or ["val/pass_k"]

    def is_running(self) -> bool:
        """Ray calls no hook when ``tune.run`` is left by a second Ctrl-C, or by an error in a callback's setup."""
        frame = sys._current_frames().get(self._thread)
        while frame is not None and frame is not self._frame:
            frame = frame.f_back
        return frame is self._frame

    @property
    def resumed(self) -> bool:
        return bool(self.controller.tune.resumed)

    @property
    def objectives(self) -> Objectives:
        config, own = self.controller.checkpoint_config, self.judge and self.judge.objective
        return Objectives(
            (config.checkpoint_score_attribute, config.checkpoint_score_order),
            (self.arguments.get("metric"), self.arguments.get("mode")),
            (own.metric, own.mode) if own else (None, None),
        )

    @property
    def interruption(self) -> threading.Event:
        """Tune ends the sweep at its next step once this is set, as by Ctrl-C."""
        return self.arguments["experiment_interrupted_event"]

    @property
    def halts(self) -> bool:
        return self.controller.fails_fast or bool(self.controller.stopper.inner.stop_all())

    def _saw(self, trial_id: str, result: Row) -> None:
        trial = self.trials[trial_id]
        self.result, self.note, self.outcomes = result, result.pop(NOTE, None) or Note(), take_outcomes(result)
        if self.outcomes and self.tracker is None:
            self._once.warn("outcomes", "keep_outcomes=True needs TrackingCallback, so these outcomes are not kept.")
        if self.resumed and self.judge and self.tracker is None:
            self._once.warn("untracked", "Without TrackingCallback, the scheduler starts afresh after a restore.")
        self.observe(trial_id, result)
        if self.names.missing and trial not in self._unchecked:
            self._unchecked.append(trial)
        # Ray cannot make a function save: it takes what was reported.
        own = self.driver.trials[trial_id]
        saves = own.is_class and trial.get_trainable_cls().save_checkpoint is not Trainable.save_checkpoint
        self.driver.heard(own, self.note, saves or (not own.is_class and bool(result.get("should_checkpoint"))))

    def _check_names(self) -> None:
        """Tell the watch of trials that have ended. The driver's step has taken their last late scores."""
        ended = [trial for trial in self._unchecked if trial.status == Trial.TERMINATED]
        if not ended or self.names.more_may_come:
            return
        self._unchecked = [trial for trial in self._unchecked if trial not in ended]
        causes = {self.driver.stops.get(trial.trial_id) for trial in ended}
        self.names.trial_ended(whole=bool(causes & {None, "max_t"}))

    def _after_step(self, stop_all: bool) -> bool:
        while self._going_on:
            if (trial := self._going_on.pop()).state == "running":
                trial.carry_out(Order.CONTINUE)
        self.driver.step()
        self._check_names()
        if self.tracker is not None and (stop_all or self.controller.fails_fast):
            self.driver.wait_for_saves(list(self.driver.attempts), self.tracker.grace_seconds)
        return stop_all
