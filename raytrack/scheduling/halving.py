"""Successive halving: stop, pause and promote trials against each other.

``ladder.py`` ranks the scores at each rung, and ``pausing.py`` says what a trial does until its verdict. This judge
feeds both, and gives their decisions to the driver. ``PassKHalvingScheduler`` puts it behind Tune's hooks.
"""

from dataclasses import dataclass, replace
from typing import Any

from raytrack.engine.attempt import Input
from raytrack.engine.driver import Driver
from raytrack.engine.events import Added
from raytrack.engine.ports import Trial, is_over
from raytrack.engine.rows import Row
from raytrack.engine.trial import TrialState
from raytrack.inside.notes import LOGGED_STEP
from raytrack.metrics.checks import whole_number
from raytrack.metrics.lookup import score
from raytrack.policy.plan import ValidationPlan, halving_schedule
from raytrack.policy.stop_rule import Decision
from raytrack.scheduling.judge import Judge
from raytrack.scheduling.ladder import Ladder, rungs_of
from raytrack.scheduling.pausing import PAUSE, WAIT, Pace, Situation, at_a_rung


@dataclass(frozen=True)
class Report:
    """The result that is being judged. It is not yet its trial's ``last``."""

    trial: Trial
    result: Row


def newest_result(trial: Trial, report: Report | None) -> Row:
    if report is not None and report.trial is trial:
        return report.result
    return trial.last


class Halving(Judge):
    """Holds each trial at a rung until it is certain whether the trial is among those that go on."""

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
        self._max_t = max_t
        self._factor = reduction_factor
        self._share = validation_share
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
        self._changed = False  # Something has happened that may make a verdict certain.

    def shape(self) -> dict[str, Any]:
        return super().shape() | {"rungs": self._rungs, "max_t": self._max_t, "reduction_factor": self._factor}

    def plan(self) -> ValidationPlan:
        plan = super().plan()
        if self._time_attr.endswith("_s"):  # Rungs in seconds say nothing about which steps to validate.
            return plan
        return replace(self._schedule(), metric=plan.metric, time_attr=plan.time_attr, confirm=plan.confirm)

    def added(self, trial: Trial) -> None:
        self._unfinished.pop(trial.id, None)  # A retry goes to the back.
        self._unfinished[trial.id] = trial

    def admit(self, trial: Trial, added: Added) -> None:
        super().admit(trial, added)
        self._ladder.admit(trial.id, added.t or 0)

    def judge(self, trial: Trial, result: Row) -> Input | None:
        super().judge(trial, result)
        t = self.time_of(trial, result)
        self._observe_pace(trial, result, t)
        if t is not None and t >= self._max_t and trial.id not in self._driver.stops:
            stop = Decision("stop", "max_t", f"reached max_t={self._max_t:g}", score(self._name, result))
            self._decide(trial, stop, result)
        self._give_verdicts(report=Report(trial, result))

        if not self._needs_verdict(trial, t or 0):
            return None
        if self._driver.attempts[trial.id].pausable:
            return self._await_verdict(trial, result, t or 0)
        self._driver.need_save(trial)
        if not self._has_ever_saved(trial):
            self._runs_on(trial, result)
        return None

    def left(self, trial: Trial, completed: bool) -> None:
        super().left(trial, completed)
        self._changed = True
        if not completed or trial.id not in self._carried_on:
            return
        t = self.time_of(trial, trial.last)
        ended_at = self._carried_on.pop(trial.id)
        if t is not None and t == ended_at:
            self._once.warn(
                "no further",
                f"Trial {trial.id} was to go on to max_t={self._max_t:g}, but its loop ended at {t:g} again. Let "
                "the loop run that long, and resume once more. A resume does not change a trial's config.",
            )

    def review(self) -> None:
        super().review()
        live = self.live()
        # Unlike ``parked``, this leaves out those that a subclass holds for something other than a verdict.
        parked = sum(self._ladder.waits_at(trial.id) is not None for trial in live if trial.state == "paused")
        # With every trial parked, the searcher has just declined to make another, and waiting would be for ever.
        all_parked = parked > 0 and parked == len(live)
        self._give_verdicts(force=all_parked or parked >= self._max_paused)

    def live(self) -> list[Trial]:
        """List the trials that have not ended, in the order in which Ray would start them."""
        attempts = self._driver.attempts
        # Tune calls a trial terminated for a moment as it pauses it, so one is dropped only after its attempt.
        self._unfinished = {
            trial_id: trial
            for trial_id, trial in self._unfinished.items()
            if trial_id in attempts or not is_over(trial)
        }
        return [trial for trial in self._unfinished.values() if not is_over(trial)]

    # The driver's ``Rungs``.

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

    # A resume.

    def outgrows(self, state: TrialState) -> bool:
        stops = [decision for decision in state.decisions if decision.action == "stop"]
        if not stops or state.state == "replaced":
            return False
        stop = stops[-1]
        if stop.cause != "max_t" or stop.t is None or stop.t >= self._max_t:
            return False
        # Unless it has gone further since. A validation before training makes Ray's count one more than ``t``.
        last = state.last_row or {}
        reached = score(LOGGED_STEP, last) or score(self._time_attr, last) or 0
        return reached <= stop.t + 1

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
        carried_on = self.outgrows(state)
        if carried_on:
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

    # A trial at a rung, until its verdict.

    def _observe_pace(self, trial: Trial, result: Row, t: float | None) -> None:
        held_since = self._driver.attempts[trial.id].held_since
        held_seconds = None
        if held_since:
            held_seconds = self._driver.clock.time() - held_since
        self._pace.observe(trial.id, t, result, held_seconds, self._driver.tune.reuses_actors)

    def _needs_verdict(self, trial: Trial, t: float) -> bool:
        """Tell whether the trial is held at a rung, and has no leave to train on from ``t`` meanwhile."""
        if trial.id in self._driver.stops or not self.holds(trial):
            return False
        return t >= self._going_on.get(trial.id, 0)

    def _has_ever_saved(self, trial: Trial) -> bool:
        if self._driver.attempts[trial.id].has_saved:
            return True
        ledger = self._driver.ledger
        return ledger is not None and ledger[trial].latest is not None

    def _runs_on(self, trial: Trial, result: Row) -> None:
        """Note that a trial which has never saved cannot pause for its verdict."""
        if self.expects_checkpoints:
            self._once.warn("unsaved", "A trial at a rung has no checkpoint, so it runs on where it could pause.")
            return
        rung = self._ladder.reached(trial.id)
        if self._passed.get(trial.id) != rung:
            self._passed[trial.id] = rung
            decision = self._ladder.trains_on(trial.id, "it trains on, with nothing saved to pause at")
            self._decide(trial, decision, result)

    def _await_verdict(self, trial: Trial, result: Row, t: float) -> Input | None:
        """Decide whether the trial waits in its process, pauses, or trains on to the next rung."""
        next_rung = self._next_rung(trial, t)
        notice = self._driver.attempts[trial.id].notice
        if notice:
            action, why = PAUSE, notice
        else:
            action, why = at_a_rung(self._situation(trial, next_rung - t))
        self._decide(trial, self._undecided(trial, action, why), result)

        if action == WAIT:
            return Input.WAIT
        if action == PAUSE:
            return Input.PAUSE
        self._going_on[trial.id] = next_rung
        return None

    def _next_rung(self, trial: Trial, t: float) -> float:
        return next((rung for rung in self._rungs if rung > t), self._max_t)

    def _undecided(self, trial: Trial, action: str, why: str) -> Decision:
        return self._ladder.undecided(trial.id, action, why)

    def _situation(self, trial: Trial, stretch: float) -> Situation:
        """Gather what ``at_a_rung`` weighs. ``stretch`` is the way to the next rung."""
        return Situation(
            wanted=self._driver.wanted(),
            chance=self._ladder.chance(trial.id),
            restart_seconds=self._pace.restart_seconds,
            stretch_seconds=self._pace.seconds_for(stretch),
        )

    # Scores and verdicts.

    def _schedule(self) -> ValidationPlan:
        return halving_schedule(self._rungs, self._max_t, self._share)

    def _rank(self, trial: Trial, metrics: Row, validation: float | None) -> None:
        t = self.time_of(trial, metrics)
        if t is None or t >= self._max_t:
            return
        if self._ladder.record(trial.id, t, validation):
            self._changed = True

    def _give_verdicts(self, force: bool = False, report: Report | None = None) -> None:
        """Give every verdict that is certain. With ``force``, do not wait for trials that have reached no rung."""
        if not (self._changed or force):
            return
        self._changed = False
        driver = self._driver
        alive = {trial.id for trial in self.live() if trial.id not in driver.stops}
        failed = {trial_id for trial_id in self._ladder.waiting if driver.trials[trial_id].state == "failed"}
        if force:
            expected = {trial_id for trial_id in alive if self._ladder.has_entered(trial_id)}
            unmade = 0
        else:
            expected = alive
            unmade = driver.tune.unmade

        verdicts = self._ladder.decide(expected, unmade, failed)
        if not self.expects_checkpoints:  # Trials that cannot pause may have passed several rungs.
            for trial_id in sorted(alive.intersection(driver.attempts)):
                stop = self._ladder.outclassed(trial_id, expected, unmade, failed)
                if stop:
                    verdicts.setdefault(trial_id, []).append(stop)

        for trial_id, decisions in verdicts.items():
            if trial_id not in alive:
                continue
            trial = driver.trials[trial_id]
            for decision in decisions:
                self._decide(trial, decision, newest_result(trial, report))
