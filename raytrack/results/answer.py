"""What a finished sweep found: its winner, how sure that is, and what training did to it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from raytrack.engine.events import Revalidated
from raytrack.engine.rows import Row
from raytrack.metrics.checks import sign_of
from raytrack.metrics.lookup import score, sibling
from raytrack.passk.estimators import pass_at_k
from raytrack.policy.objective import Objective
from raytrack.results.checkpoint import TrackedCheckpoint
from raytrack.results.comparison import Comparison, paired
from raytrack.results.completions import SideBySide, side_by_side
from raytrack.results.leaderboard import Entry, Leaderboard, Point, inside, paired_or_none, validation_of
from raytrack.results.pairs import runner_up
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.store import outcomes, settings


@dataclass
class Contender:
    entry: Entry
    point: Point
    config: Row
    checkpoint: TrackedCheckpoint | None  # None if the sweep has no scored checkpoint.
    fresh: bool = False  # Its score is that of ``revalidate``.


@dataclass
class Progress:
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
    progress: Progress | None
    second: Contender | None = None
    comparison: Comparison | None = None
    on_fresh: bool = False
    tied: bool | None = None  # None if there is nothing to tell by.
    ahead: bool = True
    compared_at: Point | None = None  # The winner's validation during the sweep, if only it has a fresh score.


def answer(sweep: StoredSweep, board: Leaderboard) -> Answer | None:
    if not board.trials or board.trials[0].best is None:
        return None
    trials = {one.state.trial_id: one for one in sweep.trials}
    pair, finalists = _contenders(sweep, board)
    winner = pair[0]
    progress = _progress(trials[winner.entry.trial_id], board.metric, winner)
    if len(pair) == 1:
        return Answer(winner, progress)
    second = pair[1]
    table, k = settings.fresh_outcomes(sweep.folder, finalists[0]) if second.fresh else (None, None)
    if k:
        comparison = paired_or_none(*((outcomes.at(table, one.entry.trial_id, one.point.step), k) for one in pair))
    else:
        validations = (validation_of(trials[one.entry.trial_id], board.metric, one.point.step) for one in pair)
        comparison = paired_or_none(*validations)
    during = (point for point in winner.entry.curve if point.step == winner.point.step)
    compared_at = next(during, None) if winner.fresh and not second.fresh else None
    own = compared_at or winner.point
    can_tell = own.low is not None or own.score == second.point.score
    tied = comparison.tied if comparison else inside(own, second.point) if can_tell else None
    lead = comparison.difference if comparison else own.score - second.point.score
    return Answer(winner, progress, second, comparison, bool(k), tied, sign_of(board.mode) * lead > 0, compared_at)


def best_checkpoints(sweep: StoredSweep, board: Leaderboard) -> dict[str, TrackedCheckpoint]:
    """Each trial's best that is still kept."""
    found: dict[str, TrackedCheckpoint] = {}
    with suppress(ValueError):  # There is none.
        for one in sweep.ranked(Objective(board.metric, board.mode)):
            found.setdefault(one.trial_id, one)
    return found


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


def _contenders(sweep: StoredSweep, board: Leaderboard) -> tuple[list[Contender], list[Revalidated]]:
    """The winner and the runner-up, and the round of ``revalidate`` that chose the winner, if one did."""
    objective, entries = Objective(board.metric, board.mode), {entry.trial_id: entry for entry in board.trials}
    try:
        best = sweep.best(objective)
    except ValueError:
        configs = {trial.state.trial_id: trial.state.config for trial in sweep.trials}
        return [Contender(one, one.best, configs[one.trial_id], None) for one in board.trials[:2] if one.best], []
    finalists, pair = sweep.round_won_by(best, objective), []
    for one in filter(None, [best, runner_up(sweep, objective, best)]):
        entry, own = entries[one.trial_id], objective.score(one.metrics) or 0.0
        fresh = next((f for f in finalists if (f.trial_id, f.step) == (one.trial_id, one.step)), None)
        found = fresh or next((p for p in entry.curve if (p.step, p.score) == (one.step, own)), None)
        figures = (found.score, found.low, found.high) if found else (own, None, None)
        pair.append(Contender(entry, Point(one.step, one.global_step, *figures), one.config, one, fresh is not None))
    return pair, finalists


def _progress(trial: StoredTrial, metric: str, winner: Contender) -> Progress | None:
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
    return Progress(shown, ks, curves[0], curves[1], at_one, paired(after, before, most), never, *texts)
