"""The callback that runs a ``transformers.Trainer`` as a trial. ``transformers.fit`` uses it, and TRL's extends it.

It decides at which steps the trainer evaluates and saves, and gives ``Steps`` each step's logs and checkpoint. A step
goes through ``on_step_begin``, which reports the step before it, then ``on_step_end``, and then ``_close_step``.
"""

import os
from collections.abc import Sized
from contextlib import ExitStack
from functools import partial
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput

from raytrack._log import Once
from raytrack.integrations.common import resuming, trainer_settings
from raytrack.integrations.common.randomness import PERSISTENT_WORKERS
from raytrack.integrations.common.steps import DATA, CutShort, Steps
from raytrack.integrations.common.surroundings import (
    active_wandb_run,
    from_all_ranks,
    is_command,
    require,
    without_other_reporters,
)
from raytrack.integrations.common.wrapping import override, wrap
from raytrack.integrations.huggingface import loggers, model_files, set_aside
from raytrack.integrations.huggingface.origin import OriginFile
from raytrack.integrations.huggingface.outputs import Outputs
from raytrack.integrations.huggingface.place import HOOKS, Place, randomness_of
from raytrack.integrations.huggingface.starting_point import StartingPoint, optimizer_of, owners_of
from raytrack.timing.timings import EVALUATE

_METHODS = ["_evaluate", "_load_from_checkpoint", "_maybe_log_save_evaluate"]


class _NothingLeft(Exception):
    """Leaves ``train`` before its first step. ``Trainer`` would train on from the checkpoint of its last step."""


class Reporting(TrainerCallback):
    has_rollouts = False
    validation_names: tuple[str, ...] = ("eval_", "eval/")  # How the metrics of an evaluation begin.
    certain_names: tuple[str, ...] = ("eval_loss", "eval/loss")  # Those that no program logs by itself.

    def __init__(self, trainer: Any, save_every: float | str | None) -> None:
        require(TrainerCallback, ["on_pre_optimizer_step"], "transformers", "5.27")
        require(trainer, [*HOOKS, *_METHODS], "transformers", "5.27")
        handler = trainer.callback_handler
        handler.callbacks = without_other_reporters(handler.callbacks)
        self.trainer = trainer
        self.steps = Steps(save_every, self.has_rollouts)
        self.start = StartingPoint(trainer, self.steps)
        self.once = Once()
        self._origin = OriginFile(trainer)
        self._settings: dict[str, Any] = {}  # As the script gave them, before any is set aside.
        if is_command():
            self._settings = trainer_settings.of_hugging_face(trainer)
        self._logs_same_names = loggers.always_logs_the_same_names(trainer)
        self._outputs: Outputs | None = None
        self._jit_manager: Any = None
        self._is_training = False
        self._is_at_max_t = False
        self._save_owed = False  # Put off from a step that could not be resumed from.
        self._evaluation_owed = False  # Likewise.
        self._evaluation_added = False  # The sweep wants it, and the trainer itself would not evaluate here.
        self._evaluated_at: int | None = None
        self._evaluations_left = 0  # The trainer makes one for each of its datasets.
        if trainer.args.dataloader_persistent_workers:
            self.once.warn("persistent", PERSISTENT_WORKERS)

    def train(self, options: dict[str, Any]) -> Any:
        """Call the trainer's ``train``, with everything in place that makes it a trial."""
        trainer = self.trainer
        with ExitStack() as undo:
            undo.callback(self.start.release_download)
            set_aside.set_conflicts_aside(trainer, self.steps.storage is not None, undo)
            self.start.choose(options.get("resume_from_checkpoint"), undo)
            if self.start.folder or "resume_from_checkpoint" in options:
                options = {**options, "resume_from_checkpoint": self.start.folder}
            self._attach(undo)
            self._choose_output_folder(undo)
            undo.push(partial(self._close_loggers, active_wandb_run()))
            self.prepare(undo)
            try:
                return trainer.train(**options)
            except _NothingLeft:
                return TrainOutput(trainer.state.global_step, 0.0, {"train_loss": 0.0})
            except KeyboardInterrupt as interrupt:
                if not is_command():
                    raise
                raise CutShort(trainer.state.global_step) from interrupt  # Many a script goes on after an interrupt.

    def _attach(self, undo: ExitStack) -> None:
        trainer = self.trainer
        random = randomness_of(trainer)
        self.place = Place(trainer, random, self.start.saved_place(), undo)
        wrap(undo, trainer, "evaluate", random.left_alone)
        wrap(undo, trainer, "evaluate", self._evaluate_every_row)
        wrap(undo, trainer, "_evaluate", self._evaluate)
        wrap(undo, trainer, "_maybe_log_save_evaluate", self._close_step)
        wrap(undo, trainer, "_load_from_checkpoint", partial(model_files.load, trainer))
        wrap(undo, trainer, "create_scheduler", self.start.create_scheduler)
        self._replace_jit_callback(undo)
        trainer.add_callback(self)
        undo.callback(trainer.remove_callback, self)

    def _replace_jit_callback(self, undo: ExitStack) -> None:
        """Answer its signal at the step's end. The callback itself would save in the middle of a step, and unseen."""
        trainer = self.trainer
        for callback in list(trainer.callback_handler.callbacks):
            if type(callback).__name__ == "JITCheckpointCallback":
                self._jit_manager = callback.jit_manager
                trainer.remove_callback(callback)
                undo.callback(trainer.add_callback, callback)
                undo.callback(callback.on_train_end, trainer.args, trainer.state, trainer.control)

    def _choose_output_folder(self, undo: ExitStack) -> None:
        """Have the attempt work in a new folder inside the trial's. The trial's stays in force after ``train``."""
        args = self.trainer.args
        args.output_dir = self.steps.trial_folder(args.output_dir)
        self.steps.remove_unreported_saves(args.output_dir, "checkpoint-[0-9]*")
        override(undo, args, "output_dir", self.steps.attempt_folder(args.output_dir))
        if args.should_save:
            os.makedirs(os.path.dirname(args.output_dir), exist_ok=True)
        if args.process_index == 0 and self.steps.storage:
            self._outputs = Outputs(args.output_dir, self.steps.storage)
            undo.callback(self._outputs.close)

    def _close_loggers(self, users_run: Any, error_type: type[BaseException] | None, *_: Any) -> None:
        """Close what the trainer leaves open: W&B's logger always, and all when a pause or an error unwinds it."""
        run = active_wandb_run()
        if run is not users_run:
            self.steps.finish_wandb_run(run, fit_returns=error_type is None)
        if self._is_training:
            loggers.close_all_but_wandb(self.trainer)

    # For a subclass.

    def prepare(self, undo: ExitStack) -> None:
        """Change the trainer for the length of ``train``."""

    def resumes_exactly_from(self, step: int) -> bool:
        return True

    def before_evaluation(self, step: int) -> None:
        """Get ready for the evaluation that the trainer is about to make."""

    def add_to_checkpoint(self, folder: str) -> None:
        """Write what the trainer leaves out. Every rank calls it, and all have done so before the folder moves."""

    def score_rollouts(self) -> None:
        """Add to the open row the scores of what was generated since the last call."""

    # Around the trainer's methods. Each is given the method first.

    def _evaluate_every_row(self, evaluate: Any, *arguments: Any, **options: Any) -> Any:
        """Evaluate without ``dataloader_drop_last``, by which each batch size would be scored on different rows."""
        with ExitStack() as undo:
            override(undo, self.trainer.args, "dataloader_drop_last", False)
            return evaluate(*arguments, **options)

    def _evaluate(self, evaluate: Any, *arguments: Any, **options: Any) -> Any:
        """Keep a schedule that goes by the evaluations from counting those that the sweep adds."""
        if self._evaluation_added:
            options["skip_scheduler"] = True
        return evaluate(*arguments, **options)

    def _close_step(self, log_save_evaluate: Any, *arguments: Any, **options: Any) -> None:
        """Let the trainer log and evaluate. Only then is the step's score known, and so whether to save it."""
        trainer = self.trainer
        steps = self.steps
        log_save_evaluate(*arguments, **options)
        if steps.step is None:
            return
        self._notice_signal(trainer.state, trainer.control)
        self.score_rollouts()
        jit_requested = self._jit_manager is not None and self._jit_manager.is_checkpoint_requested
        earns_save = steps.earns_save(signalled=jit_requested and not self._is_complete(trainer.state))
        if steps.folder is None and (earns_save or steps.is_cut_short):
            if not self.resumes_exactly_from(steps.step):
                self.once.warn("inexact", f"{_why_inexact(steps.step)} It is saved all the same.")
            steps.phase("save")
            trainer.control.should_evaluate = False
            trainer.control.should_save = True
            log_save_evaluate(*arguments, **options)
        if steps.is_cut_short:
            self._store_outputs()
            raise steps.cut_short(trainer.state.global_step)

    # The trainer's hooks.

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._is_training = True
        if is_command():
            of_training = trainer_settings.of_training(self.trainer.model, [optimizer_of(self.trainer)])
            self.steps.check_settings(self._settings | of_training)
        self._check_validation_data()
        self.start.finish_loading(state)
        if self.start.has_stopped_early() or state.global_step >= state.max_steps:
            raise _NothingLeft
        self.start.follow_new_max_steps(state)
        self.steps.model = self.trainer.model
        self.steps.begin(state.max_steps, _periods(args, state))
        if args.eval_on_start:
            self.steps.step = state.global_step
            self._begin_evaluation(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._notice_signal(state, control)
        self._report()
        self.steps.phase("train_step")

    def on_prediction_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.steps.sign()

    def on_substep_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.steps.sign()
        self._notice_signal(state, control)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.steps.phase("optimizer")

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.start.release_download()  # The random state is the last to be read, as the first step begins.
        self.steps.open_row(state.global_step)
        self._notice_signal(state, control)
        if not self._evaluation_owed:
            self._evaluation_added = False
        if self.steps.should_save() or self.steps.is_last():
            control.should_save = True
        if self.trainer.eval_dataset is not None and self.steps.is_planned(has_own_period=args.eval_strategy != "no"):
            self._evaluation_added = not (control.should_evaluate or self._evaluation_owed)
            control.should_evaluate = True
            control.should_save = True
        if args.eval_strategy != "epoch":  # Else the end of the epoch follows, and is the place for it.
            self._validate_last_step(state, control)
        self._settle(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._notice_signal(state, control)
        if self.steps.is_cut_short and (self.steps.step is None or _is_mid_epoch(state)):
            # The trainer has left its epoch, and a checkpoint from here would skip the rest of that.
            raise self.steps.cut_short(state.global_step)
        if self.steps.step is None or self._is_at_max_t:
            control.should_save = False
            control.should_evaluate = False
            return
        self._validate_last_step(state, control)
        if self._evaluated_at == state.global_step:
            control.should_evaluate = False
        if self.steps.folder:  # An evaluation draws random numbers, so a checkpoint from before it is made again.
            control.should_save = control.should_evaluate
        self._settle(state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **objects: Any) -> None:
        self.steps.log(logs)
        if is_command():
            self.steps.log(loggers.named_as_in_wandb(logs, state.global_step))
        if "loss" in logs and self._logs_same_names:
            self.steps.has_logged_training = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._evaluations_left -= 1
        if self._evaluations_left == 0:
            self.steps.validated = True
            self._time_save_or_data(control)

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        steps = self.steps
        steps.folder = os.path.join(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        self._notice_signal(state, control)
        if self.trainer.is_fsdp_enabled and args.should_save:
            model_files.describe(self.trainer, steps.folder)
        self._origin.write(steps.folder)
        self.add_to_checkpoint(steps.folder)
        place = self.place.get()
        resuming.write(
            steps.folder, args.process_index, owners_of(self.trainer), place=place, cut_short=steps.is_cut_short
        )
        state.best_model_checkpoint = None  # It is about to move.
        if steps.is_last() and not control.should_training_stop:
            # The script goes on after fit. The checkpoint does not say so, as max_t may be raised.
            control.should_training_stop = True
            self._is_at_max_t = True
        steps.phase(DATA)

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._is_training = False
        self._report(final=True)

    # What the hooks share.

    def _check_validation_data(self) -> None:
        data = self.trainer.eval_dataset
        is_empty = isinstance(data, Sized) and len(data) == 0
        if data is not None and not is_empty:
            return
        advice = "Give the trainer an eval_dataset."
        if is_command() and self.trainer.args.eval_strategy == "no":
            advice = (
                "Set eval_strategy to steps or epoch, as TRL's scripts load their test split only then. A script of "
                "your own must give its trainer an eval_dataset."
            )
        self.steps.refuse_without_validation(self.validation_names, advice, self.certain_names)

    def _is_complete(self, state: Any) -> bool:
        return bool(state.global_step >= state.max_steps or self._is_at_max_t)

    def _is_last_step(self, control: Any) -> bool:
        return bool(control.should_training_stop or self.steps.is_last())

    def _notice_signal(self, state: Any, control: Any) -> None:
        """Take over a stop that a signal has caused: the step is finished and saved, and the attempt then fails."""
        if not is_command() or not control.should_training_stop or self._is_complete(state):
            return
        if any(from_all_ranks(self.steps.was_signalled())):
            control.should_training_stop = False
            self.steps.is_cut_short = True

    def _validate_last_step(self, state: Any, control: Any) -> None:
        """Ask for a score of the last weights, even if the trial ends before the scheduler expects it to."""
        if not self._is_last_step(control) or control.should_evaluate or self._evaluated_at == state.global_step:
            return
        if self.trainer.eval_dataset is not None and self.steps.ranking.goes_by(self.validation_names):
            control.should_evaluate = True
            self._evaluation_added = True

    def _settle(self, state: Any, control: Any) -> None:
        """Decide for good whether this step is saved and evaluated, and begin to time what follows."""
        step = state.global_step
        if self._save_owed or (control.should_training_stop and self.steps.folder is None):
            control.should_save = True
        if self._evaluation_owed:
            control.should_evaluate = True
        self._save_owed = False
        self._evaluation_owed = False
        if (control.should_save or control.should_evaluate) and not self.resumes_exactly_from(step):
            self._put_off(step, control)
        if control.should_evaluate:
            self._begin_evaluation(step)
        else:
            self._time_save_or_data(control)

    def _put_off(self, step: int, control: Any) -> None:
        """Leave the save and the evaluation to a step that can be resumed from exactly, unless none follows."""
        why = _why_inexact(step)
        if self._is_last_step(control):
            self.once.warn("last", f"{why} It is saved as it is the last.")
            return
        self.once.warn("put off", f"{why} Such a save, or an evaluation, must wait for the end of the batch.")
        self._save_owed = control.should_save
        self._evaluation_owed = control.should_evaluate
        control.should_save = False
        control.should_evaluate = False

    def _begin_evaluation(self, step: int) -> None:
        self._evaluated_at = step
        self._evaluations_left = 1
        if isinstance(self.trainer.eval_dataset, dict):
            self._evaluations_left = len(self.trainer.eval_dataset)
        self.steps.phase(EVALUATE)
        self.before_evaluation(step)

    def _time_save_or_data(self, control: Any) -> None:
        if control.should_save:
            self.steps.phase("save")
        else:
            self.steps.phase(DATA)

    def _store_outputs(self) -> None:
        if self._outputs and self.steps.folder:
            self._outputs.store()

    def _report(self, final: bool = False) -> None:
        if self.steps.step is not None:
            self.score_rollouts()
        self._store_outputs()
        self.steps.report(final)


def _periods(args: Any, state: Any) -> dict[str, int]:
    """Return the trainer's periods in steps, by phase. From a command line, a period of 1 comes as a float."""
    periods = {}
    if args.eval_strategy == "steps" and state.eval_steps:
        periods[EVALUATE] = int(state.eval_steps)
    if args.save_strategy == "steps" and state.save_steps:
        periods["save"] = int(state.save_steps)
    return periods


def _is_mid_epoch(state: Any) -> bool:
    return bool(state.epoch % 1)


def _why_inexact(step: int) -> str:
    return f"Step {step} is in the middle of a batch of generations, from where TRL cannot resume exactly."
