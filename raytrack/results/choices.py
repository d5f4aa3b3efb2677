"""Count the scores that a checkpoint was picked from, so that a verdict on it can allow for the choice.

The leaderboard's ties, ``compare`` and the report all count here, and so agree. That takes scores, and no outcomes.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from raytrack.engine.events import Revalidated
from raytrack.metrics.checks import sign_of
from raytrack.policy.objective import Objective
from raytrack.results.curves import Point, curve_of
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.winner import standings


@dataclass(frozen=True)
class Pick:
    """One validation of one trial."""

    trial_id: str
    point: Point


class Contest:
    """Every validation of a sweep. ``curves`` are by trial id, in the leaderboard's order."""

    def __init__(self, curves: Mapping[str, Sequence[Point]], mode: str) -> None:
        self.curves = curves
        self._mode = mode
        self.sign = sign_of(mode)
        self.points = [point for curve in curves.values() for point in curve]
        self.merits = self.sign * np.array([point.score for point in self.points], float)  # Higher is better.
        self._places = {trial_id: place for place, trial_id in enumerate(curves)}
        self._starts = np.cumsum([0, *map(len, curves.values())]).tolist()

    @classmethod
    def of_sweep(cls, sweep: StoredSweep, objective: Objective) -> "Contest":
        curves = {trial: curve_of(trial, str(objective.metric)) for trial in sweep.trials}
        ranked = [standing.trial for standing in standings(sweep, objective, curves)]
        return cls({trial.state.trial_id: curves[trial] for trial in ranked}, objective.mode)

    @classmethod
    def of_finalists(cls, finalists: Iterable[Revalidated]) -> "Contest":
        """Make the contest of one round of ``revalidate``, whose results come best first."""
        curves: dict[str, list[Point]] = {}
        for finalist in finalists:
            curves.setdefault(finalist.trial_id, []).append(fresh_point(finalist))
        return cls(curves, "max")

    def after_training(self) -> "Contest":
        """Leave out each trial's first validation, which can show no gain."""
        return Contest({trial_id: curve[1:] for trial_id, curve in self.curves.items()}, self._mode)

    def choices(self, point: Point) -> int:
        """Count the validations of the whole sweep that could have taken this one's place."""
        return self._picked_from(point, self.merits)

    def choices_of_pair(self, first: Pick, second: Pick) -> int:
        """Count the pairs that could have been compared in place of this one."""
        upper, lower = sorted((first, second), key=lambda pick: self._places[pick.trial_id])
        place = self._places[lower.trial_id]
        if first.trial_id == second.trial_id:
            either = max(self.choices(first.point), self.choices(second.point))
            return max(1, min(either, len(self.points) - 1))
        # Luck in a trial further down would have made that one the lower side, and so it adds to no lead.
        above = self.merits[: self._starts[place]]
        return max(self._picked_from(upper.point, above) * place, self._picked_from(lower.point, self._of(place)))

    def stretches(self, point: Point, length: int) -> int:
        """Count the runs of ``length`` validations in one trial that score about as well as this one."""
        runs = 0
        for place in range(len(self.curves)):
            runs += math.ceil(self._contenders(point, self._of(place)) / length)
        return max(1, runs)

    def _of(self, place: int) -> np.ndarray:
        return self.merits[self._starts[place] : self._starts[place + 1]]

    def _picked_from(self, point: Point, merits: np.ndarray) -> int:
        """The third best of 30 has had about the luck of the best of 10."""
        place = 1 + int((merits > self.sign * point.score).sum())
        return max(1, math.ceil(self._contenders(point, merits) / place))

    def _contenders(self, point: Point, merits: np.ndarray) -> int:
        """Count the scores that are not hopelessly behind: by more than the whole width of the point's interval."""
        if point.low is None or point.high is None:
            return len(merits)
        return int((merits >= self.sign * point.score - (point.high - point.low)).sum())


def fresh_point(finalist: Revalidated, global_step: int | None = None) -> Point:
    """Give a finalist's score on fresh rollouts as a point."""
    return Point(finalist.step, global_step, finalist.score, finalist.low, finalist.high, finalist.rollouts_per_prompt)
