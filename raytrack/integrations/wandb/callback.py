"""``WandbCallback``: it follows a running sweep from the driver, and tells ``Runs`` what each trial's run gets."""

import math
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import wandb
from ray.tune import Callback
from ray.tune.experiment import Trial

from raytrack._log import logger
from raytrack._ray import trials as ray_trials
from raytrack.engine import ports
from raytrack.engine.events import Committed, Decided, Event, Scored
from raytrack.engine.rows import Row
from raytrack.integrations.wandb import client, sync
from raytrack.integrations.wandb.open_run import Subject
from raytrack.integrations.wandb.records import awaiting_upload, store_settings, stored_settings
from raytrack.integrations.wandb.rows import Shown, best_of, late_row, makes_row, results_in, summary
from raytrack.integrations.wandb.runs import Runs
from raytrack.integrations.wandb.uploads import Release, name_of
from raytrack.results.checkpoint import tracked
from raytrack.results.stored_trial import StoredTrial
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal
from raytrack.store.location import JOURNAL
from raytrack.tune.run import current_run

_SECONDS_ON_INTERRUPT = 8.0
_UPLOADING = "W&B has yet to copy it"


@dataclass(frozen=True)
class _Waiting:
    """A row that W&B has not been given, and the run's config at that row."""

    row: Row
    config: Row


@dataclass
class _Logged:
    """A trial with an open run. Its ``waiting`` rows go once the journal has them, so that the two never differ."""

    trial: Trial
    sent: int | None  # How many of the journal's rows W&B has been given. None without TrackingCallback.
    best: Row | None
    waiting: deque[_Waiting] = field(default_factory=deque)
    uploaded: set[str] = field(default_factory=set)
    ended: str | None = None  # "finished" or "failed".
    stop_reason: str | None = None


class WandbCallback(Callback):
    """Replaces Ray's ``WandbLoggerCallback``, and takes its arguments. A slow or failing W&B never stalls the sweep.

    A run has its trial's id, with a suffix if the project already has that id from another sweep. The run's summary has
    ``best/metric``, ``best/score``, ``best/step``, ``best/checkpoint``, ``best/checkpoint_step`` and ``stop_reason``. A
    name of over 128 characters is cut. Console capture, system metrics and code saving are off, as they would describe
    the driver; ``settings=`` turns them on.

    Rows that are sent later from the journal have no W&B media objects. Without ``TrackingCallback`` there is no
    journal, so rows that W&B has not taken are lost in a crash, or once 50,000 are waiting.

    Each offline run is copied to ``<trial>/wandb/``. Send those with ``wandb sync``, which keeps media, or with
    ``raytrack sync``. Using both gives each trial two runs, as does syncing a sweep that Ray's own logger has logged.

    Args:
        project: Or the ``WANDB_PROJECT`` variable.
        group: Or ``WANDB_GROUP_NAME``; the experiment's name by default.
        api_key_file: A file that holds the key.
        api_key: The key itself. Without either, it comes from ``WANDB_API_KEY`` or ``wandb login``.
        excludes: Metrics, groups of metrics, or config keys to leave out.
        log_config: Put the config in each row too.
        upload_checkpoints: Log each checkpoint as an artifact.
        save_checkpoints: Ray's old name for that.
        upload_timeout: The end of the sweep waits for W&B until it has made no progress for this many seconds.
        video_kwargs: For ``wandb.Video``, which a reported array of five dimensions becomes.
        image_kwargs: For ``wandb.Image``, which one of three or four dimensions becomes.
        kwargs: For ``wandb.init``.
    """

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        api_key_file: str | None = None,
        api_key: str | None = None,
        excludes: list[str] | None = None,
        log_config: bool = False,
        upload_checkpoints: bool = False,
        save_checkpoints: bool = False,
        upload_timeout: float = 60,
        video_kwargs: dict[str, Any] | None = None,
        image_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if api_key and api_key_file:
            raise ValueError("give api_key or api_key_file, not both")
        if "id" in kwargs or kwargs.get("reinit", "create_new") != "create_new":
            raise ValueError("each trial is a run of its own with the trial's id, so id and reinit cannot be set")
        unknown = kwargs.keys() - wandb.init.__annotations__.keys()
        if unknown:
            raise TypeError(f"{min(unknown)!r} is an argument of neither WandbCallback nor wandb.init")
        if isinstance(excludes, str):
            excludes = [excludes]
        # Ray pickles these with the sweep, so they keep their names.
        self._project = project
        self._group = group
        self._api_key = api_key
        self._api_key_file = api_key_file
        self._left_out = Shown.of(excludes or [], log_config).left_out
        self._uploads = upload_checkpoints or save_checkpoints
        self._timeout = upload_timeout
        self._media = (image_kwargs or {}, video_kwargs or {})
        self._kwargs = kwargs

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_tune", "_runs", "_open")}

    def setup(self, **info: Any) -> None:
        self._tune = current_run()
        options = self._init_options()
        self._shown = Shown(frozenset(self._left_out), options.pop("config", {}))
        self._runs = Runs(options, *self._media)
        self._open: dict[str, _Logged] = {}
        self._resumed = False
        self._has_receipts = False  # An earlier raytrack, and Ray's own logger, leave runs but no record of them.
        self._tune.driver.subscribe(self._heard)

    def _init_options(self) -> dict[str, Any]:
        """Return the arguments of ``wandb.init`` that all runs share."""
        options = {name: value for name, value in self._kwargs.items() if value is not None}
        options["project"] = self._project or os.environ.get("WANDB_PROJECT") or os.environ.get("WANDB_PROJECT_NAME")
        if not options["project"]:
            raise ValueError("WandbCallback needs a project: pass project=..., or set WANDB_PROJECT")
        options["group"] = self._group or os.environ.get("WANDB_GROUP_NAME") or self._tune.folder.name
        settings = options.get("settings") or {}
        if not isinstance(settings, dict):  # It is a ``wandb.Settings``.
            settings = {name: getattr(settings, name) for name in settings.model_fields_set}
        options["settings"] = {**client.SETTINGS, **settings}
        if self._api_key:
            options["settings"]["api_key"] = self._api_key
        elif self._api_key_file:
            options["settings"]["api_key"] = Path(self._api_key_file).expanduser().read_text("utf-8-sig").strip()
        return options

    def held_checkpoints(self, trial: Folder, names: list[str]) -> dict[str, str]:
        if not self._uploads:
            return {}
        return dict.fromkeys(awaiting_upload(trial, names), _UPLOADING)

    def release_checkpoints(self) -> None:
        self._resume()
        self._runs.wait(lambda: self._tune.in_use, lambda: self._timeout, self._longest_wait)

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._resume()

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        logged = self._logged(trial)
        if trial.checkpoint is None:  # It begins again, so its earlier rows no longer count.
            logged.best = None

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: Row, **info: Any) -> None:
        self._add_row(trial, result)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        if trial.checkpoint and self._tune.tracker is None:
            self._upload(trial, trial.checkpoint)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        driver = self._tune.driver
        while self._runs.stopped:
            driver.request_stop(driver.trials[self._runs.stopped.pop()], "Stop was pressed in W&B")
        for logged in list(self._open.values()):
            self._send_stored(logged)
            if logged.trial.is_finished():
                logged.ended = _ending_of(logged.trial)
                if not (logged.waiting or self._evaluating(logged.trial)):
                    self._end(logged)

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        try:
            self._resume()
            if self._tune.tracker is not None:
                self._tune.tracker.finish()  # It may bring late scores, and may come after us in the list.
        finally:
            for logged in list(self._open.values()):
                self._end(logged)
            self._runs.join(lambda: self._timeout, self._longest_wait)

    def _longest_wait(self) -> float:
        if self._tune.interruption.is_set():
            return _SECONDS_ON_INTERRUPT
        return math.inf

    def _resume(self) -> None:
        """Send what a crash or an outage kept from the runs of ended trials. It acts once, when all are set up."""
        if self._resumed:
            return
        self._resumed = True
        if self._tune.tracker is None:
            return
        is_online = self._runs.mode == "online"
        if not is_online:
            self._tune.in_use.clear()
        try:
            self._has_receipts = stored_settings(self._tune.folder) is not None
            store_settings(self._tune.folder, self._runs.options, self._shown, self._uploads)
            if is_online:
                self._send_ended_trials()
        except (OSError, ValueError) as error:
            logger.warning(f"W&B may lack rows of earlier runs, which `raytrack sync` can send: {error}")

    def _send_ended_trials(self) -> None:
        for trial in self._tune.trials.values():
            if trial.is_finished() and not self._evaluating(trial):
                sync.send(
                    self._runs,
                    StoredTrial(ray_trials.folder_of(trial)),
                    self._shown,
                    self._tune.objectives.choose(),
                    self._uploads,
                    hold=partial(self._hold, trial),
                    may_have_a_run=not self._has_receipts,
                )

    def _evaluating(self, trial: Trial) -> bool:
        ledger = self._tune.driver.ledger
        return ledger is not None and ledger.evaluations.busy_with(ray_trials.key_of(trial))

    def _unstored(self, trial: Trial) -> Sequence[Event]:
        """Return the trial's events that its journal does not have yet."""
        ledger = self._tune.driver.ledger
        if not ledger:
            return ()
        return ledger.engine.unstored(ray_trials.key_of(trial))

    def _heard(self, driven_trial: ports.Trial, event: Event, metrics: Row) -> None:
        """Take from the driver the events for which Tune has no hook."""
        trial = self._tune.trials[driven_trial.id]
        if isinstance(event, Scored) and event.metrics:
            self._add_row(trial, late_row(event, metrics))
        elif isinstance(event, Committed) and self._uploads:
            self._logged(trial)
            self._upload_kept(trial)
        elif isinstance(event, Decided) and event.action == "stop":
            self._logged(trial).stop_reason = event.reason

    def _logged(self, trial: Trial, pending: int = 0) -> _Logged:
        """Open the trial's run if need be. The last ``pending`` rows that the tracker has are about to be logged."""
        if trial.trial_id in self._open:
            return self._open[trial.trial_id]
        logged = self._recall(trial, pending)
        self._open[trial.trial_id] = logged
        folder = ray_trials.folder_of(trial)
        rows = partial(_rows, folder, self._shown)
        may_have_a_run = trial.has_reported_at_least_once and not self._has_receipts
        self._runs.open(Subject(trial.trial_id, str(trial), folder, rows, may_have_a_run), logged.sent or 0)
        self._runs.log(trial.trial_id, None, {}, self._shown.config_of(trial.config, {}))
        if self._tune.tracker is not None and self._runs.mode == "online":
            self._upload_kept(trial)
        return logged

    def _recall(self, trial: Trial, pending: int) -> _Logged:
        """Count the rows that the trial has from before its run is opened, and find the best of them."""
        if self._tune.tracker is None:
            return _Logged(trial, sent=None, best=None)
        if not (self._tune.resumed or trial.has_reported_at_least_once):
            return _Logged(trial, sent=0, best=None)
        try:
            stored = Journal(ray_trials.folder_of(trial) / JOURNAL).read().events
            earlier = list(results_in([*stored, *self._unstored(trial)]))
        except OSError as error:
            logger.warning(f"W&B cannot be told of the earlier steps of trial {trial.trial_id}: {error}")
            return _Logged(trial, sent=None, best=None)
        return _Logged(trial, sent=len(earlier) - pending, best=best_of(self._tune.objectives.choose(), earlier))

    def _add_row(self, trial: Trial, result: Row) -> None:
        logged = self._logged(trial, pending=1)
        logged.best = best_of(self._tune.objectives.choose(), [logged.best, result])
        logged.waiting.append(_Waiting(self._shown.columns(result), self._shown.config_of(trial.config, result)))

    def _send_stored(self, logged: _Logged, everything: bool = False) -> None:
        """Send the waiting rows that the journal has, or ``everything``."""
        unstored = 0
        if logged.waiting and logged.sent is not None and not everything:
            unstored = sum(map(makes_row, self._unstored(logged.trial)))
        while len(logged.waiting) > unstored:
            waiting = logged.waiting.popleft()
            self._runs.log(logged.trial.trial_id, logged.sent, waiting.row, waiting.config)
            if logged.sent is not None:
                logged.sent += 1

    def _upload_kept(self, trial: Trial) -> None:
        ledger = self._tune.driver.ledger
        if not ledger:
            return
        for checkpoint in ledger.engine[ray_trials.key_of(trial)].usable:
            self._upload(trial, tracked(ray_trials.folder_of(trial), trial.trial_id, checkpoint))

    def _upload(self, trial: Trial, checkpoint: Any) -> None:
        logged = self._logged(trial)
        if self._uploads and checkpoint.path not in logged.uploaded:
            logged.uploaded.add(checkpoint.path)
            self._runs.upload(trial.trial_id, checkpoint, self._hold(trial, name_of(checkpoint)))

    def _hold(self, trial: Trial, name: str) -> Release:
        """Keep a checkpoint from deletion until the returned function is called, on any thread."""
        place = (ray_trials.key_of(trial), name)
        self._tune.in_use[place] = _UPLOADING
        return partial(self._tune.in_use.pop, place, None)

    def _end(self, logged: _Logged) -> None:
        """Close the trial's run, with its summary."""
        trial = logged.trial
        self._send_stored(logged, everything=True)
        del self._open[trial.trial_id]
        kept = ray_trials.kept_checkpoints(trial, ray_trials.manager_of(trial))
        run_summary = summary(self._tune.objectives.choose(), logged.best, kept, self._why_ended(logged))
        self._runs.close(trial.trial_id, logged.sent, run_summary, failed=logged.ended == "failed")

    def _why_ended(self, logged: _Logged) -> str:
        if logged.stop_reason:
            return logged.stop_reason
        if logged.ended:
            return logged.ended
        if self._tune.interruption.is_set():
            return "interrupted"
        return "finished"


def _ending_of(trial: Trial) -> str:
    if trial.status == Trial.ERROR:
        return "failed"
    return "finished"


def _rows(trial: Folder, shown: Shown) -> list[Row]:
    return [shown.columns(result) for result in results_in(Journal(trial / JOURNAL).read().events)]
