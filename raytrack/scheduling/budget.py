"""How many trials a budget buys, and where they are halved. All costs are in whole trainings."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real
from typing import NamedTuple

from raytrack.metrics.checks import whole_number
from raytrack.policy.finalists import second_round
from raytrack.policy.plan import late_schedule
from raytrack.scheduling.ladder import quota

MOST_BUDGET = 1000
_RUNGS = (0.1, 0.3)  # Of max_t.
_FINALIST_SHARE = 0.25
_FINALIST_VALIDATIONS = 4  # revalidate draws 8k rollouts a round, and a validation is taken to draw 2k.


class Stage(NamedTuple):
    until: float
    trials: int
    training: float
    validation: float


@dataclass(frozen=True)
class Spending:
    budget: float
    max_t: int
    validation_share: float
    rungs: tuple[float, ...]
    reduction_factor: float
    trials: int
    finalists: int
    places: tuple[int, ...] = ()  # The fewest that go on from each of the first rungs.

    @property
    def stages(self) -> list[Stage]:
        validations, stages, trials = late_schedule(list(self.rungs), self.max_t).at, [], self.trials
        for at, (start, end) in enumerate(pairwise((0, *self.rungs, self.max_t))):
            validation = sum(start < t <= end for t in validations) * self._validation_cost
            stages.append(Stage(end, trials, trials * (end - start) / self.max_t, trials * validation))
            trials = quota(trials, self.reduction_factor, *self.places[at : at + 1])
        return stages

    @property
    def finalists_cost(self) -> float:
        return (self.finalists + second_round(self.finalists)) * _FINALIST_VALIDATIONS * self._validation_cost

    @property
    def cost(self) -> float:
        return self.finalists_cost + sum(stage.training + stage.validation for stage in self.stages)

    @property
    def spare_t(self) -> float:
        """How much more training than planned the budget has room for, in the units of ``max_t``."""
        return (self.budget - self.cost) * self.max_t

    @property
    def most_t(self) -> float:
        return self.spare_t + sum(stage.training for stage in self.stages) * self.max_t

    @property
    def _validation_cost(self) -> float:
        return self.validation_share / (1 - self.validation_share) / 20


def spend(budget: float, max_t: int, validation_share: float = 0.1, finalists: int | None = None) -> Spending:
    """The most trials that fit. A larger budget also lets more of them through each rung."""
    if isinstance(budget, bool) or not (isinstance(budget, Real) and 0 < float(budget) <= MOST_BUDGET):
        raise ValueError(f"budget is a number of whole trainings, above 0 and up to {MOST_BUDGET}; got {budget!r}")
    max_t = whole_number("max_t", max_t)
    if not (isinstance(validation_share, Real) and 0 <= validation_share < 1):
        raise ValueError(f"validation_share must be from 0 to below 1, got {validation_share!r}")
    rungs = tuple(sorted({math.ceil(round(share * max_t, 6)) for share in _RUNGS} - {max_t}))
    one = Spending(budget, max_t, validation_share, rungs, 3.0, 1, 0)
    if finalists is None:
        room = min(_FINALIST_SHARE * budget, budget - one.cost)
        finalists = next((count for count in (6, 4, 2) if replace(one, finalists=count).finalists_cost <= room), 0)
    one = replace(one, finalists=whole_number("finalists", finalists, least=0))
    if one.cost > budget + 1e-9:
        raise ValueError(
            f"a budget of {budget:g} does not pay for one trial, which with its validations and {finalists} finalists "
            f"costs {one.cost:.2f} whole trainings"
        )

    def with_trials(trials: int) -> Spending:
        return replace(one, trials=trials, reduction_factor=round(min(3.0, max(2.0, 3 - (trials - 28) / 12)), 1))

    return _filled(
        with_trials(bisect_right(range(1, 20 * MOST_BUDGET), budget + 1e-9, key=lambda n: with_trials(n).cost))
    )


def _filled(plan: Spending) -> Spending:
    """What is too little for another place at a rung buys more trials for the places that there are."""
    first, *later = plan.stages
    trials = plan.trials + int((plan.budget + 1e-9 - plan.cost) * plan.trials / (first.training + first.validation))
    if trials == plan.trials or not later:
        return plan
    places = tuple(stage.trials for stage in later)
    factor = max(plan.reduction_factor, math.ceil(10 * trials / places[0]) / 10)
    return replace(plan, trials=trials, places=places, reduction_factor=factor)


def extensions(sunk: Spending, judged: int, most: int, reduction_factor: float) -> list[Spending]:
    """``sunk`` with each larger number of trials, up to ``most``.

    The places at its first ``judged`` rungs may all be taken, so each gets one more. Else no new trial could win.
    """
    places = tuple(stage.trials + 1 for stage in sunk.stages[1 : judged + 1])
    wider = replace(sunk, places=places, reduction_factor=reduction_factor)
    return [replace(wider, trials=trials) for trials in range(sunk.trials + 1, most + 1)]
