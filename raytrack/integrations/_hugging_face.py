"""Run a ``transformers.Trainer`` as a trial, through its callbacks."""

import os
from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput

from raytrack import session
from raytrack._log import Once
from raytrack.integrations._steps import DATA, Steps, refuse_other_reporters, require
from raytrack.timing.timings import EVALUATE

_REFUSED = {
    "load_best_model_at_end": "the sweep holds the checkpoints, and raytrack.load(...).best(metric) finds the best",
    "push_to_hub": "every trial would push to one repository. Push the sweep's winner afterwards",
}
_INEXACT = {
    "save_only_model": "leaves the optimizer and the random state out of a checkpoint",
    "ignore_data_skip": "starts the data from its beginning",
}


class _NothingLeft(Exception):
    """``Trainer`` would train on from the checkpoint of its last step."""


class Reporting(TrainerCallback):
    def __init__(self, trainer: Any, save_every: float | str | None) -> None:
        require(TrainerCallback, ["on_pre_optimizer_step"], "transformers", "5.27")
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
        self._save_owed = self._evaluation_owed = self._resumed = False
        self._evaluated_at: int | None = None
        self._evaluations_left = 0
        self.warn_of_inexact(_INEXACT)

    def train(self, options: dict[str, Any]) -> Any:
        trainer, args = self.trainer, self.trainer.args
        if options.get("resume_from_checkpoint") is True:
            raise ValueError(
                "fit resumes by itself; leave out resume_from_checkpoint=True, or give a folder to start from"
            )
        with ExitStack() as undo:
            undo.enter_context(self._download)
            for name in ("eval_on_start", "restore_callback_states_from_checkpoint", "output_dir"):
                undo.callback(setattr, args, name, getattr(args, name))
            if checkpoint := session.get_checkpoint():
                folder = self._download.enter_context(checkpoint.as_directory())
                options, self._resumed = {**options, "resume_from_checkpoint": folder}, True
                args.eval_on_start, args.restore_callback_states_from_checkpoint = False, True
            trainer.add_callback(self)
            undo.callback(trainer.remove_callback, self)
            args.output_dir = self.steps.own_folder(args.output_dir)
            self.prepare(undo)
            try:
                return trainer.train(**options)
            except _NothingLeft:
                return TrainOutput(trainer.state.global_step, 0.0, {"train_loss": 0.0})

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

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        stopped = self._resumed and state.stateful_callbacks["TrainerControl"]["args"]["should_training_stop"]
        if stopped or state.global_step >= state.max_steps:
            raise _NothingLeft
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
        control.should_save |= self.steps.should_save()
        if self.trainer.eval_dataset is not None and self.steps.is_planned(args.eval_strategy != "no"):
            control.should_evaluate = control.should_save = True
        self._settle(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.steps.step is None:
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
        state.best_model_checkpoint = None  # It is about to move.
        self.steps.phase(DATA)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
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
        self.steps.report(final)
