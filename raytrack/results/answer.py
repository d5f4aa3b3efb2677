"""What the report opens with: the winner, how sure that is, and what training did to it."""

from dataclasses import dataclass

from raytrack.engine.events import Revalidated
from raytrack.engine.rows import Row
from raytrack.metrics.checks import sign_of
from raytrack.metrics.lookup import score, sibling
from raytrack.policy.objective import Objective
from raytrack.results.checkpoint import TrackedCheckpoint
from raytrack.results.choices import Contest, Pick, fresh_point
from raytrack.results.comparison import Comparison, paired
from raytrack.results.curves import Point
from raytrack.results.leaderboard import BoardEntry, Leaderboard, contest_of
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.ties import PromptOutcomes, paired_or_none, tied_by_intervals, validation_of
from raytrack.results.training_effect import TrainingEffect, training_effect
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

    @property
    def pick(self) -> Pick:
        """Its validation during the sweep."""
        assert self.standing.point is not None
        return Pick(self.entry.trial_id, self.standing.point)

    @property
    def is_first_validation(self) -> bool:
        return all(point.step >= self.point.step for point in self.entry.curve)


@dataclass
class Answer:
    winner: Contender
    progress: TrainingEffect | None
    validations: int  # Of the whole sweep.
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
    contest = contest_of(board)
    result = Answer(winner, training_effect(contest, winner.standing, board.metric), len(contest.points))
    if len(contenders) == 1:
        return result

    second = contenders[1]
    result.second = second
    choices = contest.choices_of_pair(winner.pick, second.pick)
    if winner.standing.finalist and second.standing.finalist:
        choices = _choices_among_finalists(sweep, winner.standing.finalist, second.standing.finalist)
    validations = _fresh_validations(sweep, winner, second)
    result.on_fresh = bool(validations)
    if validations:
        result.comparison = paired_or_none(validations[0], validations[1], choices)
    else:
        winners_validation = validation_of(winner.standing, board.metric)
        result.comparison = paired_or_none(winners_validation, validation_of(second.standing, board.metric), choices)
    if winner.fresh and not second.fresh:
        result.compared_at = winner.standing.point

    if result.comparison:
        result.tied = result.comparison.tied
        lead = result.comparison.difference
    else:
        winners_point = result.compared_at or winner.point
        if winners_point.low is not None or winners_point.score == second.point.score:
            result.tied = tied_by_intervals(winners_point, second.point, choices)
        lead = winners_point.score - second.point.score
    result.ahead = sign_of(board.mode) * lead > 0
    return result


def _choices_among_finalists(sweep: StoredSweep, winner: Revalidated, other: Revalidated) -> int:
    finalists = next(results for results in sweep.finalists if winner in results)
    picks = [Pick(finalist.trial_id, fresh_point(finalist)) for finalist in (winner, other)]
    return Contest.of_finalists(finalists).choices_of_pair(*picks)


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
    winner = finalists[0]
    winners_table = outcomes.at(table, winner.trial_id, winner.step)
    ties = []
    for finalist in finalists:
        finalists_table = outcomes.at(table, finalist.trial_id, finalist.step)
        ties.append(paired(winners_table, finalists_table, k, _choices_among_finalists(sweep, winner, finalist)).tied)
    return ties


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
            point = fresh_point(fresh, point.global_step)
        contender = Contender(entries[state.trial_id], standing, point, state.config, None, fresh is not None)
        if standing.saved:
            contender.config = standing.saved.config
            contender.checkpoint = standing.checkpoint
        contenders.append(contender)
    return contenders
