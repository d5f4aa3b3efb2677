"""Run a ``transformers.Trainer`` as a trial, through its callbacks."""

import os
import warnings
from collections.abc import Sized
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput

from raytrack import session
from raytrack._log import Once
from raytrack.integrations import _resume, _weights
from raytrack.integrations._outputs import Outputs
from raytrack.integrations._place import HOOKS, Place, randomness_of
from raytrack.integrations._steps import DATA, Steps, active_wandb_run, refuse_other_reporters, require
from raytrack.integrations._unsaved import PERSISTENT_WORKERS
from raytrack.integrations._wrapping import wrap
from raytrack.state import hyperparameters
from raytrack.timing.timings import EVALUATE

_REFUSED = {
    "load_best_model_at_end": "the sweep holds the checkpoints, and raytrack.load(...).best(metric) finds the best",
    "push_to_hub": "every trial would push to one repository. Push the sweep's winner afterwards",
    "auto_find_batch_size": "it starts again from the first step, with weights that are trained already",
}
_INEXACT = {
    "save_only_model": "leaves the optimizer and the random state out of a checkpoint",
    "ignore_data_skip": "starts the data from its beginning",
}


def train_alone(trainer: Any, options: dict[str, Any]) -> Any:
    """Outside a sweep it validates as it does inside, so that a config trains to the same weights in both."""
    with ExitStack() as undo:
        wrap(undo, trainer, "evaluate", randomness_of(trainer).left_alone)
        return trainer.train(**options)


class _NothingLeft(Exception):
    """``Trainer`` would train on from the checkpoint of its last step."""


class Reporting(TrainerCallback):
    validation_names: tuple[str, ...] = ("eval_",)  # How the metrics of an evaluation begin.

    def __init__(self, trainer: Any, save_every: float | str | None) -> None:
        require(TrainerCallback, ["on_pre_optimizer_step"], "transformers", "5.27")
        require(trainer, [*HOOKS, "_evaluate", "_load_from_checkpoint"], "transformers", "5.27")
        refuse_other_reporters(trainer.callback_handler.callbacks)
        for name, why in _REFUSED.items():
            if getattr(trainer.args, name):
                raise ValueError(f"fit does not take {name}=True: {why}")
        if trainer.args.save_strategy == "best":
            raise ValueError(
                'fit does not take save_strategy="best", which overrules the saves that a pause or a preemption needs. '
                "Save at each evaluation, and let the sweep's CheckpointConfig keep the best."
            )
        self.trainer, self.steps, self.once = trainer, Steps(save_every), Once()
        self._download = ExitStack()
        self._save_owed = self._evaluation_owed = self._evaluation_added = False
        self._is_training = self._is_at_max_t = False
        self._outputs: Outputs | None = None
        self._folder: str | None = None  # That training starts from.
        self._saved: _resume.Saved | None = None
        self._saved_state: Any = None
        self._evaluated_at: int | None = None
        self._evaluations_left = 0
        self.warn_of_inexact(_INEXACT)
        if trainer.args.dataloader_persistent_workers:
            self.once.warn("persistent", PERSISTENT_WORKERS)

    def train(self, options: dict[str, Any]) -> Any:
        trainer, args = self.trainer, self.trainer.args
        if options.get("resume_from_checkpoint") is True:
            raise ValueError(
                "fit resumes by itself; leave out resume_from_checkpoint=True, or give a folder to start from"
            )
        data = trainer.eval_dataset
        if data is None or (isinstance(data, Sized) and not len(data)):
            self.steps.lacks_validation(self.validation_names, "Give the trainer an eval_dataset.")
        with ExitStack() as undo:
            undo.enter_context(self._download)
            for name in ("eval_on_start", "restore_callback_states_from_checkpoint", "output_dir"):
                undo.callback(setattr, args, name, getattr(args, name))
            if checkpoint := session.get_checkpoint():
                folder = self._download.enter_context(checkpoint.as_directory())
                options = {**options, "resume_from_checkpoint": folder}
                self._saved_state = TrainerState.load_from_json(os.path.join(folder, "trainer_state.json"))
                if _resume.Saved.is_in(folder):
                    self._saved = _resume.Saved(folder, args.process_index, checkpoint.path)
                args.eval_on_start, args.restore_callback_states_from_checkpoint = False, True
            self._folder, random = options.get("resume_from_checkpoint") or None, randomness_of(trainer)
            self.place = Place(trainer, random, self._saved.own["place"] if self._saved else None, undo)
            wrap(undo, trainer, "evaluate", random.left_alone)
            wrap(undo, trainer, "_evaluate", self._evaluate)
            wrap(undo, trainer, "_load_from_checkpoint", partial(_weights.load, trainer))
            wrap(undo, trainer, "create_scheduler", self._create_scheduler)
            trainer.add_callback(self)
            undo.callback(trainer.remove_callback, self)
            args.output_dir = self.steps.own_folder(args.output_dir)
            if args.process_index == 0 and self.steps.storage:
                self._outputs = Outputs(args.output_dir, self.steps.storage)
                undo.callback(self._outputs.close)
            undo.push(partial(self._close_loggers, active_wandb_run()))
            self.prepare(undo)
            try:
                return trainer.train(**options)
            except _NothingLeft:
                return TrainOutput(trainer.state.global_step, 0.0, {"train_loss": 0.0})

    def _close_loggers(self, users_run: Any, error: Any, *_: Any) -> None:
        """The trainer closes none when a pause or an error unwinds it, and W&B's never."""
        trainer = self.trainer
        if (run := active_wandb_run()) is not users_run:
            self.steps.finish_at_end(run, returns=error is None)
        for one in trainer.callback_handler.callbacks if self._is_training else ():
            homes = [(kind.__module__, kind.__name__) for kind in type(one).__mro__]
            if any(home.startswith("transformers.integrations") for home, _ in homes) and all(
                name != "WandbCallback" for _, name in homes
            ):
                one.on_train_end(trainer.args, trainer.state, trainer.control, model=trainer.model)

    def warn_of_inexact(self, options: dict[str, str]) -> None:
        for name, why in options.items():
            if getattr(self.trainer.args, name, False):
                self.once.warn(name, f"A resumed trial will differ from one that ran through, as {name} {why}.")

    def prepare(self, undo: ExitStack) -> None:
        """Change the trainer for the length of ``train``."""

    def resumes_exactly_from(self, step: int) -> bool:
        return True

    def before_evaluation(self, step: int) -> None:
        """The trainer is about to evaluate."""

    def before_report(self) -> None:
        """The row of ``steps`` is about to go."""

    def _evaluate(self, evaluate: Any, *arguments: Any, **options: Any) -> Any:
        """A schedule that goes by the evaluations must not count those that the sweep adds."""
        return evaluate(*arguments, **options | ({"skip_scheduler": True} if self._evaluation_added else {}))

    def _create_scheduler(self, create: Any, *arguments: Any, **options: Any) -> Any:
        """This is the last moment before the optimizer is loaded."""
        scheduler = create(*arguments, **options)
        hyperparameters.note(self._optimizer())
        return scheduler

    def _optimizer(self) -> Any:
        optimizer = self.trainer.optimizer
        while getattr(optimizer, "optimizer", None) is not None:
            optimizer = optimizer.optimizer
        return optimizer

    def _owners(self) -> dict[str, Any]:
        """DeepSpeed keeps the optimizer's state in flat pieces of its own."""
        is_saved = not (self.trainer.args.save_only_model or self.trainer.is_deepspeed_enabled)
        return {"model": self.trainer.model} | ({"optimizer": self._optimizer()} if is_saved else {})

    def _check_weights(self) -> None:
        trainer = self.trainer
        if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):  # Those save and load in their own ways.
            if names := _weights.unsaved(trainer.model) + _resume.outside(trainer.model, [self._optimizer()]):
                advice = "Make them part of the model's state_dict; with PEFT, name them in modules_to_save."
                raise _resume.unsaved_error(names, advice)
            if self._folder:
                _weights.load_renamed(trainer.model, str(self._folder))
        if self._saved:
            self._saved.check(self._owners())
            self._saved.follow_config(self._owners(), [trainer.lr_scheduler])

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._is_training = True
        self._check_weights()
        saved, schedule = self._saved_state, self.trainer.lr_scheduler
        # At max_steps the flag says nothing more, and max_steps may have been raised since.
        stopped = saved and saved.stateful_callbacks["TrainerControl"]["args"]["should_training_stop"]
        if (stopped and saved.global_step < saved.max_steps) or state.global_step >= state.max_steps:
            raise _NothingLeft
        if saved and saved.max_steps != state.max_steps and isinstance(schedule, LambdaLR):
            schedule.last_epoch -= 1  # The checkpoint has the rate of the old schedule's end.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That the optimizer has not stepped yet.
                schedule.step()
        periods = {EVALUATE: (args.eval_strategy, state.eval_steps), "save": (args.save_strategy, state.save_steps)}
        self.steps.begin(state.max_steps, {name: n for name, (how, n) in periods.items() if how == "steps" and n})
        if args.eval_on_start:
            self.steps.step = state.global_step
            self._begin_evaluation(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._report()
        self.steps.phase("train_step")

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.steps.phase("optimizer")

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._download.close()  # The random state is the last to be read, as the first step begins.
        self.steps.took(state.global_step)
        self._evaluation_added &= self._evaluation_owed
        control.should_save |= self.steps.should_save() or self.steps.is_last()
        if self.trainer.eval_dataset is not None and self.steps.is_planned(args.eval_strategy != "no"):
            self._evaluation_added = not (control.should_evaluate or self._evaluation_owed)
            control.should_evaluate = control.should_save = True
        self._settle(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.steps.step is None or self._is_at_max_t:
            control.should_save = control.should_evaluate = False
            return
        control.should_evaluate &= self._evaluated_at != state.global_step
        # An evaluation draws random numbers, so a checkpoint from before it is made again.
        control.should_save = control.should_evaluate if self.steps.folder else control.should_save
        self._settle(state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **given: Any) -> None:
        self.steps.metrics |= logs

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._evaluations_left -= 1
        if self._evaluations_left == 0:
            self.steps.phase("save" if control.should_save else DATA)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.steps.folder = os.path.join(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        _resume.write(self.steps.folder, args.process_index, self._owners(), place=self.place.get())
        state.best_model_checkpoint = None  # It is about to move.
        if self.steps.is_last() and not control.should_training_stop:
            # The script goes on after fit. The checkpoint does not say so, as max_t may be raised.
            control.should_training_stop = self._is_at_max_t = True
        self.steps.phase(DATA)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._is_training = False
        self._report(final=True)

    def _settle(self, state: Any, control: Any) -> None:
        """A save that could not be resumed from exactly is put off, with its evaluation, to a step that can."""
        step = state.global_step
        control.should_save |= self._save_owed or (control.should_training_stop and self.steps.folder is None)
        control.should_evaluate |= self._evaluation_owed
        self._save_owed = self._evaluation_owed = False
        if control.should_save and not self.resumes_exactly_from(step):
            why = f"Step {step} is in the middle of a batch of generations, from where TRL cannot resume exactly."
            if control.should_training_stop or self.steps.is_last():
                self.once.warn("last", f"{why} It is saved as it is the last.")
            else:
                self.once.warn("put off", f"{why} Such a save, and its evaluation, wait for the end of the batch.")
                self._save_owed, self._evaluation_owed = True, control.should_evaluate
                control.should_save = control.should_evaluate = False
        if control.should_evaluate:
            self._begin_evaluation(step)
        else:
            self.steps.phase("save" if control.should_save else DATA)

    def _begin_evaluation(self, step: int) -> None:
        datasets = self.trainer.eval_dataset
        self._evaluated_at, self._evaluations_left = step, len(datasets) if isinstance(datasets, dict) else 1
        self.steps.phase(EVALUATE)
        self.before_evaluation(step)

    def _report(self, final: bool = False) -> None:
        if self.steps.step is not None:
            self.before_report()
        if self._outputs and self.steps.folder:
            self._outputs.store()
        self.steps.report(final)
