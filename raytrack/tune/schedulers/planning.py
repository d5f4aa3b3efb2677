"""``plan_sweep``, and the plan that it returns. ``scheduling/budget.py`` works out what the budget pays for."""

from collections.abc import Iterator, Mapping
from typing import Any

from raytrack.metrics.checks import whole_number
from raytrack.scheduling.budget import Spending, spend
from raytrack.tune.schedulers.halving import PlannedScheduler
from raytrack.tune.schedulers.searcher import RungSearcher

_SET_BY_THE_PLAN = {"grace_period", "reduction_factor", "max_paused"}


class SweepPlan(Mapping[str, Any]):
    """Pass it as ``**plan`` to ``tune.run`` or ``TuneConfig``. Printed, it shows its rungs and what each costs.

    Attributes:
        num_samples: How many trials the budget pays for.
        search_alg: The searcher.
        scheduler: The scheduler.
        finalists: How many the budget leaves room for, to pass to ``revalidate``. It can be 0.
        cost: Of the whole plan, in whole trainings.
    """

    def __init__(self, spending: Spending, search_alg: RungSearcher, scheduler: PlannedScheduler) -> None:
        self._spending = spending
        self.num_samples = spending.trials
        self.search_alg = search_alg
        self.scheduler = scheduler
        self.finalists = spending.finalists
        self.cost = spending.cost

    def __iter__(self) -> Iterator[str]:
        return iter(("num_samples", "search_alg", "scheduler"))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, name: str) -> Any:
        return {key: getattr(self, key) for key in self}[name]

    def __repr__(self) -> str:
        spending = self._spending
        lines = [
            f"{self.num_samples} trials for {self.cost:.2f} of a budget of {spending.budget:g} whole trainings "
            f"of {spending.max_t} steps.",
            f"{'':<16}{'trials':>7}{'training':>10}{'validation':>12}{'cost':>8}",
        ]
        for stage in spending.stages:
            name = f"end at {stage.until:g}"
            if stage.until < spending.max_t:
                name = f"rung at {stage.until:g}"
            lines.append(_line(name, stage.trials, stage.training, stage.validation))
        if self.finalists:
            lines.append(_line("finalists", self.finalists, 0.0, spending.finalists_cost))
        return "\n".join(lines)


def _line(name: str, trials: int, training: float, validation: float) -> str:
    return f"{name:<16}{trials:>7}{training:>10.2f}{validation:>12.2f}{training + validation:>8.2f}"


def plan_sweep(
    budget: float,
    max_t: int,
    metric: str = "val/pass_k",
    *,
    validation_share: float = 0.1,
    finalists: int | None = None,
    seed: int | None = None,
    **options: Any,
) -> SweepPlan:
    """Turn what you can afford into the ``num_samples``, ``search_alg`` and ``scheduler`` of a sweep.

    The searcher takes Ray's distributions, also inside dicts and lists. It never repeats a config, so a small discrete
    space can end the sweep early. Set ``max_concurrent_trials`` to the number of trials that fit the cluster, or Ray
    asks for new nodes one at a time. Finalists are priced at ``8 * k`` rollouts a round, and a validation at ``2 * k``.

    To extend a sweep, use ``fit_or_resume`` or ``tune.run(..., resume="AUTO")``. ``Tuner.restore`` keeps the old plan.

    Args:
        budget: In whole trainings: one is ``max_t`` steps, without validation. Up to 1,000.
        max_t: The steps of a whole training.
        metric: The score that ranks the trials.
        validation_share: Roughly the part of a trial's cost that twenty validations would be.
        finalists: How many to leave room for. By default six, or fewer where those would take a quarter of the budget.
        seed: For the random configs. By default it comes from the experiment's name.
        options: Those of ``PassKScheduler``, such as ``mode`` and ``time_attr``.
    """
    if taken := _SET_BY_THE_PLAN & options.keys():
        raise TypeError(f"plan_sweep sets {min(taken)} itself. To choose it, use PassKHalvingScheduler.")
    if str(options.get("time_attr")).endswith("_s"):
        raise ValueError(f"plan_sweep counts in steps, so time_attr cannot be {options['time_attr']!r}")
    spending = spend(budget, max_t, validation_share, finalists)
    if seed is not None:
        seed = whole_number("seed", seed, least=0)
    return SweepPlan(spending, RungSearcher(seed), PlannedScheduler(spending, metric, **options))
