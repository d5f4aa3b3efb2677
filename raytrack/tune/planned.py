"""The scheduler of ``plan_sweep``: halving that keeps to a budget, and looks at the trend of training too."""

from collections import defaultdict
from dataclasses import asdict, replace
from typing import Any

from ray.tune.experiment import Trial

from raytrack._ray import trials
from raytrack.engine.events import Decided
from raytrack.engine.rows import Row
from raytrack.engine.trial import TrialState
from raytrack.metrics.lookup import score
from raytrack.policy.budget import Spending
from raytrack.policy.ladder import Ladder
from raytrack.policy.outlook import outlook
from raytrack.policy.plan import ValidationPlan, late_schedule
from raytrack.policy.stopping import Decision
from raytrack.tune.halving import PassKHalvingScheduler

TRAINING = "train/pass@1"


class PlannedScheduler(PassKHalvingScheduler):
    def __init__(self, spending: Spending, metric: str, train_metric: str | None, **options: Any) -> None:
        self._spending, self._train_metric = spending, train_metric
        shape: Row = {"max_t": spending.max_t, "reduction_factor": spending.reduction_factor}
        super().__init__(metric, **shape, max_paused=max(2, spending.trials), **options)

    def _reset(self) -> None:
        self._rungs = list(self._spending.rungs)
        super()._reset()
        self.reasons: dict[str, str] = {}  # Why the searcher made each trial that has yet to start.
        self._first: dict[str, float | None] = {}
        self._training: dict[str, dict[float, float]] = defaultdict(dict)
        self._reached: dict[str, float] = {}

    def _new_ladder(self) -> Ladder:
        return Ladder(self._rungs, self._factor, self._rule.mode, strict=True)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"budget": self._spending.budget}

    def continue_from(self, before: Row) -> None:
        """The rungs follow from ``max_t``, but those that have been passed stay where they were."""
        self._check_samples()
        if "budget" in before:
            kept = [t for t in before["rungs"] if t < self._max_t]
            self._rungs = kept + [t for t in self._spending.rungs if t >= before["max_t"]]
            self._ladder = self._new_ladder()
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
        if self._run is None:
            return
        self._check_samples()
        if self._train_metric not in (None, TRAINING):
            self._run.names.expect(self._train_metric, "the train_metric of plan_sweep", fatal=True)

    def _check_samples(self) -> None:
        if self._run is not None and (samples := self._run.search.total_samples) > self._spending.trials:
            raise ValueError(
                f"a budget of {self._spending.budget:g} pays for {self._spending.trials} trials, and the sweep's "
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
            rate = score(self._train_metric, metrics)
            if rate is not None and not 0 <= rate <= 1:
                raise ValueError(
                    f"train_metric must be a pass rate from 0 to 1, and {self._train_metric!r} is {rate:g}"
                )
            if rate is not None and not self._ladder.has_passed_all(trial.trial_id):
                self._training[trial.trial_id][t] = rate
        return super()._observe(trial, metrics)

    def _ranked(self, trial: Trial, metrics: Row, validation: float | None) -> None:
        super()._ranked(trial, metrics, validation)
        if (self.time_of(trial, metrics) or 0) >= [*self._rungs, self._max_t][0]:
            self._first.setdefault(trial.trial_id, validation)

    def _outlook(self, trial: Trial, t: float) -> float | None:
        rates = self._training.get(trial.trial_id)
        return outlook(list(rates), list(rates.values()), t) if rates else None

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
