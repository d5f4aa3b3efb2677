"""``fit`` for Lightning's ``Trainer``, of the package ``lightning`` or ``pytorch_lightning``."""

import os
import time
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from raytrack import session
from raytrack._log import logger
from raytrack.integrations.common import resuming, trainer_settings
from raytrack.integrations.common.steps import (
    DATA,
    CutShort,
    Steps,
    active_wandb_run,
    from_all_ranks,
    in_ray,
    is_command,
    require,
    without_other_reporters,
)
from raytrack.integrations.common.wrapping import wrap
from raytrack.integrations.lightning import best_file, preparing
from raytrack.integrations.lightning.best_file import FILE
from raytrack.integrations.lightning.fit_loop import LoopPlace, randomness_of
from raytrack.state import hyperparameters
from raytrack.state.fingerprints import left_out
from raytrack.state.objects import parameters
from raytrack.timing.timings import EVALUATE

__all__ = ["fit"]

_OURS = "raytrack"
_VALIDATE_NOW = {"val_check_batch": 1, "check_val_every_n_epoch": 1, "_val_check_time_interval": None}


def fit(trainer: Any, module: Any, *arguments: Any, save_every: float | str | None = None, **options: Any) -> None:
    """In place of ``trainer.fit(module, ...)``: it resumes, reports each optimizer step, and saves for the sweep.

    Outside Ray it only trains, to the same weights.

    It takes the place of ``ModelCheckpoint``, and keeps its periods. Without one, it saves after each validation, or
    each epoch if there are none. A step whose score the sweep would keep is saved too. The file is ``checkpoint.ckpt``.
    Afterwards, ``ckpt_path="best"`` and ``best_model_path`` give the best of the trial's checkpoints that the sweep has
    kept.

    A validation between two optimizer steps belongs to the earlier one. What a callback changes after the last save, as
    ``StochasticWeightAveraging`` does, is in no checkpoint. To draw the rollouts that the scheduler asks for, call
    ``session.validation_rollouts(self.global_step, usual, every=1)`` in the module.

    A resume in the middle of an epoch is exact if the script sets its seed, so Lightning's warning about it can be
    ignored. Under ``as_trainable`` with several workers, give the trainer ``strategy=RayDDPStrategy()`` and
    ``plugins=[RayLightningEnvironment()]``.

    Args:
        trainer: A ``Trainer`` of ``lightning`` or ``pytorch_lightning``.
        module: The ``LightningModule``.
        save_every: Seconds, or ``"auto"``, as for ``session.should_save``. It adds to the saves after validations.
        arguments: For ``Trainer.fit``, such as the data loaders.
        options: For ``Trainer.fit``. A ``ckpt_path`` is used until the trial has a checkpoint of its own, with the
            config's learning rate and schedule.
    """
    homes = [kind.__module__ for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer")]
    if not homes or "lightning" not in homes[-1]:
        raise TypeError(f"trainer must be Lightning's Trainer, got a {type(trainer).__name__}")
    if not in_ray(save_every):
        with ExitStack() as undo:
            wrap(undo, trainer.fit_loop.epoch_loop.val_loop, "run", randomness_of(trainer).left_alone)
            trainer.fit(module, *arguments, **options)
        return
    package = homes[-1].removesuffix(".trainer.trainer")
    require(trainer.fit_loop, ["_data_fetcher", "on_iteration_done"], package.partition(".")[0], "2.6")
    preparing.start_processes(trainer)
    trainer.callbacks = without_other_reporters(trainer.callbacks)
    callbacks = import_module(f"{package}.callbacks")
    savers = [one for one in trainer.callbacks if isinstance(one, callbacks.ModelCheckpoint)]
    if savers and trainer.is_global_zero:
        logger.info("The sweep saves and keeps this trial's checkpoints, in place of ModelCheckpoint.")
    with ExitStack() as undo:
        download = undo.enter_context(ExitStack())
        # As a Checkpoint it comes last, after all that could change what it saves.
        reporting = type("Reporting", (_Reporting, callbacks.Checkpoint), {})(trainer, save_every, savers, download)
        reporting.attach(trainer, undo)
        undo.callback(setattr, trainer, "callbacks", trainer.callbacks)
        trainer.callbacks = [*(one for one in trainer.callbacks if one not in savers), reporting]
        if checkpoint := session.get_checkpoint():
            folder = download.enter_context(checkpoint.as_directory())
            if resuming.Saved.is_in(folder):
                reporting.saved = resuming.Saved(folder, trainer.global_rank, checkpoint.path)
            options["ckpt_path"] = os.path.join(folder, FILE)
            options["weights_only"] = False  # The trial wrote it, with whatever hyperparameters it has.
        elif options.get("ckpt_path"):
            options["ckpt_path"] = preparing.starting_file(options["ckpt_path"])
            reporting.starts_from_base = options["ckpt_path"] is not None
        try:
            trainer.fit(module, *arguments, **options)
        except import_module(f"{package}.utilities.exceptions").SIGTERMException as signalled:
            raise reporting.cut_short(trainer) from signalled  # Lightning's own would exit with 0.
    reporting.hand_back_best(trainer)


class _Reporting:
    """Saves after each validation, or each epoch if there are none, and at the periods of the ``savers``."""

    def __init__(self, trainer: Any, save_every: float | str | None, savers: list[Any], download: ExitStack) -> None:
        self._steps, self._download = Steps(save_every), download
        preparing.separate_folders(trainer, self._steps)
        self._savers = savers
        self._folder = self._steps.own_folder(trainer.default_root_dir)
        states = [vars(one) for one in savers]  # ModelCheckpoint shows only its period in epochs.
        self._every_steps = [one["_every_n_train_steps"] for one in states if one.get("_every_n_train_steps")]
        self._every_seconds = [one["_train_time_interval"] for one in states if one.get("_train_time_interval")]
        self._every_epochs = [one.every_n_epochs for one in savers if one.every_n_epochs] if savers else [1]
        self._at_epoch_end = any(one.get("_save_on_train_epoch_end") for one in states)
        self._saved_at = time.monotonic()
        self._saved_step: int | None = None
        self._last_step = 0
        self._save_owed = self._is_over = False
        self._seen: dict[str, Any] = {}
        self._usual_validation: dict[str, Any] = {}
        self._resumed: Any = None
        self.saved: resuming.Saved | None = None
        self.starts_from_base = False  # From a checkpoint that the script names.
        self._configured: resuming.Configured | None = None
        self._training_names: set[str] = set()

    def attach(self, trainer: Any, undo: ExitStack) -> None:
        self._place = LoopPlace(trainer, undo)
        wrap(undo, trainer.strategy, "setup", self._set_up)
        wrap(undo, trainer.fit_loop, "on_run_start", partial(self._start, trainer))
        # These follow the hooks of the callbacks and of the module, any of which may log the score.
        wrap(undo, trainer._logger_connector, "on_batch_end", partial(self._end_batch, trainer))
        wrap(undo, trainer.fit_loop.epoch_loop.val_loop, "_on_evaluation_end", partial(self._end_validation, trainer))
        undo.push(partial(self._close_loggers, trainer))

    def cut_short(self, trainer: Any) -> CutShort:
        """The open row is reported only if it was saved for this signal, when all ranks are known to be here."""
        if self._steps.is_cut_short and self._steps.folder:
            return self._steps.cut_short(trainer.global_step)
        return CutShort(trainer.global_step)

    def hand_back_best(self, trainer: Any) -> None:
        if self._savers and self._steps.storage:
            self._steps.wait_for_saves()
            best_file.hand_back(trainer, self._savers, self._steps.storage)

    def _close_loggers(self, trainer: Any, error: Any, *_: Any) -> None:
        """Lightning closes all but W&B's."""
        if any(kind.__name__ == "WandbLogger" for one in trainer.loggers for kind in type(one).__mro__):
            self._steps.finish_at_end(active_wandb_run(), returns=error is None)

    def _set_up(self, set_up: Any, trainer: Any) -> None:
        set_up(trainer)
        for optimizer in trainer.optimizers:
            hyperparameters.note(optimizer)
        if self.saved:
            self.saved.keep_precision(_owners(trainer))
        if self.starts_from_base:
            self._configured = resuming.Configured(config.scheduler for config in trainer.lr_scheduler_configs)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._save_owed:  # Ours.
            stopped = trainer.should_stop and not self._steps.was_signalled()
            checkpoint[_OURS] = {"metrics": self._seen, "stopped": stopped}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if _OURS in checkpoint and session.get_checkpoint():
            self._resumed = checkpoint[_OURS]
            trainer.should_stop = self._resumed["stopped"]
            if self.saved and self.saved.own["place"]["loaders"] is None:  # The epoch is taken from its start.
                checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)

    def _start(self, trainer: Any, start: Any) -> None:
        """It follows every ``on_train_start``, the module's too."""
        start()
        self._download.close()
        self._last_step = trainer.global_step
        if is_command():
            self._steps.check_settings(trainer_settings.of_lightning(trainer))
        if self._configured:
            self._configured.restore(trainer.optimizers)
        if names := _unsaved(trainer):
            self._steps.refuse(resuming.unsaved_problem(names, "Make them part of the module's state_dict."))
        if not trainer.enable_validation:
            self._steps.lacks_validation(("val",), "Give it validation data and a validation_step.")
        if self.saved:
            self.saved.check(_owners(trainer))
            self.saved.follow_config(_owners(trainer), [one.scheduler for one in trainer.lr_scheduler_configs])
        if self._resumed is not None:
            self._seen = self._resumed["metrics"]
            trainer.callback_metrics.update(self._seen)
            if self.saved:
                self._place.set(self.saved.own["place"], self.saved.world == trainer.world_size)
            elif ranks := self._resumed.get("random"):  # Version 0.1 kept only this.
                self._place.set({"random": ranks[trainer.global_rank % len(ranks)]}, same_workers=False)
        interval = (trainer.val_check_batch or np.inf) * (trainer.check_val_every_n_epoch or 1)
        period = interval // trainer.accumulate_grad_batches if trainer.enable_validation and interval < np.inf else 0
        self._steps.begin(trainer.estimated_stepping_batches, {EVALUATE: int(period)} if period else {})

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self._resumed is not None:
            self._resumed = None
            trainer.fit_loop.on_iteration_done()  # Else Lightning skips this epoch's step of ReduceLROnPlateau.
        self._steps.report()
        self._steps.phase("train_step")

    def _end_batch(self, trainer: Any, end_batch: Any) -> None:
        if trainer.training:
            self._after_training_batch(trainer)
        end_batch()

    def _after_training_batch(self, trainer: Any) -> None:
        steps, step = self._steps, trainer.global_step
        self._note_logs(trainer)
        self._training_names.update(steps.metrics)
        self._notice_signal(trainer)
        steps.phase(DATA)
        if step == self._last_step:
            return
        self._last_step = step
        steps.took(step)
        self._save_owed |= steps.should_save() or any(step % every == 0 for every in self._every_steps)
        self._save_owed |= step == trainer.max_steps or steps.is_last()
        if self._every_seconds:
            waited = time.monotonic() - self._saved_at
            self._save_owed |= from_all_ranks(waited >= min(self._every_seconds).total_seconds())[0]
        if trainer.enable_validation and (steps.is_planned(has_own_period=True) or self._needs_last_score(trainer)):
            self._usual_validation = {name: getattr(trainer, name) for name in _VALIDATE_NOW}
            vars(trainer).update(_VALIDATE_NOW)
        loop = trainer.fit_loop
        validates = loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
        self._decide(trainer, more_follows=validates or trainer.is_last_batch)
        if not (self._usual_validation or trainer.is_last_batch):
            self._save(trainer)

    def _needs_last_score(self, trainer: Any) -> bool:
        """Whether training ends here, and the sweep ranks by a metric that its steps do not log."""
        ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if not (ends_last_epoch or trainer.global_step == trainer.max_steps or trainer.should_stop):
            return False
        if trainer.should_stop and not trainer.fit_loop._can_stop_early:
            return False
        needs_score = any(metric not in self._training_names for metric in self._steps.ranking.metrics)
        return bool(from_all_ranks(needs_score)[0])

    def _notice_signal(self, trainer: Any) -> None:
        """Take over a stop that a signal has caused: the step is finished and saved, and the attempt then fails."""
        if not is_command() or not trainer.should_stop or self._is_over:
            return
        if any(from_all_ranks(self._steps.was_signalled())):
            trainer.should_stop = False
            self._steps.is_cut_short = True

    def _decide(self, trainer: Any, more_follows: bool = False) -> None:
        """Owe a save if the sweep would keep this step for its score, or if a signal is ending the attempt.

        That waits if ``more_follows`` in this step: a validation, which a resume would skip, or the epoch's end.
        """
        steps = self._steps
        self._notice_signal(trainer)
        earns_save = steps.earns_save(signalled=trainer.received_sigterm)
        if steps.is_cut_short:
            trainer._signal_connector.received_sigterm = not more_follows  # Every rank then leaves at one place.
        is_unsaved = steps.step is not None and self._saved_step != steps.step
        if is_unsaved and not more_follows and (earns_save or steps.is_cut_short):
            self._save_owed = True

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        vars(trainer).update(self._usual_validation)
        self._usual_validation = {}
        if not trainer.sanity_checking:
            self._steps.phase(EVALUATE)

    def _end_validation(self, trainer: Any, end_validation: Any) -> None:
        """Lightning forgets a validation's results as this ends, but not its ``callback_metrics``."""
        end_validation()
        if trainer.sanity_checking:
            return
        steps = self._steps
        steps.validated = True
        self._note_logs(trainer)
        steps.phase(DATA)
        if steps.step is None:  # Gradients are being accumulated, so these are still the last step's weights.
            steps.step = trainer.global_step
            self._save_owed |= self._saved_step != steps.step and self._epoch_is_due(trainer)
        else:  # A checkpoint of this step is made again, so that a resume neither repeats the validation nor skips it.
            self._save_owed |= bool(steps.folder) or self._epoch_is_due(trainer)
        self._decide(trainer, more_follows=trainer.is_last_batch)
        if not trainer.is_last_batch:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._note_logs(trainer)
        self._steps.has_logged_training = True
        self._decide(trainer)
        self._save_owed |= (self._at_epoch_end or not trainer.enable_validation) and self._epoch_is_due(trainer)
        # Lightning ends an epoch that is cut short. Only a save from before that lets a longer run take up the rest.
        self._save_owed &= not self._is_over
        self._save(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._notice_signal(trainer)
        if self._steps.is_cut_short and not self._is_over:
            raise self.cut_short(trainer)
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
        new = {name: value for name, value in metrics.items() if _identity(value) != old.get(name)}
        self._steps.log(new | {"epoch": trainer.current_epoch})
        self._seen = metrics

    def _save(self, trainer: Any) -> None:
        steps = self._steps
        if self._save_owed and steps.step is not None:  # Else gradients are still being accumulated.
            steps.phase("save")
            steps.folder = self._folder
            trainer.save_checkpoint(os.path.join(self._folder, FILE), weights_only=False)
            if any(kind.__name__ == "AsyncCheckpointIO" for kind in type(trainer.strategy.checkpoint_io).__mro__):
                trainer.strategy.checkpoint_io.teardown()  # Its one way to wait. It starts again at the next save.
            resuming.write(self._folder, trainer.global_rank, _owners(trainer), place=self._place.get())
            if steps.leads:
                best_file.record(self._folder, steps.step, steps.metrics, self._savers)
            self._save_owed, self._saved_at, self._saved_step = False, time.monotonic(), steps.step
            self._is_over = steps.step == trainer.max_steps or steps.is_last()
            trainer.should_stop |= steps.is_last()  # Not in the checkpoint, as max_t may be raised.
            steps.phase(DATA)


def _identity(value: Any) -> int:
    """Lightning hands out a new view of an old metric's tensor."""
    return int(value.data_ptr()) if isinstance(value, torch.Tensor) else id(value)


def _owners(trainer: Any) -> dict[str, Any]:
    """DeepSpeed keeps an optimizer's state in flat pieces of its own."""
    optimizers = [one for one in trainer.optimizers if not type(one).__module__.startswith("deepspeed")]
    return {"model": trainer.lightning_module, **{f"optimizers.{at}": one for at, one in enumerate(optimizers)}}


def _unsaved(trainer: Any) -> list[str]:
    """The trained parameters that a checkpoint would lack."""
    module, hooks = trainer.lightning_module, type(trainer.lightning_module)
    saves, loads = (
        not getattr(hooks, f"on_{one}_checkpoint").__module__.endswith(".core.hooks") for one in ("save", "load")
    )
    kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if (saves and loads) or "DeepSpeedStrategy" in kinds or not kinds & {"SingleDeviceStrategy", "DDPStrategy"}:
        return []  # They may be kept anywhere. The check after a load still holds.
    weights = trainer._checkpoint_connector.dump_checkpoint()["state_dict"] if saves else module.state_dict()
    stepped = {id(one) for optimizer in trainer.optimizers for one in parameters(optimizer)}
    names = [name for name in left_out(module, weights.values()) if id(module.get_parameter(name)) in stepped]
    return names + resuming.outside(module, trainer.optimizers)
