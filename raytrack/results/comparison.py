"""Compare two checkpoints prompt by prompt, for ``raytrack.compare`` and for the leaderboard's ties."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrack._log import logger
from raytrack.metrics.checks import whole_number
from raytrack.passk.estimators import pass_at_k
from raytrack.passk.gain import Counts
from raytrack.passk.paired import paired_interval
from raytrack.results.checkpoint import TrackedCheckpoint
from raytrack.results.choices import Contest, Pick, fresh_point
from raytrack.results.curves import point_of
from raytrack.results.pairs import objective_of
from raytrack.results.stored_sweep import StoredSweep, is_by_command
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
        choices: How many pairs this one could have been picked from by its scores. The interval allows for that.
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
    choices: int = 1

    @property
    def tied(self) -> bool:
        """Whether the interval holds zero, so that these prompts do not tell the two apart."""
        return self.low <= 0 <= self.high

    def __str__(self) -> str:
        if self.tied:
            verdict = "a tie"
        elif self.low > 0:
            verdict = "the first is better"
        else:
            verdict = "the second is better"
        text = (
            f"pass@{self.k} differs by {self.difference:+.3f} (95% interval {self.low:+.3f} to {self.high:+.3f}) on "
            f"{self.prompts:,} prompts: {verdict}. {len(self.gained):,} gained, {len(self.lost):,} lost, "
            f"{len(self.never_solved):,} solved by neither."
        )
        if self.choices > 1:
            text += f" The interval allows for picking the best of {self.choices:,} comparisons."
        return f"{text} {_left_out(self)}".rstrip()


def compare(a: TrackedCheckpoint, b: TrackedCheckpoint, metric: str = "val", k: int | None = None) -> Comparison:
    """Compare two checkpoints, of one sweep or of two, on the prompts that both were validated on.

    Both need outcomes, which ``score_rollouts(..., keep_outcomes=True)`` keeps. Prompts are paired by their ids.

    The interval is Student's on the per-prompt differences, widened where few prompts differ. It is wider again for a
    checkpoint that outscored many others of its sweep, as that is partly luck. The side with more rollouts has an
    advantage in ``gained`` and ``lost``, but not in the difference.

    Args:
        a: A checkpoint from ``Experiment.best`` or ``Experiment.checkpoints``.
        b: The one to compare it with.
        metric: The name that the scores were reported under, or one of its scores such as ``"val/pass@1"``.
            ``"revalidate"`` takes the fresh rollouts of the newest ``revalidate``.
        k: Any k up to the fewest rollouts of a prompt. By default the k that was reported, or the smaller of two.
    """
    for name, argument in (("a", a), ("b", b)):
        if not isinstance(argument, TrackedCheckpoint):
            raise TypeError(
                f"{name} must be a TrackedCheckpoint, such as experiment.best(metric); got {argument!r:.80}"
            )
    named_k = outcomes.k_in(metric)
    if named_k is not None:
        if k not in (None, named_k):
            raise ValueError(f"metric={metric!r} and k={k!r} disagree; give one of them")
        k = named_k

    first, first_k = _outcomes_of(a, metric)
    second, second_k = _outcomes_of(b, metric)
    if k is None:
        k = min((reported for reported in (first_k, second_k) if reported), default=None)
    comparison = paired(first, second, k, _choices(a, b, metric))
    left_out = _left_out(comparison)
    if left_out:
        logger.warning(left_out)
    return comparison


def _choices(a: TrackedCheckpoint, b: TrackedCheckpoint, metric: str) -> int:
    """Count the pairs that these two could have been picked from."""
    experiment_a = _folder_of(a).parent.parent
    experiment_b = _folder_of(b).parent.parent
    if (experiment_a.store, experiment_a.path) == (experiment_b.store, experiment_b.path):
        contest, picks = _picks_in(experiment_a, [a, b], metric)
        if len(picks) == 2:
            return contest.choices_of_pair(*picks)
        return max([1, *(contest.choices(pick.point) for pick in picks)])

    choices = 1
    for experiment, checkpoint in ((experiment_a, a), (experiment_b, b)):
        contest, picks = _picks_in(experiment, [checkpoint], metric)
        for pick in picks:
            choices = max(choices, contest.choices(pick.point))
    return choices


def _picks_in(experiment: Folder, checkpoints: list[TrackedCheckpoint], metric: str) -> tuple[Contest, list[Pick]]:
    """Read the scores of a sweep, and find among them those of its checkpoints that have one."""
    picks = []
    if metric == settings.REVALIDATE:
        finalists = settings.finalists(experiment)[-1]
        by_step = {(finalist.trial_id, finalist.step): finalist for finalist in finalists}
        for checkpoint in checkpoints:
            picks.append(Pick(checkpoint.trial_id, fresh_point(by_step[checkpoint.trial_id, checkpoint.step])))
        return Contest.of_finalists(finalists), picks

    sweep = StoredSweep.for_leaderboard(experiment, None)
    objective = objective_of(sweep, metric)
    for checkpoint in checkpoints:
        point = point_of(checkpoint.metrics, str(objective.metric))
        if point is not None:
            picks.append(Pick(checkpoint.trial_id, point))
    return Contest.of_sweep(sweep, objective), picks


def _folder_of(checkpoint: TrackedCheckpoint) -> Folder:
    return Folder(checkpoint.filesystem, checkpoint.path)


def _outcomes_of(checkpoint: TrackedCheckpoint, metric: str) -> tuple[pa.Table, int | None]:
    """Read a checkpoint's outcomes, and the k that they were scored at."""
    folder = _folder_of(checkpoint)
    experiment = folder.parent.parent
    if metric == settings.REVALIDATE:
        fresh, k = settings.fresh_outcomes(experiment)
        table = outcomes.at(fresh, checkpoint.trial_id, checkpoint.step)
        advice = "Only finalists have these."
    else:
        trial = StoredTrial(folder.parent)
        metric = outcomes.group_of(metric, trial.state.counted)
        table = trial.outcomes(metric, checkpoint.step, folder.name)
        advice = outcomes.advice(metric, trial.state.counted)
        if not trial.state.counted and is_by_command(experiment):
            advice = "Sweeps under --trainer trl and verl keep them."
        k = int(checkpoint.score(f"{metric}/k".lstrip("/")) or 0)
    if not len(table):
        raise ValueError(f"{checkpoint.path} has no outcomes of {metric!r}. {advice}")
    return table, k or None


def counts_of(table: pa.Table) -> Counts:
    return Counts(table["n"].to_numpy(), table["passes"].to_numpy())


def on_shared_prompts(a: pa.Table, b: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Cut two tables of outcomes down to the prompts that both have, in the first one's order."""
    a, b = _with_ids_alike(a, b)
    rows_in_b = pc.index_in(a["prompt_id"].combine_chunks(), b["prompt_id"].combine_chunks())
    return a.filter(rows_in_b.is_valid()), b.take(rows_in_b.drop_null())


def _with_ids_alike(a: pa.Table, b: pa.Table) -> tuple[pa.Table, pa.Table]:
    if a["prompt_id"].type == b["prompt_id"].type:
        return a, b
    return outcomes.with_text_ids(a), outcomes.with_text_ids(b)


def paired(a: pa.Table, b: pa.Table, k: int | None, choices: int = 1) -> Comparison:
    """Compare the outcomes of two validations. Without ``k``, it is the largest that the rollouts allow."""
    a, b = _with_ids_alike(a, b)
    ids_a = a["prompt_id"].combine_chunks()
    ids_b = b["prompt_id"].combine_chunks()
    only_a = ids_a.filter(pc.invert(pc.is_in(ids_a, ids_b)))
    only_b = ids_b.filter(pc.invert(pc.is_in(ids_b, ids_a)))
    if len(only_a) == len(ids_a):
        raise ValueError(
            f"the two have no prompt in common: one has ids such as {ids_a[0].as_py()!r:.60}, and the other such as "
            f"{ids_b[0].as_py()!r:.60}. Validate both on the same prompts, under the same ids."
        )

    a, b = on_shared_prompts(a, b)
    rollouts = np.array([a["n"].to_numpy(), b["n"].to_numpy()])
    passes = np.array([a["passes"].to_numpy(), b["passes"].to_numpy()])
    fewest = int(rollouts.min())
    if k is not None:
        k = whole_number("k", k)
    if k is None:
        k = fewest
    elif k > fewest:
        prompt = a["prompt_id"][int(rollouts.min(0).argmin())].as_py()
        raise ValueError(f"k={k} needs {k} rollouts of each prompt, and prompt {prompt!r:.60} has {fewest}")

    scores_a, scores_b = pass_at_k(rollouts, passes, k)
    differences = scores_a - scores_b
    low, high = paired_interval(differences, choices)
    solved_by_a, solved_by_b = passes > 0

    def ids_where(mask: np.ndarray) -> list[Any]:
        return a["prompt_id"].filter(pa.array(mask)).to_pylist()

    return Comparison(
        difference=float(differences.mean()),
        low=low,
        high=high,
        k=k,
        prompts=len(a),
        gained=ids_where(solved_by_a & ~solved_by_b),
        lost=ids_where(solved_by_b & ~solved_by_a),
        never_solved=ids_where(~solved_by_a & ~solved_by_b),
        only_a=only_a.to_pylist(),
        only_b=only_b.to_pylist(),
        choices=choices,
    )


def _left_out(comparison: Comparison) -> str:
    """Say which prompts only one side has. It is empty if there are none."""
    sides = []
    for side, ids in (("first", comparison.only_a), ("second", comparison.only_b)):
        if not ids:
            continue
        examples = [f"{prompt_id!r:.40}" for prompt_id in ids[:3]]
        if len(ids) > 3:
            examples.append("...")
        sides.append(f"{len(ids):,} prompts that only the {side} has ({', '.join(examples)})")
    if not sides:
        return ""
    return f"The comparison leaves out {' and '.join(sides)}."
