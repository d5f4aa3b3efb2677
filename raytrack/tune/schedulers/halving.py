"""Stop, pause and promote trials against each other."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ray.tune.experiment import Trial

from raytrack._ray import actors
from raytrack.engine.rows import Row
from raytrack.engine.trial import TrialState
from raytrack.metrics.checks import whole_number
from raytrack.metrics.lookup import score
from raytrack.policy.ladder import Ladder, rungs_of
from raytrack.policy.pausing import CONTINUE, PAUSE, WAIT, Situation, at_a_rung
from raytrack.policy.plan import ValidationPlan, halving_schedule
from raytrack.policy.stopping import Decision
from raytrack.tune.schedulers.stopping import PassKScheduler
from raytrack.tune.waiting import Pace, Waiting


class PassKHalvingScheduler(PassKScheduler):
    """Successive halving that pauses trials at each rung until it is certain which of them go on.

    Rungs are at ``grace_period * reduction_factor ** j``, and the best ``1 / reduction_factor`` of a rung's
    trials go on, at least two. A trial's score at a rung is its first validation at or after it. A trial is
    paused only at a checkpoint, only if another needs its place, and only if a restart is cheaper than training on.

    Args:
        metric: The score that ranks the trials.
        max_t: Every trial stops at the first report where ``time_attr`` has reached it.
        grace_period: The first rung, in the units of ``time_attr``.
        reduction_factor: At least 1.1.
        validation_share: Roughly the part of a trial's cost that twenty validations would be. It sets the
            plan that ``session.validation_rollouts`` gives.
        max_paused: When this many trials wait at a rung, it is judged without those still to come.
        options: Those of ``PassKScheduler``.
    """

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

    def _reset(self) -> None:
        super()._reset()
        self._ladder = self._new_ladder()
        self._waiting: Waiting | None = None
        self._pace = Pace()
        self._going_on: dict[str, float] = {}  # Trials that train on without a verdict, and how far.
        self._carried_on: dict[str, float | None] = {}  # Those that a resume took past their end, and where that was.
        self._trials: dict[str, Trial] = {}
        self._unfinished: dict[str, Trial] = {}  # In the order in which Ray would start them.
        self._changed = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trials": {}, "_unfinished": {}, "_waiting": None}

    def _new_ladder(self) -> Ladder:
        return Ladder(self._rungs, self._factor, self._rule.mode)

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        self._unfinished.pop(trial.trial_id, None)  # A retry is added again, and goes to the back.
        self._trials[trial.trial_id] = self._unfinished[trial.trial_id] = trial
        if (run := self._run) is not None and self._waiting is None:
            self._waiting, run.promotes, run.after_step = Waiting(run), True, self._poll
            run.parked = lambda: len(self._parked(tune_controller.get_live_trials()))

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Row) -> str:
        held_since = self._run.held_since.get(trial.trial_id) if self._run else None
        self._pace.observe(
            trial.trial_id, self.time_of(trial, result), result, held_since, actors.are_reused(tune_controller)
        )
        return super().on_trial_result(tune_controller, trial, result)

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Row) -> None:
        super().on_trial_complete(tune_controller, trial, result)
        self._changed = True
        if (t := self.time_of(trial, trial.last_result)) == self._carried_on.pop(trial.trial_id, -1):
            self._once.warn(
                "no further",
                f"Trial {trial.trial_id} was to go on to max_t={self._max_t:g}, but its loop ended at {t:g} again. Let "
                "the loop run that long, and resume once more. A resume does not change a trial's config.",
            )

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        super().on_trial_error(tune_controller, trial)
        self._changed = True

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        self._changed = True

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        live = self._live().values()
        parked = len(self._parked(live))
        # With every trial parked, the searcher has just declined to make another, and waiting would be for ever.
        self._judge(force=parked > 0 and (parked == len(live) or parked >= self._max_paused))
        self._stop_idle(tune_controller)

        promoted = self._promoted()
        limiter = self._run and self._run.search.limiter
        busy = sum(trial.status in (Trial.RUNNING, Trial.PENDING) for trial in live)
        if promoted and not (limiter and busy >= limiter.max_concurrent):
            return min(promoted, key=lambda trial: trial.trial_id)
        # Ray hands an idle actor to the trial chosen here, and ends the one that was starting for it.
        starting = actors.holders(tune_controller) if actors.are_reused(tune_controller) else {}
        pending = (trial for trial in live if trial.status == Trial.PENDING)
        return min(pending, key=starting.__contains__, default=None)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"rungs": self._rungs, "max_t": self._max_t, "reduction_factor": self._factor}

    def _plan(self) -> ValidationPlan:
        own = super()._plan()
        if self._time_attr.endswith("_s"):  # Rungs in seconds say nothing about which steps to validate.
            return own
        return replace(
            halving_schedule(self._rungs, self._max_t, self._share),
            metric=own.metric,
            time_attr=own.time_attr,
            confirm=own.confirm,
        )

    def _ranked(self, trial: Trial, metrics: Row, validation: float | None) -> None:
        t = self.time_of(trial, metrics)
        if t is not None and t < self._max_t and self._ladder.record(trial.trial_id, t, validation):
            self._changed = True

    def _can_afford(self, stretch: float) -> bool:
        return True

    def _action(self, trial: Trial, result: Row) -> str:
        t = self.time_of(trial, result)
        if t is not None and t >= self._max_t and trial.trial_id not in self._stopping:
            reached = Decision("stop", "max_t", f"reached max_t={self._max_t:g}", score(self._name, result))
            self._decide(trial, reached, result)
        self._judge(reporting=(trial, result))
        if trial.trial_id in self._stopping or self._ladder.waits_at(trial.trial_id) is None:
            return super()._action(trial, result)
        if (t or 0) < self._going_on.get(trial.trial_id, 0):
            return str(self.CONTINUE)
        if self._run is not None and self._waiting is not None and self._run.can_pause(trial):
            return self._await_verdict(trial, result, self._waiting, t or 0)
        if self._run is not None and self._run.tracker is not None:
            self._run.tracker.ask_to_save(trial)
        if not trial.has_checkpoint():
            self._once.warn("unsaved", "A trial at a rung has no checkpoint, so it runs on where it could pause.")
        return str(self.CONTINUE)

    def _await_verdict(self, trial: Trial, result: Row, waiting: Waiting, t: float) -> str:
        key = trial.trial_id
        until = next((rung for rung in self._rungs if rung > t), self._max_t)
        wanted = waiting.wanted(len(self._promoted()))
        costs = self._pace.restart_seconds, self._pace.seconds_for(until - t)
        action, why = at_a_rung(Situation(wanted, self._ladder.chance(key), *costs, self._can_afford(until - t)))
        if self._run and key in self._run.noticed:
            action, why = PAUSE, self._run.noticed[key]
        self._decide(trial, self._ladder.undecided(key, action, why), result)
        if action == WAIT:
            waiting.add(trial)
        elif action == CONTINUE:
            self._going_on[key] = until
        return str({WAIT: self.NOOP, PAUSE: self.PAUSE, CONTINUE: self.CONTINUE}[action])

    def _poll(self) -> None:
        def verdict(trial: Trial) -> str | None:
            if trial.trial_id in self._stopping or (self._run and trial.trial_id in self._run.stopping):
                return str(self.STOP)
            return str(self.CONTINUE) if self._ladder.waits_at(trial.trial_id) is None else None

        def paused(trial: Trial, why: str) -> None:
            self._decide(trial, self._ladder.undecided(trial.trial_id, PAUSE, why), trial.run_metadata.last_result)

        if self._waiting is not None and self._waiting.since:
            self._waiting.poll(verdict, len(self._promoted()), paused)

    def _promoted(self) -> list[Trial]:
        paused = (
            trial for key, trial in self._live().items() if trial.status == Trial.PAUSED and key not in self._stopping
        )
        return [trial for trial in paused if self._ladder.waits_at(trial.trial_id) is None]

    def _live(self) -> dict[str, Trial]:
        self._unfinished = {key: trial for key, trial in self._unfinished.items() if not trial.is_finished()}
        return self._unfinished

    def _parked(self, live: Iterable[Trial]) -> list[Trial]:
        paused = (trial for trial in live if trial.status == Trial.PAUSED)
        return [trial for trial in paused if self._ladder.waits_at(trial.trial_id) is not None]

    def _judge(self, force: bool = False, reporting: tuple[Trial, Row] | None = None) -> None:
        if not (self._changed or force):
            return
        self._changed = False
        alive = {key for key in self._live() if key not in self._stopping}
        failed = {key for key in self._ladder.waiting if self._trials[key].status == Trial.ERROR}
        to_come = self._run.yet_to_make if self._run and not force else 0
        expected = set(filter(self._ladder.has_entered, alive)) if force else alive
        for key, decisions in self._ladder.decide(expected, to_come, failed).items():
            trial = self._trials[key]
            result = reporting[1] if reporting and reporting[0] is trial else trial.run_metadata.last_result
            for decision in decisions if key in alive else ():
                self._decide(trial, decision, result)

    def outgrows(self, state: TrialState) -> bool:
        stop = next((one for one in reversed(state.decisions) if one.action == "stop"), None)
        if stop is None or stop.cause != "max_t" or stop.t is None or stop.t >= self._max_t:
            return False
        # Unless it has gone further since. A validation before training makes Ray's count one more than ``t``.
        return (score(self._time_attr, state.last_row or {}) or 0) <= stop.t + 1 and state.state != "replaced"

    def replay(self, trial: Trial, state: TrialState, rows: list[Row]) -> None:
        super().replay(trial, state, rows)
        for decision in state.decisions:
            if decision.cause == "rung" and decision.action in ("stop", "promote"):
                self._ladder.settle(trial.trial_id, decision)
        if not trial.is_finished():
            self._unfinished.setdefault(trial.trial_id, trial)
        self._changed = True
        if self._run is None or trial.status != Trial.PENDING or self._run.reruns_finished:
            return
        if self._ladder.cut_at(trial.trial_id):
            self._stopping[trial.trial_id] = "rung"
        if carried_on := self.outgrows(state):
            self._carried_on[trial.trial_id] = self.time_of(trial, state.last_row or {})
        # A promoted trial that was paused goes back in line too, which keeps the limit on concurrent trials.
        if state.latest is not None and (
            carried_on or state.state == "paused" or self._ladder.waits_at(trial.trial_id)
        ):
            self._run.pause_restored(trial)
