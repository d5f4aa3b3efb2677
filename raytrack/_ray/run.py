"""raytrack's hold on one call of ``tune.run``."""

import inspect
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import ray
from ray.train._internal.session import _FutureTrainingResult
from ray.tune import ResumeConfig
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.logger import JsonLoggerCallback
from ray.tune.schedulers import PopulationBasedTraining, PopulationBasedTrainingReplay, TrialScheduler

from raytrack._log import Once, logger
from raytrack._ray import require, trials, wrappers
from raytrack._ray.channel import NOTE, Note
from raytrack._ray.wrappers import Result, SchedulerWrapper, SearchWrapper, StopperWrapper
from raytrack.engine.events import Decided, Event
from raytrack.engine.rows import step_of
from raytrack.metrics.watch import NameWatch
from raytrack.passk.outcomes import Outcomes, take_outcomes
from raytrack.policy.objective import Objective, Objectives
from raytrack.store.folder import Folder

_NEEDED = [
    "_actor_cache.num_cached_objects",
    "_actor_manager._live_actors_to_ray_actors_resources",
    "_actor_to_trial",
    "_cached_trial_decisions",
    "_callbacks._callbacks",
    "_checkpoint_manager._sync_every_n_trial_checkpoints",
    "_fail_fast",
    "_has_errored",
    "_live_trials",
    "_max_pending_trials",
    "_metric",
    "_paused_trials",
    "_pending_trials",
    "_resumed",
    "_reuse_actors",
    "_scheduler_alg",
    "_search_alg",
    "_session_str",
    "_stopper",
    "_storage.syncer",
    "_trial_checkpoint_config",
]


def current_run() -> "TuneRun | None":
    """The run that is calling us, made on first use; ``None`` if there is none.

    Ray hands callbacks neither the controller nor the arguments of ``tune.run``, so both come off the stack.
    """
    controller, frame = None, inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == TuneController.__module__:
            owner = frame.f_locals.get("self")
            controller = owner if isinstance(owner, TuneController) else controller
        elif frame.f_globals.get("__name__") == "ray.tune.tune" and frame.f_code.co_name == "run":
            break
        frame = frame.f_back
    if controller is None:
        return None
    require(controller, _NEEDED)
    wrapper = controller._scheduler_alg
    return wrapper.run if isinstance(wrapper, SchedulerWrapper) else TuneRun(controller, frame)


def require_run() -> "TuneRun":
    if (run := current_run()) is None:
        raise RuntimeError("raytrack's callbacks work only in the callbacks of tune.run or of a Tuner's RunConfig")
    return run


class _Restart(ResumeConfig):
    """The script that began the sweep runs again, so a setting that it leaves out is meant to be unset."""


def resume_when_fitted(tuner: Any) -> None:
    """Unlike ``Tuner.restore``, this resumes with the Tuner's own settings, and needs no ``tuner.pkl``."""
    tuner._local_tuner._tuner_kwargs["resume_config"] = _Restart(errored=ResumeConfig.ResumeType.RESUME)


def run_config_of(tuner: Any) -> Any:
    return tuner._local_tuner.get_run_config()


def callbacks_of(tuner: Any) -> list[Any]:
    """The list itself: ``Tuner.restore`` takes no callbacks."""
    run_config = run_config_of(tuner)
    run_config.callbacks = list(run_config.callbacks or [])
    return run_config.callbacks


class TuneRun:
    """Shared by raytrack's callbacks and scheduler, which tell each other of events through ``publish``."""

    def __init__(self, controller: TuneController, frame: FrameType | None) -> None:
        self.controller = controller
        self.arguments: dict[str, Any] = dict(frame.f_locals) if frame else {}
        self.resume_config: ResumeConfig | None = self.arguments.get("resume_config")
        self.settings_are_complete = isinstance(self.resume_config, _Restart)
        self.resources_per_trial = self.arguments.get("resources_per_trial")
        self.trials: dict[str, Trial] = {trial.trial_id: trial for trial in controller.get_trials()}
        self.result: Result = {}  # The one being processed, as it was reported.
        self.note: Note | None = None  # What came with it.
        self.outcomes: dict[str, Outcomes] = {}
        self.action: str | None = None  # What Tune is to do after it, unless a stopper has spoken.
        self.noticed: dict[str, str] = {}  # The trials that pause at their next save, and why.
        self.paused_on_notice: set[str] = set()
        self.winding_down = False
        self.saves_in_flight: Callable[[Trial], bool] = lambda trial: False
        self.before_halt: Callable[[], None] = lambda: None
        self.before_closing: Callable[[], object] = bool
        self.in_use: dict[tuple[str, str], str] = {}  # Checkpoints that a callback still needs, and why.
        self.stopping: set[str] = set()  # Running trials that end at their next report, whatever the scheduler says.
        self.stopped_by_scheduler: set[str] = set()
        self.parked: Callable[[], int] = int
        self.promotes = False  # The scheduler brings paused trials back.
        self.has_tasks: Callable[[], bool] = bool  # Evaluators need resources too.
        self.held_since: dict[str, float] = {}  # When each trial's attempt got its resources.
        self.after_step: Callable[[], object] = bool
        self.on_trial_add: Callable[[Trial], None] | None = None
        self.tracker: Any = None  # TrackingCallback's, if there is one.
        self._listeners: list[Callable[[Trial, Event, Result], None]] = []
        self._frame, self._thread = frame, threading.get_ident()
        self._unchecked: list[Trial] = []
        self._once = Once()

        outer = controller._scheduler_alg
        self.scheduler = getattr(outer, "_base_scheduler", outer)  # ResourceChangingScheduler wraps the real one.
        self.names = NameWatch()
        self.names.expect(self.arguments.get("metric"), "the sweep's metric", fatal=True)
        for owner in (outer, controller._search_alg):
            for name in wrappers.metrics_of(owner):
                self.names.expect(name, f"the metric of {type(wrappers.innermost(owner)).__name__}", fatal=True)
        self.search = controller._search_alg = SearchWrapper(controller._search_alg, self)
        controller._scheduler_alg = SchedulerWrapper(outer, self)
        self.wrap_stopper()

    def wrap_stopper(self) -> None:
        """Also needed after a resume, which replaces the stopper and the metric with the snapshot's."""
        self.controller._metric = None
        if not isinstance(stopper := self.controller._stopper, StopperWrapper):
            for part in wrappers.stoppers_in(stopper):
                for name in wrappers.metrics_of_stopper(part):
                    self.names.expect(name, f"the metric of {type(part).__name__}", fatal=True)
            self.controller._stopper = StopperWrapper(stopper, self._saw, self._after_step)

    def subscribe(self, listener: Callable[[Trial, Event, Result], None]) -> None:
        self._listeners.append(listener)

    def publish(self, trial: Trial, event: Event, metrics: Result) -> None:
        """``metrics`` are all of those of the step that the event is about."""
        for listener in self._listeners:
            listener(trial, event, metrics)

    def can_pause(self, trial: Trial) -> bool:
        """Whether a pause after the result being processed would lose nothing."""
        return trials.can_pause(
            trial, bool(self.result.get("should_checkpoint") or (self.note and self.note.in_flight))
        )

    def settle(self, trial: Trial, action: str) -> str:
        """The scheduler's ``action``, unless a notice makes it a pause, or the trial has been stopped."""
        action = TrialScheduler.STOP if trial.trial_id in self.stopping else action
        why = self.noticed.get(trial.trial_id)
        self.paused_on_notice.discard(trial.trial_id)
        if why and action == TrialScheduler.CONTINUE and self.can_pause(trial):
            action = TrialScheduler.PAUSE
            self.paused_on_notice.add(trial.trial_id)
            self.publish(trial, Decided("pause", "notice", why, t=step_of(self.result), time=time.time()), self.result)
        self.action = action
        return action

    def stop(self, trial: Trial, cause: str, reason: str) -> None:
        """End one trial, from outside its scheduler. If it is running, that waits for its next report."""
        if trial.is_finished() or trial.trial_id in self.stopping:
            return
        last = trial.run_metadata.last_result
        logger.info(f"Stopping trial {trial.trial_id}: {reason}.")
        self.stopping.add(trial.trial_id)
        self.publish(trial, Decided("stop", cause, reason, t=step_of(last), time=time.time()), last)

    def interrupt(self) -> None:
        self.arguments["experiment_interrupted_event"].set()

    @property
    def clones(self) -> bool:
        return isinstance(self.scheduler, PopulationBasedTraining | PopulationBasedTrainingReplay)

    def is_running(self) -> bool:
        """Ray calls no hook when ``tune.run`` is left by a second Ctrl-C, or by an error in a callback's setup."""
        frame = sys._current_frames().get(self._thread)
        while frame is not None and frame is not self._frame:
            frame = frame.f_back
        return frame is self._frame

    @property
    def folder(self) -> Folder:
        storage = self.controller._storage
        return Folder(storage.storage_filesystem, storage.experiment_fs_path)

    @property
    def session(self) -> str:
        """The name of this run in Ray's files."""
        return str(self.controller._session_str)

    @property
    def checkpoint_config(self) -> Any:
        return self.controller._trial_checkpoint_config

    @property
    def objectives(self) -> Objectives:
        config, own = self.checkpoint_config, getattr(self.scheduler, "objective", None)
        return Objectives(
            (config.checkpoint_score_attribute, config.checkpoint_score_order),
            (self.arguments.get("metric"), self.arguments.get("mode")),
            (own.metric, own.mode) if isinstance(own, Objective) else (None, None),
        )

    @property
    def interrupted(self) -> bool:
        event = self.arguments.get("experiment_interrupted_event")
        return event is not None and event.is_set()

    @property
    def reruns_finished(self) -> bool:
        return self.resume_config is not None and self.resume_config.finished != ResumeConfig.ResumeType.SKIP

    @property
    def restarts(self) -> bool:
        """Whether the resume replaces any trials with new ones."""
        config = self.resume_config
        return config is not None and ResumeConfig.ResumeType.RESTART in (
            config.finished,
            config.unfinished,
            config.errored,
        )

    @property
    def writes_result_json(self) -> bool:
        return any(isinstance(callback, JsonLoggerCallback) for callback in self.callbacks)

    @property
    def callbacks(self) -> list[Any]:
        return list(self.controller._callbacks._callbacks)

    @property
    def yet_to_make(self) -> int:
        """How many trials the searcher has yet to make."""
        return 0 if self.search.inner.is_finished() else max(0, self.search.total_samples - len(self.trials))

    def trial_added(self, trial: Trial) -> None:
        if self.trials.get(trial.trial_id) is not trial:
            self.trials[trial.trial_id] = trial
            if self.on_trial_add is not None:
                self.on_trial_add(trial)

    def finish_restored(self, trial: Trial) -> None:
        """End a trial that the snapshot has as unfinished. ``stop_trial`` would call callbacks not yet set up."""
        self.controller._scheduler_alg.on_trial_remove(self.controller, trial)
        self.search.restored.add(trial.trial_id)
        self.search.on_trial_complete(trial.trial_id)
        self.controller._schedule_trial_stop(trial)
        self.controller._live_trials.discard(trial)

    def pause_restored(self, trial: Trial) -> None:
        """A resume makes every paused trial pending."""
        self.controller._set_trial_status(trial, Trial.PAUSED)

    def requeue_halted(self, trial: Trial) -> bool:
        """Ray calls a trial terminated when the whole sweep stops. It goes on if the sweep would not stop now."""
        config = self.resume_config
        if config is None or config.unfinished != ResumeConfig.ResumeType.RESUME or self.halts:
            return False
        self.requeue_terminated(trial)
        return True

    def requeue_terminated(self, trial: Trial) -> None:
        self.controller._set_trial_status(trial, Trial.PENDING)
        self.controller._live_trials.add(trial)
        self.controller._cached_trial_decisions.pop(trial.trial_id, None)  # The stop, if it came during a save.

    @property
    def halts(self) -> bool:
        return self._fails_fast or bool(self.controller._stopper.inner.stop_all())

    @property
    def _fails_fast(self) -> bool:
        return bool(self.controller._fail_fast and self.controller._has_errored)

    def offered_for_cloning(self) -> set[str]:
        """The checkpoints that PBT has noted for other trials to clone, which it does not tell the manager."""
        paths = set()
        for trial, state in getattr(self.scheduler, "_trial_state", {}).items():
            checkpoint = getattr(state, "last_checkpoint", None)
            if isinstance(checkpoint, _FutureTrainingResult):
                # A save that is still running is for its trial's newest checkpoint, which stays anyway.
                saved = ray.wait([checkpoint.future], timeout=0)[0] and checkpoint.resolve()
                checkpoint = saved.checkpoint if saved else None
            if checkpoint is not None and not trial.is_finished():
                paths.add(checkpoint.path)
        return paths

    def _saw(self, trial_id: str, result: Result) -> None:
        self.result, self.note, self.action = result, result.pop(NOTE, None), None
        self.outcomes = take_outcomes(result)
        if self.outcomes and self.tracker is None:
            self._once.warn("outcomes", "keep_outcomes=True needs TrackingCallback, so these outcomes are not kept.")
        self.names.observe(result)
        if self.names.missing and self.trials[trial_id] not in self._unchecked:
            self._unchecked.append(self.trials[trial_id])

    def _after_step(self, stop_all: bool) -> bool:
        self._check_names()
        self.after_step()
        for trial in map(self.trials.__getitem__, self.stopping):
            if trial.status in (Trial.PENDING, Trial.PAUSED):
                self.controller.stop_trial(trial)
        if stop_all or self._fails_fast:
            self.before_halt()
        return stop_all

    def _check_names(self) -> None:
        ended = [trial for trial in self._unchecked if trial.status == Trial.TERMINATED]
        if ended and not self.names.more_may_come:
            self._unchecked = [trial for trial in self._unchecked if trial not in ended]
            self.names.trial_ended()
