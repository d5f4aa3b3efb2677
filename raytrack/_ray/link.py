"""raytrack's hold on the running ``TuneController``."""

import inspect
from collections.abc import Callable
from typing import Any

import ray
from ray.train._internal.session import _FutureTrainingResult
from ray.tune import ResumeConfig
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.logger import JsonLoggerCallback

from raytrack._ray import require
from raytrack._ray.taps import Result, SchedulerTap, SearchTap, StopperTap, innermost, metrics_of
from raytrack.metrics.watch import NameWatch
from raytrack.store.folder import Folder

_NEEDED = [
    "_callbacks._callbacks",
    "_checkpoint_manager._sync_every_n_trial_checkpoints",
    "_live_trials",
    "_metric",
    "_resumed",
    "_scheduler_alg",
    "_search_alg",
    "_session_str",
    "_stopper",
    "_storage.syncer",
    "_trial_checkpoint_config",
]


def current_link() -> "Link | None":
    """The link to the controller that is calling us, made on first use; ``None`` if there is none.

    Ray hands callbacks neither the controller nor the arguments of ``tune.run``, so both come off the stack.
    """
    controller, frame = None, inspect.currentframe()
    arguments: dict[str, Any] = {}
    while frame is not None and not arguments:
        if frame.f_globals.get("__name__") == TuneController.__module__:
            owner = frame.f_locals.get("self")
            controller = owner if isinstance(owner, TuneController) else controller
        elif frame.f_globals.get("__name__") == "ray.tune.tune" and frame.f_code.co_name == "run":
            arguments = dict(frame.f_locals)
        frame = frame.f_back
    if controller is None:
        return None
    require(controller, _NEEDED)
    tap = controller._scheduler_alg
    return tap.link if isinstance(tap, SchedulerTap) else Link(controller, arguments)


def require_link() -> "Link":
    if (link := current_link()) is None:
        raise RuntimeError("raytrack's callbacks work only in the callbacks of tune.run or of a Tuner's RunConfig")
    return link


def callbacks_of(tuner: Any) -> list[Any]:
    """The list itself: ``Tuner.restore`` takes no callbacks."""
    run_config = tuner._local_tuner.get_run_config()
    run_config.callbacks = list(run_config.callbacks or [])
    return run_config.callbacks


class Link:
    """One for each sweep, shared by the callbacks and the scheduler."""

    def __init__(self, controller: TuneController, arguments: dict[str, Any]) -> None:
        self.controller = controller
        self.metric: str | None = arguments.get("metric")
        self.mode: str | None = arguments.get("mode")
        self.resume_config: ResumeConfig | None = arguments.get("resume_config")
        self.resources_per_trial = arguments.get("resources_per_trial")
        self.scheduler = controller._scheduler_alg
        self.trials: dict[str, Trial] = {trial.trial_id: trial for trial in controller.get_trials()}
        self.result: Result = {}  # The one being processed, as it was reported.
        self.stopped_by_scheduler: set[str] = set()
        self.stop_reasons: dict[str, str] = {}
        self.parked: Callable[[], int] = int
        self.on_trial_add: Callable[[Trial], None] | None = None
        self.on_late_score: list[Callable[[Trial, Result], None]] = []
        self.sweep: Any = None  # TrackingCallback's, if there is one.
        self._interrupted = arguments.get("experiment_interrupted_event")
        self._unchecked: list[Trial] = []

        self.names = NameWatch()
        self.names.expect(self.metric, "the sweep's metric", fatal=True)
        for owner in (self.scheduler, controller._search_alg):
            for name in metrics_of(owner):
                self.names.expect(name, f"the metric of {type(innermost(owner)).__name__}", fatal=True)
        self.search = controller._search_alg = SearchTap(controller._search_alg, self)
        controller._scheduler_alg = SchedulerTap(self.scheduler, self)
        self.tap_stopper()

    def tap_stopper(self) -> None:
        """Also needed after a resume, which replaces the stopper and the metric with the snapshot's."""
        self.controller._metric = None
        if not isinstance(self.controller._stopper, StopperTap):
            self.controller._stopper = StopperTap(self.controller._stopper, self._saw, self._check_names)

    @property
    def folder(self) -> Folder:
        storage = self.controller._storage
        return Folder(storage.storage_filesystem, storage.experiment_fs_path)

    @property
    def checkpoint_config(self) -> Any:
        return self.controller._trial_checkpoint_config

    @property
    def interrupted(self) -> bool:
        return self._interrupted is not None and self._interrupted.is_set()

    @property
    def reruns_finished(self) -> bool:
        return self.resume_config is not None and self.resume_config.finished != ResumeConfig.ResumeType.SKIP

    @property
    def callbacks(self) -> list[Any]:
        return list(self.controller._callbacks._callbacks)

    @property
    def writes_result_json(self) -> bool:
        return any(isinstance(callback, JsonLoggerCallback) for callback in self.callbacks)

    @property
    def unborn(self) -> int:
        """How many trials the searcher has yet to make."""
        return 0 if self.search.is_finished() else max(0, self.search.total_samples - len(self.trials))

    def trial_added(self, trial: Trial) -> None:
        if self.trials.get(trial.trial_id) is not trial:
            self.trials[trial.trial_id] = trial
            if self.on_trial_add is not None:
                self.on_trial_add(trial)

    def finish_restored(self, trial: Trial) -> None:
        """End a trial that the snapshot has as unfinished. ``stop_trial`` would call callbacks not yet set up."""
        self.scheduler.on_trial_remove(self.controller, trial)
        self.search.restored.add(trial.trial_id)
        self.search.on_trial_complete(trial.trial_id)
        self.controller._schedule_trial_stop(trial)
        self.controller._live_trials.discard(trial)

    def pause_restored(self, trial: Trial) -> None:
        """A resume makes every paused trial pending."""
        self.controller._set_trial_status(trial, Trial.PAUSED)

    def offered_for_cloning(self) -> set[str]:
        """The checkpoints that PBT has noted for other trials to clone, which it does not tell the manager."""
        scheduler = getattr(self.scheduler, "_base_scheduler", self.scheduler)
        paths = set()
        for trial, state in getattr(scheduler, "_trial_state", {}).items():
            checkpoint = getattr(state, "last_checkpoint", None)
            if isinstance(checkpoint, _FutureTrainingResult):
                # A save that is still running is for a checkpoint that is not ours to evict yet.
                saved = ray.wait([checkpoint.future], timeout=0)[0] and checkpoint.resolve()
                checkpoint = saved.checkpoint if saved else None
            if checkpoint is not None and not trial.is_finished():
                paths.add(checkpoint.path)
        return paths

    def _saw(self, trial_id: str, result: Result) -> None:
        self.result = result
        self.names.observe(result)
        if self.names.missing and self.trials[trial_id] not in self._unchecked:
            self._unchecked.append(self.trials[trial_id])

    def _check_names(self) -> None:
        ended = [trial for trial in self._unchecked if trial.status == Trial.TERMINATED]
        if ended and not self.names.more_may_come:
            self._unchecked = [trial for trial in self._unchecked if trial not in ended]
            self.names.trial_ended()
