"""Halving that keeps to a budget. It is the judge of ``plan_sweep``, and ``budget.py`` makes its plan.

A loop may run past a rung before it can be scored or paused. The budget pays for that with fewer trials: once what is
left would only just bring the leaders to their end, all others stop.
"""

import math
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, TypeVar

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
from raytrack.scheduling.halving import Halving, Report, newest_result
from raytrack.scheduling.ladder import Ladder
from raytrack.scheduling.pausing import Situation

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class FirstRung:
    """The scores at the first rung, as ``surrogate.py`` takes them. ``error`` is 0 for a metric that reports none."""

    trials: list[str]
    scores: np.ndarray
    error: float


@dataclass(frozen=True)
class _RungCheckpoint:
    """A trial's first checkpoint at or after a rung. An evaluator's score of it is the trial's score there."""

    rung: float = 0
    t: float = 0


_NO_RUNG_CHECKPOINT = _RungCheckpoint()


class Planned(Halving):
    """Halving whose rungs and quotas come from a ``Spending``. The trials that a user adds are outside its budget."""

    _SETTINGS = (*Halving._SETTINGS, "_planned")

    def __init__(self, spending: Spending, metric: str, **options: Any) -> None:
        self._planned = spending
        super().__init__(metric, max_t=spending.max_t, **options)
        self._follow(spending)

    def join(self, driver: Driver) -> None:
        super().join(driver)
        self._follow(self._planned)  # Until a resume says what has been spent already.
        self.reasons: dict[str, str] = {}  # Why the searcher made each trial that has yet to start.
        self._first_scores: dict[str, float | None] = {}  # Each trial's score at the first rung.
        self._errors: list[float] = []  # The standard errors of those scores.
        self._reached: dict[str, float] = {}  # How far each trial has come.
        self._rung_checkpoints: dict[str, _RungCheckpoint] = {}
        self._finalists: dict[str, float | None] = {}  # Once they alone go on: how far each had come.
        self._overran = False  # A trial has gone past a rung that it was not yet promoted from.
        self._width = 1  # The most trials that have run at once.
        self._stride = 1.0  # The most that one report has advanced a trial.
        self._lag = 0.0  # The most that a trial has run on before its loop gave a late score.

    @property
    def trials(self) -> int:
        """How many trials the budget pays for."""
        return self._spending.trials

    def describe(self) -> dict[str, Any]:
        spending = self._spending
        made = sum(not trial.request for trial in self._driver.trials.values())
        samples = min(spending.trials, made + self._driver.tune.unmade) or spending.trials
        return super().describe() | {"budget": spending.budget, "trials": samples, "places": list(spending.places)}

    def continue_from(self, before: Row, samples: int | None) -> None:
        """Fit the plan to a sweep that is resumed, with as many more trials as the budget and ``samples`` allow.

        ``before`` is what ``describe`` gave in the last run. The rungs follow from ``max_t``, but those passed stay.
        """
        plan = self._planned
        most_trials = samples or 0
        self.check_samples(most_trials)

        kept_rungs = [rung for rung in before["rungs"] if rung < self._max_t]
        new_rungs = [rung for rung in plan.rungs if rung >= before["max_t"]]
        sunk = replace(
            plan,
            rungs=(*kept_rungs, *new_rungs),
            places=tuple(before["places"][: len(kept_rungs)]),
            trials=before["trials"],
            reduction_factor=before["reduction_factor"],
        )
        larger = extensions(sunk, len(kept_rungs), max(most_trials, sunk.trials + 1), plan.reduction_factor)
        affordable = [wider for wider in larger if wider.fits_budget() and wider.trials <= most_trials]
        if affordable:
            self._follow(affordable[-1])
            return

        raised_for_trials = plan.budget > before["budget"] and plan.max_t <= before["max_t"] and samples == plan.trials
        if raised_for_trials:
            raise self._budget_too_small(before["budget"], "one more trial to its end", larger[0].cost)
        if not sunk.fits_budget():
            raise self._budget_too_small(before["budget"], "its trials", sunk.cost)
        self._follow(sunk)

    def check_samples(self, samples: int) -> None:
        if samples > self._spending.trials:
            raise ValueError(
                f"a budget of {self._spending.budget:g} pays for {self._spending.trials} trials, and the sweep's "
                f"num_samples gives {samples}. Use the plan's num_samples, or plan with a larger budget."
            )

    def first_rung(self) -> FirstRung:
        """Gather the first scores of the plan's trials. A trial that failed before the rung has the worst."""
        failed = {trial_id: None for trial_id, trial in self._driver.trials.items() if trial.state == "failed"}
        first_scores = self._in_plan(failed | self._first_scores)
        sign = sign_of(self._rule.mode)
        merits = []
        for first_score in first_scores.values():
            if first_score is None:
                merits.append(-math.inf)
            else:
                merits.append(sign * first_score)
        return FirstRung(list(first_scores), np.array(merits), median(self._errors or [0.0]))

    def points_of(self, trial_ids: list[str]) -> tuple[list[int], np.ndarray] | None:
        """Return the levels of the search space, and where these trials' configs lie in it, if that is known."""
        return None

    def judge(self, trial: Trial, result: Row) -> Input | None:
        verdict = super().judge(trial, result)
        self._refuse_if_unscored(trial, self.time_of(trial, result) or 0)
        self._keep_to_budget(trial, result)
        if trial.id in self._driver.stops or not self.holds(trial):
            return None
        return verdict

    def holds(self, trial: Trial) -> bool:
        if self._finalists:
            return False
        return super().holds(trial) or self._awaits_evaluator(trial)

    def outgrows(self, state: TrialState) -> bool:
        if super().outgrows(state):
            return True
        stop = state.stop
        return stop is not None and stop.cause == "budget" and self._was_under_smaller_budget(stop)

    def replay(self, trial: Trial, state: TrialState, rows: list[Row], reruns: bool) -> None:
        if state.latest is not None:
            self._note_checkpoint(trial, self.time_of(trial, state.latest.metrics) or 0)
        super().replay(trial, state, rows, reruns)
        self._note_overrun(trial, self._reached.get(trial.id, 0))
        for decision in state.decisions:
            names_finalists = decision.cause in ("finalist", "budget") and decision.peers
            if names_finalists and not self._was_under_smaller_budget(decision):
                self._finalists = decision.peers

    def review(self) -> None:
        self._stop_all_but_finalists()  # A crash may have lost the decisions on some trials.
        super().review()

    # The plan.

    def _follow(self, spending: Spending) -> None:
        """Take this plan's rungs and quotas, with an empty ladder."""
        self._spending = spending
        self._most_t = spending.most_t
        self._rungs = list(spending.rungs)
        self._factor = spending.reduction_factor
        self._max_paused = max(2, spending.trials)
        self._ladder = Ladder(self._rungs, self._factor, self._rule.mode, spending.places)
        self._allowed_for = 0  # How many first scores the ladder's allowances come from.

    def _budget_too_small(self, earlier_budget: float, to_train: str, cost: float) -> ValueError:
        plan = self._planned
        return ValueError(
            f"a resume cannot change the budget from {earlier_budget:g} to {plan.budget:g}. To train {to_train}, "
            f"with {plan.finalists} finalists, the sweep needs {math.ceil(100 * cost) / 100:g} or more. Nothing "
            "was changed."
        )

    def _schedule(self) -> ValidationPlan:
        return late_schedule(self._rungs, self._max_t)

    def _in_plan(self, by_trial: dict[str, _Value]) -> dict[str, _Value]:
        """Leave out the trials that a user added. They are outside the budget, and the searcher did not choose them."""
        trials = self._driver.trials
        return {trial_id: value for trial_id, value in by_trial.items() if not trials[trial_id].request}

    # What the trials have done.

    def _heard(self, trial: Trial, event: Event, metrics: Row) -> None:
        if isinstance(event, Scored) and not event.evaluator:
            scored_at = self.time_of(trial, metrics) or 0
            self._lag = max(self._lag, self._reached.get(trial.id, 0) - scored_at + 1)
        super()._heard(trial, event, metrics)

    def _note_report(self, trial: Trial, row: Row) -> None:
        super()._note_report(trial, row)
        t = self.time_of(trial, row) or 0
        before = self._reached.get(trial.id, 0)
        self._reached[trial.id] = max(t, before)
        self._stride = max(self._stride, t - before)

        attempt = self._driver.attempts.get(trial.id)
        if attempt is None:  # A replay looks for overruns only once it has settled the verdicts.
            return
        self._note_overrun(trial, t)
        if attempt.pausable:
            self._note_checkpoint(trial, t)

    def _note_overrun(self, trial: Trial, t: float) -> None:
        if not trial.request and t > self._ladder.may_reach(trial.id, self._max_t):
            self._overran = True

    def _note_checkpoint(self, trial: Trial, t: float) -> None:
        """Remember a checkpoint at ``t``, if it is the trial's first at or after a rung."""
        last_passed = max((rung for rung in self._rungs if rung <= t), default=0)
        if last_passed > self._rung_checkpoints.get(trial.id, _NO_RUNG_CHECKPOINT).rung:
            self._rung_checkpoints[trial.id] = _RungCheckpoint(last_passed, t)

    def _rank(self, trial: Trial, metrics: Row, validation: float | None) -> None:
        super()._rank(trial, metrics, validation)
        if trial.id in self._first_scores:
            return
        first_rung = min(self._rungs, default=self._max_t)
        if (self.time_of(trial, metrics) or 0) < first_rung:
            return
        self._first_scores[trial.id] = validation
        error = score(f"{self._name}_se", metrics) or 0
        if 0 < error < math.inf:
            self._errors.append(error)

    # A trial at a rung.

    def _awaits_evaluator(self, trial: Trial) -> bool:
        """Tell whether the trial stands at a rung's checkpoint, whose score an evaluator has yet to give."""
        ledger = self._driver.ledger
        if ledger is None or not ledger.engine.pins.evaluators:
            return False
        checkpoint = self._rung_checkpoints.get(trial.id, _NO_RUNG_CHECKPOINT)
        if self._ladder.reached(trial.id) >= checkpoint.rung or checkpoint.t != self._reached.get(trial.id):
            return False
        attempt = self._driver.attempts.get(trial.id)
        if attempt and attempt.unanswered:  # The ledger has yet to hear of this report's save.
            return True
        return ledger.evaluations.busy_with(trial.key)

    def _undecided(self, trial: Trial, action: str, why: str) -> Decision:
        if self._ladder.waits_at(trial.id) is None:
            return Decision(action, "evaluator", f"waiting at a rung for an evaluator's score; {why}")
        return super()._undecided(trial, action, why)

    def _situation(self, trial: Trial, stretch: float) -> Situation:
        if self._ladder.waits_at(trial.id) is None:  # It waits for an evaluator, so nothing is known of its chance.
            return Situation(self._driver.wanted(), chance=0.0, restart_seconds=None, stretch_seconds=None)
        affordable = self._unplanned_t() + stretch <= self._spending.spare_t
        return replace(super()._situation(trial, stretch), affordable=affordable)

    def _unplanned_t(self) -> float:
        """Add up how far trials have gone, or have leave to go, past rungs that they were not promoted from."""
        overruns = []
        for trial_id, t in self._in_plan(self._reached).items():
            rung = self._ladder.waits_at(trial_id) or self._ladder.cut_at(trial_id)
            if rung:
                overruns.append(max(t, self._going_on.get(trial_id, 0)) - rung)
        return sum(overruns)

    def _give_verdicts(self, force: bool = False, report: Report | None = None) -> None:
        if self._finalists:
            return
        self._update_allowances()
        super()._give_verdicts(force, report)

    def _update_allowances(self) -> None:
        """Have the model say again which configs to be patient with, if the first rung has new scores."""
        if not self._errors or self._spending.trials < surrogate.RANDOM_START:
            return
        if self._allowed_for == len(self._first_scores):
            return
        self._allowed_for = len(self._first_scores)
        rung = self.first_rung()
        if not rung.trials:
            return
        space = self.points_of(rung.trials)
        if space is None:
            return
        levels, points = space
        allowances = surrogate.allowances(levels, points, rung.scores, rung.error)
        self._ladder.allow(dict(zip(rung.trials, allowances.tolist(), strict=True)))

    def _refuse_if_unscored(self, trial: Trial, t: float) -> None:
        """End the sweep if a trial has passed every rung and no trial has given a score."""
        last_rung = max(self._rungs, default=self._max_t)
        if self._first_scores or self._progress or t <= last_rung:
            return
        if trial.request or self._score_may_come(trial):
            return
        # A loop that can save only now and then gets until its first save past the rungs.
        if self._driver.attempts[trial.id].pausable or t >= 2 * last_rung:
            self._driver.refuse(
                f"Trial {trial.id} has passed the plan's last rung, at {last_rung:g}, without "
                f"a {self._name!r}, so no trial could be ranked. Validate where session.validation_rollouts says."
            )

    def _score_may_come(self, trial: Trial) -> bool:
        """Tell whether the loop or an evaluator may yet score a checkpoint that the trial has made."""
        attempt = self._driver.attempts[trial.id]
        if attempt.owed:
            return True
        ledger = self._driver.ledger
        if ledger is None:
            return False
        state = ledger[trial]
        if ledger.engine.pins.evaluators and (state.last_index >= 0 or attempt.has_saved):
            return True
        if state.interruptions:  # A crash may have taken a checkpoint whose score was to come.
            return True
        return any(checkpoint.scored_later for checkpoint in state.usable)

    # The end of the budget.

    def _keep_to_budget(self, reporting: Trial, result: Row) -> None:
        """Name the finalists and stop all others, once overruns have left only enough for the finalists."""
        self._width = max(self._width, len(self._driver.attempts))
        if self._finalists or not self._overran:
            return
        reached = self._in_plan(self._reached)
        ended = [trial_id for trial_id, t in reached.items() if t >= self._max_t]
        contenders = self._contenders(ended)
        places = max(0, self._spending.stages[-1].trials - len(ended))
        others = max(0, len(contenders) - places) + self._driver.tune.unmade
        if not others or len(contenders) < places:
            return

        # Each place may be in a step of another trial when that is stopped.
        in_progress = min(self._width, others) * self._stride
        left = self._most_t + 1e-6 - sum(reached.values()) - in_progress
        needed = places * (self._max_t + self._lag)  # To train that many trials from start to end.
        done = sum(self._promoted_t(trial) for trial in contenders[:places])
        if needed - done <= left - self._stride:  # There is room for one more report.
            return

        leaders = self._affordable_leaders(contenders, places, needed, left)
        finalists = [*ended, *(trial.id for trial in leaders)]
        self._finalists = {trial_id: reached.get(trial_id) for trial_id in finalists}
        self._once.warn(
            "spent",
            f"Only {len(leaders)} more trials go on, as {self._budget_is_spent()}. Trials ran past their rungs before "
            "they could be scored and paused.",
        )
        for trial in leaders:
            self._decide(trial, self._closing("promote", "finalist", "it gets the rest of the budget"), trial.last)
        self._stop_all_but_finalists(Report(reporting, result))

    def _contenders(self, ended: list[str]) -> list[Trial]:
        """List the plan's trials that may still train, the best first."""
        stops = self._driver.stops
        contenders = [trial for trial in self.live() if not (trial.request or trial.id in stops or trial.id in ended)]
        contenders.sort(key=lambda trial: (self._ladder.standing(trial.id), self._t_of(trial)), reverse=True)
        return contenders

    def _t_of(self, trial: Trial) -> float:
        return self._reached.get(trial.id, 0)

    def _promoted_t(self, trial: Trial) -> float:
        """Return how far the trial has come by promotion. One that ran past a rung may yet lose its place there."""
        return min(self._t_of(trial), self._ladder.may_reach(trial.id, self._max_t))

    def _affordable_leaders(self, contenders: list[Trial], places: int, needed: float, left: float) -> list[Trial]:
        """Fill the places with the best. If those are too far from their end, give some to the furthest instead."""
        for by_rank in reversed(range(places + 1)):
            furthest = sorted(contenders[by_rank:], key=lambda trial: -self._t_of(trial))
            leaders = [*contenders[:by_rank], *furthest[: places - by_rank]]
            if needed - sum(self._t_of(trial) for trial in leaders) <= left:
                break
        return leaders

    def _stop_all_but_finalists(self, report: Report | None = None) -> None:
        if not self._finalists:
            return
        self._driver.tune.end_search()
        for trial in self.live():
            if trial.request or trial.id in self._finalists or trial.id in self._driver.stops:
                continue
            self._decide(trial, self._closing("stop", "budget", self._budget_is_spent()), newest_result(trial, report))

    def _budget_is_spent(self) -> str:
        return f"the sweep has spent its budget of {self._spending.budget:g} whole trainings, but for its leaders' part"

    def _closing(self, action: str, cause: str, reason: str) -> Decision:
        """Make a decision that also stores the budget and the finalists, so that a resume can read them back."""
        return Decision(action, cause, reason, cutoff=self._most_t, peers=self._finalists)

    def _was_under_smaller_budget(self, closing: Decision) -> bool:
        return (closing.cutoff or 0) < self._most_t
