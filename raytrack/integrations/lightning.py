"""``fit`` for Lightning's ``Trainer``, of the package ``lightning`` or ``pytorch_lightning``."""

import os
import random
import time
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import numpy as np
import torch

from raytrack import session
from raytrack._log import logger
from raytrack.integrations._steps import DATA, Steps, from_all_ranks, in_ray, refuse_other_reporters, require
from raytrack.timing.timings import EVALUATE

__all__ = ["fit"]

_FILE = "checkpoint.ckpt"
_OURS = "raytrack"
_VALIDATE_NOW = {"val_check_batch": 1, "check_val_every_n_epoch": 1, "_val_check_time_interval": None}


def fit(trainer: Any, module: Any, *arguments: Any, save_every: float | str | None = None, **options: Any) -> None:
    """In place of ``trainer.fit(module, ...)``: it resumes, reports each optimizer step, and saves for the sweep.

    Outside Ray it only trains.

    Args:
        trainer: A ``Trainer`` of ``lightning`` or ``pytorch_lightning``.
        module: The ``LightningModule``.
        save_every: Seconds, or ``"auto"``, as for ``session.should_save``. It adds to the saves after validations.
        arguments: For ``Trainer.fit``, such as the data loaders.
        options: For ``Trainer.fit``. A ``ckpt_path`` is used until the trial has a checkpoint of its own.
    """
    homes = [kind.__module__ for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer")]
    if not homes or "lightning" not in homes[-1]:
        raise TypeError(f"trainer must be Lightning's Trainer, got a {type(trainer).__name__}")
    if not in_ray(save_every):
        trainer.fit(module, *arguments, **options)
        return
    package = homes[-1].removesuffix(".trainer.trainer")
    require(trainer.fit_loop, ["_data_fetcher", "on_iteration_done"], package.partition(".")[0], "2.6")
    refuse_other_reporters(trainer.callbacks)
    if (ranks := len(from_all_ranks(None))) != trainer.world_size:
        raise ValueError(
            f"the trial has {ranks} workers, and the trainer {trainer.world_size} processes. Under as_trainable, give "
            'it devices="auto", strategy=RayDDPStrategy() and plugins=[RayLightningEnvironment()].'
        )
    callbacks = import_module(f"{package}.callbacks")
    savers = [one for one in trainer.callbacks if isinstance(one, callbacks.ModelCheckpoint)]
    if savers and trainer.is_global_zero:
        logger.info("The sweep saves and keeps this trial's checkpoints, in place of ModelCheckpoint.")
    with ExitStack() as undo:
        download = undo.enter_context(ExitStack())
        # As a Checkpoint it comes last, after all that could change what it saves.
        reporting = type("Reporting", (_Reporting, callbacks.Checkpoint), {})(trainer, save_every, savers, download)
        undo.callback(setattr, trainer, "callbacks", trainer.callbacks)
        trainer.callbacks = [*(one for one in trainer.callbacks if one not in savers), reporting]
        if checkpoint := session.get_checkpoint():
            options["ckpt_path"] = os.path.join(download.enter_context(checkpoint.as_directory()), _FILE)
            options["weights_only"] = False  # The trial wrote it, with whatever hyperparameters it has.
        trainer.fit(module, *arguments, **options)


class _Reporting:
    """Saves after each validation, or each epoch if there are none, and at the periods of the ``savers``."""

    def __init__(self, trainer: Any, save_every: float | str | None, savers: list[Any], download: ExitStack) -> None:
        self._steps, self._download = Steps(save_every), download
        self._folder = self._steps.own_folder(trainer.default_root_dir)
        states = [vars(one) for one in savers]  # ModelCheckpoint shows only its period in epochs.
        self._every_steps = [one["_every_n_train_steps"] for one in states if one.get("_every_n_train_steps")]
        self._every_seconds = [one["_train_time_interval"] for one in states if one.get("_train_time_interval")]
        self._every_epochs = [one.every_n_epochs for one in savers if one.every_n_epochs] if savers else [1]
        self._at_epoch_end = any(one.get("_save_on_train_epoch_end") for one in states)
        self._saved_at = time.monotonic()
        self._saved_step: int | None = None
        self._last_step = 0
        self._save_owed = False
        self._seen: dict[str, Any] = {}
        self._usual_validation: dict[str, Any] = {}
        self._at_epoch_start: Any = None
        self._resumed: Any = None

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._save_owed:  # Ours, and so made by every rank.
            checkpoint[_OURS] = {
                "random": from_all_ranks((self._at_epoch_start, _random_state(module))),
                "metrics": self._seen,
                "stopped": trainer.should_stop,
            }

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if _OURS in checkpoint and session.get_checkpoint():
            self._resumed = checkpoint[_OURS]
            trainer.should_stop = self._resumed["stopped"]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._download.close()
        self._last_step = trainer.global_step
        if self._resumed is not None:
            ranks, self._seen = self._resumed["random"], self._resumed["metrics"]
            self._at_epoch_start, now = ranks[trainer.global_rank % len(ranks)]
            trainer.callback_metrics.update(self._seen)
            _wind_forward(trainer, module, self._at_epoch_start)
            _set_random_state(module, now)
        interval = (trainer.val_check_batch or np.inf) * (trainer.check_val_every_n_epoch or 1)
        period = interval // trainer.accumulate_grad_batches if trainer.enable_validation and interval < np.inf else 0
        self._steps.begin(trainer.estimated_stepping_batches, {EVALUATE: int(period)} if period else {})

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._at_epoch_start = _random_state(module)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self._resumed is not None:
            self._resumed = None
            trainer.fit_loop.on_iteration_done()  # Else Lightning skips this epoch's step of ReduceLROnPlateau.
        self._steps.report()
        self._steps.phase("train_step")

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        steps, step = self._steps, trainer.global_step
        self._note_logs(trainer)
        steps.phase(DATA)
        if step == self._last_step:
            return
        self._last_step = step
        steps.took(step)
        self._save_owed |= steps.should_save() or any(step % every == 0 for every in self._every_steps)
        if self._every_seconds:
            waited = time.monotonic() - self._saved_at
            self._save_owed |= from_all_ranks(waited >= min(self._every_seconds).total_seconds())[0]
        if trainer.enable_validation and steps.is_planned(has_own_period=True):
            self._usual_validation = {name: getattr(trainer, name) for name in _VALIDATE_NOW}
            vars(trainer).update(_VALIDATE_NOW)
        elif not trainer.is_last_batch:
            self._save(trainer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        vars(trainer).update(self._usual_validation)
        self._usual_validation = {}
        if not trainer.sanity_checking:
            self._steps.phase(EVALUATE)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.sanity_checking:
            return
        steps = self._steps
        self._note_logs(trainer)
        steps.phase(DATA)
        if steps.step is None:  # Gradients are being accumulated, so these are still the last step's weights.
            steps.step = trainer.global_step
            self._save_owed |= self._saved_step != steps.step and self._epoch_is_due(trainer)
        else:  # A checkpoint of this step is made again, so that a resume neither repeats the validation nor skips it.
            self._save_owed |= bool(steps.folder) or self._epoch_is_due(trainer)
        if not trainer.is_last_batch:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._note_logs(trainer)
        self._save_owed |= (self._at_epoch_end or not trainer.enable_validation) and self._epoch_is_due(trainer)
        self._save(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._saved_step != trainer.global_step:
            self._steps.step, self._save_owed = trainer.global_step, True
        self._save(trainer)
        self._steps.report(final=True)

    def _epoch_is_due(self, trainer: Any) -> bool:
        return any((trainer.current_epoch + 1) % every == 0 for every in self._every_epochs)

    def _note_logs(self, trainer: Any) -> None:
        """Lightning keeps each metric until it is logged again, which would give every step the last validation."""
        metrics = dict(trainer.callback_metrics)
        old = {name: _identity(value) for name, value in self._seen.items()}
        self._steps.metrics |= {name: value for name, value in metrics.items() if _identity(value) != old.get(name)}
        self._steps.metrics["epoch"], self._seen = trainer.current_epoch, metrics

    def _save(self, trainer: Any) -> None:
        steps = self._steps
        if self._save_owed and steps.step is not None:  # Else gradients are still being accumulated.
            steps.phase("save")
            steps.folder = self._folder
            trainer.save_checkpoint(os.path.join(self._folder, _FILE), weights_only=False)
            self._save_owed, self._saved_at, self._saved_step = False, time.monotonic(), steps.step
            steps.phase(DATA)


def _identity(value: Any) -> int:
    """Lightning hands out a new view of an old metric's tensor."""
    return int(value.data_ptr()) if isinstance(value, torch.Tensor) else id(value)


def _wind_forward(trainer: Any, module: Any, at_epoch_start: Any) -> None:
    """Put the data where the checkpoint left it. Lightning has no hook for this."""
    loop = trainer.fit_loop
    progress, fetcher = loop.epoch_loop.batch_progress, loop._data_fetcher
    loaders = fetcher.combined_loader.flattened
    if progress.is_last_batch:
        loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)  # That follows the save.
        # Left alone, it keeps an iterator from before the random state, and with max_steps adds a batch to the epoch.
        loop.epoch_progress.current.completed = loop.epoch_progress.current.processed
        loop.epoch_progress.total.completed = loop.epoch_progress.total.processed
        for one in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            one.on_iteration_done()
    if progress.is_last_batch or all(hasattr(one, "state_dict") for one in loaders):
        return
    _set_random_state(module, at_epoch_start)
    for sampler in (getattr(one, "sampler", None) for one in loaders):
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(trainer.current_epoch)
    if trainer.current_epoch:  # The first epoch's iterator is made before that epoch starts.
        iter(fetcher)
    fetched = fetcher.fetched
    for _ in range(progress.current.processed):
        next(fetcher)
    fetcher.fetched = fetched


def _random_state(module: Any) -> dict[str, Any]:
    """In types that ``torch.load`` takes with ``weights_only``, for those who load the checkpoint later."""
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    return state | ({"cuda": torch.cuda.get_rng_state(module.device)} if module.device.type == "cuda" else {})


def _set_random_state(module: Any, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"].cpu())
    if "cuda" in state and module.device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"].cpu(), module.device)
