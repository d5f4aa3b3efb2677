"""``fit`` for TRL's trainers, with pass@k from the rollouts of ``GRPOTrainer`` and ``RLOOTrainer``."""

import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from raytrack import session
from raytrack._log import logger
from raytrack.integrations import transformers
from raytrack.integrations.common.steps import active_wandb_run, from_all_ranks, in_ray, is_command, option, require
from raytrack.integrations.common.validation_terms import Terms, announce_sampling, conflict, described
from raytrack.integrations.common.wrapping import wrap
from raytrack.integrations.huggingface import set_aside
from raytrack.integrations.huggingface.generation import Sampling, claim, server_of
from raytrack.integrations.huggingface.pass_rule import PassRule
from raytrack.integrations.huggingface.reporting import Reporting, train_alone
from raytrack.integrations.huggingface.rollouts import PROMPT, Numbered, Recorder
from raytrack.passk.passing import PartialRewards
from raytrack.session import loop

__all__ = ["fit"]

_REFERENCE = "reference_model.pt"
_SCORES = ("val/", "train/pass", "train/accuracy")  # How the names begin that need a rule for a pass.


def fit(
    trainer: Any,
    *,
    k: int | Iterable[int] | None = None,
    reward: str | Callable[..., Any] | None = None,
    threshold: float | None = None,
    save_every: float | str | None = None,
    keep_outcomes: bool = True,
    validation_sampling: Mapping[str, float] | None = None,
    **options: Any,
) -> Any:
    """In place of ``trainer.train()``. It does all that ``integrations.transformers.fit`` does.

    For a trainer that scores rollouts, it also reports ``score_rollouts`` of each evaluation under ``val``, and of the
    training rollouts under ``train``.

    Each row of ``eval_dataset`` is a prompt. A dict of datasets adds ``val/datasets/<name>/...``. A rollout whose
    reward is ``None`` fails. If the sweep ranks by another metric and no rule for a pass fits, there is no pass@k. A
    prompt's id comes from its text. With reward models alone there are no completions. ``val/sampling`` has the
    sampling settings, and ``timing/train_step/generate`` and ``timing/train_step/reward`` split the step.

    ``steps_per_generation`` and ``num_iterations`` can spread a batch of generations over several steps, and TRL cannot
    resume in the middle of one. A save or an evaluation there waits for the end of the batch.

    Args:
        trainer: Any of TRL's trainers.
        k: One or several. By default, the ``num_generations_eval`` of the sweep's first trial.
        reward: The reward function that decides a pass, or its name. By default the only one, or with a
            ``threshold`` the weighted sum of all.
        threshold: The least reward that passes. Without it, rewards must be -1, 0 or 1, and 1 passes.
        save_every: Seconds, or ``"auto"``, as for ``session.should_save``. It adds to the trainer's own saves.
        keep_outcomes: Under ``TrackingCallback``, keep each validation prompt's counts and a sample of its
            completions, for ``raytrack.compare``.
        validation_sampling: Such as ``{"temperature": 1.0}``, in place of the trainer's own during a validation. By
            default, under ``TrackingCallback``, all trials validate with the ``temperature``, ``top_p``, ``top_k``,
            ``min_p`` and ``repetition_penalty`` of the first.
        options: For ``train``.
    """
    if not hasattr(trainer, "reward_funcs") or not hasattr(trainer, "num_generations"):
        if (k, reward, threshold, validation_sampling) != (None,) * 4:
            names = "k, reward, threshold and validation_sampling"
            if is_command():
                names = "--k, --reward and --threshold"
            loop.current().refuse(
                f"{names} are for GRPOTrainer and RLOOTrainer; {type(trainer).__name__} has no rollouts"
            )
        return transformers.fit(trainer, save_every=save_every, **options)
    require(trainer, ["reward_func_names", "reward_weights", "num_generations_eval", "num_iterations"], "trl", "1.20")
    require(trainer.args, ["steps_per_generation"], "trl", "1.20")
    try:
        rule = PassRule(trainer, k, reward, threshold)
        sampling = Sampling(trainer, validation_sampling)
    except ValueError as error:
        loop.current().refuse(str(error))
        raise
    with ExitStack() as undo:
        wrap(undo, trainer, "evaluate", sampling.validate)
        if not in_ray(save_every):
            return train_alone(trainer, options)
        return _Reporting(trainer, save_every, rule, keep_outcomes, sampling).train(options)


class _Reporting(Reporting):
    has_rollouts = True
    validation_names = ("eval_", "eval/", "val/")
    certain_names = ("eval_loss", "eval/loss", "eval_reward", "eval/reward", "val/pass")

    def __init__(
        self, trainer: Any, save_every: float | str | None, rule: PassRule, keep_outcomes: bool, sampling: Sampling
    ) -> None:
        super().__init__(trainer, save_every)
        self._sampling = sampling
        self._keep_outcomes = keep_outcomes and self.steps.tracked
        self._rule, self._usual = rule, trainer.num_generations_eval
        self._wanted = self._usual  # Rollouts of each prompt, in the present evaluation.
        self._step_began = 0.0
        self._ks = rule.ks  # Of validations.
        self._scores_passes = True
        if getattr(trainer.args, "use_vllm", False):
            self.once.warn(
                "vllm",
                "A resumed trial will differ from one that ran through, as use_vllm samples with a random state that "
                "TRL does not save.",
            )

    def _needs_passes(self) -> bool:
        """Whether the user has asked for pass@k, or the sweep ranks by it. With no metric named, it does."""
        ranking = self.steps.ranking
        if self._rule.is_asked_for or ranking.goes_by(("val/pass", "train/pass")):
            return True
        if is_command() and active_wandb_run() is not None and ranking.metrics:
            return False  # Any other name may be the program's own.
        if ranking.metrics:
            return ranking.goes_by(_SCORES) is not None
        return self.trainer.eval_dataset is not None

    def _lacks_pass_rule(self, problem: str) -> None:
        if self.steps.leads and self._needs_passes():
            self.steps.refuse(problem)
        elif self.steps.leads:
            logger.info(f"There is no pass@k, as {problem}")
        self._scores_passes = False

    def _agree_on_validation(self) -> None:
        """Take the sampling, the k and the rewards' weights of the sweep's first trial."""
        rule, sampling = self._rule, self._sampling
        prompts = sum(map(len, self._datasets))
        proposed = Terms(sampling.settings(), max(rule.ks), prompts, rule.threshold, rule.weights)
        agreed = self.steps.agree(proposed)
        sampling.adopt(agreed.sampling)
        if any(value != agreed.sampling.get(name, value) for name, value in sampling.settings().items()):
            self.steps.refuse(
                f"trials validate with different sampling: this one with {sampling.described()}, and the sweep's "
                f"first with {described(agreed.sampling)}. Give all the same validation_sampling, or none."
            )
        problem = conflict(proposed, agreed)
        if problem and (self.steps.ranking.goes_by(("val/",)) or not self.steps.ranking.metrics):
            self.steps.refuse(problem)
        if self.steps.leads:
            announce_sampling(proposed.sampling, agreed.sampling)
        if not rule.has_k:
            self._ks = [agreed.k]
        rule.adopt_weights(agreed.weights)

    def prepare(self, undo: ExitStack) -> None:
        trainer = self.trainer
        server = server_of(trainer.args)
        if server and not from_all_ranks(trainer.args.process_index > 0 or claim(server, undo))[0]:
            one_at_a_time = "--concurrent 1" if is_command() else "max_concurrent_trials=1"
            self.steps.refuse(
                f"two trials would send their weights to the one vLLM server at {server}, and sample from each "
                f'other\'s. Use vllm_mode="colocate", a server for each trial, or {one_at_a_time}.'
            )
        if trainer.args.log_completions:
            os.makedirs(os.path.join(trainer.args.output_dir, "completions"), exist_ok=True)
        self._recorder, self._datasets = Recorder(trainer, undo), []
        if (given := trainer.eval_dataset) is None:
            return
        if trainer.args.remove_unused_columns:
            trainer._set_signature_columns_if_needed()
            set_aside.change(trainer, "_signature_columns", [*trainer._signature_columns, PROMPT], undo)
        for name in ("eval_dataset", "num_generations_eval"):
            undo.callback(setattr, trainer, name, getattr(trainer, name))
        if isinstance(given, dict):
            trainer.eval_dataset = {name: Numbered(one, name) for name, one in given.items()}
            self._datasets = list(trainer.eval_dataset.values())
        else:
            trainer.eval_dataset = Numbered(given, None)
            self._datasets = [trainer.eval_dataset]

    def resumes_exactly_from(self, step: int) -> bool:
        args = self.trainer.args
        return bool(step * args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations) == 0)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        super().on_train_begin(args, state, control, **given)
        if not self._rule.weights:
            names = self.trainer.reward_func_names
            self._lacks_pass_rule(
                f"the trainer has the rewards {', '.join(names)}. Say which one decides a pass, as in "
                f"{option('reward', names[0])}, or give the least weighted sum that passes, as in "
                f"{option('threshold', 1.5)}."
            )
        if self._datasets:
            self._agree_on_validation()
        if args.eval_on_start:
            self.before_evaluation(state.global_step)  # Again, with the sweep's k.
        self._load_reference_model()
        loader = given["train_dataloader"]
        if not isinstance(self.trainer.train_dataset, Sized):
            return
        if len(loader) % args.gradient_accumulation_steps and not self.resumes_exactly_from(1):
            self.once.warn(
                "uneven",
                "gradient_accumulation_steps does not divide an epoch's batches, so TRL loses its place among the "
                "generations. After the first epoch, a resumed trial can differ from one that ran through.",
            )
        # TRL's sampler shuffles each epoch with a generator of its own. An older checkpoint lacks its state.
        if sampler := state.global_step and not self.place.is_exact and _shuffling_sampler(loader):
            for _ in range(state.global_step // math.ceil(len(loader) / args.gradient_accumulation_steps)):
                next(iter(sampler))

    def _changing_reference_model(self) -> Any:
        """With ``sync_ref_model``, training changes a reference model that TRL does not save."""
        trainer = self.trainer
        if not getattr(trainer.args, "sync_ref_model", False):
            return None
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            self.once.warn(
                "reference",
                "A resumed trial will differ from one that ran through, as sync_ref_model changes a reference model "
                "that is not saved under FSDP or DeepSpeed.",
            )
            return None
        return trainer.ref_model

    def _load_reference_model(self) -> None:
        reference = self._changing_reference_model()
        if reference is not None and self.folder and os.path.exists(os.path.join(self.folder, _REFERENCE)):
            reference.load_state_dict(torch.load(os.path.join(self.folder, _REFERENCE), map_location="cpu"))

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        super().on_save(args, state, control, **given)
        reference = self._changing_reference_model()
        if reference is not None and self.steps.leads and self.steps.folder:
            torch.save(reference.state_dict(), os.path.join(self.steps.folder, _REFERENCE))

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        super().on_step_begin(args, state, control, **given)
        self._step_began = time.perf_counter()

    def before_evaluation(self, step: int) -> None:
        """TRL needs whole groups in each batch. So more rollouts are further passes, and fewer are smaller groups."""
        args, k = self.trainer.args, max(self._ks)
        wanted = session.validation_rollouts(step, max(self._usual, k), k=k, every=1)
        if args.dataloader_persistent_workers and wanted != max(self._usual, k):
            self.once.warn("fixed", "With dataloader_persistent_workers, the plan cannot vary the number of rollouts.")
            wanted = max(self._usual, k)
        batch = args.per_device_eval_batch_size * args.world_size
        group = next(size for size in range(min(wanted, self._usual), batch + 1) if batch % size == 0)
        self.trainer.num_generations_eval, self._wanted = group, group * math.ceil(wanted / group)
        for dataset in self._datasets:
            dataset.repeats = self._wanted // group

    def score_rollouts(self) -> None:
        if not (batches := self._recorder.take()):
            return
        if training := [batch for batch in batches if batch.training]:
            self.steps.timer.record("train_step/generate", max(0.0, training[0].began - self._step_began))
            self.steps.timer.record("train_step/reward", sum(batch.ended - batch.began for batch in training))
        if not self._scores_passes:
            return
        ranks = from_all_ranks(
            [
                (one.training, one.prompts, self._rule.rewards(one), one.texts if self._keep_outcomes else None)
                for one in batches
            ]
        )
        shares = [share for batch in zip(*ranks, strict=True) for share in batch]
        try:
            scores = {
                "train": self._score_training([rewards for is_training, _, rewards, _ in shares if is_training]),
                "val": self._score_evaluation([share[1:] for share in shares if share[1]]),
            }
        except PartialRewards as error:
            self._lacks_pass_rule(f"{error}. Give the least reward that passes, as in {option('threshold', 0.8)}.")
            return
        self.steps.metrics |= {group: values for group, values in scores.items() if values}

    def _score_training(self, shares: list[np.ndarray]) -> dict[str, Any] | None:
        """In the order of the ranks, a prompt's rollouts are side by side."""
        size = self.trainer.num_generations
        groups = list(np.concatenate(shares).reshape(-1, size)) if shares else []
        return self._rule.score(groups, [min(k, size) for k in self._rule.ks])

    def _score_evaluation(self, shares: list[tuple[Any, np.ndarray, list[str] | None]]) -> dict[str, Any] | None:
        """The last batch is filled up with prompts that have had their rollouts already."""
        by_prompt, written = defaultdict(list), defaultdict(list)
        for prompts, rewards, own in shares:
            for prompt, reward, text in zip(prompts, rewards, own or [""] * len(prompts), strict=True):
                by_prompt[prompt].append(reward)
                written[prompt].append(text)
        fewest = min([self._wanted, *map(len, by_prompt.values())])
        prompts, seen, ids = sorted(by_prompt), Counter[Any](), []
        for dataset, _, label in prompts:
            seen[dataset, label] += 1
            ids.append(label if seen[dataset, label] == 1 else f"{label} ({seen[dataset, label]})")
        names = [prompt.dataset for prompt in prompts] if isinstance(self.trainer.eval_dataset, dict) else None
        groups = [by_prompt[prompt][:fewest] for prompt in prompts]
        texts = [written[prompt][:fewest] for prompt in prompts] if all(own for *_, own in shares) else None
        scores = self._rule.score(groups, self._ks, names, ids if self._keep_outcomes else None, texts)
        return scores and scores | {"sampling": self._sampling.described()}


def _shuffling_sampler(loader: Any) -> Any:
    """Accelerate wraps it in up to two batch samplers."""
    while inner := getattr(loader, "batch_sampler", None):
        loader = inner
    sampler = getattr(loader, "sampler", None)
    return sampler if getattr(sampler, "shuffle", False) and hasattr(sampler, "generator") else None
