"""What the winner should score on fresh rollouts. ``status``, the report and the model card show it."""

import math
from dataclasses import dataclass

import numpy as np

from raytrack.metrics.lookup import score, sibling
from raytrack.passk.luck import rollout_noise, without_luck
from raytrack.results.choices import Contest, fresh_point
from raytrack.results.comparison import counts_of, on_shared_prompts
from raytrack.results.curves import Point
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.ties import PromptOutcomes, row_of
from raytrack.results.winner import Standing
from raytrack.store import outcomes, settings


@dataclass(frozen=True)
class Expected:
    """The winner's score without the luck that helped it to win."""

    score: float
    low: float | None  # The ends of its 95% interval, which is as wide as the winner's own.
    high: float | None
    among: int  # How many scores the winner was chosen from.

    def __str__(self) -> str:
        text = f"Expect {self.score:.3f}"
        if self.low is not None and self.high is not None:
            text += f" (95% interval {self.low:.3f} to {self.high:.3f})"
        text += " on fresh rollouts"
        if self.among > 1:
            text += f", as the best of {self.among:,} validations is partly luck"
        return f"{text}."


def expected_of(contest: Contest, winner: Point, noise: float) -> Expected:
    """Take the luck out of the winner's score. ``noise`` is its standard error on the same prompts."""
    errors = np.full(len(contest.points), noise)
    if winner.rollouts:
        rollouts = np.array([point.rollouts or winner.rollouts for point in contest.points])
        errors *= np.sqrt(winner.rollouts / rollouts)
    merit = contest.sign * winner.score
    merits = contest.merits
    if merit not in merits:  # A restart has left its checkpoint behind, so no curve has it.
        merits = np.append(merits, merit)
        errors = np.append(errors, noise)
    fresh_score = contest.sign * without_luck(merit, noise, merits, errors)
    if winner.low is None or winner.high is None:
        return Expected(fresh_score, None, None, len(merits))
    if fresh_score == winner.score:
        return Expected(fresh_score, winner.low, winner.high, len(merits))
    # Near 0 and 1 the winner's interval is lopsided, and would not fit a score further in.
    arm = max(winner.score - winner.low, winner.high - winner.score)
    return Expected(fresh_score, max(0.0, fresh_score - arm), min(1.0, fresh_score + arm), len(merits))


def expected_of_leader(
    sweep: StoredSweep, contest: Contest, leader: Standing, validation: PromptOutcomes | None, metric: str
) -> Expected | None:
    """Find the noise of the leader's score, and take it out. ``None`` if nothing shows how noisy the score is."""
    if leader.point is None:
        return None
    if leader.finalist:
        return _expected_of_finalist(sweep, leader)
    if validation is None:
        noise = _reported_noise(leader, metric)
    elif validation.counts.n.max() > 1:
        noise = rollout_noise(validation.counts.n, validation.counts.passes, validation.k)
    else:
        noise = _noise_between_validations(contest, leader, validation, metric)
    if noise is None:
        return None
    return expected_of(contest, leader.point, noise)


def _expected_of_finalist(sweep: StoredSweep, leader: Standing) -> Expected | None:
    """The winner of ``revalidate`` is the best of a few fresh scores, and so it had a little luck too."""
    finalist = leader.finalist
    assert finalist is not None
    try:
        table, k = settings.fresh_outcomes(sweep.folder, finalist)
    except FileNotFoundError:
        return None
    if not k:
        return None
    counts = PromptOutcomes(outcomes.at(table, finalist.trial_id, finalist.step), k).counts
    finalists = next(results for results in sweep.finalists if finalist in results)
    noise = rollout_noise(counts.n, counts.passes, k)
    return expected_of(Contest.of_finalists(finalists), fresh_point(finalist), noise)


def _reported_noise(leader: Standing, metric: str) -> float | None:
    """Read the standard error that ``score_rollouts`` gave, unless it had too few rollouts and so errs high."""
    names = [f"{metric}_se", *(sibling(metric, leaf) for leaf in ("rollouts", "prompts", "k"))]
    row = row_of(leader, names)
    error, rollouts, prompts, k = (score(name, row) for name in names)
    if error is None or not (rollouts and prompts and k):
        return None
    if metric == sibling(metric, "accuracy"):
        k = 1
    if rollouts < 2 * k * prompts:
        return None
    return error


def _noise_between_validations(
    contest: Contest, leader: Standing, validation: PromptOutcomes, metric: str
) -> float | None:
    """One rollout of a prompt shows no noise. So take what changed between the leader's validation and the nearest."""
    assert leader.point is not None
    trial = leader.trial
    step = leader.point.step
    others = [point.step for point in contest.curves[trial.state.trial_id] if point.step != step]
    if not others:
        return None
    nearest = min(others, key=lambda other: abs(other - step))
    table = trial.outcomes(outcomes.group_of(metric, trial.state.counted), nearest)
    leaders, nearests = map(counts_of, on_shared_prompts(validation.table, table))
    if len(leaders.n) < 2:
        return None
    differences = leaders.passes / leaders.n - nearests.passes / nearests.n
    return math.sqrt(differences.var(ddof=1) / 2 / len(validation.table))
