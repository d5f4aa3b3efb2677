"""The callback that runs a Lightning ``Trainer`` as a trial. ``fit`` mixes it with its package's ``Checkpoint``.

It decides at which steps the trainer validates and saves, and gives ``Steps`` each step's logs and checkpoint. A save
is first owed, and is made once nothing more of its step follows: after the batch, the validation or the epoch.
"""

import math
import os
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from raytrack import session
from raytrack.integrations.common import resuming, trainer_settings
from raytrack.integrations.common.classes import is_a
from raytrack.integrations.common.steps import DATA, CutShort, Steps
from raytrack.integrations.common.surroundings import active_wandb_run, from_all_ranks, from_rank_zero, is_command
from raytrack.integrations.common.wrapping import wrap
from raytrack.integrations.lightning import best_file, preparing
from raytrack.integrations.lightning.fit_loop import LoopPlace
from raytrack.integrations.lightning.save_periods import SavePeriods
from raytrack.integrations.lightning.starting_file import StartingFile, owners_of, unsaved_parameters
from raytrack.timing.timings import EVALUATE

_ENTRY = "raytrack"  # In Lightning's checkpoint.
_VALIDATE_NOW = {"val_check_batch": 1, "check_val_every_n_epoch": 1, "_val_check_time_interval": None}


class LightningReporting:
    """Saves after each validation, or each epoch if there are none, and at the periods of the ``savers``."""

    def __init__(self, trainer: Any, save_every: float | str | None, savers: list[Any]) -> None:
        self._steps = Steps(save_every)
        preparing.separate_folders(trainer, self._steps)
        self.start = StartingFile(trainer)
        self._savers = savers
        self._steps.remove_unreported_saves(trainer.default_root_dir)
        self._folder = self._steps.attempt_folder(trainer.default_root_dir)
        self._periods = SavePeriods(savers)
        self._last_step = 0
        self._saved_step: int | None = None
        self._save_owed = False
        self._is_over = False  # The last step has been saved.
        self._seen_metrics: dict[str, Any] = {}
        self._training_names: set[str] = set()
        self._usual_validation: dict[str, Any] = {}  # The trainer's settings, while ``_VALIDATE_NOW`` replaces them.
        self._resumed: dict[str, Any] | None = None  # The checkpoint's entry, until the first batch.

    def attach(self, trainer: Any, undo: ExitStack) -> None:
        undo.callback(self.start.release_download)
        self._place = LoopPlace(trainer, undo)
        wrap(undo, trainer.strategy, "setup", self.start.set_up)
        wrap(undo, trainer.fit_loop, "on_run_start", partial(self._begin_training, trainer))
        # These follow the hooks of the callbacks and of the module, any of which may log the score.
        wrap(undo, trainer._logger_connector, "on_batch_end", partial(self._end_batch, trainer))
        wrap(undo, trainer.fit_loop.epoch_loop.val_loop, "_on_evaluation_end", partial(self._end_validation, trainer))
        undo.push(partial(self._close_loggers, trainer))

    def cut_short(self, trainer: Any) -> CutShort:
        """Return the error that ends a signalled attempt.

        The open row is reported only if it was saved for this signal, when all ranks are known to be here.
        """
        if self._steps.is_cut_short and self._steps.folder:
            return self._steps.cut_short(trainer.global_step)
        return CutShort(trainer.global_step)

    def hand_back_best(self, trainer: Any) -> None:
        if self._savers and self._steps.storage:
            self._steps.wait_for_saves()
            best_file.hand_back(trainer, self._savers, self._steps.storage)

    def _close_loggers(self, trainer: Any, error_type: type[BaseException] | None, *_: Any) -> None:
        """Close W&B's logger. Lightning closes all the others."""
        if any(is_a(logger, "WandbLogger") for logger in trainer.loggers):
            self._steps.finish_wandb_run(active_wandb_run(), fit_returns=error_type is None)

    # The hooks and the wrapped methods, in the order in which Lightning calls them.

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if _ENTRY in checkpoint and session.get_checkpoint():
            self._resumed = checkpoint[_ENTRY]
            trainer.should_stop = checkpoint[_ENTRY]["stopped"]
            if self.start.takes_epoch_from_its_start():
                checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)

    def _begin_training(self, trainer: Any, on_run_start: Any) -> None:
        """Check the setup and finish a resume, after every ``on_train_start``, the module's too."""
        on_run_start()
        self.start.release_download()
        self._last_step = trainer.global_step
        if is_command():
            self._steps.check_settings(trainer_settings.of_lightning(trainer))
        self.start.restore_config_over_base()
        unsaved = unsaved_parameters(trainer)
        if unsaved:
            self._steps.refuse(resuming.unsaved_problem(unsaved, "Make them part of the module's state_dict."))
        if not trainer.enable_validation:
            self._steps.refuse_without_validation(("val",), "Give it validation data and a validation_step.")
        self.start.check_resume()
        if self._resumed is not None:
            self._seen_metrics = self._resumed["metrics"]
            trainer.callback_metrics.update(self._seen_metrics)
            self.start.restore_place(self._place, self._resumed)
        periods = _validation_period(trainer)
        self._steps.model = trainer.lightning_module
        self._steps.begin(trainer.estimated_stepping_batches, periods)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self._resumed is not None:
            self._resumed = None
            trainer.fit_loop.on_iteration_done()  # Else Lightning skips this epoch's step of ReduceLROnPlateau.
        self._steps.report()
        self._steps.phase("train_step")

    def _end_batch(self, trainer: Any, on_batch_end: Any) -> None:
        if trainer.training:
            self._after_training_batch(trainer)
        on_batch_end()

    def _after_training_batch(self, trainer: Any) -> None:
        self._note_logs(trainer)
        self._training_names.update(self._steps.metrics)
        self._notice_signal(trainer)
        self._steps.phase(DATA)
        if trainer.global_step != self._last_step:  # Else gradients are being accumulated.
            self._after_optimizer_step(trainer)

    def _after_optimizer_step(self, trainer: Any) -> None:
        steps = self._steps
        step = trainer.global_step
        self._last_step = step
        steps.open_row(step)
        if steps.should_save() or self._periods.step_is_due(step) or self._is_last_step(trainer, step):
            self._save_owed = True
        if self._periods.time_is_due():  # Asked apart from the others, as all ranks must take part.
            self._save_owed = True
        if trainer.enable_validation and (steps.is_planned(has_own_period=True) or self._needs_last_score(trainer)):
            self._usual_validation = {name: getattr(trainer, name) for name in _VALIDATE_NOW}
            vars(trainer).update(_VALIDATE_NOW)
        loop = trainer.fit_loop
        validates = loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
        self._owe_save_if_earned(trainer, more_follows=validates or trainer.is_last_batch)
        if not (self._usual_validation or trainer.is_last_batch):
            self._save_if_owed(trainer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        vars(trainer).update(self._usual_validation)
        self._usual_validation = {}
        if not trainer.sanity_checking:
            self._steps.phase(EVALUATE)

    def on_validation_batch_end(self, *arguments: Any, **options: Any) -> None:
        self._steps.sign()

    def _end_validation(self, trainer: Any, on_evaluation_end: Any) -> None:
        """Add a validation to the open row. Lightning forgets its results here, but not its ``callback_metrics``."""
        on_evaluation_end()
        if trainer.sanity_checking:
            return
        steps = self._steps
        steps.validated = True
        self._note_logs(trainer)
        steps.phase(DATA)
        epoch_is_due = self._periods.epoch_is_due(trainer.current_epoch)
        if steps.step is None:  # Gradients are being accumulated, so these are still the last step's weights.
            steps.step = trainer.global_step
            if epoch_is_due and self._saved_step != steps.step:
                self._save_owed = True
        elif epoch_is_due or steps.folder:
            # A checkpoint of this step is made again, so that a resume neither repeats the validation nor skips it.
            self._save_owed = True
        self._owe_save_if_earned(trainer, more_follows=trainer.is_last_batch)
        if not trainer.is_last_batch:
            self._save_if_owed(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._note_logs(trainer)
        self._steps.has_logged_training = True
        self._owe_save_if_earned(trainer)
        saves_epochs_here = self._periods.saves_at_epoch_end or not trainer.enable_validation
        if saves_epochs_here and self._periods.epoch_is_due(trainer.current_epoch):
            self._save_owed = True
        # Lightning ends an epoch that is cut short. Only a save from before that lets a longer run take up the rest.
        if self._is_over:
            self._save_owed = False
        self._save_if_owed(trainer)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._save_owed:  # Else the script is saving one of its own.
            stopped = trainer.should_stop and not self._steps.was_signalled()
            checkpoint[_ENTRY] = {"metrics": self._seen_metrics, "stopped": stopped}

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._notice_signal(trainer)
        if self._steps.is_cut_short and not self._is_over:
            raise self.cut_short(trainer)
        if self._saved_step != trainer.global_step:
            self._steps.step = trainer.global_step
            self._save_owed = True
        self._save_if_owed(trainer)
        self._steps.report(final=True)

    # What those share.

    def _is_last_step(self, trainer: Any, step: int) -> bool:
        return bool(step == trainer.max_steps or self._steps.is_last())

    def _needs_last_score(self, trainer: Any) -> bool:
        """Whether training ends here, and the sweep ranks by a metric that its steps do not log."""
        ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if not (ends_last_epoch or trainer.global_step == trainer.max_steps or trainer.should_stop):
            return False
        if trainer.should_stop and not trainer.fit_loop._can_stop_early:
            return False
        needs_score = any(metric not in self._training_names for metric in self._steps.ranking.metrics)
        return from_rank_zero(needs_score)

    def _notice_signal(self, trainer: Any) -> None:
        """Take over a stop that a signal has caused: the step is finished and saved, and the attempt then fails."""
        if not is_command() or not trainer.should_stop or self._is_over:
            return
        if any(from_all_ranks(self._steps.was_signalled())):
            trainer.should_stop = False
            self._steps.is_cut_short = True

    def _note_logs(self, trainer: Any) -> None:
        """Add the newly logged metrics to the open row.

        Lightning keeps each metric until it is logged again, which would give every step the last validation.
        """
        metrics = dict(trainer.callback_metrics)
        old = {name: _identity(value) for name, value in self._seen_metrics.items()}
        new = {name: value for name, value in metrics.items() if _identity(value) != old.get(name)}
        self._steps.log(new | {"epoch": trainer.current_epoch})
        self._seen_metrics = metrics

    def _owe_save_if_earned(self, trainer: Any, more_follows: bool = False) -> None:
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

    def _save_if_owed(self, trainer: Any) -> None:
        steps = self._steps
        if not self._save_owed or steps.step is None:  # No row is open while gradients are being accumulated.
            return
        steps.phase("save")
        steps.folder = self._folder
        trainer.save_checkpoint(os.path.join(self._folder, best_file.FILE), weights_only=False)
        if is_a(trainer.strategy.checkpoint_io, "AsyncCheckpointIO"):
            trainer.strategy.checkpoint_io.teardown()  # Its one way to wait. It starts again at the next save.
        resuming.write(self._folder, trainer.global_rank, owners_of(trainer), place=self._place.get())
        if steps.leads:
            best_file.record(self._folder, steps.step, steps.metrics, self._savers)
        self._save_owed = False
        self._saved_step = steps.step
        self._periods.note_save()
        self._is_over = self._is_last_step(trainer, steps.step)
        if steps.is_last():
            trainer.should_stop = True  # Not in the checkpoint, as max_t may be raised.
        steps.phase(DATA)


def _validation_period(trainer: Any) -> dict[str, int]:
    """Return the optimizer steps between two validations, as the timer takes them. It is empty if they are unknown."""
    batches = (trainer.val_check_batch or math.inf) * (trainer.check_val_every_n_epoch or 1)
    if not trainer.enable_validation or batches == math.inf:
        return {}
    steps = batches // trainer.accumulate_grad_batches
    if not steps:
        return {}
    return {EVALUATE: int(steps)}


def _identity(value: object) -> int:
    """Tell one logged value from another. Lightning hands out a new view of an old metric's tensor."""
    if isinstance(value, torch.Tensor):
        return int(value.data_ptr())
    return id(value)
