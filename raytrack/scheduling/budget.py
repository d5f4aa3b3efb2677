"""How many trials a budget buys, and where they are halved. All costs are in whole trainings.

``plan_sweep`` calls ``spend``, and ``planned.py`` keeps the sweep to the result.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real

from raytrack.metrics.checks import whole_number
from raytrack.policy.finalists import second_round
from raytrack.policy.plan import late_schedule
from raytrack.scheduling.ladder import least_places, quota

MOST_BUDGET = 1000
_RUNGS = (0.1, 0.3)  # Of max_t.
_ROUNDING = 1e-9  # A cost may exceed its budget by this much.
_FINALIST_SHARE = 0.25  # Of the budget, at most.
_FINALIST_VALIDATIONS = 4  # revalidate draws 8k rollouts a round, and a validation is taken to draw 2k.


@dataclass(frozen=True)
class Stage:
    """The trials that train up to a rung or the end, and what that costs."""

    until: float
    trials: int
    training: float
    validation: float


@dataclass(frozen=True)
class Spending:
    """A plan for a budget. Ray pickles it with the sweep."""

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
        validations = late_schedule(list(self.rungs), self.max_t).at
        trials = self.trials
        stages = []
        for index, (start, end) in enumerate(pairwise((0, *self.rungs, self.max_t))):
            validation = sum(start < t <= end for t in validations) * self._validation_cost
            stages.append(Stage(end, trials, trials * (end - start) / self.max_t, trials * validation))
            trials = quota(trials, self.reduction_factor, least_places(self.places, index))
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
        """All the training that the budget has room for, in the units of ``max_t``."""
        return self.spare_t + sum(stage.training for stage in self.stages) * self.max_t

    def fits_budget(self) -> bool:
        return self.cost <= self.budget + _ROUNDING

    @property
    def _validation_cost(self) -> float:
        """The cost of one validation. ``validation_share`` is that of twenty."""
        return self.validation_share / (1 - self.validation_share) / 20


def spend(budget: float, max_t: int, validation_share: float = 0.1, finalists: int | None = None) -> Spending:
    """Plan the most trials that fit the budget. A larger budget also lets more of them through each rung."""
    if isinstance(budget, bool) or not (isinstance(budget, Real) and 0 < float(budget) <= MOST_BUDGET):
        raise ValueError(f"budget is a number of whole trainings, above 0 and up to {MOST_BUDGET}; got {budget!r}")
    max_t = whole_number("max_t", max_t)
    if not (isinstance(validation_share, Real) and 0 <= validation_share < 1):
        raise ValueError(f"validation_share must be from 0 to below 1, got {validation_share!r}")
    rungs = tuple(sorted({math.ceil(round(share * max_t, 6)) for share in _RUNGS} - {max_t}))
    single = Spending(budget, max_t, validation_share, rungs, reduction_factor=3.0, trials=1, finalists=0)
    if finalists is None:
        finalists = _affordable_finalists(single)
    single = replace(single, finalists=whole_number("finalists", finalists, least=0))
    if not single.fits_budget():
        raise ValueError(
            f"a budget of {budget:g} does not pay for one trial, which with its validations and {finalists} finalists "
            f"costs {single.cost:.2f} whole trainings"
        )

    counts = range(1, 20 * MOST_BUDGET)
    most_trials = bisect_right(counts, budget + _ROUNDING, key=lambda trials: _with_trials(single, trials).cost)
    return _filled(_with_trials(single, most_trials))


def _affordable_finalists(single: Spending) -> int:
    """Choose the most finalists that fit both their share of the budget, and what a single trial leaves of it."""
    room = min(_FINALIST_SHARE * single.budget, single.budget - single.cost)
    for count in (6, 4, 2):
        if replace(single, finalists=count).finalists_cost <= room:
            return count
    return 0


def _with_trials(plan: Spending, trials: int) -> Spending:
    """Set the number of trials, and the reduction factor for it: 3 up to 28 trials, falling to 2 at 40."""
    factor = min(3.0, max(2.0, 3 - (trials - 28) / 12))
    return replace(plan, trials=trials, reduction_factor=round(factor, 1))


def _filled(plan: Spending) -> Spending:
    """Spend what is too little for another place at a rung on more trials, for the places that there are."""
    first, *later = plan.stages
    spare = plan.budget + _ROUNDING - plan.cost
    trials = plan.trials + int(spare * plan.trials / (first.training + first.validation))
    if trials == plan.trials or not later:
        return plan
    places = tuple(stage.trials for stage in later)
    factor = max(plan.reduction_factor, math.ceil(10 * trials / places[0]) / 10)
    return replace(plan, trials=trials, places=places, reduction_factor=factor)


def extensions(sunk: Spending, judged: int, most: int, reduction_factor: float) -> list[Spending]:
    """List the plan ``sunk`` with each larger number of trials, up to ``most``.

    The places at its first ``judged`` rungs may all be taken, so each gets one more. Else no new trial could win.
    """
    places = tuple(stage.trials + 1 for stage in sunk.stages[1 : judged + 1])
    wider = replace(sunk, places=places, reduction_factor=reduction_factor)
    return [replace(wider, trials=trials) for trials in range(sunk.trials + 1, most + 1)]
