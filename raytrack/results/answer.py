"""What the report opens with: the winner, how sure that is, and what training did to it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrack.engine.rows import Row
from raytrack.metrics.checks import sign_of
from raytrack.metrics.lookup import score, sibling
from raytrack.passk.estimators import pass_at_k
from raytrack.policy.objective import Objective
from raytrack.results.checkpoint import TrackedCheckpoint
from raytrack.results.comparison import Comparison, paired
from raytrack.results.completions import SideBySide, side_by_side
from raytrack.results.curves import Point
from raytrack.results.leaderboard import BoardEntry, Leaderboard
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.results.ties import PromptOutcomes, is_inside_interval, paired_or_none, validation_of
from raytrack.results.winner import Standing, runner_up, standings
from raytrack.store import outcomes, settings


@dataclass
class Contender:
    entry: BoardEntry
    standing: Standing
    point: Point
    config: Row
    checkpoint: TrackedCheckpoint | None  # None if the sweep has no scored checkpoint.
    fresh: bool = False  # Its score is that of ``revalidate``.


@dataclass
class TrainingEffect:
    """The winner against its own trial's first validation."""

    first_step: Any
    ks: list[int]
    before: list[float]  # pass@k for each of ``ks``.
    after: list[float]
    at_one: Comparison  # At k=1.
    at_most: Comparison  # At the largest k.
    never_solved: list[Any]
    gained: list[SideBySide]
    lost: list[SideBySide]

    @property
    def verdict(self) -> str:
        k = self.ks[-1]
        if k == 1:
            return "One rollout of each prompt cannot tell whether training widened the model or only sharpened it."
        if self.at_most.low > 0:
            return f"Training widened the model: it solves more prompts even with {k} tries."
        if self.at_one.low > 0:
            at_most = "did not measurably rise"
            if self.at_most.high < 0:
                at_most = "fell"
            return f"Training only sharpened the model: pass@1 rose, and pass@{k} {at_most}."
        return f"These prompts show no gain at k=1 or at k={k}."


@dataclass
class Answer:
    winner: Contender
    progress: TrainingEffect | None
    second: Contender | None = None
    comparison: Comparison | None = None
    on_fresh: bool = False  # Whether the comparison is of the rollouts of ``revalidate``.
    tied: bool | None = None  # None if there is nothing to tell by.
    ahead: bool = True  # Whether the winner is the better of the two in that comparison.
    compared_at: Point | None = None  # The winner's validation during the sweep, if only it has a fresh score.


def answer(sweep: StoredSweep, board: Leaderboard) -> Answer | None:
    """Describe the winner, and compare it with the runner-up. ``None`` if no trial has a score."""
    if board.leader is None:
        return None
    contenders = _contenders(sweep, board)
    winner = contenders[0]
    result = Answer(winner, _training_effect(winner.standing.trial, board.metric, winner))
    if len(contenders) == 1:
        return result

    second = contenders[1]
    result.second = second
    validations = _fresh_validations(sweep, winner, second)
    if validations:
        result.on_fresh = True
        result.comparison = paired_or_none(*validations)
    else:
        winners_validation = validation_of(winner.standing, board.metric)
        result.comparison = paired_or_none(winners_validation, validation_of(second.standing, board.metric))
    if winner.fresh and not second.fresh:
        result.compared_at = winner.standing.point

    if result.comparison:
        result.tied = result.comparison.tied
        lead = result.comparison.difference
    else:
        winners_point = result.compared_at or winner.point
        if winners_point.low is not None or winners_point.score == second.point.score:
            result.tied = is_inside_interval(winners_point, second.point)
        lead = winners_point.score - second.point.score
    result.ahead = sign_of(board.mode) * lead > 0
    return result


def _fresh_validations(sweep: StoredSweep, winner: Contender, second: Contender) -> list[PromptOutcomes]:
    """Read the outcomes that ``revalidate`` kept of the two. There are none unless both were finalists."""
    if not second.fresh:
        return []
    table, k = settings.fresh_outcomes(sweep.folder, second.standing.finalist)
    if not k:
        return []
    return [
        PromptOutcomes(outcomes.at(table, contender.entry.trial_id, contender.point.step), k)
        for contender in (winner, second)
    ]


def reported_k(sweep: StoredSweep, board: Leaderboard) -> int | None:
    """Find the k of the leaderboard's score, if that is a pass@k."""
    if not board.metric.endswith("pass_k") or not board.trials:
        return outcomes.k_in(board.metric)
    leader = next(trial for trial in sweep.trials if trial.state.trial_id == board.trials[0].trial_id)
    column = sibling(board.metric, "k")
    for row in leader.history([column]).to_pylist():
        k = score(column, row)
        if k:
            return int(k)
    return None


def finalist_ties(sweep: StoredSweep) -> list[bool]:
    """Tell for each finalist of the newest round whether it ties with the winner."""
    finalists = sweep.newest_finalists
    table, k = settings.fresh_outcomes(sweep.folder)
    if not k:
        return [finalist.tied for finalist in finalists]
    tables = [outcomes.at(table, finalist.trial_id, finalist.step) for finalist in finalists]
    return [paired(tables[0], finalists_table, k).tied for finalists_table in tables]


def _contenders(sweep: StoredSweep, board: Leaderboard) -> list[Contender]:
    """Describe the winner, and the runner-up if there is one."""
    objective = Objective(board.metric, board.mode)
    entries = {entry.trial_id: entry for entry in board.trials}
    curves = {trial: entries[trial.state.trial_id].curve for trial in sweep.trials}
    leaders = standings(sweep, objective, curves)[:2]
    if leaders[0].saved:
        second = runner_up(sweep, objective, leaders[0].trial.state.trial_id)
        leaders = leaders[:1]
        if second:
            leaders.append(second)
    contenders = []
    for standing in leaders:
        point = standing.point
        fresh = standing.finalist
        state = standing.trial.state
        if point is None:
            continue
        if fresh:
            point = Point(point.step, point.global_step, fresh.score, fresh.low, fresh.high)
        contender = Contender(entries[state.trial_id], standing, point, state.config, None, fresh is not None)
        if standing.saved:
            contender.config = standing.saved.config
            contender.checkpoint = standing.checkpoint
        contenders.append(contender)
    return contenders


def _training_effect(trial: StoredTrial, metric: str, winner: Contender) -> TrainingEffect | None:
    """Compare the winner with its trial's first validation. ``None`` if the outcomes of either are missing."""
    groups = [group for group in trial.state.counted if not group or metric.startswith(f"{group}/")]
    group = max(groups, key=len, default="")
    all_outcomes = trial.outcomes(group)
    first_step = pc.min(all_outcomes["training_iteration"]).as_py()
    step = winner.point.step
    before = outcomes.at(all_outcomes, trial.state.trial_id, first_step or 0)
    after = outcomes.at(all_outcomes, trial.state.trial_id, step)
    if not len(after) or first_step >= step:
        return None
    at_one = paired_or_none(PromptOutcomes(after, 1), PromptOutcomes(before, 1))
    if at_one is None:
        return None

    shared_before = before.filter(pc.is_in(before["prompt_id"], after["prompt_id"]))
    shared_after = after.filter(pc.is_in(after["prompt_id"], before["prompt_id"]))
    largest_k = min(pc.min(table["n"]).as_py() for table in (shared_before, shared_after))
    ks = sorted({int(k) for k in np.geomspace(1, largest_k, 16).round()})

    solved = all_outcomes.filter(pc.greater(all_outcomes["passes"], 0))["prompt_id"].unique()
    is_unsolved = pc.invert(pc.is_in(after["prompt_id"], solved))
    shown_step = next((point.shown_step for point in winner.entry.curve if point.step == first_step), first_step)
    texts_after = trial.completions(group, step)
    texts_before = trial.completions(group, first_step)
    return TrainingEffect(
        first_step=shown_step,
        ks=ks,
        before=_pass_at_each(shared_before, ks),
        after=_pass_at_each(shared_after, ks),
        at_one=at_one,
        at_most=paired(after, before, largest_k),
        never_solved=after["prompt_id"].filter(is_unsolved).to_pylist(),
        gained=side_by_side(texts_after, texts_before, at_one.gained),
        lost=side_by_side(texts_after, texts_before, at_one.lost),
    )


def _pass_at_each(table: pa.Table, ks: list[int]) -> list[float]:
    rollouts = table["n"].to_numpy()
    passes = table["passes"].to_numpy()
    return [float(pass_at_k(rollouts, passes, k).mean()) for k in ks]
