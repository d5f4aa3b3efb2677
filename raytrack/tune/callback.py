"""``TrackingCallback``, and the two calls that add it to a ``Tuner``. The callback's work is in ``tracker.py``."""

import re
import secrets
import time
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import ray
from ray.tune import Callback, ResultGrid, Tuner
from ray.tune.experiment import Trial

from raytrack import _ray
from raytrack._ray.post import KeyValuePost
from raytrack._ray.tuners import TunerParts
from raytrack.engine.driver import Driver
from raytrack.engine.watchdog import Watchdog
from raytrack.metrics.checks import whole_number
from raytrack.store import snapshots
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal
from raytrack.store.lease import Lease
from raytrack.store.location import JOURNAL, SWEEP, locate
from raytrack.store.probe import require_fit
from raytrack.store.silences import WatchFile
from raytrack.tune.evaluators import Evaluator, as_evaluators
from raytrack.tune.killing import Killer
from raytrack.tune.notices import Source, check_source
from raytrack.tune.run import Restart, TuneRun, current_run
from raytrack.tune.signals import note_users_handlers
from raytrack.tune.tracker import Tracker


class TrackingCallback(Callback):
    """Takes over Ray's checkpoint bookkeeping, so that trials restore after any crash.

    It reads the limit and the score from the sweep's own ``CheckpointConfig`` or ``tune.run`` arguments. It works for
    function and class trainables, and for one experiment a call.

    Of equal scores, a trial keeps its newest checkpoint. NaN and infinite scores rank last.
    Until some report has the score's name, nothing is deleted, as the name may be misspelt.

    Metric names are found by ``unflattened_lookup``, and a metric may be missing from most reports. Ray's own
    schedulers, plateau stoppers and searchers get only the reports that have it, so ASHA checks its ``max_t`` only at
    validations.

    The metric that ranks a sweep is the checkpoints' score attribute, else the sweep's ``metric``, else that of
    raytrack's scheduler. With ``mode="min"`` the lowest scores are kept, as a ``checkpoint_score_order`` of ``"max"``
    is only Ray's default. An order of ``"min"`` with ``mode="max"`` is an error.

    With ``tune.report`` or a class, raytrack cannot know which files a checkpoint should have. A checkpoint that lacks
    a file of the one before it is in doubt: it is kept, and displaces no whole one. It is resumed from only if it has
    some new file, or if the trial has saved that set of files before. A partial first checkpoint may go unnoticed.

    After a SIGTERM, a SIGUSR1 or Ctrl-C, trials save and pause. Then the driver exits with status 143 after a SIGTERM,
    and the sweep's call returns after the other two. A second signal does not wait. Signals are handled only when Tune
    runs on the main thread. Your own handler still runs if you install it after any ``ray.init`` of your own, and
    before you make the callback.

    For ``notices``, ``AWS_EC2_METADATA_SERVICE_ENDPOINT``, ``GCE_METADATA_HOST`` and
    ``AZURE_POD_IDENTITY_AUTHORITY_HOST`` name another metadata address.

    Args:
        keep_overall: Keep the best this many checkpoints of the whole sweep, and each unfinished trial's
            resume point. It replaces ``num_to_keep``.
        evaluators: Functions, or ``Evaluator`` objects, that score each checkpoint while training goes on.
        grace_seconds: After a SIGTERM, a SIGUSR1 or Ctrl-C, the driver lets trials save, and ends within this time.
            Saves in flight get as long when the sweep is halted.
        notices: Where each node that the sweep uses learns of its preemption: ``"aws"``, ``"gcp"``, ``"azure"``, or a
            function that is called on the node every second and gives the seconds left, or ``None``. Without it, none
            is asked.
        stall_seconds: An attempt or an evaluation that makes no progress for this long is killed and started again,
            whatever ``max_failures`` is. By default the time is learnt, and 0 turns that off. A class is not watched
            during its ``setup``.
    """

    _tracker: Tracker
    _grace_seconds = 30.0
    _notices: Source = None
    _killer: Killer
    _driver: Driver
    stall_seconds: float | None = None

    def __init__(
        self,
        keep_overall: int | None = None,
        evaluators: Iterable[Evaluator | Callable[..., Any]] = (),
        *,
        grace_seconds: float = 30,
        notices: Source = None,
        stall_seconds: float | None = None,
    ) -> None:
        if keep_overall is not None:
            keep_overall = whole_number("keep_overall", keep_overall)
        self._keep_overall = keep_overall
        if not isinstance(evaluators, Iterable):
            evaluators = [evaluators]
        self._evaluators = as_evaluators(evaluators)
        if not _is_seconds(grace_seconds):
            raise ValueError(f"grace_seconds must be a number of seconds, got {grace_seconds!r}")
        if stall_seconds is not None and not _is_seconds(stall_seconds):
            raise ValueError(
                f"stall_seconds must be a number of seconds, 0 for no limit, or None to learn it; got {stall_seconds!r}"
            )
        check_source(notices)
        self.stall_seconds = stall_seconds
        self._grace_seconds = grace_seconds
        self._notices = notices
        note_users_handlers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        note_users_handlers()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_tracker", "_killer", "_driver")}

    def options(self) -> tuple[int | None, list[Evaluator], float, Source]:
        return self._keep_overall, self._evaluators, self._grace_seconds, self._notices

    def setup(self, **info: Any) -> None:
        _ray.require("TrackingCallback")
        run = current_run()
        if run.tracker is not None:
            raise ValueError("a sweep takes one TrackingCallback, and this one has two")
        require_fit(run.folder)
        lease = Lease(run.folder, "the driver of a sweep", run.is_running).acquire()
        try:
            self._tracker = Tracker(run, lease, *self.options())
        except BaseException:
            lease.release()
            raise
        self._watch(run)

    def _watch(self, run: TuneRun) -> None:
        self._driver = run.driver
        self._killer = Killer(run)
        token = secrets.token_hex(4)
        watchdog = Watchdog(self.stall_seconds, token, KeyValuePost(), self._killer, WatchFile(run.folder), time)
        run.driver.watch_with(watchdog)

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._tracker.started(trial)

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: Any, **info: Any) -> None:
        self._tracker.reported(trial, result)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._tracker.saved(trial)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._tracker.completed(trial)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._tracker.failed(trial)

    on_trial_recover = on_trial_error

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._driver.kill_halted()
        self._tracker.step_ended()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        try:
            self._tracker.finish()
        finally:
            self._killer.close()


def _is_seconds(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0


def restore(path: str, trainable: Any, *, callback: TrackingCallback | None = None, **options: Any) -> Tuner:
    """``Tuner.restore`` for an experiment that was begun without ``TrackingCallback``, which is added.

    Checkpoints whose metrics Ray recorded come under the usual limit, and any other checkpoint folder is kept for good.
    After a crash, the trial resumes from a newer folder that Ray had not yet recorded, if that has as many files as the
    one before, of about their size. It does not work through Ray Client (``ray://``).

    Args:
        path: The experiment's folder or URI.
        trainable: The one that the experiment was begun with.
        callback: Replaces the ``TrackingCallback`` that the experiment has, if any.
        options: For ``Tuner.restore``.
    """
    if ray.util.client.ray.is_connected():
        raise RuntimeError(
            "raytrack.restore cannot add its callback through Ray Client (ray://). Run the script on the cluster, as "
            "with `ray job submit`. An experiment that was begun with the callback needs only Tuner.restore."
        )
    tuner = Tuner.restore(str(path), trainable, **options)
    callbacks = _callbacks_of(tuner)
    stored = tracking_callback_in(callbacks)
    others = [other for other in callbacks if other is not stored]
    callbacks[:] = [callback or stored or TrackingCallback(), *others]
    return tuner


def fit_or_resume(tuner: Tuner) -> ResultGrid:
    """``tuner.fit()`` for a job that may be restarted: it starts the sweep, or resumes the one of the same name.

    ``TrackingCallback`` is added if the tuner has none. A resume also runs the trials that had failed.

    With ``tune.run``, add the callback and pass ``resume="AUTO+ERRORED"`` for the same.

    A resume applies a changed checkpoint config, ``keep_overall``, metric, mode, ``max_failures``, ``fail_fast``,
    ``reuse_actors``, resources and ``stop`` dict. ``max_concurrent_trials`` applies to the trials that are yet to be
    made. A changed stopper or time budget starts afresh, and trials that it halted go on. A larger ``num_samples`` or
    grid adds trials, and a larger ``max_t`` or ``budget`` of raytrack's schedulers extends the sweep. Any other change,
    such as to a constant in the config, is an error.

    Reports without a checkpoint are stored every 5 seconds or 256 reports. A crash loses at most those, and the resume
    runs their steps again. It also rewrites ``result.json`` with each step once.

    Args:
        tuner: Its ``RunConfig`` needs a ``name``.
    """
    if ray.util.client.ray.is_connected():
        raise RuntimeError("raytrack.fit_or_resume does not work through Ray Client (ray://). Use `ray job submit`.")
    callbacks = _callbacks_of(tuner)
    parts = TunerParts(tuner)
    config = parts.run_config
    if re.search(r"_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d$", config.name):
        raise ValueError(
            f"a restarted job would not find {config.name!r}, which has the time in it. Give RunConfig a name."
        )
    if tracking_callback_in(callbacks) is None:
        callbacks.insert(0, TrackingCallback())
    folder = locate(config.storage_path, config.storage_filesystem) / config.name
    if _has_begun(folder):
        # Unlike ``Tuner.restore``, this resumes with the Tuner's own settings, and needs no ``tuner.pkl``.
        parts.run_arguments["resume_config"] = Restart(errored=Restart.ResumeType.RESUME)
    return tuner.fit()


def tracking_callback_in(callbacks: Iterable[Callback]) -> TrackingCallback | None:
    for callback in callbacks:
        if isinstance(callback, TrackingCallback):
            return callback
    return None


def _has_begun(folder: Folder) -> bool:
    """Whether there is a sweep to resume. Without Ray's snapshot, the journals may still have one."""
    if snapshots.sessions(folder):
        return True
    return bool(Journal(folder / SWEEP / JOURNAL).files() and snapshots.has_progress(folder))


def _callbacks_of(tuner: Tuner) -> list[Callback]:
    """Return the tuner's own list, to be changed in place: ``Tuner.restore`` takes no callbacks."""
    _ray.require("fit_or_resume")
    config = TunerParts(tuner).run_config
    config.callbacks = list(config.callbacks or [])
    return config.callbacks
