"""Make one of verl's V1 trainers report to its trial."""

import os
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from verl.trainer.ppo.utils import need_critic

from raytrack import session
from raytrack._log import Once
from raytrack.integrations._steps import Steps
from raytrack.integrations.verl import lacks, validation
from raytrack.integrations.verl.launch import LAUNCHED
from raytrack.integrations.verl.saving import Saving
from raytrack.session import loop
from raytrack.session.program import ProgramLoop
from raytrack.session.trial_loop import TrialEnded
from raytrack.timing.timings import EVALUATE

# The last two are private. verl's dump of a validation has no data sources, and is written some time later.
_METHODS = "init fit step on_train_begin on_validate_begin _maybe_log_val_generations _val_metrics_update"
_ATTRIBUTES = "global_steps total_training_steps steps_per_epoch val_dataloader"
_SPANS = {"testing": EVALUATE, "save_checkpoint": "save", "step": "train_step", "gen": "train_step/generate"}


def reporting(base: type, options: dict[str, Any]) -> type:
    """``register_trainer`` needs a new name, and verl's own code goes by the name. So this is not registered."""
    if LAUNCHED not in os.environ:
        loop.current().refuse("The program starts Ray by itself. Leave that to verl's run_ppo, as main_ppo does.")
    _require(base, _METHODS)
    return type(base.__name__, (_Reporting, base), {"raytrack_options": options})


def _require(owner: Any, names: str) -> None:
    if missing := [name for name in names.split() if not hasattr(owner, name)]:
        loop.current().refuse(lacks(f"PPOTrainer.{missing[0]}"))


_Trainer: Any = object


class _Reporting(_Trainer):
    raytrack_options: dict[str, Any]

    def __init__(self, config: Any) -> None:
        self.raytrack = _Trial(config, **self.raytrack_options)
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
        """After a stop or a pause it returns, so that verl closes its loggers as after a run that went well."""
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
        super().on_validate_begin()

    def step(self, *arguments: Any, **options: Any) -> Any:
        """``on_step_end`` comes after the save, which is too late to ask for one."""
        batch = super().step(*arguments, **options)
        self.raytrack.after_step(self.global_steps)
        return batch

    def _maybe_log_val_generations(self, inputs: Any, outputs: Any, scores: Any) -> None:
        self.raytrack_outputs = outputs
        super()._maybe_log_val_generations(inputs, outputs, scores)

    def _val_metrics_update(self, sources: Any, uids: Any, values: Any, *arguments: Any, **options: Any) -> Any:
        self.raytrack.validated(uids, values, self.raytrack_outputs)
        return super()._val_metrics_update(sources, uids, values, *arguments, **options)


class _Trial:
    def __init__(self, config: Any, k: int | list[int] | None = None, **rule: Any) -> None:
        own = loop.current()
        assert isinstance(own, ProgramLoop)
        self._loop, self._steps, self._once = own, Steps(None), Once()
        self._trainer, self._rule = config.trainer, rule
        self._test_freq, self._save_freq = self._trainer.test_freq, self._trainer.save_freq
        sampling = config.actor_rollout_ref.rollout.val_kwargs
        self._k = k or sampling.n
        self._most = max(self._k) if isinstance(self._k, list) else self._k
        self._usual, self._is_greedy = max(sampling.n, self._most), not sampling.temperature
        if self._is_greedy and k and self._most > 1:
            own.refuse(
                f"pass@{self._most} needs rollouts that differ, and verl validates greedily. Add "
                "actor_rollout_ref.rollout.val_kwargs.temperature=1.0 to the command."
            )
        metric = (own.plan or {}).get("metric")
        self._goes_by_ours = metric is None or metric.startswith("val/")
        self.saving = Saving(config, self._steps, need_critic(config))
        self._is_last = False

    def begin(self, trainer: Any) -> validation.Prompts:
        self.saving.loaded()
        self._last = min(trainer.total_training_steps, trainer.steps_per_epoch * self._trainer.total_epochs)
        periods = {EVALUATE: self._test_freq, "save": self._save_freq}
        self._steps.begin(self._last, {name: period for name, period in periods.items() if period > 0})
        self._steps.phase(None)
        self._prompts = validation.Prompts(trainer.val_dataloader, self._usual)
        return self._prompts

    def listen(self, tracking: Any) -> None:
        """verl's list of backends is closed, but not its dict of those that run."""
        tracking.logger["raytrack"] = SimpleNamespace(log=self._log)

    def after_step(self, step: int) -> None:
        """verl reads both periods next. Unless it has one for saves, each validation gets a checkpoint."""
        steps = self._steps
        steps.took(step)
        self._is_last = step >= self._last or steps.is_last()
        planned = self._is_last or steps.is_planned(self._test_freq > 0)
        validates = planned or _is_due(step, self._test_freq)
        own_save = _is_due(step, self._save_freq) if self._save_freq > 0 else validates
        saves = steps.should_save() or planned or own_save
        self._trainer.update(test_freq=1 if validates else -1, save_freq=1 if saves else -1)

    def before_validation(self, step: int) -> None:
        """verl's own metrics have the number of rollouts in their names, so a sweep that goes by one keeps that."""
        if self._goes_by_ours and not self._is_greedy:
            self._prompts.rollouts = session.validation_rollouts(step, self._usual, k=self._most, every=1)

    def validated(self, uids: Any, values: Any, texts: Any) -> None:
        try:
            scores = validation.score(self._prompts.by_uid, uids, values, texts, self._k, **self._rule)
            self._steps.metrics["val"] = scores
        except validation.NoPassRule as error:
            if self._goes_by_ours or self._rule:
                self._loop.refuse(str(error))
            self._once.warn("rule", f"There is no val/pass_k, as {error}")

    def end(self) -> None:
        """Ray ends an actor's process without running what waits for its exit."""
        try:
            self._loop.finish()
        finally:
            self.saving.close()

    def _log(self, data: dict[str, Any], step: int) -> None:
        steps = self._steps
        spans = {name.partition("/")[2]: value for name, value in data.items() if name.startswith("timing_s/")}
        if "step" in spans:
            spans["step"] -= spans.get("save_checkpoint", 0.0)
        for name, seconds in spans.items():
            steps.timer.record(_SPANS.get(name, f"train_step/{name}"), seconds)
        steps.step, steps.folder = step, self.saving.saved(step)
        steps.metrics |= data
        steps.report(final=self._is_last)
        if self._is_last and step < self._last:
            raise TrialEnded(0)


def _is_due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
