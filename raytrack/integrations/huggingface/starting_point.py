"""The checkpoint that a ``transformers.Trainer`` starts from, and what ``Reporting`` checks and mends after the load.

That is the trial's own latest checkpoint. Until the trial has one, it is the base that the script names, if any.
"""

import copy
import os
import warnings
from contextlib import ExitStack
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerState

from raytrack import session
from raytrack.integrations.common import resuming
from raytrack.integrations.common.classes import is_a
from raytrack.integrations.common.steps import Steps
from raytrack.integrations.common.wrapping import override
from raytrack.integrations.huggingface import model_files, set_aside, zero
from raytrack.state import hyperparameters


class StartingPoint:
    def __init__(self, trainer: Any, steps: Steps) -> None:
        self._trainer = trainer
        self._steps = steps
        self._download = ExitStack()
        self.folder: str | None = None  # None for a start from scratch.
        self._saved_state: TrainerState | None = None  # Of the trial's own checkpoint.
        self._saved: resuming.Saved | None = None  # Of the same. An older one lacks it.
        self._configured: resuming.Configured | None = None  # For a checkpoint that does not say what its config was.
        self._clipping: float | None = None  # The config's, under DeepSpeed.

    def choose(self, resume_from_checkpoint: object, undo: ExitStack) -> None:
        """Set ``folder``, and download the trial's checkpoint if there is one."""
        checkpoint = session.get_checkpoint()
        if checkpoint is None:
            self.folder = set_aside.starting_folder(resume_from_checkpoint)
            return
        args = self._trainer.args
        folder: str = self._download.enter_context(checkpoint.as_directory())
        self._saved_state = TrainerState.load_from_json(os.path.join(folder, "trainer_state.json"))
        if resuming.Saved.is_in(folder):
            self._saved = resuming.Saved(folder, args.process_index, checkpoint.path)
        override(undo, args, "eval_on_start", False)
        override(undo, args, "ignore_data_skip", False)
        override(undo, args, "restore_callback_states_from_checkpoint", True)
        self.folder = folder

    def release_download(self) -> None:
        self._download.close()

    def saved_place(self) -> dict[str, Any] | None:
        if self._saved is None:
            return None
        place: dict[str, Any] = self._saved.of_rank["place"]
        return place

    def create_scheduler(self, create: Any, *arguments: Any, **options: Any) -> Any:
        """Note the config's settings as the trainer makes its schedule: the last moment before the optimizer loads."""
        trainer = self._trainer
        if is_a(trainer.lr_scheduler, "DummyScheduler"):
            return _schedule_for_deepspeed(trainer, *arguments, **options)
        scheduler = create(*arguments, **options)
        hyperparameters.note(optimizer_of(trainer))
        if trainer.is_deepspeed_enabled:
            self._clipping = zero.clipping(trainer.optimizer)
        if self._saved:
            self._saved.keep_precision({"optimizer": optimizer_of(trainer)})
        if self._starts_from_base() or (self._saved and not self._saved.has_optimizer()):
            self._configured = resuming.Configured([schedule_of(trainer)])
        return scheduler

    def _starts_from_base(self) -> bool:
        return self.folder is not None and self._saved_state is None

    def finish_loading(self, state: Any) -> None:
        """Check the weights that the trainer has loaded, and put the config's settings back in force."""
        trainer = self._trainer
        if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):  # Those save and load in their own ways.
            self._refuse_unsaved_weights()
            if self.folder:
                model_files.load_renamed(trainer.model, self.folder)
        if self._saved:
            self._saved.check(owners_of(trainer))
            self._saved.follow_config(owners_of(trainer), [schedule_of(trainer)])
        if self._configured:
            self._configured.restore([optimizer_of(trainer)])
        if self._starts_from_base():
            self._start_from_base(state)
        if self.folder and trainer.is_deepspeed_enabled:
            zero.restore_clipping(trainer.optimizer, self._clipping)
            zero.follow_own_schedule(schedule_of(trainer))

    def has_stopped_early(self) -> bool:
        """Whether the trainer had chosen to stop when it saved the checkpoint."""
        state = self._saved_state
        if state is None:
            return False
        if state.global_step >= state.max_steps:  # The flag then says nothing more, and max_steps may have been raised.
            return False
        if self._saved and self._saved.of_rank.get("cut_short"):
            return False
        return bool(state.stateful_callbacks["TrainerControl"]["args"]["should_training_stop"])

    def follow_new_max_steps(self, state: Any) -> None:
        if self._saved_state and self._saved_state.max_steps != state.max_steps:
            self._follow_schedule()

    def _refuse_unsaved_weights(self) -> None:
        model = self._trainer.model
        names = model_files.unsaved(model) + resuming.outside(model, [optimizer_of(self._trainer)])
        if names:
            advice = "Make them part of the model's state_dict; with PEFT, name them in modules_to_save."
            self._steps.refuse(resuming.unsaved_problem(names, advice))

    def _start_from_base(self, state: Any) -> None:
        """Keep the base's weights, optimizer state and step, and take the rest from the config."""
        if state.global_step >= state.max_steps:
            self._steps.refuse(
                f"{self.folder} is at step {state.global_step} and training ends at step {state.max_steps}, so a "
                "trial would train nothing. Raise max_steps or num_train_epochs."
            )
        self._follow_schedule()
        state.compute_steps(self._trainer.args, state.max_steps)

    def _follow_schedule(self) -> None:
        """Set the rate that the config's schedule has at this step. The checkpoint has that of its own schedule."""
        schedule = schedule_of(self._trainer)
        if isinstance(schedule, LambdaLR):
            schedule.last_epoch -= 1
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That the optimizer has not stepped yet.
                schedule.step()


def optimizer_of(trainer: Any) -> Any:
    """Return the trainer's optimizer without its wrappers."""
    optimizer = trainer.optimizer
    while getattr(optimizer, "optimizer", None) is not None:
        optimizer = optimizer.optimizer
    return optimizer


def schedule_of(trainer: Any) -> Any:
    """Return the trainer's schedule, without the wrapper that it has if DeepSpeed steps it."""
    if isinstance(trainer.lr_scheduler, AcceleratedScheduler):
        return trainer.lr_scheduler.scheduler
    return trainer.lr_scheduler


def owners_of(trainer: Any) -> dict[str, Any]:
    """Return by name what a checkpoint has a fingerprint of."""
    owners = {"model": trainer.model, "optimizer": optimizer_of(trainer)}
    if trainer.is_deepspeed_enabled:
        owners["deepspeed"] = zero.shards(trainer.model_wrapped, owners["optimizer"])
    return owners


def _schedule_for_deepspeed(trainer: Any, *arguments: Any, **options: Any) -> Any:
    """Make the schedule for an optimizer that DeepSpeed's config names.

    transformers asks a copy of the trainer for it, one without a schedule. That call reaches the original's wrapper.
    """
    blank = copy.copy(trainer)
    blank.lr_scheduler = None
    return type(trainer).create_scheduler(blank, *arguments, **options)
