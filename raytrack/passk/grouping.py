"""Check rollouts and sort them into prompts, for ``score_rollouts`` and ``reduce.rollouts``.

Throughout, ``sizes`` has the length of each row of rewards, or is None where the rewards were given flat.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrack.metrics.checks import whole_number
from raytrack.metrics.plain import is_tensor, to_numpy
from raytrack.passk import passing


@dataclass(frozen=True)
class Rollouts:
    """The rollouts that count: where each is among the flat rewards, its prompt's entry, and whether it passed."""

    index: np.ndarray
    prompt: np.ndarray
    passed: np.ndarray
    total: int  # Of the rewards as they were given, in rows of these ``sizes``.
    sizes: np.ndarray | None


@dataclass(frozen=True)
class Prompts:
    """One entry for each prompt. ``dataset`` and ``label`` index ``dataset_names`` and ``ids``."""

    n: np.ndarray
    c: np.ndarray
    reward: np.ndarray
    squared_reward: np.ndarray
    dataset: np.ndarray
    label: np.ndarray
    dataset_names: list[Any]
    ids: list[Any]
    rollouts: Rollouts

    def describe(self, index: int) -> str:
        prompt = f"prompt {self.ids[self.label[index]]!r}"
        if not self.dataset_names:
            return prompt
        return f"{prompt} of dataset {self.dataset_names[self.dataset[index]]!r}"


def group(
    rewards: Any, prompt_ids: Any, rollouts_per_prompt: int | None, passed: Any, rollout_ids: Any, datasets: Any
) -> Prompts:
    """Count each prompt's rollouts and passes. The arguments are those of ``score_rollouts``."""
    columns, sizes, masked = rewards_and_passes(rewards, passed)
    values = columns["rewards"]
    if masked.all():
        raise ValueError("there are no rewards to score")
    passes = columns.get("passed")
    if passes is None:
        passes = _all_or_nothing(values, masked)
    if rollouts_per_prompt is not None:
        whole_number("rollouts_per_prompt", rollouts_per_prompt)
    elif prompt_ids is not None and rollout_ids is None:
        refuse_repeated_rows(prompt_ids, datasets, values.size, sizes)
    if sizes is None and (prompt_ids is None or len(prompt_ids) * (rollouts_per_prompt or 0) == values.size):
        sizes = _blocks(values.size, rollouts_per_prompt)

    def codes(name: str, labels: Any) -> tuple[np.ndarray, list[Any]]:
        return _codes(per_rollout(name, labels, values.size, sizes))

    if prompt_ids is None:
        assert sizes is not None
        label = np.repeat(np.arange(len(sizes)), sizes)
        ids = list(range(len(sizes)))
    else:
        label, ids = codes("prompt_ids", prompt_ids)
    if datasets is None:
        dataset = np.zeros_like(label)
        dataset_names: list[Any] = []
    else:
        dataset, dataset_names = codes("datasets", datasets)
    # A prompt is a pair of a dataset and a label, here as one number.
    pairs, prompt = np.unique(dataset * len(ids) + label, return_inverse=True)
    if prompt_ids is None and len(pairs) > len(ids):
        raise ValueError("datasets changes within one prompt's rollouts; give prompt_ids to tell them apart")

    kept = np.arange(values.size)
    if rollout_ids is not None:
        rollout, distinct = codes("rollout_ids", rollout_ids)
        kept, clash = _without_repeats(prompt * len(distinct) + rollout, values, passes, masked)
        if clash is not None:
            raise ValueError(
                f"rollout {distinct[rollout[clash]]!r} of prompt {ids[label[clash]]!r} comes twice, with different "
                "rewards, so it is not padding. Give different prompts different prompt_ids, and each rollout an id of "
                "its own."
            )
    drawn = np.bincount(prompt[kept])  # With the masked ones.
    kept = kept[~masked[kept]]

    prompt = prompt[kept]
    values = values[kept]
    passes = passes[kept]
    present = np.flatnonzero(np.bincount(prompt))
    prompts = Prompts(
        n=np.bincount(prompt)[present],
        c=np.bincount(prompt, passes).astype(np.int64)[present],
        reward=np.bincount(prompt, values)[present],
        squared_reward=np.bincount(prompt, values**2)[present],
        dataset=pairs[present] // len(ids),
        label=pairs[present] % len(ids),
        dataset_names=dataset_names,
        ids=ids,
        rollouts=Rollouts(kept, np.searchsorted(present, prompt), passes, masked.size, sizes),
    )
    if rollouts_per_prompt is not None:
        _refuse_other_sizes(prompts, drawn[present], rollouts_per_prompt)
    return prompts


def _without_repeats(
    identity: np.ndarray, rewards: np.ndarray, passes: np.ndarray, masked: np.ndarray
) -> tuple[np.ndarray, int | None]:
    """Return the index of one rollout of each identity, and that of a repeat which disagrees with it, if any."""
    order = np.argsort(masked, kind="stable")  # Of two twins, one that is not masked is kept.
    _, first, twin = np.unique(identity[order], return_index=True, return_inverse=True)
    kept = order[first]
    differs = (rewards[order] != rewards[kept][twin]) | (passes[order] != passes[kept][twin])
    differs &= ~masked[order]
    if differs.any():
        return kept, int(order[differs.argmax()])
    return kept, None


def _refuse_other_sizes(prompts: Prompts, drawn: np.ndarray, rollouts_per_prompt: int) -> None:
    wrong = drawn != rollouts_per_prompt
    if wrong.any():
        index = int(wrong.argmax())
        raise ValueError(
            f"{prompts.describe(index)} has {drawn[index]} rollouts, but rollouts_per_prompt={rollouts_per_prompt}"
        )


def rewards_and_passes(rewards: Any, passed: Any) -> tuple[dict[str, np.ndarray], np.ndarray | None, np.ndarray]:
    """Flat ``rewards`` and, if given, ``passed``; the lengths of their rows; and which are masked in either."""
    rewards, masked = _unmasked(rewards)
    values, sizes = numbers("rewards", rewards)
    columns = {"rewards": values}
    if passed is not None:
        passed, unjudged = _unmasked(passed)
        columns["passed"] = _flags(passed, values.size, sizes)
        masked = masked | unjudged
    return columns, sizes, np.broadcast_to(masked, values.shape)


def refuse_repeated_rows(prompt_ids: Any, datasets: Any, total: int, sizes: np.ndarray | None) -> None:
    """Refuse two rows with one id. They may be rollouts with a reward for each token, or two prompts with one text."""
    if sizes is None or len(sizes) == total:
        return
    starts = sizes.cumsum() - sizes
    label, ids = _codes(per_rollout("prompt_ids", prompt_ids, total, sizes)[starts])
    dataset = np.zeros_like(label)
    if datasets is not None:
        dataset, _ = _codes(per_rollout("datasets", datasets, total, sizes)[starts])
    pairs, counts = np.unique(dataset * len(ids) + label, return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"a row of rewards holds one prompt's rollouts, and {counts.max()} rows have the prompt id "
            f"{ids[pairs[counts.argmax()] % len(ids)]!r:.80}. If a row is one rollout's tokens, pass rewards.sum(-1). "
            "If the rows are different prompts, give them different ids. If they are all rollouts of that prompt, pass "
            "them flat, with an id for each."
        )


def _unmasked(values: Any) -> tuple[Any, Any]:
    """Return ``values`` with zeros under the masks, and a flat array of which were masked, or False without a mask."""
    if np.ma.isMaskedArray(values):
        return values.filled(0), np.ma.getmaskarray(values).ravel()
    if isinstance(values, list | tuple) and any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, values))):
        return [np.ma.filled(row, 0) for row in values], np.hstack([np.ma.getmaskarray(row) for row in values])
    return values, False


def numbers(name: str, argument: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return an argument as flat floats, with the length of each row if it had a row for each prompt."""
    try:
        array, sizes, is_flat_enough = _as_array(argument)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, flat or in a row for each prompt: {error}") from None
    if array.dtype.kind not in "biuf" or not is_flat_enough:
        raise ValueError(f"{name} must be numbers, flat or in a row for each prompt; got {argument!r:.80}")
    if sizes is not None and array.size and not sizes.all():
        raise ValueError(f"prompt {sizes.argmin()} has no {name}")
    values = array.astype(np.float64).ravel()
    finite = np.isfinite(values)
    if not finite.all():
        raise ValueError(f"{name}[{finite.argmin()}] is {values[finite.argmin()]}; every one must be finite")
    return values, sizes


def _as_array(argument: Any) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """Return an array, the lengths of its rows if it has any, and whether it is nested no deeper than rows."""
    sizes = None
    if isinstance(argument, list | tuple) and argument and (_has_tensor(argument) or np.ndim(argument[0])):
        rows = [to_numpy(row) for row in argument]
        if rows[0].ndim:
            sizes = np.array([len(row) for row in rows])
            array = np.concatenate(rows)
        else:
            array = np.array(rows)
        is_flat_enough = array.ndim == 1
    else:
        array = to_numpy(argument)
        if array.ndim == 2:
            sizes = np.full(len(array), array.shape[1])
        is_flat_enough = array.ndim in (1, 2)
    if array.dtype == object:
        array = np.array(array.tolist())
        is_flat_enough &= array.ndim == 1 or sizes is not None
    return array, sizes, is_flat_enough


def per_rollout(name: str, labels: Any, total: int, sizes: np.ndarray | None) -> np.ndarray:
    """Return one label for each rollout, from one for each rollout or for each prompt."""
    array = _label_array(labels)
    if array.ndim and array.size == total:
        array = array.ravel()
        if name == "prompt_ids" and array.size and sizes is not None and _changes_within_a_row(array, sizes):
            raise ValueError("prompt_ids changes within a row of rewards, which is one prompt's; give an id a row")
        return array
    if array.ndim and sizes is not None and array.size == len(sizes) and name != "rollout_ids":
        return np.repeat(array.ravel(), sizes)
    raise ValueError(f"{name} has {array.size} entries for {total} rewards; give one for each reward")


def _label_array(labels: Any) -> np.ndarray:
    """Make an array of labels. Any but integers stay Python objects, so 1 and "1" stay apart and a tuple is one id."""
    if not isinstance(labels, list | tuple):
        return to_numpy(labels)
    if labels and is_tensor(labels[0]):
        return np.fromiter((label.tolist() for label in labels), object, len(labels))
    if labels and not isinstance(labels[0], int | list | np.ndarray):
        return np.fromiter(labels, object, len(labels))
    if labels and np.ndim(labels[0]):
        return np.concatenate(labels)
    array = to_numpy(labels)
    if array.dtype.kind in "biu":
        return array
    return np.fromiter(labels, object, len(labels))


def _changes_within_a_row(labels: np.ndarray, sizes: np.ndarray) -> bool:
    starts = sizes.cumsum() - sizes
    return bool((np.repeat(labels[starts], sizes) != labels).any())


def _flags(passed: Any, total: int, sizes: np.ndarray | None) -> np.ndarray:
    values, rows = numbers("passed", passed)
    same_rows = rows is None or sizes is None or np.array_equal(rows, sizes)
    if values.size != total or not same_rows or not ((values == 0) | (values == 1)).all():
        raise ValueError(f"passed must hold one true or false for each of the {total} rewards, in their shape")
    return values == 1


def _has_tensor(values: Any) -> bool:
    one_of_each_type = {type(value): value for value in values}
    return any(map(is_tensor, one_of_each_type.values()))


def _codes(labels: np.ndarray) -> tuple[np.ndarray, list[Any]]:
    """Return each label's index among the distinct labels, and those."""
    if labels.dtype.kind in "biu":
        distinct, codes = np.unique(labels, return_inverse=True)
        return codes, distinct.tolist()
    seen: dict[Any, int] = {}
    try:
        codes = np.array([seen.setdefault(label, len(seen)) for label in labels.tolist()])
    except TypeError as error:
        raise ValueError(f"ids must be numbers, strings or tuples: {error}") from None
    if any(label is None or label != label for label in seen):
        raise ValueError("an id is None or NaN, so its rollouts cannot be grouped")
    return codes, list(seen)


def _blocks(total: int, size: int | None) -> np.ndarray:
    if size is None:
        raise ValueError("say which rollouts share a prompt: give prompt_ids or rollouts_per_prompt")
    if total % size:
        raise ValueError(f"{total} rewards do not split into groups of rollouts_per_prompt={size}")
    return np.full(total // size, size)


def _all_or_nothing(rewards: np.ndarray, masked: np.ndarray) -> np.ndarray:
    try:
        return passing.passes(np.where(masked, np.nan, rewards))
    except passing.PartialRewards as error:
        raise ValueError(f"{error}; say which rollouts count, as in passed=rewards >= 0.8") from None
