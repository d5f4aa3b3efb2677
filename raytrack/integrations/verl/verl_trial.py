"""Decide when verl validates and saves, and report its steps. The subclass in ``trainer.py`` calls it."""

from types import SimpleNamespace
from typing import Any

from omegaconf import OmegaConf
from verl.trainer.ppo.utils import need_critic

from raytrack import session
from raytrack._log import Once
from raytrack.integrations.common import trainer_settings
from raytrack.integrations.common.steps import Steps
from raytrack.integrations.common.validation_terms import Terms, announce_sampling, conflict, described
from raytrack.integrations.verl import validation
from raytrack.integrations.verl.saving import Saving
from raytrack.session import loop
from raytrack.session.program import ProgramLoop
from raytrack.session.trial_loop import TrialEnded
from raytrack.timing.timings import EVALUATE

_SAMPLING = ("temperature", "top_p", "top_k")
_TIMING = "timing_s/"  # How the names of verl's timings begin.
_PHASES = {"testing": EVALUATE, "save_checkpoint": "save", "step": "train_step", "gen": "train_step/generate"}


class VerlTrial:
    """Make it before verl reads the ``config``. ``rule`` has the ``reward`` and ``threshold`` that the user gave."""

    def __init__(self, config: Any, k: int | list[int] | None = None, **rule: Any) -> None:
        program_loop = loop.current()
        assert isinstance(program_loop, ProgramLoop)
        self._loop = program_loop
        self._steps = Steps(None, has_rollouts=True)
        self._once = Once()
        self._steps.check_settings(trainer_settings.flat(OmegaConf.to_container(config)))
        self._rule = rule
        self._settings = config.trainer
        self._test_freq = config.trainer.test_freq  # As the user set them. ``after_step`` overwrites the config's.
        self._save_freq = config.trainer.save_freq
        self._sampling = config.actor_rollout_ref.rollout.val_kwargs
        if k and _largest(k) > 1 and not self._sampling.temperature:
            self._loop.refuse(
                f"pass@{_largest(k)} needs rollouts that differ, and verl validates greedily. Add "
                "actor_rollout_ref.rollout.val_kwargs.temperature=1.0 to the command."
            )
        self._goes_by_rollouts = self._steps.ranking.may_go_by_rollouts()
        self.saving = Saving(config, self._steps, need_critic(config))
        agreed = self._agree_on_sampling(k)
        self._k = k or agreed.k
        self._usual_rollouts = max(self._sampling.n, _largest(self._k))
        self._is_greedy = not self._sampling.temperature
        self._is_last = False

    def _agree_on_sampling(self, k: int | list[int] | None) -> Terms:
        """Take the sampling of the sweep's first trial, before verl's workers read the config."""
        configured = {name: self._sampling[name] for name in (*_SAMPLING, "n")}
        proposed = Terms(configured, _largest(k or self._sampling.n), threshold=self._rule.get("threshold"))
        agreed = self._agree(proposed, "sampling")
        announce_sampling(configured, agreed.sampling)
        self._sampling.update(agreed.sampling)
        return agreed

    def _agree(self, proposed: Terms, topic: str) -> Terms:
        agreed = self._steps.agree(proposed, topic)
        problem = conflict(proposed, agreed)
        if problem and self._goes_by_rollouts:
            self._loop.refuse(problem)
        return agreed

    def begin(self, trainer: Any) -> validation.Prompts:
        """Start the clock once verl has loaded everything. Returns what takes the place of its validation loader."""
        self._trainer = trainer
        prompts = len(trainer.val_dataloader.dataset)  # verl may have dropped the overlong ones.
        self._agree(Terms(prompts=prompts), "prompts")
        self.saving.release_download()
        self._last_step = min(trainer.total_training_steps, trainer.steps_per_epoch * self._settings.total_epochs)
        periods = {EVALUATE: self._test_freq, "save": self._save_freq}
        self._steps.begin(self._last_step, {name: period for name, period in periods.items() if period > 0})
        self._steps.phase(None)
        self._prompts = validation.Prompts(trainer.val_dataloader, self._usual_rollouts)
        return self._prompts

    def listen(self, tracking: Any) -> None:
        """Become one of verl's loggers. Its list of backends is closed, but not its dict of those that run."""
        tracking.logger["raytrack"] = SimpleNamespace(log=self._log)

    def after_step(self, step: int) -> None:
        """Set the two periods that verl reads next. It saves before it validates, so each validation gets a save."""
        steps = self._steps
        steps.report()  # A score that the program logged before training.
        steps.open_row(step)
        self._is_last = step >= self._last_step or steps.is_last()
        planned = self._is_last or steps.is_planned(has_own_period=self._test_freq > 0)
        validates = planned or _is_due(step, self._test_freq)
        saves = steps.should_save() or validates or _is_due(step, self._save_freq)
        self._settings.update(test_freq=_period_for(validates), save_freq=_period_for(saves))

    def before_validation(self, step: int) -> None:
        """Set how many rollouts each prompt gets.

        verl's own metrics have that number in their names, so a sweep that goes by one of those keeps it.
        """
        if self._goes_by_rollouts and not self._is_greedy:
            k = _largest(self._k)
            self._prompts.rollouts = session.validation_rollouts(step, self._usual_rollouts, k=k, every=1)

    def validated(self, uids: Any, values: Any, texts: Any) -> None:
        """Add a validation's scores to the open row."""
        self._steps.validated = True
        try:
            scores = validation.score(self._prompts.by_uid, uids, values, texts, self._k, **self._rule)
            sampling = described({name: self._sampling[name] for name in _SAMPLING})
            self._steps.metrics["val"] = scores | {"sampling": sampling}
        except validation.NoPassRule as error:
            if self._goes_by_rollouts or self._rule:
                self._loop.refuse(str(error))
            self._once.warn("rule", f"There is no val/pass_k, as {error}")

    def end(self) -> None:
        """Finish the attempt. Ray ends an actor's process without running what waits for its exit."""
        try:
            self._loop.finish()
        finally:
            self.saving.close()

    def _log(self, data: dict[str, Any], step: int) -> None:
        """Report a step, as verl logs it."""
        steps = self._steps
        self._record_timings(data)
        steps.step = step
        steps.folder = self.saving.saved(step)
        steps.log(data)
        has_trained = f"{_TIMING}step" in data
        if has_trained and steps.folder is None and steps.earns_save():
            self._save_late(step)
        steps.report(final=self._is_last)
        if self._is_last and step < self._last_step:
            raise TrialEnded(0)

    def _record_timings(self, data: dict[str, Any]) -> None:
        spans = {name.removeprefix(_TIMING): value for name, value in data.items() if name.startswith(_TIMING)}
        if "step" in spans:
            spans["step"] -= spans.get("save_checkpoint", 0.0)
        for name, seconds in spans.items():
            self._steps.timer.record(_PHASES.get(name, f"train_step/{name}"), seconds)

    def _save_late(self, step: int) -> None:
        """Save for a training metric. As in verl's own save, the samplers must first give their memory back."""
        if self._settings.v1.trainer_mode != "sync":
            self._once.warn("late", "In this trainer_mode, only steps that are validated or due for a save are saved.")
            return
        with self._steps.timer("save"):
            self._trainer.checkpoint_manager.sleep_replicas()
            self._trainer._save_checkpoint()
            self._trainer.checkpoint_manager.update_weights(step)
        self._steps.folder = self.saving.saved(step)


def _largest(k: int | list[int]) -> int:
    if isinstance(k, list):
        return max(k)
    return k


def _is_due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0


def _period_for(is_wanted: bool) -> int:
    """Return the period with which verl does a thing at this step, or does not."""
    if is_wanted:
        return 1
    return -1
