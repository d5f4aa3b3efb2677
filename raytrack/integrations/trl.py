"""``fit`` for TRL's trainers, with pass@k from the rollouts of ``GRPOTrainer`` and ``RLOOTrainer``."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from raytrack.integrations import transformers
from raytrack.integrations.common.surroundings import in_ray, is_command, require
from raytrack.integrations.common.wrapping import wrap
from raytrack.integrations.huggingface.pass_rule import PassRule
from raytrack.integrations.huggingface.sampling import Sampling
from raytrack.integrations.huggingface.trl_reporting import TrlReporting
from raytrack.session import loop

__all__ = ["fit"]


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
    if not _has_rollouts(trainer):
        if any(value is not None for value in (k, reward, threshold, validation_sampling)):
            _refuse_rollout_options(trainer)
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
            return transformers.train_alone(trainer, options)
        return TrlReporting(trainer, save_every, rule, keep_outcomes, sampling).train(options)


def _has_rollouts(trainer: Any) -> bool:
    return hasattr(trainer, "reward_funcs") and hasattr(trainer, "num_generations")


def _refuse_rollout_options(trainer: Any) -> None:
    names = "k, reward, threshold and validation_sampling"
    if is_command():
        names = "--k, --reward and --threshold"
    loop.current().refuse(f"{names} are for GRPOTrainer and RLOOTrainer; {type(trainer).__name__} has no rollouts")
