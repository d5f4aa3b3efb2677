"""Make one of verl's V1 trainers report to its trial. ``command/process/takeover.py`` gives verl the subclass."""

import os
from contextlib import suppress
from typing import Any

from raytrack.inside import signs
from raytrack.integrations.verl import lacks
from raytrack.integrations.verl.launch import LAUNCHED
from raytrack.integrations.verl.verl_trial import VerlTrial
from raytrack.session import loop
from raytrack.session.trial_loop import TrialEnded

# Some are private. verl's dump of a validation has no data sources, and is written some time later.
_METHODS = (
    "init",
    "fit",
    "step",
    "on_train_begin",
    "on_validate_begin",
    "on_validate_end",
    "_maybe_log_val_generations",
    "_val_metrics_update",
    "_save_checkpoint",
)
_ATTRIBUTES = ("global_steps", "total_training_steps", "steps_per_epoch", "val_dataloader")


def reporting(base: type, options: dict[str, Any]) -> type:
    """Return a subclass of verl's trainer that reports.

    It is not registered, as ``register_trainer`` needs a new name, and verl's own code goes by the name.
    """
    if LAUNCHED not in os.environ:
        loop.current().refuse("The program starts Ray by itself. Leave that to verl's run_ppo, as main_ppo does.")
    _require(base, _METHODS)
    return type(base.__name__, (_Reporting, base), {"raytrack_options": options})


def _require(owner: object, names: tuple[str, ...]) -> None:
    for name in names:
        if not hasattr(owner, name):
            loop.current().refuse(lacks(f"PPOTrainer.{name}"))


_Trainer: Any = object  # Stands for verl's class, which ``reporting`` mixes in.


class _Reporting(_Trainer):
    """Passes the trainer's hooks on to its ``VerlTrial``."""

    raytrack_options: dict[str, Any]

    def __init__(self, config: Any) -> None:
        self.raytrack = VerlTrial(config, **self.raytrack_options)
        super().__init__(config=config)

    def init(self) -> None:
        try:
            super().init()
        except BaseException:
            self.raytrack.saving.close()
            raise
        _require(self, _ATTRIBUTES)
        self.val_dataloader = self.raytrack.begin(self)

    def fit(self, *arguments: Any, **options: Any) -> None:
        """Train. After a stop or a pause it returns, so that verl closes its loggers as after a good run."""
        try:
            with suppress(TrialEnded):
                super().fit(*arguments, **options)
        finally:
            self.raytrack.end()

    def on_train_begin(self) -> None:
        self.raytrack.listen(self.logger)
        super().on_train_begin()

    def on_validate_begin(self) -> None:
        self.raytrack.listen(self.logger)
        self.raytrack.before_validation(self.global_steps)
        signs.begin(self, signs.VALIDATION)
        super().on_validate_begin()

    def on_validate_end(self) -> None:
        super().on_validate_end()
        signs.end(self)

    def _save_checkpoint(self) -> None:
        signs.begin(self, signs.SAVE)
        super()._save_checkpoint()
        signs.end(self)

    def step(self, *arguments: Any, **options: Any) -> Any:
        """Take a step, and decide on its save. ``on_step_end`` comes after the save, which is too late."""
        batch = super().step(*arguments, **options)
        self.raytrack.after_step(self.global_steps)
        return batch

    def _maybe_log_val_generations(self, inputs: Any, outputs: Any, scores: Any) -> None:
        self.raytrack_outputs = outputs
        super()._maybe_log_val_generations(inputs, outputs, scores)

    def _val_metrics_update(self, sources: Any, uids: Any, values: Any, *arguments: Any, **options: Any) -> Any:
        self.raytrack.validated(uids, values, self.raytrack_outputs)
        return super()._val_metrics_update(sources, uids, values, *arguments, **options)
