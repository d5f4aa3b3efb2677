"""Compare two checkpoints prompt by prompt."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrack._log import logger
from raytrack.metrics.checks import whole_number
from raytrack.passk.estimators import pass_at_k
from raytrack.passk.paired import paired_interval
from raytrack.results.checkpoint import TrackedCheckpoint
from raytrack.results.stored_sweep import is_by_command
from raytrack.results.stored_trial import StoredTrial
from raytrack.store import outcomes, settings
from raytrack.store.folder import Folder


@dataclass(frozen=True)
class Comparison:
    """What ``compare`` found. A prompt is solved if any of its rollouts passed.

    Attributes:
        difference: ``a``'s pass@k less ``b``'s, on the prompts that both were validated on.
        low: The lower end of its 95% interval, for unseen prompts.
        high: The upper end.
        k: The k of that pass@k.
        prompts: How many prompts were paired.
        gained: The ids of the prompts that ``a`` solved and ``b`` did not.
        lost: Those that ``b`` solved and ``a`` did not.
        never_solved: Those that neither solved.
        only_a: Those that only ``a`` was validated on. They count in none of the figures.
        only_b: The same for ``b``.
    """

    difference: float
    low: float
    high: float
    k: int
    prompts: int
    gained: list[Any] = field(repr=False)
    lost: list[Any] = field(repr=False)
    never_solved: list[Any] = field(repr=False)
    only_a: list[Any] = field(repr=False)
    only_b: list[Any] = field(repr=False)

    @property
    def tied(self) -> bool:
        """Whether the interval holds zero, so that these prompts do not tell the two apart."""
        return self.low <= 0 <= self.high

    def __str__(self) -> str:
        verdict = "a tie" if self.tied else "the first is better" if self.low > 0 else "the second is better"
        return (
            f"pass@{self.k} differs by {self.difference:+.3f} (95% interval {self.low:+.3f} to {self.high:+.3f}) on "
            f"{self.prompts:,} prompts: {verdict}. {len(self.gained):,} gained, {len(self.lost):,} lost, "
            f"{len(self.never_solved):,} solved by neither. {_left_out(self)}"
        ).rstrip()


def compare(a: TrackedCheckpoint, b: TrackedCheckpoint, metric: str = "val", k: int | None = None) -> Comparison:
    """Compare two checkpoints, of one sweep or of two, on the prompts that both were validated on.

    Both need outcomes, which ``score_rollouts(..., keep_outcomes=True)`` keeps. Prompts are paired by their ids.

    The interval is Student's on the per-prompt differences, widened where few prompts differ. The side with more
    rollouts has an advantage in ``gained`` and ``lost``, but not in the difference.

    Args:
        a: A checkpoint from ``Experiment.best`` or ``Experiment.checkpoints``.
        b: The one to compare it with.
        metric: The name that the scores were reported under, or one of its scores such as ``"val/pass@1"``.
            ``"revalidate"`` takes the fresh rollouts of the newest ``revalidate``.
        k: Any k up to the fewest rollouts of a prompt. By default the k that was reported, or the smaller of two.
    """
    for name, one in (("a", a), ("b", b)):
        if not isinstance(one, TrackedCheckpoint):
            raise TypeError(f"{name} must be a TrackedCheckpoint, such as experiment.best(metric); got {one!r:.80}")
    named = outcomes.k_in(metric)
    if named is not None and k not in (None, named):
        raise ValueError(f"metric={metric!r} and k={k!r} disagree; give one of them")
    k = k if named is None else named
    (first, first_k), (second, second_k) = outcomes_of(a, metric), outcomes_of(b, metric)
    found = paired(first, second, min(filter(None, [first_k, second_k]), default=None) if k is None else k)
    if left_out := _left_out(found):
        logger.warning(left_out)
    return found


def outcomes_of(checkpoint: TrackedCheckpoint, metric: str) -> tuple[pa.Table, int | None]:
    """With the k that they were scored at."""
    trial, _, name = checkpoint.path.rpartition("/")
    if metric == settings.REVALIDATE:
        table, k = settings.fresh_outcomes(Folder(checkpoint.filesystem, trial.rpartition("/")[0]))
        table, kept = outcomes.at(table, checkpoint.trial_id, checkpoint.step), "Only finalists have these."
    else:
        stored = StoredTrial(Folder(checkpoint.filesystem, trial))
        metric = outcomes.group_of(metric, stored.state.counted)
        table, kept = stored.outcomes(metric, checkpoint.step, name), outcomes.advice(metric, stored.state.counted)
        if not stored.state.counted and is_by_command(Folder(checkpoint.filesystem, trial.rpartition("/")[0])):
            kept = "Sweeps under --trainer trl and verl keep them."
        k = int(checkpoint.score(f"{metric}/k".lstrip("/")) or 0)
    if not len(table):
        raise ValueError(f"{checkpoint.path} has no outcomes of {metric!r}. {kept}")
    return table, k or None


def paired(a: pa.Table, b: pa.Table, k: int | None) -> Comparison:
    """Each table has the outcomes of one validation. Without ``k``, it is the largest that the rollouts allow."""
    if a["prompt_id"].type != b["prompt_id"].type:
        a, b = outcomes.with_text_ids(a), outcomes.with_text_ids(b)
    ids, others = (table["prompt_id"].combine_chunks() for table in (a, b))
    where = pc.index_in(ids, others)
    only_a, only_b = ids.filter(where.is_null()), others.filter(pc.invert(pc.is_in(others, ids)))
    if len(only_a) == len(ids):
        raise ValueError(
            f"the two have no prompt in common: one has ids such as {ids[0].as_py()!r:.60}, and the other such as "
            f"{others[0].as_py()!r:.60}. Validate both on the same prompts, under the same ids."
        )
    a, b = a.filter(where.is_valid()), b.take(where.drop_null())
    n, passes = (np.array([a[name].to_numpy(), b[name].to_numpy()]) for name in ("n", "passes"))
    k = int(n.min()) if k is None else whole_number("k", k)
    if k > n.min():
        prompt = a["prompt_id"][int(n.min(0).argmin())].as_py()
        raise ValueError(f"k={k} needs {k} rollouts of each prompt, and prompt {prompt!r:.60} has {n.min()}")
    differences = np.subtract(*pass_at_k(n, passes, k))
    by_a, by_b = passes > 0
    kinds = [a["prompt_id"].filter(pa.array(kind)) for kind in (by_a & ~by_b, by_b & ~by_a, ~by_a & ~by_b)]
    named = [kind.to_pylist() for kind in (*kinds, only_a, only_b)]
    return Comparison(float(differences.mean()), *paired_interval(differences), k, len(a), *named)


def _left_out(found: Comparison) -> str:
    sides = [
        f"{len(ids):,} prompts that only the {side} has ({', '.join(f'{one!r:.40}' for one in ids[:3])}"
        f"{', ...' * (len(ids) > 3)})"
        for side, ids in (("first", found.only_a), ("second", found.only_b))
        if ids
    ]
    return f"The comparison leaves out {' and '.join(sides)}." if sides else ""
