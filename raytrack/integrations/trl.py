"""``fit`` for TRL's trainers, with pass@k from the rollouts of ``GRPOTrainer`` and ``RLOOTrainer``."""

import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import ExitStack
from numbers import Real
from typing import Any

import numpy as np

from raytrack import session
from raytrack.integrations import transformers
from raytrack.integrations._generation import Sampling, claim, server_of
from raytrack.integrations._hugging_face import Reporting, train_alone
from raytrack.integrations._rollouts import Batch, Numbered, Recorder
from raytrack.integrations._steps import from_all_ranks, in_ray, require
from raytrack.integrations._wrapping import wrap
from raytrack.metrics.checks import whole_number
from raytrack.passk.scoring import score_rollouts

__all__ = ["fit"]

_INEXACT = {
    "sync_ref_model": "changes a reference model that TRL does not save",
    "use_vllm": "samples with a random state that TRL does not save",
}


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

    Each row of ``eval_dataset`` is a prompt, so it cannot be a stream. A dict of datasets adds
    ``val/datasets/<name>/...``. A prompt whose rewards are all ``None`` is left out, and any other ``None`` fails. A
    prompt's id comes from its text. With reward models alone there are no completions. ``val/sampling`` has the
    sampling settings, and ``timing/train_step/generate`` and ``timing/train_step/reward`` split the step.

    ``steps_per_generation`` and ``num_iterations`` can spread a batch of generations over several steps, and TRL cannot
    resume in the middle of one. A save there waits, with its evaluation, for the end of the batch.

    Args:
        trainer: Any of TRL's trainers.
        k: One or several. By default, the trainer's ``num_generations_eval``.
        reward: The reward function that decides a pass, or its name. By default the only one, or with a
            ``threshold`` the weighted sum of all.
        threshold: The least reward that passes. Without it, rewards must be all-or-nothing.
        save_every: Seconds, or ``"auto"``, as for ``session.should_save``. It adds to the trainer's own saves.
        keep_outcomes: Under ``TrackingCallback``, keep each validation prompt's counts and a sample of its
            completions, for ``raytrack.compare``.
        validation_sampling: Such as ``{"temperature": 1.0}``, in place of the trainer's own during a validation. Give
            it where the sweep varies ``temperature``, ``top_p``, ``top_k``, ``min_p`` or ``repetition_penalty``.
        options: For ``train``.
    """
    if not hasattr(trainer, "reward_funcs") or not hasattr(trainer, "num_generations"):
        if (k, reward, threshold, validation_sampling) != (None,) * 4:
            raise ValueError(
                "k, reward, threshold and validation_sampling are for GRPOTrainer and RLOOTrainer; "
                f"{type(trainer).__name__} has no rollouts"
            )
        return transformers.fit(trainer, save_every=save_every, **options)
    require(trainer, ["reward_func_names", "reward_weights", "num_generations_eval", "num_iterations"], "trl", "1.20")
    require(trainer.args, ["steps_per_generation"], "trl", "1.20")
    rule = _PassRule(trainer, k, reward, threshold)
    sampling = Sampling(trainer, validation_sampling)
    with ExitStack() as undo:
        wrap(undo, trainer, "evaluate", sampling.validate)
        if not in_ray(save_every):
            return train_alone(trainer, options)
        return _Reporting(trainer, save_every, rule, keep_outcomes, sampling).train(options)


class _PassRule:
    def __init__(self, trainer: Any, k: Any, reward: Any, threshold: float | None) -> None:
        names, drawn = trainer.reward_func_names, trainer.num_generations_eval
        asked = drawn if k is None else k
        self.ks = [whole_number("k", one) for one in (asked if isinstance(asked, Iterable) else [asked])]
        if not self.ks:
            raise ValueError("k is empty; give one or more, or leave it out")
        if threshold is not None and (
            isinstance(threshold, bool) or not isinstance(threshold, Real) or threshold != threshold
        ):
            raise ValueError(f"threshold must be a number, got {threshold!r}")
        self._threshold = threshold
        if reward is not None:
            pairs = enumerate(zip(names, trainer.reward_funcs, strict=True))
            self._weights = {at: 1.0 for at, (name, function) in pairs if reward is function or reward == name}
            if len(self._weights) != 1:
                raise ValueError(f"reward={reward!r} must be exactly one of the trainer's: {', '.join(names)}")
        elif len(names) == 1:
            self._weights = {0: 1.0}
        elif threshold is None:
            raise ValueError(
                f"the trainer has the rewards {', '.join(names)}. Say which one decides a pass, as in "
                f"reward={names[0]!r}, or give a threshold for their weighted sum."
            )
        else:
            self._weights = dict(enumerate(trainer.reward_weights.tolist()))

    def rewards(self, batch: Batch) -> np.ndarray:
        """NaN where no function that counts gave a reward."""
        parts = np.array([weight * batch.rewards[at] for at, weight in self._weights.items()])
        return np.where(np.isnan(parts).all(0), np.nan, np.nansum(parts, 0))

    def score(
        self,
        groups: list[Any],
        ks: list[int],
        datasets: list[Any] | None = None,
        ids: list[str] | None = None,
        texts: Any = None,
    ) -> dict[str, Any] | None:
        """A prompt that has no reward at all is left out. Any other rollout without one fails.

        With ``ids``, the outcomes are kept, and a sample of any ``texts``.
        """
        judged = [at for at, group in enumerate(groups) if not np.isnan(group).all()]
        if not judged:
            return None
        rewards = np.array([groups[at] for at in judged])
        given = rewards[~np.isnan(rewards)]
        if self._threshold is None and not (np.isin(given, (0, 1)).all() or np.isin(given, (-1, 1)).all()):
            raise ValueError(
                f"rewards such as {np.unique(given)[:4].tolist()} are not all-or-nothing. Tell fit the least reward "
                "that passes, as in threshold=0.8."
            )
        # Weights come as float32, so that 0.7 + 0.3 falls short of 1.
        passed = rewards >= (1 if self._threshold is None else self._threshold) - 1e-6
        names, ids, texts = (labels and [labels[at] for at in judged] for labels in (datasets, ids, texts))
        return score_rollouts(
            np.nan_to_num(rewards),
            prompt_ids=ids,
            k=ks,
            passed=passed,
            datasets=names,
            keep_outcomes=bool(ids),
            completions=texts if ids else None,
        )


class _Reporting(Reporting):
    validation_names = ("eval_", "val/")

    def __init__(
        self, trainer: Any, save_every: float | str | None, rule: _PassRule, keep_outcomes: bool, sampling: Sampling
    ) -> None:
        super().__init__(trainer, save_every)
        self._sampling = sampling
        self._keep_outcomes = keep_outcomes and self.steps.tracked
        self._rule, self._usual = rule, trainer.num_generations_eval
        self._wanted = self._usual  # Rollouts of each prompt, in the present evaluation.
        self._step_began = 0.0
        self.warn_of_inexact(_INEXACT)

    def prepare(self, undo: ExitStack) -> None:
        trainer = self.trainer
        server = server_of(trainer.args)
        if server and not from_all_ranks(trainer.args.process_index > 0 or claim(server, undo))[0]:
            self.steps.refuse(
                f"two trials would send their weights to the one vLLM server at {server}, and sample from each "
                'other\'s. Use vllm_mode="colocate", a server for each trial, or max_concurrent_trials=1.'
            )
        if trainer.args.log_completions:
            os.makedirs(os.path.join(trainer.args.output_dir, "completions"), exist_ok=True)
        self._recorder, self._datasets = Recorder(trainer, undo), []
        if (given := trainer.eval_dataset) is None:
            return
        if trainer.args.remove_unused_columns:
            raise ValueError("fit numbers the evaluation's prompts in a column, so remove_unused_columns must be False")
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

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        super().on_step_begin(args, state, control, **given)
        self._step_began = time.perf_counter()

    def before_evaluation(self, step: int) -> None:
        """TRL needs whole groups in each batch. So more rollouts are further passes, and fewer are smaller groups."""
        args, k = self.trainer.args, max(self._rule.ks)
        wanted = session.validation_rollouts(step, max(self._usual, k), k=k, every=1)
        if args.dataloader_persistent_workers and wanted != max(self._usual, k):
            self.once.warn("fixed", "With dataloader_persistent_workers, the plan cannot vary the number of rollouts.")
            wanted = max(self._usual, k)
        batch = args.per_device_eval_batch_size * args.world_size
        group = next(size for size in range(min(wanted, self._usual), batch + 1) if batch % size == 0)
        self.trainer.num_generations_eval, self._wanted = group, group * math.ceil(wanted / group)
        for dataset in self._datasets:
            dataset.repeats = self._wanted // group

    def before_report(self) -> None:
        if not (batches := self._recorder.take()):
            return
        if training := [batch for batch in batches if batch.training]:
            self.steps.timer.record("train_step/generate", max(0.0, training[0].began - self._step_began))
            self.steps.timer.record("train_step/reward", sum(batch.ended - batch.began for batch in training))
        ranks = from_all_ranks(
            [
                (one.training, one.prompts, self._rule.rewards(one), one.texts if self._keep_outcomes else None)
                for one in batches
            ]
        )
        shares = [share for batch in zip(*ranks, strict=True) for share in batch]
        scores = {
            "train": self._score_training([rewards for is_training, _, rewards, _ in shares if is_training]),
            "val": self._score_evaluation([share[1:] for share in shares if share[1]]),
        }
        self.steps.metrics |= {name: one for name, one in scores.items() if one}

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
        fewest = min([self._wanted, *map(len, by_prompt.values())])  # dataloader_drop_last may cut a pass short.
        prompts, seen, ids = sorted(by_prompt), Counter[Any](), []
        for dataset, _, label in prompts:
            seen[dataset, label] += 1
            ids.append(label if seen[dataset, label] == 1 else f"{label} ({seen[dataset, label]})")
        names = [prompt.dataset for prompt in prompts] if isinstance(self.trainer.eval_dataset, dict) else None
        groups = [by_prompt[prompt][:fewest] for prompt in prompts]
        texts = [written[prompt][:fewest] for prompt in prompts] if all(own for *_, own in shares) else None
        scores = self._rule.score(groups, self._rule.ks, names, ids if self._keep_outcomes else None, texts)
        return scores and scores | {"sampling": self._sampling.described()}


def _shuffling_sampler(loader: Any) -> Any:
    """Accelerate wraps it in up to two batch samplers."""
    while inner := getattr(loader, "batch_sampler", None):
        loader = inner
    sampler = getattr(loader, "sampler", None)
    return sampler if getattr(sampler, "shuffle", False) and hasattr(sampler, "generator") else None
