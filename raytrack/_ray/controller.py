"""Tune's controller, with a name for each thing that raytrack reads of it or does to it."""

import inspect
import time
from collections.abc import Sequence
from types import FrameType
from typing import Any

import ray
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from raytrack.store.folder import Folder

_HELD = object()
_PING_SECONDS = 0.2


def find() -> tuple[TuneController | None, FrameType | None]:
    """Find Tune's controller and the frame of ``tune.run`` on the stack, as Ray hands callbacks neither."""
    controller = None
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == TuneController.__module__:
            owner = frame.f_locals.get("self")
            if isinstance(owner, TuneController):
                controller = owner
        elif frame.f_globals.get("__name__") == "ray.tune.tune" and frame.f_code.co_name == "run":
            break
        frame = frame.f_back
    return controller, frame


class Controller:
    """``tune`` is Ray's own object, for its public methods."""

    def __init__(self, tune: TuneController, reuses_actors: bool) -> None:
        self.tune = tune
        self.reuses_actors = reuses_actors
        self.storage = tune._storage
        self.folder = Folder(self.storage.storage_filesystem, self.storage.experiment_fs_path)
        self._pinged: dict[Trial, float] = {}
        self._without_workers: set[Trial] = set()

    @property
    def session(self) -> str:
        """The name of this run in Ray's files."""
        return str(self.tune.experiment_state_file_name.removeprefix("experiment_state-").removesuffix(".json"))

    @property
    def callbacks(self) -> list[Any]:
        return self.tune._callbacks._callbacks

    @property
    def stopper(self) -> Any:
        return self.tune._stopper

    @property
    def checkpoint_config(self) -> Any:
        return self.tune._trial_checkpoint_config

    @property
    def fails_fast(self) -> bool:
        return bool(self.tune._fail_fast and self.tune._has_errored)

    def interpose(self, scheduler: Any, search: Any) -> None:
        self.tune._scheduler_alg = scheduler
        self.tune._search_alg = search

    def set_stopper(self, stopper: Any) -> None:
        """Ray is shown no metric, as it would demand that of every report."""
        self.tune._stopper = stopper
        self.tune._metric = None

    def set_arguments(self, checkpoint_config: Any, fail_fast: Any, concurrent: int | None) -> None:
        """Put a resume's arguments in place of the snapshot's."""
        tune = self.tune
        tune._trial_checkpoint_config = checkpoint_config
        tune._reuse_actors = self.reuses_actors
        if isinstance(fail_fast, str):
            fail_fast = fail_fast.upper()
        tune._fail_fast = fail_fast
        tune._has_errored = any(trial.status == Trial.ERROR for trial in tune.get_trials())
        tune._max_pending_trials = max(concurrent or 0, tune._max_pending_trials)

    def set_checkpoint_config(self, config: Any) -> None:
        self.tune._trial_checkpoint_config = config

    def stop_forced_snapshots(self) -> None:
        """With ``num_to_keep``, Ray rewrites the snapshot every few checkpoints, lest it name a deleted one."""
        self.tune._checkpoint_manager._sync_every_n_trial_checkpoints = None

    def requeue(self, trials: list[Trial], resume_config: Any) -> None:
        """Resume, restart or leave each trial, as the user's ``resume`` says."""
        self.tune._requeue_restored_trials(trials, resume_config)
        self.tune._resumed = True

    def changed(self, trial: Trial) -> None:
        """Have the next snapshot store the trial afresh. Ray reuses its JSON until it is told otherwise."""
        trial.invalidate_json_state()
        trial.run_metadata.invalidate_cache()
        self.tune._mark_trial_to_checkpoint(trial)

    def set_status(self, trial: Trial, status: str) -> None:
        self.tune._set_trial_status(trial, status)
        live = self.tune.get_live_trials()
        if status == Trial.TERMINATED:
            live.discard(trial)
        else:
            live.add(trial)

    def save(self, trial: Trial) -> None:
        self.tune._schedule_trial_save(trial)

    def hold(self, trial: Trial) -> None:
        """Keep back Tune's decision on the result being processed, as Tune does while a trial is saving."""
        trial.temporary_state.saving_to = _HELD

    def is_saving(self, trial: Trial) -> bool:
        return trial.is_saving and trial.temporary_state.saving_to is not _HELD

    def forget_hold(self, trial: Trial) -> None:
        """Drop a decision that was kept back. It is in the snapshot too, and would follow a new attempt's save."""
        self._pinged.pop(trial, None)
        self._without_workers.discard(trial)
        if not self.is_saving(trial):
            trial.temporary_state.saving_to = None
            self.tune._cached_trial_decisions.pop(trial.trial_id, None)

    def carry_out(self, trial: Trial, action: str) -> None:
        """Act on a trial whose last result Tune has done nothing about, and which has saved since."""
        if action == TrialScheduler.STOP and trial.status == Trial.RUNNING:
            trial.temporary_state.saving_to = None  # An urgent stop does not wait for a save that hangs.
            trial.run_metadata.last_result["done"] = True
        self.forget_hold(trial)
        self.tune._execute_action(trial, action, after_save=True)

    def fail(self, trial: Trial, error: Exception) -> None:
        """Fail a running trial's attempt, as if its present call had raised. Tune then waits for its actor to end."""
        self.tune._trial_task_failure(trial, error)

    def actor_of(self, trial: Trial) -> Any:
        """Return the trial's actor, which may still be starting, or ``None``."""
        live = self.tune._actor_manager._live_actors_to_ray_actors_resources
        for tracked, owner in self.tune._actor_to_trial.items():
            if owner is trial and tracked in live:
                return live[tracked][0]
        return None

    def has_workers(self, trial: Trial) -> bool:
        """Whether the trial's actor had workers at its last answer. Each call may ask it again.

        Tune learns of a dead actor only through a task, and a held trial has no other.
        """

        def ping(trainable: Any) -> bool:
            return getattr(trainable, "has_workers", True)

        def answered(trial: Trial, has_workers: bool) -> None:
            self._pinged[trial] = time.monotonic()
            if not has_workers:
                self._without_workers.add(trial)

        answered_at = self._pinged.setdefault(trial, time.monotonic())
        if time.monotonic() - answered_at > _PING_SECONDS:
            self._pinged[trial] = float("inf")  # No other is sent until this one is answered.
            self.tune._schedule_trial_task(
                trial, "execute", (ping,), on_result=answered, on_error=self.tune._trial_task_failure
            )
        return trial not in self._without_workers

    def holders(self) -> dict[Trial, Any]:
        """The trials that hold their resources, each with its placement group. Some have yet to start."""
        live = self.tune._actor_manager._live_actors_to_ray_actors_resources
        trials = self.tune._actor_to_trial
        return {trials[actor]: resources.placement_group for actor, (_, resources) in live.items() if actor in trials}

    def look_past_starting(self) -> None:
        """With a searcher Ray allows one pending trial. Let those whose actors are starting not count."""
        self.tune.update_max_pending_trials()
        self.tune._max_pending_trials += sum(trial.status == Trial.PENDING for trial in self.holders())

    def kill_all(self) -> None:
        """Kill every trial's actor. Tune would give one that is in the middle of a step 15 s to end."""
        for actor, _ in self.tune._actor_manager._live_actors_to_ray_actors_resources.values():
            ray.kill(actor)

    # These, with ``reuses_actors``, are what the driver asks of Tune.

    @property
    def unmade(self) -> int:
        search = self.tune.search_alg
        if search.inner.is_finished():
            return 0
        return max(0, search.total_samples - len(search.made))

    @property
    def unplaced(self) -> bool:
        pending = {trial for trial in self.tune.get_live_trials() if trial.status == Trial.PENDING}
        return bool(pending) and not pending <= self.holders().keys()

    @property
    def has_idle(self) -> bool:
        return self.reuses_actors and bool(self.tune._actor_cache.num_cached_objects)

    def end_search(self) -> None:
        self.tune.search_alg.set_finished()

    def release(self, groups: Sequence[Any]) -> None:
        for group in groups:
            ray.util.remove_placement_group(group)
        if self.reuses_actors:
            self.tune._cleanup_cached_actors(force_all=True)
