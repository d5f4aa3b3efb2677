"""Stop, pause and promote trials against each other."""

from dataclasses import replace
from typing import Any

from raytrack.engine.attempt import Input
from raytrack.engine.driver import Driver
from raytrack.engine.events import Added
from raytrack.engine.ports import Trial, is_over
from raytrack.engine.rows import LOGGED_STEP, Row
from raytrack.engine.trial import TrialState
from raytrack.metrics.checks import whole_number
from raytrack.metrics.lookup import score
from raytrack.policy.plan import ValidationPlan, halving_schedule
from raytrack.policy.stop_rule import Decision
from raytrack.scheduling.judge import Judge
from raytrack.scheduling.ladder import Ladder, rungs_of
from raytrack.scheduling.pausing import CONTINUE, PAUSE, WAIT, Pace, Situation, at_a_rung


class Halving(Judge):
    _SETTINGS = (*Judge._SETTINGS, "_rungs", "_max_t", "_factor", "_share", "_max_paused", "expects_checkpoints")
    expects_checkpoints = True  # Not under ``raytrack sweep``, where a script may only log its scores.

    def __init__(
        self,
        metric: str = "val/pass_k",
        *,
        max_t: float,
        grace_period: float = 1,
        reduction_factor: float = 3,
        validation_share: float = 0.1,
        max_paused: int = 64,
        **options: Any,
    ) -> None:
        self._rungs = rungs_of(max_t, grace_period, reduction_factor)
        if not 0 <= validation_share < 1:
            raise ValueError(f"validation_share must be from 0 to below 1, got {validation_share!r}")
        self._max_t, self._factor, self._share = max_t, reduction_factor, validation_share
        self._max_paused = whole_number("max_paused", max_paused, least=2)
        super().__init__(metric, **options)

    def join(self, driver: Driver) -> None:
        super().join(driver)
        driver.rungs = self
        self._ladder = Ladder(self._rungs, self._factor, self._rule.mode)
        self._pace = Pace()
        self._going_on: dict[str, float] = {}  # Trials that train on without a verdict, and how far.
        self._carried_on: dict[str, float | None] = {}  # Those that a resume took past their end, and where that was.
        self._unfinished: dict[str, Trial] = {}  # In the order in which Ray would start them.
        self._passed: dict[str, float] = {}  # The last rung that each trial passed for want of a checkpoint.
        self._changed = False

    def shape(self) -> dict[str, Any]:
        return super().shape() | {"rungs": self._rungs, "max_t": self._max_t, "reduction_factor": self._factor}

    def plan(self) -> ValidationPlan:
        own = super().plan()
        if self._time_attr.endswith("_s"):  # Rungs in seconds say nothing about which steps to validate.
            return own
        return replace(self._schedule(), metric=own.metric, time_attr=own.time_attr, confirm=own.confirm)

    def added(self, trial: Trial) -> None:
        self._unfinished.pop(trial.id, None)  # A retry goes to the back.
        self._unfinished[trial.id] = trial

    def admit(self, trial: Trial, added: Added) -> None:
        super().admit(trial, added)
        self._ladder.admit(trial.id, added.t or 0)

    def judge(self, trial: Trial, result: Row) -> Input | None:
        super().judge(trial, result)
        driver, attempt, t = self._driver, self._driver.attempts[trial.id], self.time_of(trial, result)
        held = driver.clock.time() - attempt.held_since if attempt.held_since else None
        self._pace.observe(trial.id, t, result, held, driver.tune.reuses_actors)
        if t is not None and t >= self._max_t and trial.id not in driver.stops:
            reached = Decision("stop", "max_t", f"reached max_t={self._max_t:g}", score(self._name, result))
            self._decide(trial, reached, result)
        self._give_verdicts(reporting=(trial, result))
        if trial.id in driver.stops or not self.holds(trial) or (t or 0) < self._going_on.get(trial.id, 0):
            return None
        if attempt.pausable:
            return self._await_verdict(trial, result, t or 0)
        driver.need_save(trial)
        if not (attempt.has_saved or (driver.ledger and driver.ledger[trial].latest)):
            self._runs_on(trial, result)
        return None

    def left(self, trial: Trial, completed: bool) -> None:
        super().left(trial, completed)
        self._changed = True
        if completed and (t := self.time_of(trial, trial.last)) == self._carried_on.pop(trial.id, -1):
            self._once.warn(
                "no further",
                f"Trial {trial.id} was to go on to max_t={self._max_t:g}, but its loop ended at {t:g} again. Let "
                "the loop run that long, and resume once more. A resume does not change a trial's config.",
            )

    def review(self) -> None:
        super().review()
        live = self.live()
        parked = sum(self._ladder.waits_at(trial.id) is not None for trial in live if trial.state == "paused")
        # With every trial parked, the searcher has just declined to make another, and waiting would be for ever.
        self._give_verdicts(force=parked > 0 and (parked == len(live) or parked >= self._max_paused))

    def live(self) -> list[Trial]:
        """Tune calls a trial terminated for a moment as it pauses it, so one is dropped only after its attempt."""
        attempts = self._driver.attempts
        self._unfinished = {key: one for key, one in self._unfinished.items() if key in attempts or not is_over(one)}
        return [trial for trial in self._unfinished.values() if not is_over(trial)]

    def holds(self, trial: Trial) -> bool:
        return self._ladder.waits_at(trial.id) is not None

    def promoted(self) -> list[Trial]:
        paused = (trial for trial in self.live() if trial.state == "paused" and trial.id not in self._driver.stops)
        return [trial for trial in paused if not self.holds(trial)]

    def parked(self) -> int:
        return sum(trial.state == "paused" and self.holds(trial) for trial in self.live())

    def pauses(self, trial: Trial, why: str) -> None:
        if self.holds(trial):
            self._decide(trial, self._undecided(trial, PAUSE, why), trial.last)

    def outgrows(self, state: TrialState) -> bool:
        stop = next((one for one in reversed(state.decisions) if one.action == "stop"), None)
        if stop is None or stop.cause != "max_t" or stop.t is None or stop.t >= self._max_t:
            return False
        # Unless it has gone further since. A validation before training makes Ray's count one more than ``t``.
        last = state.last_row or {}
        return (
            score(LOGGED_STEP, last) or score(self._time_attr, last) or 0
        ) <= stop.t + 1 and state.state != "replaced"

    def replay(self, trial: Trial, state: TrialState, rows: list[Row], reruns: bool) -> None:
        super().replay(trial, state, rows, reruns)
        for decision in state.decisions:
            is_verdict = decision.cause == "rung" and decision.action in ("stop", "promote")
            if is_verdict and not self._was_outclassed(trial, decision):
                self._ladder.settle(trial.id, decision)
        if not is_over(trial):
            self._unfinished.setdefault(trial.id, trial)
        self._changed = True
        if trial.state != "queued" or reruns:
            return
        if self._ladder.cut_at(trial.id):
            self._driver.will_stop(trial, "rung")
        if carried_on := self.outgrows(state):
            self._carried_on[trial.id] = self.time_of(trial, state.last_row or {})
        # A promoted trial that was paused goes back in line too, which keeps the limit on concurrent trials.
        if state.latest is not None and (carried_on or state.state == "paused" or self.holds(trial)):
            trial.put_in("paused")

    def _was_outclassed(self, trial: Trial, verdict: Decision) -> bool:
        """Tell whether it was stopped at a later rung while a lower one, where it still counts, was open."""
        waits_at = self._ladder.waits_at(trial.id)
        if self.expects_checkpoints or verdict.action != "stop" or waits_at is None:
            return False
        return waits_at < (verdict.rung or 0)

    def _runs_on(self, trial: Trial, result: Row) -> None:
        """Note that a trial which has never saved cannot pause for its verdict."""
        if self.expects_checkpoints:
            self._once.warn("unsaved", "A trial at a rung has no checkpoint, so it runs on where it could pause.")
        elif self._passed.get(trial.id) != self._ladder.reached(trial.id):
            self._passed[trial.id] = self._ladder.reached(trial.id)
            self._decide(
                trial, self._ladder.trains_on(trial.id, "it trains on, with nothing saved to pause at"), result
            )

    def _next_rung(self, trial: Trial, t: float) -> float:
        return next((rung for rung in self._rungs if rung > t), self._max_t)

    def _schedule(self) -> ValidationPlan:
        return halving_schedule(self._rungs, self._max_t, self._share)

    def _ranked(self, trial: Trial, metrics: Row, validation: float | None) -> None:
        t = self.time_of(trial, metrics)
        if t is not None and t < self._max_t and self._ladder.record(trial.id, t, validation):
            self._changed = True

    def _undecided(self, trial: Trial, action: str, why: str) -> Decision:
        return self._ladder.undecided(trial.id, action, why)

    def _situation(self, trial: Trial, stretch: float) -> Situation:
        costs = self._pace.restart_seconds, self._pace.seconds_for(stretch)
        return Situation(self._driver.wanted(), self._ladder.chance(trial.id), *costs)

    def _await_verdict(self, trial: Trial, result: Row, t: float) -> Input | None:
        until = self._next_rung(trial, t)
        notice = self._driver.attempts[trial.id].notice
        action, why = (PAUSE, notice) if notice else at_a_rung(self._situation(trial, until - t))
        self._decide(trial, self._undecided(trial, action, why), result)
        if action == CONTINUE:
            self._going_on[trial.id] = until
        return {WAIT: Input.WAIT, PAUSE: Input.PAUSE}.get(action)

    def _give_verdicts(self, force: bool = False, reporting: tuple[Trial, Row] | None = None) -> None:
        if not (self._changed or force):
            return
        self._changed, driver = False, self._driver
        alive = {trial.id for trial in self.live() if trial.id not in driver.stops}
        failed = {key for key in self._ladder.waiting if driver.trials[key].state == "failed"}
        expected = set(filter(self._ladder.has_entered, alive)) if force else alive
        unmade = 0 if force else driver.tune.unmade
        verdicts = self._ladder.decide(expected, unmade, failed)
        if not self.expects_checkpoints:
            for key in sorted(alive.intersection(driver.attempts)):
                if stop := self._ladder.outclassed(key, expected, unmade, failed):
                    verdicts.setdefault(key, []).append(stop)
        for key, decisions in verdicts.items():
            trial = driver.trials[key]
            for decision in decisions if key in alive else ():
                self._decide(trial, decision, reporting[1] if reporting and reporting[0] is trial else trial.last)
