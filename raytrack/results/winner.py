"""Who won a sweep. Every command, ``Experiment.best`` and the report ask here.

1. Where the sweep has whole checkpoints with a finite score, the winner is the best of them.
2. The winner of ``revalidate`` comes before that, unless a better score was saved after it was chosen.
3. Where there is no such checkpoint, the best validation wins.

Equal scores go by ``policy.objective.precedence``. Retention uses it too, and so never deletes the winner.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import dropwhile, islice

from raytrack._log import logger
from raytrack.engine.events import Revalidated
from raytrack.engine.trial import Checkpoint
from raytrack.metrics.lookup import MISSING, find, names, suggest
from raytrack.policy.objective import Objective, Precedence, precedence, rank
from raytrack.results.checkpoint import TrackedCheckpoint, tracked
from raytrack.results.curves import Point, point_of
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial


@dataclass
class Standing:
    """A score by which a trial competes: that of a checkpoint, or else of a validation."""

    trial: StoredTrial
    point: Point | None  # None if the trial has no score.
    saved: Checkpoint | None = None
    finalist: Revalidated | None = None  # Its fresh score, if ``revalidate`` chose the winner.
    accuracy: float = 0.0  # It decides between equal scores: see ``Objective.accuracies``.

    @property
    def checkpoint(self) -> TrackedCheckpoint:
        assert self.saved is not None
        return tracked(self.trial.folder, self.trial.state.trial_id, self.saved)

    def is_whole(self) -> bool:
        """Compare its checkpoint's files with their manifest."""
        return self.saved is not None and self.trial.is_whole(self.saved)

    def precedence(self, mode: str) -> Precedence:
        score = None
        if self.point:
            score = self.point.score
        saved_at = 0.0
        if self.saved:
            saved_at = self.saved.time
        return precedence(score, mode, (self.trial.state.number, self.trial.folder.name), saved_at, self.accuracy)


def standings(sweep: StoredSweep, objective: Objective, curves: Mapping[StoredTrial, list[Point]]) -> list[Standing]:
    """Rank the trials, with the winner first. Those that stand on a checkpoint come before those that have none."""
    contest = _contest(sweep, objective)
    if sweep.retention.overall and objective == sweep.retention.objective:
        # Beyond the sweep's limit a checkpoint is only a resume point, and its trial's better ones are deleted.
        from_the_winner = dropwhile(lambda standing: not standing.is_whole(), contest)
        contest = list(islice(from_the_winner, sweep.retention.overall))

    best_saved: dict[StoredTrial, Standing] = {}
    for standing in contest:
        if standing.trial in best_saved:
            continue
        # The overview spares a request for each trial, so there only the winner's files are listed.
        is_trusted = sweep.from_overview and bool(best_saved)
        if is_trusted or standing.is_whole():
            best_saved[standing.trial] = standing

    others = [Standing(trial, peak(curves[trial], objective.mode)) for trial in sweep.trials if trial not in best_saved]
    others.sort(key=lambda standing: standing.precedence(objective.mode))
    return [*best_saved.values(), *others]


def peak(curve: Iterable[Point], mode: str) -> Point | None:
    """Find a trial's best validation, saved or not."""
    return max(curve, key=lambda point: rank(point.score, mode, point.step), default=None)


def best_checkpoint(sweep: StoredSweep, objective: Objective, trial_id: str | None = None) -> TrackedCheckpoint:
    """Find the winner's checkpoint, or the best of one trial. A ``ValueError`` says why if there is none."""
    contest = _contest(sweep, objective)
    if trial_id is not None:
        contest = [standing for standing in contest if standing.trial.state.trial_id == trial_id]
    best = next(_whole(contest), None)
    if best is None and trial_id is not None:
        raise ValueError(f"trial {trial_id} has no checkpoint with a {objective.metric!r}")
    if best is None:
        raise _no_checkpoint(sweep, objective)
    if best.saved and best.saved.doubt:
        logger.warning(f"The best checkpoint, {best.checkpoint.path}, may be incomplete: {best.saved.doubt}.")
    return best.checkpoint


def runner_up(sweep: StoredSweep, objective: Objective, winner_id: str) -> Standing | None:
    """Find the best checkpoint of any trial but the winner's."""
    others = [standing for standing in _contest(sweep, objective) if standing.trial.state.trial_id != winner_id]
    return next(_whole(others), None)


def top_scores(sweep: StoredSweep, objective: Objective, count: int) -> list[TrackedCheckpoint]:
    """List the checkpoints that scored best during the sweep, whatever ``revalidate`` has found since."""
    best = list(islice(_whole(_by_score(sweep, objective)), count))
    if not best:
        raise _no_checkpoint(sweep, objective)
    return [standing.checkpoint for standing in best]


def _whole(contest: Iterable[Standing]) -> Iterator[Standing]:
    return (standing for standing in contest if standing.is_whole())


def _by_score(sweep: StoredSweep, objective: Objective) -> list[Standing]:
    """List the scored checkpoints, best first, without looking at their files."""
    scored = []
    accuracies = {trial: trial.state.accuracies(objective) for trial in sweep.trials}
    for trial, checkpoint in sweep.committed():
        if objective.metric is not None and checkpoint.usable:
            point = point_of(checkpoint.metrics, objective.metric)
            if point is not None:
                accuracy = accuracies[trial].get(point.score, 0.0)
                scored.append(Standing(trial, point, checkpoint, accuracy=accuracy))
    return sorted(scored, key=lambda standing: standing.precedence(objective.mode))


def _contest(sweep: StoredSweep, objective: Objective) -> list[Standing]:
    """List the scored checkpoints in the order in which they would win. The first that is whole does."""
    by_score = _by_score(sweep, objective)
    finalists = _finalists(sweep, objective, by_score)
    return finalists + [standing for standing in by_score if standing.finalist is None]


def _finalists(sweep: StoredSweep, objective: Objective, by_score: list[Standing]) -> list[Standing]:
    """Mark and list the finalists of the newest ``revalidate`` on this objective, if its verdict still holds."""
    leader = next(_whole(by_score), None)
    if leader is None or leader.saved is None:
        return []
    verdict: list[Revalidated] = []
    for results in sweep.finalists:
        if (results[0].metric, results[0].mode) == (objective.metric, objective.mode):
            verdict = results
    if not verdict or leader.saved.time > verdict[0].time:
        return []
    finalists = []
    for result in verdict:
        standing = next((standing for standing in by_score if _is_of(result, standing)), None)
        if result is verdict[0] and (standing is None or not standing.is_whole()):
            return []
        if standing is not None:
            standing.finalist = result
            finalists.append(standing)
    return finalists


def _is_of(result: Revalidated, standing: Standing) -> bool:
    if standing.saved is None or standing.trial.state.trial_id != result.trial_id:
        return False
    if result.name:
        return standing.saved.name == result.name
    return bool(standing.saved.step == result.step)  # The first format has no name.


def _no_checkpoint(sweep: StoredSweep, objective: Objective) -> ValueError:
    why = _why_unscored(sweep, str(objective.metric))
    return ValueError(f"no scored checkpoint for {objective.metric!r} in {sweep.folder.path}. {why}")


def _why_unscored(sweep: StoredSweep, metric: str) -> str:
    checkpoints = sweep.whole()
    if not checkpoints:
        return "There are no checkpoints. `raytrack status` ranks the trials by what they reported."
    if any(find(metric, checkpoint.metrics) is not MISSING for checkpoint in checkpoints):
        return "Its values are all NaN, infinite or not numbers."
    known = sweep.history().column_names
    if metric in known:
        return "It was reported only at steps that saved no checkpoint."
    return suggest(metric, {*known, *names(checkpoints[-1].metrics)})
