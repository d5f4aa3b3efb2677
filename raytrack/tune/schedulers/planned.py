"""The scheduler of ``plan_sweep``: halving that keeps to a budget."""

import math
from dataclasses import asdict, replace
from typing import Any

from ray.tune.experiment import Trial

from raytrack._ray import actors, trials
from raytrack._ray.run import require_run
from raytrack._ray.settings import refusal
from raytrack.engine.events import Decided
from raytrack.engine.rows import Row
from raytrack.engine.trial import TrialState
from raytrack.policy.budget import Spending, extensions
from raytrack.policy.ladder import Ladder
from raytrack.policy.plan import ValidationPlan, late_schedule
from raytrack.policy.stopping import Decision
from raytrack.tune.schedulers.halving import PassKHalvingScheduler


class PlannedScheduler(PassKHalvingScheduler):
    def __init__(self, spending: Spending, metric: str, **options: Any) -> None:
        self._planned = spending
        shape: Row = {"max_t": spending.max_t, "reduction_factor": spending.reduction_factor}
        super().__init__(metric, **shape, max_paused=max(2, spending.trials), **options)

    def _reset(self) -> None:
        self._spending = self._planned  # Until a resume says what has been spent already.
        self._rungs, self._factor = list(self._planned.rungs), self._planned.reduction_factor
        super()._reset()
        self.reasons: dict[str, str] = {}  # Why the searcher made each trial that has yet to start.
        self._first: dict[str, float | None] = {}
        self._reached: dict[str, float] = {}

    def _new_ladder(self) -> Ladder:
        return Ladder(self._rungs, self._factor, self._rule.mode, self._spending.places)

    def describe(self) -> dict[str, Any]:
        spending = self._spending
        samples = min(spending.trials, self._run.search.total_samples) if self._run else spending.trials
        return super().describe() | {"budget": spending.budget, "trials": samples, "places": list(spending.places)}

    def continue_from(self, before: Row, samples: int | None) -> None:
        """The rungs follow from ``max_t``, but those that have been passed stay where they were."""
        plan, kept = self._planned, [t for t in before["rungs"] if t < self._max_t]
        self.check_samples(samples or 0, plan)
        if samples and samples < min(plan.trials, before["trials"]):
            raise refusal("num_samples", before["trials"], samples)
        rungs = (*kept, *(t for t in plan.rungs if t >= before["max_t"]))
        earlier = {name: before[name] for name in ("trials", "reduction_factor")}
        sunk = replace(plan, rungs=rungs, places=tuple(before["places"][: len(kept)]), **earlier)
        larger = extensions(sunk, len(kept), max(samples or 0, sunk.trials + 1), plan.reduction_factor)
        affordable = [one for one in larger if one.cost <= plan.budget + 1e-9 and one.trials <= (samples or 0)]
        for_trials = plan.budget > before["budget"] and plan.max_t <= before["max_t"] and samples == plan.trials
        if not affordable and (for_trials or sunk.cost > plan.budget + 1e-9):
            what, cost = ("one more trial to its end", larger[0].cost) if for_trials else ("its trials", sunk.cost)
            raise ValueError(
                f"a resume cannot change the budget from {before['budget']:g} to {plan.budget:g}. To train {what}, "
                f"with {plan.finalists} finalists, the sweep needs {math.ceil(100 * cost) / 100:g} or more. Nothing "
                "was changed."
            )
        self._spending = spending = [sunk, *affordable][-1]
        self._rungs, self._factor, self._max_paused = list(rungs), spending.reduction_factor, max(2, spending.trials)
        self._ladder = self._new_ladder()
        require_run().search.set_samples(spending.trials)
        for trial in self._trials.values():
            trials.send_plan(trial, asdict(self._plan()))

    def first_scores(self) -> dict[str, float | None]:
        """By trial. One that failed before the first rung has the worst."""
        failed = (key for key, trial in self._trials.items() if trial.status == Trial.ERROR)
        return dict.fromkeys(failed) | self._first

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        if reason := self.reasons.pop(trial.trial_id, None):
            trials.set_reason(trial, reason)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        if self._run is not None:
            actors.look_past_starting(self._run.controller)
        return super().choose_trial_to_run(tune_controller)

    def check_samples(self, samples: int, spending: Spending | None = None) -> None:
        spending = spending or self._spending
        if samples > spending.trials:
            raise ValueError(
                f"a budget of {spending.budget:g} pays for {spending.trials} trials, and the sweep's "
                f"num_samples gives {samples}. Use the plan's num_samples, or plan with a larger budget."
            )

    def outgrows(self, state: TrialState) -> bool:
        cut_short = state.stop is not None and state.stop.cause == "budget"
        return super().outgrows(state) or (cut_short and _most_t(state.stop) < self._spending.most_t)

    def _plan(self) -> ValidationPlan:
        own = super()._plan()
        return replace(
            late_schedule(self._rungs, self._max_t), metric=own.metric, time_attr=own.time_attr, confirm=own.confirm
        )

    def _observe(self, trial: Trial, metrics: Row) -> Decision | None:
        if (t := self.time_of(trial, metrics)) is not None:
            self._reached[trial.trial_id] = max(t, self._reached.get(trial.trial_id, 0))
        return super()._observe(trial, metrics)

    def _ranked(self, trial: Trial, metrics: Row, validation: float | None) -> None:
        super()._ranked(trial, metrics, validation)
        if (self.time_of(trial, metrics) or 0) >= [*self._rungs, self._max_t][0]:
            self._first.setdefault(trial.trial_id, validation)

    def _can_afford(self, stretch: float) -> bool:
        """Steps past a rung without a promotion are outside the plan."""
        unplanned = sum(
            max(t, self._going_on.get(key, 0)) - rung
            for key, t in self._reached.items()
            if (rung := self._ladder.waits_at(key) or self._ladder.cut_at(key))
        )
        return unplanned + stretch <= self._spending.spare_t

    def _action(self, trial: Trial, result: Row) -> str:
        action = super()._action(trial, result)
        # A loop that does not validate or save at the rungs runs past them. A stop comes one step late.
        most, live = self._spending.most_t, [key for key in self._live() if key not in self._stopping]
        idle = self._waiting.since if self._waiting else {}
        stepping = sum(self._trials[key].status == Trial.RUNNING and self._trials[key] not in idle for key in live)
        if self._run is not None and live and sum(self._reached.values()) + max(1, stepping) > most + 1e-6:
            reason = f"the sweep has spent its budget of {self._spending.budget:g} whole trainings"
            self._once.warn(
                "spent", f"Stopping, as {reason}. Validate and save where session.validation_rollouts says."
            )
            self._run.search.set_finished()
            for key in live:
                metrics = result if key == trial.trial_id else self._trials[key].run_metadata.last_result
                self._decide(self._trials[key], Decision("stop", "budget", reason, cutoff=most), metrics)
            return super()._action(trial, result)
        return action


def _most_t(stop: Decided | None) -> float:
    return (stop and stop.cutoff) or 0.0
