"""One W&B run for each trial, from the driver."""

import os
import re
import time
from pathlib import Path
from typing import Any

import wandb
from ray.tune import Callback
from ray.tune.experiment import Trial

from raytrack._log import logger
from raytrack._ray import trials as ray_trials
from raytrack._ray.run import require_run
from raytrack.engine.events import Committed, Decided, Event, Scored
from raytrack.engine.history import rows_of
from raytrack.engine.rows import GLOBAL_STEP, Row, step_of
from raytrack.metrics.shape import flatten
from raytrack.policy.objective import rank
from raytrack.store.journal import Journal
from raytrack.store.location import JOURNAL
from raytrack.tune.wandb_runs import STEP, Runs

_TO_CONFIG = ("trial_id", "experiment_tag", "node_ip", "hostname", "pid")
_NEVER = ("done", "should_checkpoint", "date", "checkpoint_dir_name", "config/callbacks")
_SECONDS_ON_INTERRUPT = 8.0
# The driver's console, machine and code say nothing of a trial, and watching them is most of a run's cost.
_SETTINGS = {
    "console": "off",
    "silent": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "disable_git": True,
    "x_save_requirements": False,
}


class WandbCallback(Callback):
    """Replaces Ray's ``WandbLoggerCallback``, and takes its arguments. A slow or failing W&B never stalls the sweep.

    Args:
        project: Or the ``WANDB_PROJECT`` variable.
        group: Or ``WANDB_GROUP_NAME``; the experiment's name by default.
        excludes: Metrics, groups of metrics, or config keys to leave out.
        log_config: Put the config in each row too.
        upload_checkpoints: Log each checkpoint as an artifact. ``save_checkpoints`` is Ray's old name for it.
        upload_timeout: Seconds to wait for uploads when the sweep ends.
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
        if unknown := kwargs.keys() - wandb.init.__annotations__.keys():
            raise TypeError(f"{min(unknown)!r} is an argument of neither WandbCallback nor wandb.init")
        self._project, self._group = project, group
        self._api_key, self._api_key_file = api_key, api_key_file
        self._excludes = [excludes] if isinstance(excludes, str) else list(excludes or [])
        self._left_out = {
            *self._excludes,
            *(f"config/{name}" for name in self._excludes),
            *_NEVER,
            *_TO_CONFIG,
            *([] if log_config else ["config"]),
        }
        self._uploads = upload_checkpoints or save_checkpoints
        self._timeout = upload_timeout
        self._media = image_kwargs or {}, video_kwargs or {}
        self._kwargs = kwargs

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_tune", "_runs", "_open")}

    def setup(self, **info: Any) -> None:
        self._tune = require_run()
        options = dict(self._kwargs)
        options["project"] = self._project or os.environ.get("WANDB_PROJECT") or os.environ.get("WANDB_PROJECT_NAME")
        if not options["project"]:
            raise ValueError("WandbCallback needs a project: pass project=..., or set WANDB_PROJECT")
        options["group"] = self._group or os.environ.get("WANDB_GROUP_NAME") or self._tune.folder.name
        own = options.get("settings") or {}
        own = own if isinstance(own, dict) else {name: getattr(own, name) for name in own.model_fields_set}
        options["settings"] = {**_SETTINGS, "finish_timeout": self._timeout, "finish_timeout_raises": True, **own}
        if self._api_key or self._api_key_file:
            key = self._api_key or Path(self._api_key_file or "").expanduser().read_text("utf-8-sig").strip()
            options["settings"]["api_key"] = key
        self._config = options.pop("config", {})
        self._runs = Runs(options, *self._media)
        self._open: dict[str, Trial] = {}
        self._best: dict[str, tuple[float, int]] = {}
        self._ended: dict[str, str] = {}
        self._uploaded: dict[str, str] = {}
        self._stop_reasons: dict[str, str] = {}
        self._tune.subscribe(self._heard)

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._begin(trial)

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: Row, **info: Any) -> None:
        self._row(trial, result)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        if self._uploads and trial.checkpoint and self._uploaded.get(trial.trial_id) != trial.checkpoint.path:
            self._uploaded[trial.trial_id] = trial.checkpoint.path
            self._runs.upload(trial.trial_id, trial.checkpoint, re.sub(r"[^\w.-]", "_", f"checkpoint_{trial}"))

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        tracker = self._tune.tracker
        for trial in [trial for trial in self._open.values() if trial.is_finished()]:
            self._ended[trial.trial_id] = "failed" if trial.status == Trial.ERROR else "finished"
            if tracker is None or not tracker.evaluating(trial):
                self._end(trial)

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        try:
            if self._tune.tracker is not None:
                self._tune.tracker.finish()  # It may bring late scores, and may come after us in the list.
        finally:
            for trial in list(self._open.values()):
                self._end(trial)
            ended = time.monotonic()
            self._runs.join(lambda: ended + (_SECONDS_ON_INTERRUPT if self._tune.interrupted else self._timeout))

    def _heard(self, trial: Trial, event: Event, metrics: Row) -> None:
        if isinstance(event, Scored) and event.metrics:
            self._row(trial, {**event.metrics, STEP: step_of(metrics), GLOBAL_STEP: metrics.get(GLOBAL_STEP)})
        elif isinstance(event, Committed) and trial.trial_id in self._open:  # Ray hears of no background save.
            self.on_trial_save(0, [], trial)
        elif isinstance(event, Decided) and event.action == "stop":
            self._stop_reasons[trial.trial_id] = event.reason

    def _begin(self, trial: Trial) -> None:
        if trial.trial_id in self._open:
            return
        self._open[trial.trial_id] = trial
        folder, earlier = ray_trials.folder_of(trial), []
        if trial.has_reported_at_least_once and self._tune.tracker is not None:
            try:
                earlier = rows_of(Journal(folder / JOURNAL).read().events)
            except OSError as error:
                logger.warning(f"W&B's summary of trial {trial.trial_id} leaves out its earlier steps: {error}")
        for row in earlier:
            self._note_best(trial, row)
        init = {"id": trial.trial_id, "name": str(trial)}
        self._runs.open(trial.trial_id, folder, init, lambda: [self._columns(row) for row in earlier])
        self._runs.log(trial.trial_id, {}, self._config_of(trial, {}))

    def _row(self, trial: Trial, result: Row) -> None:
        self._begin(trial)
        self._note_best(trial, result)
        self._runs.log(trial.trial_id, self._columns(result), self._config_of(trial, result))

    def _columns(self, result: Row) -> Row:
        groups = tuple(f"{name}/" for name in self._left_out)
        flat = flatten({key: value for key, value in result.items() if key not in self._left_out})
        row = {k: v for k, v in flat.items() if v is not None and k not in self._left_out and not k.startswith(groups)}
        return row | {STEP: step_of(result)}

    def _config_of(self, trial: Trial, result: Row) -> Row:
        config = {**self._config, **trial.config, **{name: result[name] for name in _TO_CONFIG if name in result}}
        return self._without_excluded(config, "config/")

    def _without_excluded(self, config: Row, prefix: str) -> Row:
        return {
            str(key): self._without_excluded(value, f"{prefix}{key}/") if isinstance(value, dict) else value
            for key, value in config.items()
            if f"{prefix}{key}" not in self._left_out
        }

    def _note_best(self, trial: Trial, result: Row) -> None:
        objective = self._tune.objectives.choose()
        value, best = objective.score(result), self._best.get(trial.trial_id)
        if value is not None and (best is None or rank(value, objective.mode) >= rank(best[0], objective.mode)):
            self._best[trial.trial_id] = value, step_of(result)

    def _end(self, trial: Trial) -> None:
        del self._open[trial.trial_id]
        objective = self._tune.objectives.choose()
        state = self._ended.pop(trial.trial_id, "finished" if not self._tune.interrupted else "interrupted")
        summary: Row = {"stop_reason": self._stop_reasons.pop(trial.trial_id, state)}
        if best := self._best.pop(trial.trial_id, None):
            summary |= {"best/metric": objective.metric, "best/score": best[0], "best/step": best[1]}
        if kept := ray_trials.kept_checkpoints(trial, ray_trials.manager_of(trial)):
            path, metrics = max(kept, key=lambda pair: objective.rank(pair[1], step_of(pair[1])))
            summary |= {"best/checkpoint": path, "best/checkpoint_step": step_of(metrics)}
        self._runs.close(trial.trial_id, summary, failed=state == "failed")
