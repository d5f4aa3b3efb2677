"""Halving whose rungs count validations. It is the judge of a sweep file's ``early_terminate``.

``max_t`` stays in steps.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import Any

from raytrack.engine.attempt import Input
from raytrack.engine.driver import Driver
from raytrack.engine.events import Added
from raytrack.engine.ports import Trial
from raytrack.engine.rows import BEFORE_TRAINING, Row, global_step_of, step_of
from raytrack.policy.plan import ValidationPlan
from raytrack.scheduling.halving import Halving
from raytrack.scheduling.judge import Judge
from raytrack.scheduling.ladder import NO_END, Ladder


class CountedHalving(Halving):
    """Compares trials at their n-th finite score, for each n in ``validation_rungs``.

    The count is kept here and not in the program. It has no rungs in steps, so trials are told of none.
    """

    _SETTINGS = (*Halving._SETTINGS, "_validation_rungs")
    expects_checkpoints = False

    def __init__(self, metric: str, validation_rungs: list[int], *, max_t: float = NO_END, **options: Any) -> None:
        self._validation_rungs: list[float] = list(validation_rungs)
        super().__init__(metric, max_t=max_t, grace_period=max_t, **options)

    def join(self, driver: Driver) -> None:
        super().join(driver)
        self._ladder = Ladder(self._validation_rungs, self._factor, self._rule.mode, unit="validation")
        self._validated_at: dict[str, list[float]] = defaultdict(list)  # By trial: the reports that count, in order.
        self._inherited: dict[str, float] = {}  # By fork: the count at the checkpoint that it began from.

    def shape(self) -> dict[str, Any]:
        within_reach = [rung for rung in self._validation_rungs if rung < self._max_t]
        return super().shape() | {"rungs": within_reach, "validation_rungs": self._validation_rungs}

    def plan(self) -> ValidationPlan:
        if self._max_t < NO_END:
            return super().plan()
        return Judge.plan(self)  # With no end, there is nothing to spread the validations over.

    def place_of(self, trial: Trial, metrics: Row) -> float:
        """Count the trial's validations up to this report."""
        return self._inherited.get(trial.id, 0) + bisect_right(self._validated_at[trial.id], step_of(metrics))

    def admit(self, trial: Trial, added: Added) -> None:
        self._inherited[trial.id] = added.t or 0
        self._ladder.admit(trial.id, added.t or 0)
        if not added.source:
            return
        metrics = added.source["metrics"]
        # After a validation before training, Ray's count is one more than the loop's.
        if global_step_of(metrics) == step_of(metrics) - 1:
            self._validated_first.add(trial.id)

    def judge(self, trial: Trial, result: Row) -> Input | None:
        if result.get("iterations_since_restore") == 1:  # The attempt redoes the reports since its checkpoint.
            reports = self._validated_at[trial.id]
            del reports[bisect_left(reports, step_of(result)) :]
        return super().judge(trial, result)

    def left(self, trial: Trial, completed: bool) -> None:
        super().left(trial, completed)
        count = self._count(trial)
        first_rung = self._validation_rungs[0]
        ran_to_its_end = completed and self._driver.stops.get(trial.id, "max_t") == "max_t"
        if ran_to_its_end and 0 < count < first_rung and not self._ladder.has_entrants():
            self._once.warn(
                "no rung",
                f"Trial {trial.id} ended at validation {count:g}, and early_terminate first compares trials at "
                f"validation {first_rung:g}. It counts the times that {self._name!r} is logged. To count steps, use "
                "--first-rung.",
            )

    def _count(self, trial: Trial) -> float:
        return self._inherited.get(trial.id, 0) + len(self._validated_at[trial.id])

    def _rank(self, trial: Trial, metrics: Row, validation: float | None) -> None:
        reports = self._validated_at[trial.id]
        step = step_of(metrics)
        index = bisect_left(reports, step)
        counted_already = index < len(reports) and reports[index] == step
        if validation is None or counted_already:
            return
        reports.insert(index, step)
        # A score from before training counts, but says nothing of the config. A rung there takes the next score.
        if metrics.get(BEFORE_TRAINING) is True or (self.time_of(trial, metrics) or 0) >= self._max_t:
            return
        if self._ladder.record(trial.id, self._count(trial), validation):
            self._changed = True

    def _next_rung(self, trial: Trial, t: float) -> float:
        """Estimate the step of the next rung, from the trial's steps per validation so far."""
        count = max(1, self._count(trial))
        rung = next((rung for rung in self._validation_rungs if rung > count), math.inf)
        return min(self._max_t, max(1, t) * rung / count)
