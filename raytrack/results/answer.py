"""What a finished sweep found: its winner, how sure that is, and what training did to it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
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
from raytrack.results.leaderboard import BoardEntry, Leaderboard, inside, paired_or_none, validation_of
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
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
    before: list[float]
    after: list[float]
    at_one: Comparison
    at_most: Comparison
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
            at_most = "fell" if self.at_most.high < 0 else "did not measurably rise"
            return f"Training only sharpened the model: pass@1 rose, and pass@{k} {at_most}."
        return f"These prompts show no gain at k=1 or at k={k}."


@dataclass
class Answer:
    winner: Contender
    progress: TrainingEffect | None
    second: Contender | None = None
    comparison: Comparison | None = None
    on_fresh: bool = False
    tied: bool | None = None  # None if there is nothing to tell by.
    ahead: bool = True
    compared_at: Point | None = None  # The winner's validation during the sweep, if only it has a fresh score.


def answer(sweep: StoredSweep, board: Leaderboard) -> Answer | None:
    if board.leader is None:
        return None
    pair = _contenders(sweep, board)
    winner = pair[0]
    progress = _progress(winner.standing.trial, board.metric, winner)
    if len(pair) == 1:
        return Answer(winner, progress)
    second = pair[1]
    table, k = settings.fresh_outcomes(sweep.folder, second.standing.finalist) if second.fresh else (None, None)
    if k:
        comparison = paired_or_none(*((outcomes.at(table, one.entry.trial_id, one.point.step), k) for one in pair))
    else:
        validations = (validation_of(one.standing, board.metric) for one in pair)
        comparison = paired_or_none(*validations)
    compared_at = winner.standing.point if winner.fresh and not second.fresh else None
    own = compared_at or winner.point
    can_tell = own.low is not None or own.score == second.point.score
    tied = comparison.tied if comparison else inside(own, second.point) if can_tell else None
    lead = comparison.difference if comparison else own.score - second.point.score
    return Answer(winner, progress, second, comparison, bool(k), tied, sign_of(board.mode) * lead > 0, compared_at)


def reported_k(sweep: StoredSweep, board: Leaderboard) -> int | None:
    """That of the score, if it is a pass@k."""
    if not board.metric.endswith("pass_k") or not board.trials:
        return outcomes.k_in(board.metric)
    leader = next(one for one in sweep.trials if one.state.trial_id == board.trials[0].trial_id)
    name = sibling(board.metric, "k")
    return next((int(k) for row in leader.history([name]).to_pylist() if (k := score(name, row))), None)


def finalist_ties(sweep: StoredSweep) -> list[bool]:
    """For each finalist of the newest round, whether it ties with the winner."""
    finalists = sweep.finalists[-1] if sweep.finalists else []
    table, k = settings.fresh_outcomes(sweep.folder)
    own = [outcomes.at(table, one.trial_id, one.step) for one in finalists]
    return [paired(own[0], own[at], k).tied if k else one.tied for at, one in enumerate(finalists)]


def _contenders(sweep: StoredSweep, board: Leaderboard) -> list[Contender]:
    """Describe the winner, and the runner-up if there is one."""
    objective = Objective(board.metric, board.mode)
    entries = {entry.trial_id: entry for entry in board.trials}
    curves = {trial: entries[trial.state.trial_id].curve for trial in sweep.trials}
    leaders = standings(sweep, objective, curves)[:2]
    if leaders[0].saved:
        second = runner_up(sweep, objective, leaders[0].trial.state.trial_id)
        leaders[1:] = [second] if second else []
    contenders = []
    for standing in leaders:
        point, fresh, state = standing.point, standing.finalist, standing.trial.state
        if point is None:
            continue
        if fresh:
            point = Point(point.step, point.global_step, fresh.score, fresh.low, fresh.high)
        contender = Contender(entries[state.trial_id], standing, point, state.config, None, fresh is not None)
        if standing.saved:
            contender.config, contender.checkpoint = standing.saved.config, standing.checkpoint
        contenders.append(contender)
    return contenders


def _progress(trial: StoredTrial, metric: str, winner: Contender) -> TrainingEffect | None:
    group = max((one for one in trial.state.counted if not one or metric.startswith(f"{one}/")), key=len, default="")
    every, step = trial.outcomes(group), winner.point.step
    first = pc.min(every["training_iteration"]).as_py()
    before, after = (outcomes.at(every, trial.state.trial_id, one) for one in (first or 0, step))
    if not len(after) or first >= step or (at_one := paired_or_none((after, 1), (before, 1))) is None:
        return None
    both = [a.filter(pc.is_in(a["prompt_id"], b["prompt_id"])) for a, b in ((before, after), (after, before))]
    most = min(pc.min(table["n"]).as_py() for table in both)
    ks = sorted({int(k) for k in np.geomspace(1, most, 16).round()})
    curves = [[float(pass_at_k(one["n"].to_numpy(), one["passes"].to_numpy(), k).mean()) for k in ks] for one in both]
    solved = every.filter(pc.greater(every["passes"], 0))["prompt_id"].unique()
    never = after["prompt_id"].filter(pc.invert(pc.is_in(after["prompt_id"], solved))).to_pylist()
    shown = next((point.shown_step for point in winner.entry.curve if point.step == first), first)
    now, then = (trial.completions(group, one) for one in (step, first))
    texts = (side_by_side(now, then, ids) for ids in (at_one.gained, at_one.lost))
    return TrainingEffect(shown, ks, curves[0], curves[1], at_one, paired(after, before, most), never, *texts)
