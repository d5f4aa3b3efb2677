"""Halving that keeps to a budget.

A loop may run past a rung before it can be scored or paused. The budget pays for that with fewer trials: once what is
left would only just bring the leaders to their end, all others stop.
"""

import math
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from raytrack.engine.attempt import Input
from raytrack.engine.driver import Driver
from raytrack.engine.events import Event, Scored
from raytrack.engine.ports import Trial
from raytrack.engine.rows import Row
from raytrack.engine.trial import TrialState
from raytrack.metrics.checks import sign_of
from raytrack.metrics.lookup import score
from raytrack.policy.plan import ValidationPlan, late_schedule
from raytrack.policy.stop_rule import Decision
from raytrack.scheduling import surrogate
from raytrack.scheduling.budget import Spending, extensions
from raytrack.scheduling.halving import Halving
from raytrack.scheduling.ladder import Ladder
from raytrack.scheduling.pausing import Situation


class FirstRung(NamedTuple):
    """As ``policy.search`` takes it. ``error`` is 0 for a metric that reports none."""

    trials: list[str]
    scores: np.ndarray
    error: float


class Planned(Halving):
    _SETTINGS = (*Halving._SETTINGS, "_planned")

    def __init__(self, spending: Spending, metric: str, **options: Any) -> None:
        self._planned = spending
        super().__init__(metric, max_t=spending.max_t, **options)
        self._spend(spending)

    def join(self, driver: Driver) -> None:
        super().join(driver)
        self._spend(self._planned)  # Until a resume says what has been spent already.
        self.reasons: dict[str, str] = {}  # Why the searcher made each trial that has yet to start.
        self._first: dict[str, float | None] = {}
        self._errors: list[float] = []
        self._reached: dict[str, float] = {}
        self._evaluating: dict[str, tuple[float, float]] = {}  # The rung and t at which each was held for a score.
        self._finalists: dict[str, float | None] = {}  # Once they alone go on: how far each had come.
        self._overran = False  # A trial has gone past a rung that it was not yet promoted from.
        self._width = 1  # The most trials that have run at once.
        self._stride = 1.0  # The most that one report has advanced a trial.
        self._lag = 0.0  # The most that a trial has run on before its loop gave a late score.

    @property
    def trials(self) -> int:
        return self._spending.trials

    def describe(self) -> dict[str, Any]:
        spending, made = self._spending, sum(not trial.request for trial in self._driver.trials.values())
        samples = min(spending.trials, made + self._driver.tune.unmade) or spending.trials
        return super().describe() | {"budget": spending.budget, "trials": samples, "places": list(spending.places)}

    def continue_from(self, before: Row, samples: int | None) -> None:
        """The rungs follow from ``max_t``, but those passed stay."""
        plan, kept = self._planned, [t for t in before["rungs"] if t < self._max_t]
        self.check_samples(samples or 0)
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
        self._spend([sunk, *affordable][-1])

    def check_samples(self, samples: int) -> None:
        if samples > self._spending.trials:
            raise ValueError(
                f"a budget of {self._spending.budget:g} pays for {self._spending.trials} trials, and the sweep's "
                f"num_samples gives {samples}. Use the plan's num_samples, or plan with a larger budget."
            )

    def first_rung(self) -> FirstRung:
        """A trial that failed before it has the worst score."""
        failed = {key: None for key, trial in self._driver.trials.items() if trial.state == "failed"}
        found, sign = self._in_plan(failed | self._first), sign_of(self._rule.mode)
        scores = np.array([-math.inf if one is None else sign * one for one in found.values()])
        return FirstRung(list(found), scores, median(self._errors or [0.0]))

    def points_of(self, trial_ids: list[str]) -> tuple[list[int], np.ndarray] | None:
        """The levels of the search space, and where these trials' configs lie in it, if that is known."""
        return None

    def judge(self, trial: Trial, result: Row) -> Input | None:
        verdict = super().judge(trial, result)
        self._refuse_if_unscored(trial, self.time_of(trial, result) or 0)
        self._keep_to_budget(trial, result)
        return None if trial.id in self._driver.stops or not self.holds(trial) else verdict

    def holds(self, trial: Trial) -> bool:
        return not self._finalists and (super().holds(trial) or self._awaits_evaluator(trial))

    def outgrows(self, state: TrialState) -> bool:
        cut_short = state.stop is not None and state.stop.cause == "budget"
        return super().outgrows(state) or (cut_short and ((state.stop and state.stop.cutoff) or 0) < self._most_t)

    def replay(self, trial: Trial, state: TrialState, rows: list[Row], reruns: bool) -> None:
        if state.latest is not None:
            self._note_checkpoint(trial, self.time_of(trial, state.latest.metrics) or 0)
        super().replay(trial, state, rows, reruns)
        self._note_overrun(trial, self._reached.get(trial.id, 0))
        for one in state.decisions:
            if one.cause in ("finalist", "budget") and one.peers and (one.cutoff or 0) >= self._most_t:
                self._finalists = one.peers

    def review(self) -> None:
        self._close()  # A crash may have lost the decisions on some trials.
        super().review()

    def _spend(self, spending: Spending) -> None:
        self._spending, self._most_t = spending, spending.most_t
        self._rungs, self._factor = list(spending.rungs), spending.reduction_factor
        self._max_paused = max(2, spending.trials)
        self._ladder = Ladder(self._rungs, self._factor, self._rule.mode, spending.places)
        self._allowed_for = 0  # How many first scores the ladder's allowances come from.

    def _schedule(self) -> ValidationPlan:
        return late_schedule(self._rungs, self._max_t)

    def _in_plan(self, by_trial: dict[str, Any]) -> dict[str, Any]:
        """The trials that a user added are outside the budget, and the searcher did not choose them."""
        return {key: value for key, value in by_trial.items() if not self._driver.trials[key].request}

    def _note_overrun(self, trial: Trial, t: float) -> None:
        self._overran |= not trial.request and t > self._ladder.may_reach(trial.id, self._max_t)

    def _note_checkpoint(self, trial: Trial, t: float) -> None:
        """The first checkpoint at or after a rung is the one whose evaluation it waits for."""
        rung = max((one for one in self._rungs if one <= t), default=0)
        if rung > self._evaluating.get(trial.id, (0, 0))[0]:
            self._evaluating[trial.id] = rung, t

    def _awaits_evaluator(self, trial: Trial) -> bool:
        ledger, attempt = self._driver.ledger, self._driver.attempts.get(trial.id)
        rung, t = self._evaluating.get(trial.id, (0, 0))
        if not (ledger and ledger.engine.pins.evaluators and self._ladder.reached(trial.id) < rung):
            return False
        return t == self._reached.get(trial.id) and (
            bool(attempt and attempt.unanswered) or ledger.evaluations.busy_with(trial.key)
        )

    def _undecided(self, trial: Trial, action: str, why: str) -> Decision:
        if self._ladder.waits_at(trial.id) is None:
            return Decision(action, "evaluator", f"waiting at a rung for an evaluator's score; {why}")
        return super()._undecided(trial, action, why)

    def _situation(self, trial: Trial, stretch: float) -> Situation:
        """Steps past a rung without a promotion are outside the plan."""
        if self._ladder.waits_at(trial.id) is None:
            return Situation(self._driver.wanted(), 0.0, None, None)
        unplanned = sum(
            max(t, self._going_on.get(key, 0)) - rung
            for key, t in self._in_plan(self._reached).items()
            if (rung := self._ladder.waits_at(key) or self._ladder.cut_at(key))
        )
        return replace(super()._situation(trial, stretch), affordable=unplanned + stretch <= self._spending.spare_t)

    def _heard(self, trial: Trial, event: Event, metrics: Row) -> None:
        if isinstance(event, Scored) and not event.evaluator:
            self._lag = max(self._lag, self._reached.get(trial.id, 0) - (self.time_of(trial, metrics) or 0) + 1)
        super()._heard(trial, event, metrics)

    def _saw(self, trial: Trial, row: Row) -> None:
        super()._saw(trial, row)
        t, before = self.time_of(trial, row) or 0, self._reached.get(trial.id, 0)
        self._reached[trial.id], self._stride = max(t, before), max(self._stride, t - before)
        attempt = self._driver.attempts.get(trial.id)
        self._note_overrun(trial, t if attempt else 0)
        if attempt and attempt.pausable:
            self._note_checkpoint(trial, t)

    def _ranked(self, trial: Trial, metrics: Row, validation: float | None) -> None:
        super()._ranked(trial, metrics, validation)
        if trial.id not in self._first and (self.time_of(trial, metrics) or 0) >= [*self._rungs, self._max_t][0]:
            self._first[trial.id] = validation
            if 0 < (error := score(f"{self._name}_se", metrics) or 0) < math.inf:
                self._errors.append(error)

    def _give_verdicts(self, force: bool = False, reporting: tuple[Trial, Row] | None = None) -> None:
        if self._finalists:
            return
        if self._errors and self._allowed_for != len(self._first) and self._spending.trials >= surrogate.RANDOM_START:
            self._allowed_for, rung = len(self._first), self.first_rung()
            if rung.trials and (space := self.points_of(rung.trials)):
                allowances = surrogate.allowances(*space, rung.scores, rung.error)
                self._ladder.allow(dict(zip(rung.trials, allowances.tolist(), strict=True)))
        super()._give_verdicts(force, reporting)

    def _refuse_if_unscored(self, trial: Trial, t: float) -> None:
        """A loop that can save only now and then gets until its first save past the rungs."""
        driver = self._driver
        attempt, last = driver.attempts[trial.id], (self._rungs or [self._max_t])[-1]
        ledger = driver.ledger
        # An evaluator needs a checkpoint. A crash may have taken one whose score was to come.
        evaluated = ledger and ledger.engine.pins.evaluators and (ledger[trial].last_index >= 0 or attempt.has_saved)
        owed = attempt.owed or (ledger and any(one.scored_later for one in ledger[trial].usable))
        may_come = trial.request or evaluated or owed or (ledger and ledger[trial].interruptions)
        if not (self._first or self._progress or may_come) and t > last and (attempt.pausable or t >= 2 * last):
            driver.refuse(
                f"Trial {trial.id} has passed the plan's last rung, at {last:g}, without "
                f"a {self._name!r}, so no trial could be ranked. Validate where session.validation_rollouts says."
            )

    def _keep_to_budget(self, reporting: Trial, result: Row) -> None:
        driver = self._driver
        self._width = max(self._width, len(driver.attempts))
        if self._finalists or not self._overran:
            return
        reached = self._in_plan(self._reached)
        ended = [key for key, t in reached.items() if t >= self._max_t]
        live = [one for one in self.live() if not (one.request or one.id in driver.stops or one.id in ended)]
        live.sort(key=lambda trial: (self._ladder.standing(trial.id), reached.get(trial.id, 0)), reverse=True)
        places = max(0, self._spending.stages[-1].trials - len(ended))
        # Each place may be in a step of another trial when that is stopped.
        others = max(0, len(live) - places) + driver.tune.unmade
        left = self._most_t + 1e-6 - sum(reached.values()) - min(self._width, others) * self._stride
        needed = places * (self._max_t + self._lag)
        # A leader that has run past a rung may yet lose its place to one that has not.
        sure = sum(min(reached.get(one.id, 0), self._ladder.may_reach(one.id, self._max_t)) for one in live[:places])
        if not others or len(live) < places or needed - sure <= left - self._stride:
            return
        # If the best are too far from their end, those that have come furthest take some of their places.
        for best in reversed(range(places + 1)):
            furthest = sorted(live[best:], key=lambda trial: -reached.get(trial.id, 0))
            leaders = [*live[:best], *furthest[: places - best]]
            if needed - sum(reached.get(trial.id, 0) for trial in leaders) <= left:
                break
        self._finalists = {key: reached.get(key) for key in (*ended, *(trial.id for trial in leaders))}
        self._once.warn(
            "spent",
            f"Only {len(leaders)} more trials go on, as {self._spent}. Trials ran past their rungs before they could "
            "be scored and paused.",
        )
        for trial in leaders:
            self._decide(trial, self._closing("promote", "finalist", "it gets the rest of the budget"), trial.last)
        self._close((reporting, result))

    @property
    def _spent(self) -> str:
        return f"the sweep has spent its budget of {self._spending.budget:g} whole trainings, but for its leaders' part"

    def _closing(self, action: str, cause: str, reason: str) -> Decision:
        return Decision(action, cause, reason, cutoff=self._most_t, peers=self._finalists)

    def _close(self, reporting: tuple[Trial, Row] | None = None) -> None:
        if self._finalists:
            self._driver.tune.end_search()
            for trial in self.live():
                if not (trial.request or trial.id in self._finalists or trial.id in self._driver.stops):
                    last = reporting[1] if reporting and reporting[0] is trial else trial.last
                    self._decide(trial, self._closing("stop", "budget", self._spent), last)
