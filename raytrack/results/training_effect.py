"""What training did to the winner: its pass@k against that of its own trial's first validation. The report shows it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrack.passk.estimators import pass_at_k
from raytrack.passk.gain import Counts, gain_interval
from raytrack.results.choices import Contest, Pick
from raytrack.results.comparison import Comparison, counts_of, on_shared_prompts, paired
from raytrack.results.completions import SideBySide, side_by_side
from raytrack.results.ties import outcomes_of
from raytrack.results.winner import Standing
from raytrack.store import outcomes

_NEIGHBOURS = 4


@dataclass
class Gains:
    """The winner less the first validation. The two intervals hold together, after the choice of the winner."""

    at_one: Comparison  # At k=1.
    at_most: Comparison  # At the largest k.
    neighbours: int  # How many validations beside the winner's were drawn on.

    @property
    def verdict(self) -> str:
        k = self.at_most.k
        if k == 1 and self.at_one.low > 0:
            return (
                "Training raised pass@1. "
                "One rollout of each prompt cannot tell whether training widened the model or only sharpened it."
            )
        if k == 1:
            return "These prompts show no gain at k=1."
        if self.at_most.low > 0:
            return f"Training widened the model: it solves more prompts even with {k} tries."
        if self.at_one.low > 0:
            at_most = "did not measurably rise"
            if self.at_most.high < 0:
                at_most = "fell"
            return f"Training only sharpened the model: pass@1 rose, and pass@{k} {at_most}."
        return f"These prompts show no gain at k=1 or at k={k}."


@dataclass
class TrainingEffect:
    first_step: Any
    ks: list[int]
    before: list[float]  # pass@k for each of ``ks``.
    after: list[float]
    gains: Gains
    never_solved: list[Any]
    gained: list[SideBySide]
    lost: list[SideBySide]
    has_texts: bool  # Whether the winner's validation kept any completions.


def training_effect(contest: Contest, winner: Standing, metric: str) -> TrainingEffect | None:
    """Compare the winner with its trial's first validation. ``None`` if it is that, or the outcomes are missing."""
    assert winner.point is not None
    trial = winner.trial
    trial_id = trial.state.trial_id
    groups = [group for group in trial.state.counted if not group or metric.startswith(f"{group}/")]
    group = max(groups, key=len, default="")
    all_outcomes = trial.outcomes(group)
    first_step = pc.min(all_outcomes["training_iteration"]).as_py()
    if first_step is None or first_step >= winner.point.step:
        return None

    def outcomes_at(step: Any) -> pa.Table:
        return outcomes.at(all_outcomes, trial_id, step)

    after = outcomes_of(winner, group)
    shared_after, shared_before = on_shared_prompts(after, outcomes_at(first_step))
    if not len(shared_after):
        return None
    gains = gains_of(contest, Pick(trial_id, winner.point), after, first_step, outcomes_at)
    ks = sorted({int(k) for k in np.geomspace(1, gains.at_most.k, 16).round()})

    solved = outcomes.join([all_outcomes, after]).filter(pc.field("passes") > 0)
    solved_ids = set(map(str, solved["prompt_id"].unique().to_pylist()))
    shown_steps = {point.step: point.shown_step for point in contest.curves[trial_id]}
    checkpoint_name = None
    if winner.saved:
        checkpoint_name = winner.saved.name
    texts_after = trial.completions(group, winner.point.step, checkpoint_name)
    texts_before = trial.completions(group, first_step)
    return TrainingEffect(
        first_step=shown_steps.get(first_step, first_step),
        ks=ks,
        before=_pass_at_each(shared_before, ks),
        after=_pass_at_each(shared_after, ks),
        gains=gains,
        never_solved=[prompt_id for prompt_id in after["prompt_id"].to_pylist() if str(prompt_id) not in solved_ids],
        gained=side_by_side(texts_after, texts_before, gains.at_one.gained),
        lost=side_by_side(texts_after, texts_before, gains.at_one.lost),
        has_texts=len(texts_after) > 0,
    )


def gains_of(
    contest: Contest, winner: Pick, after: pa.Table, first_step: Any, outcomes_at: Callable[[Any], pa.Table]
) -> Gains:
    """Measure the winner's gains. ``after`` has its outcomes, and ``outcomes_at`` gives those of its trial's steps."""
    before = outcomes_at(first_step)
    shared_after, shared_before = on_shared_prompts(after, before)
    first = counts_of(shared_before)
    best = counts_of(shared_after)
    largest_k = int(min(first.n.min(), best.n.min()))

    neighbours: list[Counts] = []
    for step in _steps_beside(contest, winner, first_step):
        _, table = on_shared_prompts(shared_after, outcomes_at(step))
        if len(table) == len(shared_after) and counts_of(table).n.min() >= largest_k:
            neighbours.append(counts_of(table))
    trained = contest.after_training()
    choices = trained.choices(winner.point)
    stretches = trained.stretches(winner.point, 1 + len(neighbours))

    def gain_at(k: int) -> Comparison:
        low, high = gain_interval(first, best, neighbours, k, choices, stretches)
        return replace(paired(after, before, k, choices), low=low, high=high)

    return Gains(gain_at(1), gain_at(largest_k), len(neighbours))


def _steps_beside(contest: Contest, winner: Pick, first_step: Any) -> list[Any]:
    """List the steps of the validations nearest to the winner's. One that scored higher cannot speak for it."""
    steps = []
    for point in contest.curves[winner.trial_id]:
        is_no_better = contest.sign * (point.score - winner.point.score) <= 0
        if is_no_better and point.step > first_step and point.step != winner.point.step:
            steps.append(point.step)
    steps.sort(key=lambda step: (abs(step - winner.point.step), -step))
    return steps[:_NEIGHBOURS]


def _pass_at_each(table: pa.Table, ks: list[int]) -> list[float]:
    counts = counts_of(table)
    return [float(pass_at_k(counts.n, counts.passes, k).mean()) for k in ks]
