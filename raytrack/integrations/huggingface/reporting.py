"""Run a ``transformers.Trainer`` as a trial, through its callbacks."""

import os
import warnings
from collections.abc import Sized
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerState
from transformers.integrations.integration_utils import rewrite_logs
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput

from raytrack import session
from raytrack._log import Once
from raytrack.integrations.common import resuming, trainer_settings
from raytrack.integrations.common.steps import (
    DATA,
    CutShort,
    Steps,
    active_wandb_run,
    from_all_ranks,
    is_command,
    require,
    without_other_reporters,
)
from raytrack.integrations.common.unsaved import PERSISTENT_WORKERS
from raytrack.integrations.common.wrapping import wrap
from raytrack.integrations.huggingface import model_files, set_aside
from raytrack.integrations.huggingface.outputs import Outputs
from raytrack.integrations.huggingface.place import HOOKS, Place, randomness_of
from raytrack.state import hyperparameters
from raytrack.timing.timings import EVALUATE

_METHODS = ["_evaluate", "_load_from_checkpoint", "_maybe_log_save_evaluate"]
_LIBRARIES = ("transformers.", "trl.", "raytrack.")
# W&B's callback puts these in the run's summary, under the names that they have.
_TOTALS = ("train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos")


def train_alone(trainer: Any, options: dict[str, Any]) -> Any:
    """Outside a sweep it validates as it does inside, so that a config trains to the same weights in both."""
    with ExitStack() as undo:
        wrap(undo, trainer, "evaluate", randomness_of(trainer).left_alone)
        return trainer.train(**options)


class _NothingLeft(Exception):
    """``Trainer`` would train on from the checkpoint of its last step."""


class Reporting(TrainerCallback):
    has_rollouts = False
    validation_names: tuple[str, ...] = ("eval_", "eval/")  # How the metrics of an evaluation begin.
    certain_names: tuple[str, ...] = ("eval_loss", "eval/loss")  # Those that no program logs by itself.

    def __init__(self, trainer: Any, save_every: float | str | None) -> None:
        require(TrainerCallback, ["on_pre_optimizer_step"], "transformers", "5.27")
        require(trainer, [*HOOKS, *_METHODS], "transformers", "5.27")
        handler = trainer.callback_handler
        handler.callbacks = without_other_reporters(handler.callbacks)
        self.trainer, self.steps, self.once = trainer, Steps(save_every, self.has_rollouts), Once()
        self._settings = trainer_settings.of_hugging_face(trainer) if is_command() else {}
        self._download = ExitStack()
        self._save_owed = self._evaluation_owed = self._evaluation_added = False
        self._is_training = self._is_at_max_t = False
        self._outputs: Outputs | None = None
        self.folder: str | None = None  # That training starts from.
        self._saved: resuming.Saved | None = None
        self._saved_state: Any = None
        self._configured: resuming.Configured | None = None
        self._jit_manager: Any = None
        self._evaluated_at: int | None = None
        self._evaluations_left = 0
        # Code of the user's own may log further names at any step.
        kinds = [type(trainer), *map(type, handler.callbacks)]
        self._logs_alike = all(kind.__module__.startswith(_LIBRARIES) for kind in kinds)
        if trainer.args.dataloader_persistent_workers:
            self.once.warn("persistent", PERSISTENT_WORKERS)

    def train(self, options: dict[str, Any]) -> Any:
        trainer = self.trainer
        with ExitStack() as undo:
            undo.enter_context(self._download)
            set_aside.set_conflicts_aside(trainer, self.steps.storage is not None, undo)
            self.folder = self._starting_folder(options.get("resume_from_checkpoint"), undo)
            if self.folder or "resume_from_checkpoint" in options:
                options = {**options, "resume_from_checkpoint": self.folder}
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

    def _starting_folder(self, given: Any, undo: ExitStack) -> str | None:
        """The trial's own checkpoint, or else the one that the script starts from."""
        args = self.trainer.args
        checkpoint = session.get_checkpoint()
        if checkpoint is None:
            return set_aside.starting_folder(given)
        folder: str = self._download.enter_context(checkpoint.as_directory())
        self._saved_state = TrainerState.load_from_json(os.path.join(folder, "trainer_state.json"))
        if resuming.Saved.is_in(folder):
            self._saved = resuming.Saved(folder, args.process_index, checkpoint.path)
        set_aside.change(args, "eval_on_start", False, undo)
        set_aside.change(args, "ignore_data_skip", False, undo)
        set_aside.change(args, "restore_callback_states_from_checkpoint", True, undo)
        return folder

    def _attach(self, undo: ExitStack) -> None:
        trainer, random = self.trainer, randomness_of(self.trainer)
        self.place = Place(trainer, random, self._saved.own["place"] if self._saved else None, undo)
        wrap(undo, trainer, "evaluate", random.left_alone)
        wrap(undo, trainer, "evaluate", self._evaluate_every_row)
        wrap(undo, trainer, "_evaluate", self._evaluate)
        wrap(undo, trainer, "_maybe_log_save_evaluate", self._close_step)
        wrap(undo, trainer, "_load_from_checkpoint", partial(model_files.load, trainer))
        wrap(undo, trainer, "create_scheduler", self._create_scheduler)
        for callback in list(trainer.callback_handler.callbacks):
            # It would save in the middle of a step, and unseen. Its signal is answered at the step's end instead.
            if type(callback).__name__ == "JITCheckpointCallback":
                self._jit_manager = callback.jit_manager
                trainer.remove_callback(callback)
                undo.callback(trainer.add_callback, callback)
                undo.callback(callback.on_train_end, trainer.args, trainer.state, trainer.control)
        trainer.add_callback(self)
        undo.callback(trainer.remove_callback, self)

    def _choose_output_folder(self, undo: ExitStack) -> None:
        """The trial's folder stays in force after ``train``. Until then the attempt works in a new one inside it."""
        args = self.trainer.args
        args.output_dir = self.steps.trial_folder(args.output_dir)
        set_aside.change(args, "output_dir", self.steps.own_folder(args.output_dir), undo)
        if args.should_save:
            os.makedirs(os.path.dirname(args.output_dir), exist_ok=True)
        if args.process_index == 0 and self.steps.storage:
            self._outputs = Outputs(args.output_dir, self.steps.storage)
            undo.callback(self._outputs.close)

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

    def prepare(self, undo: ExitStack) -> None:
        """Change the trainer for the length of ``train``."""

    def resumes_exactly_from(self, step: int) -> bool:
        return True

    def before_evaluation(self, step: int) -> None:
        """The trainer is about to evaluate."""

    def score_rollouts(self) -> None:
        """Add to the open row the scores of what was generated since the last call."""

    def _evaluate_every_row(self, evaluate: Any, *arguments: Any, **options: Any) -> Any:
        """With ``dataloader_drop_last``, trials of different batch sizes would be scored on different rows."""
        with ExitStack() as undo:
            set_aside.change(self.trainer.args, "dataloader_drop_last", False, undo)
            return evaluate(*arguments, **options)

    def _close_step(self, log_save_evaluate: Any, *arguments: Any, **options: Any) -> None:
        """Let the trainer log and evaluate. Only then is the step's score known, and so whether to save it."""
        trainer, steps = self.trainer, self.steps
        log_save_evaluate(*arguments, **options)
        if steps.step is None:
            return
        self._notice_signal(trainer.state, trainer.control)
        self.score_rollouts()
        jit_requested = self._jit_manager is not None and self._jit_manager.is_checkpoint_requested
        earns_save = steps.earns_save(signalled=jit_requested and not self._is_complete(trainer.state))
        if steps.folder is None and (earns_save or steps.is_cut_short):
            if not self.resumes_exactly_from(steps.step):
                self.once.warn("inexact", f"{_inexact(steps.step)} It is saved all the same.")
            steps.phase("save")
            trainer.control.should_evaluate, trainer.control.should_save = False, True
            log_save_evaluate(*arguments, **options)
        if steps.is_cut_short:
            self._store_outputs()
            raise steps.cut_short(trainer.state.global_step)

    def _is_complete(self, state: Any) -> bool:
        return bool(state.global_step >= state.max_steps or self._is_at_max_t)

    def _notice_signal(self, state: Any, control: Any) -> None:
        """Take over a stop that a signal has caused: the step is finished and saved, and the attempt then fails."""
        if not is_command() or not control.should_training_stop or self._is_complete(state):
            return
        if any(from_all_ranks(self.steps.was_signalled())):
            control.should_training_stop = False
            self.steps.is_cut_short = True

    def _evaluate(self, evaluate: Any, *arguments: Any, **options: Any) -> Any:
        """A schedule that goes by the evaluations must not count those that the sweep adds."""
        return evaluate(*arguments, **options | ({"skip_scheduler": True} if self._evaluation_added else {}))

    def _create_scheduler(self, create: Any, *arguments: Any, **options: Any) -> Any:
        """This is the last moment before the optimizer is loaded."""
        scheduler = create(*arguments, **options)
        hyperparameters.note(self._optimizer())
        if self._saved:
            self._saved.keep_precision(self._owners())
        if self.folder and self._saved_state is None:
            self._configured = resuming.Configured([self.trainer.lr_scheduler])
        return scheduler

    def _optimizer(self) -> Any:
        optimizer = self.trainer.optimizer
        while getattr(optimizer, "optimizer", None) is not None:
            optimizer = optimizer.optimizer
        return optimizer

    def _owners(self) -> dict[str, Any]:
        """DeepSpeed keeps the optimizer's state in flat pieces of its own."""
        if self.trainer.is_deepspeed_enabled:
            return {"model": self.trainer.model}
        return {"model": self.trainer.model, "optimizer": self._optimizer()}

    def _check_weights(self) -> None:
        trainer = self.trainer
        if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):  # Those save and load in their own ways.
            if names := model_files.unsaved(trainer.model) + resuming.outside(trainer.model, [self._optimizer()]):
                advice = "Make them part of the model's state_dict; with PEFT, name them in modules_to_save."
                self.steps.refuse(resuming.unsaved_problem(names, advice))
            if self.folder:
                model_files.load_renamed(trainer.model, self.folder)
        if self._saved:
            self._saved.check(self._owners())
            self._saved.follow_config(self._owners(), [trainer.lr_scheduler])

    def _check_validation_data(self) -> None:
        data = self.trainer.eval_dataset
        if data is not None and not (isinstance(data, Sized) and len(data) == 0):
            return
        advice = "Give the trainer an eval_dataset."
        if is_command() and self.trainer.args.eval_strategy == "no":
            advice = (
                "Set eval_strategy to steps or epoch, as TRL's scripts load their test split only then. A script of "
                "your own must give its trainer an eval_dataset."
            )
        self.steps.lacks_validation(self.validation_names, advice, self.certain_names)

    def _follow_schedule(self) -> None:
        """Set the rate that the config's schedule has at this step. The checkpoint has that of its own schedule."""
        schedule = self.trainer.lr_scheduler
        if isinstance(schedule, LambdaLR):
            schedule.last_epoch -= 1
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That the optimizer has not stepped yet.
                schedule.step()

    def _start_from_base(self, configured: resuming.Configured, state: Any) -> None:
        """The script's checkpoint gives the weights, the optimizer's state and the step. The config gives the rest."""
        if state.global_step >= state.max_steps:
            self.steps.refuse(
                f"{self.folder} is at step {state.global_step} and training ends at step {state.max_steps}, so a "
                "trial would train nothing. Raise max_steps or num_train_epochs."
            )
        configured.restore([self._optimizer()])
        self._follow_schedule()
        state.compute_steps(self.trainer.args, state.max_steps)

    def _has_stopped_early(self) -> bool:
        """At ``max_steps`` the checkpoint's flag says nothing more, and ``max_steps`` may have been raised since."""
        saved = self._saved_state
        if saved is None or saved.global_step >= saved.max_steps:
            return False
        if self._saved and self._saved.own.get("cut_short"):
            return False
        return bool(saved.stateful_callbacks["TrainerControl"]["args"]["should_training_stop"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._is_training = True
        if is_command():
            self.steps.check_settings(
                self._settings | trainer_settings.of_training(self.trainer.model, [self._optimizer()])
            )
        self._check_validation_data()
        self._check_weights()
        if self._configured:
            self._start_from_base(self._configured, state)
        if self._has_stopped_early() or state.global_step >= state.max_steps:
            raise _NothingLeft
        if self._saved_state and self._saved_state.max_steps != state.max_steps:
            self._follow_schedule()
        periods = {EVALUATE: (args.eval_strategy, state.eval_steps), "save": (args.save_strategy, state.save_steps)}
        # From a command line, a period of 1 comes as a float.
        every = {name: int(period) for name, (how, period) in periods.items() if how == "steps" and period}
        self.steps.begin(state.max_steps, every)
        if args.eval_on_start:
            self.steps.step = state.global_step
            self._begin_evaluation(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._notice_signal(state, control)
        self._report()
        self.steps.phase("train_step")

    def on_substep_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._notice_signal(state, control)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.steps.phase("optimizer")

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._download.close()  # The random state is the last to be read, as the first step begins.
        self.steps.took(state.global_step)
        self._notice_signal(state, control)
        self._evaluation_added &= self._evaluation_owed
        control.should_save |= self.steps.should_save() or self.steps.is_last()
        if self.trainer.eval_dataset is not None and self.steps.is_planned(args.eval_strategy != "no"):
            self._evaluation_added = not (control.should_evaluate or self._evaluation_owed)
            control.should_evaluate = control.should_save = True
        if args.eval_strategy != "epoch":  # Else the end of the epoch follows, and is the place for it.
            self._validate_last_step(state, control)
        self._settle(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._notice_signal(state, control)
        if self.steps.is_cut_short and (self.steps.step is None or state.epoch % 1):
            # The trainer has left its epoch, and a checkpoint from here would skip the rest of that.
            raise self.steps.cut_short(state.global_step)
        if self.steps.step is None or self._is_at_max_t:
            control.should_save = control.should_evaluate = False
            return
        self._validate_last_step(state, control)
        control.should_evaluate &= self._evaluated_at != state.global_step
        # An evaluation draws random numbers, so a checkpoint from before it is made again.
        control.should_save = control.should_evaluate if self.steps.folder else control.should_save
        self._settle(state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **given: Any) -> None:
        self.steps.log(logs)
        if is_command():
            self.steps.log(_named_as_in_wandb(logs, state.global_step))
        if "loss" in logs and self._logs_alike:
            self.steps.has_logged_training = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._evaluations_left -= 1
        if self._evaluations_left == 0:
            self.steps.validated = True
            self.steps.phase("save" if control.should_save else DATA)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.steps.folder = os.path.join(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        self._notice_signal(state, control)
        place, cut_short = self.place.get(), self.steps.is_cut_short
        resuming.write(self.steps.folder, args.process_index, self._owners(), place=place, cut_short=cut_short)
        state.best_model_checkpoint = None  # It is about to move.
        if self.steps.is_last() and not control.should_training_stop:
            # The script goes on after fit. The checkpoint does not say so, as max_t may be raised.
            control.should_training_stop = self._is_at_max_t = True
        self.steps.phase(DATA)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._is_training = False
        self._report(final=True)

    def _validate_last_step(self, state: Any, control: Any) -> None:
        """A trial that ends before the scheduler expects it to must still have a score for its last weights."""
        is_last = control.should_training_stop or self.steps.is_last()
        if not is_last or control.should_evaluate or self._evaluated_at == state.global_step:
            return
        if self.trainer.eval_dataset is not None and self.steps.ranking.goes_by(self.validation_names):
            control.should_evaluate = self._evaluation_added = True

    def _settle(self, state: Any, control: Any) -> None:
        """A save that could not be resumed from exactly is put off to a step that can. So is an evaluation."""
        step = state.global_step
        control.should_save |= self._save_owed or (control.should_training_stop and self.steps.folder is None)
        control.should_evaluate |= self._evaluation_owed
        self._save_owed = self._evaluation_owed = False
        if (control.should_save or control.should_evaluate) and not self.resumes_exactly_from(step):
            why = _inexact(step)
            if control.should_training_stop or self.steps.is_last():
                self.once.warn("last", f"{why} It is saved as it is the last.")
            else:
                self.once.warn("put off", f"{why} Such a save, or an evaluation, must wait for the end of the batch.")
                self._save_owed, self._evaluation_owed = control.should_save, control.should_evaluate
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

    def _store_outputs(self) -> None:
        if self._outputs and self.steps.folder:
            self._outputs.store()

    def _report(self, final: bool = False) -> None:
        if self.steps.step is not None:
            self.score_rollouts()
        self._store_outputs()
        self.steps.report(final)


def _inexact(step: int) -> str:
    return f"Step {step} is in the middle of a batch of generations, from where TRL cannot resume exactly."


def _named_as_in_wandb(logs: dict[str, Any], step: int) -> dict[str, Any]:
    """The logs under the names that transformers' W&B callback gives them, which are those in a sweep file."""
    renamed: dict[str, Any] = rewrite_logs({name: value for name, value in logs.items() if name not in _TOTALS})
    return renamed | {"train/global_step": step}
