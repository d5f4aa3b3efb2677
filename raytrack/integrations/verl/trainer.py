"""Make one of verl's V1 trainers report to its trial."""

import os
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from omegaconf import OmegaConf
from verl.trainer.ppo.utils import need_critic

from raytrack import session
from raytrack._log import Once
from raytrack.integrations.common import trainer_settings
from raytrack.integrations.common.steps import Steps
from raytrack.integrations.common.validation_terms import Terms, announce_sampling, conflict, described
from raytrack.integrations.verl import lacks, validation
from raytrack.integrations.verl.launch import LAUNCHED
from raytrack.integrations.verl.saving import Saving
from raytrack.session import loop
from raytrack.session.program import ProgramLoop
from raytrack.session.trial_loop import TrialEnded
from raytrack.timing.timings import EVALUATE

# Some are private. verl's dump of a validation has no data sources, and is written some time later.
_METHODS = """init fit step on_train_begin on_validate_begin _maybe_log_val_generations _val_metrics_update
    _save_checkpoint"""
_ATTRIBUTES = "global_steps total_training_steps steps_per_epoch val_dataloader"
_SAMPLING = ("temperature", "top_p", "top_k")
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
        self._loop, self._steps, self._once = own, Steps(None, has_rollouts=True), Once()
        self._steps.check_settings(trainer_settings.flat(OmegaConf.to_container(config)))
        self._trainer, self._rule = config.trainer, rule
        self._test_freq, self._save_freq = self._trainer.test_freq, self._trainer.save_freq
        self._sampling, self._given_k = config.actor_rollout_ref.rollout.val_kwargs, k
        if k and _largest(k) > 1 and not self._sampling.temperature:
            own.refuse(
                f"pass@{_largest(k)} needs rollouts that differ, and verl validates greedily. Add "
                "actor_rollout_ref.rollout.val_kwargs.temperature=1.0 to the command."
            )
        ranking = self._steps.ranking
        self._goes_by_ours = not ranking.metrics or ranking.goes_by(("val/",)) is not None
        self.saving = Saving(config, self._steps, need_critic(config))
        self._agree_on_validation()
        self._is_last = False

    def _agree_on_validation(self) -> None:
        """Take the sampling and the k of the sweep's first trial, before verl's workers read the config."""
        sampling = self._sampling
        configured = {name: sampling[name] for name in (*_SAMPLING, "n")}
        proposed = Terms(configured, _largest(self._given_k or sampling.n), threshold=self._rule.get("threshold"))
        agreed = self._steps.agree(proposed)
        if self._goes_by_ours and (problem := conflict(proposed, agreed)):
            self._loop.refuse(problem)
        announce_sampling(configured, agreed.sampling)
        sampling.update(agreed.sampling)
        self._k = self._given_k or agreed.k
        self._most = _largest(self._k)
        self._usual, self._is_greedy = max(sampling.n, self._most), not sampling.temperature

    def begin(self, trainer: Any) -> validation.Prompts:
        self._verl = trainer
        prompts = Terms(prompts=len(trainer.val_dataloader.dataset))  # verl may have dropped the overlong ones.
        problem = conflict(prompts, self._steps.agree(prompts, "prompts"))
        if problem and self._goes_by_ours:
            self._loop.refuse(problem)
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
        """verl reads both periods next. It saves before it validates, so each validation gets a checkpoint."""
        steps = self._steps
        steps.report()  # A score that the program logged before training.
        steps.took(step)
        self._is_last = step >= self._last or steps.is_last()
        planned = self._is_last or steps.is_planned(self._test_freq > 0)
        validates = planned or _is_due(step, self._test_freq)
        saves = steps.should_save() or validates or _is_due(step, self._save_freq)
        self._trainer.update(test_freq=1 if validates else -1, save_freq=1 if saves else -1)

    def before_validation(self, step: int) -> None:
        """verl's own metrics have the number of rollouts in their names, so a sweep that goes by one keeps that."""
        if self._goes_by_ours and not self._is_greedy:
            self._prompts.rollouts = session.validation_rollouts(step, self._usual, k=self._most, every=1)

    def validated(self, uids: Any, values: Any, texts: Any) -> None:
        self._steps.validated = True
        try:
            scores = validation.score(self._prompts.by_uid, uids, values, texts, self._k, **self._rule)
            sampling = described({name: self._sampling[name] for name in _SAMPLING})
            self._steps.metrics["val"] = scores | {"sampling": sampling}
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
        steps.log(data)
        if "step" in spans and steps.folder is None and steps.earns_save():
            self._save_late(step)
        steps.report(final=self._is_last)
        if self._is_last and step < self._last:
            raise TrialEnded(0)

    def _save_late(self, step: int) -> None:
        """Save for a training metric. As in verl's own save, the samplers must first give their memory back."""
        if self._trainer.v1.trainer_mode != "sync":
            self._once.warn("late", "In this trainer_mode, only steps that are validated or due for a save are saved.")
            return
        with self._steps.timer("save"):
            self._verl.checkpoint_manager.sleep_replicas()
            self._verl._save_checkpoint()
            self._verl.checkpoint_manager.update_weights(step)
        self._steps.folder = self.saving.saved(step)


def _largest(k: int | list[int]) -> int:
    if isinstance(k, list):
        return max(k)
    return k


def _is_due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
