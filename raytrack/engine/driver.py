"""The driver. It owns every attempt, gives each its inputs, and carries out the orders that the table returns.

Tune's hooks call it, and so does the simulation. For each result the calls are ``heard``, then the scheduler's, then
``answer``, then ``reported``. Tune asks no scheduler about a result that meets the sweep's own stop criteria.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Protocol

from raytrack._log import logger
from raytrack.engine.attempt import DEADLINES, HELD, Attempt, Input, Order, Phase
from raytrack.engine.events import Committed, Decided, Event, Scored, Started
from raytrack.engine.ledger import Ledger
from raytrack.engine.mailbox import Inbox, LateScore, Note, Owned, Receipt, Refusal
from raytrack.engine.ports import Clock, Trial, Tune, is_over
from raytrack.engine.rows import Row, global_step_of, step_of
from raytrack.engine.trial import NEED_THEIR_SAVE
from raytrack.passk.outcomes import Outcomes
from raytrack.policy.stop_rule import Decision

# Between looks at the post: while a save is in flight, while a late score may come, and else.
_FETCH_SECONDS_FOR_A_SAVE, _FETCH_SECONDS_FOR_A_SCORE, _FETCH_SECONDS = 0.05, 0.25, 2.0
# Ray keeps only one spare actor, so each must have gone to the trial that needs it before the next is freed.
_HANDOVER_SECONDS = 1.0


class Rungs(Protocol):
    """The scheduler, where it holds trials for their verdicts."""

    def holds(self, trial: Trial) -> bool: ...

    def parked(self) -> int:
        """How many paused trials it holds."""

    def promoted(self) -> list[Trial]:
        """The paused trials that may go on."""

    def pauses(self, trial: Trial, why: str) -> None: ...


class Driver:
    def __init__(self, tune: Tune, clock: Clock) -> None:
        self.tune, self.clock = tune, clock
        self.ledger: Ledger | None = None
        self.rungs: Rungs | None = None
        self.trials: dict[str, Trial] = {}
        self.attempts: dict[str, Attempt] = {}
        self.stops: dict[str, str] = {}  # The trials that are to end for good, or have, each with the cause.
        self.winding_down = False
        self._listeners: list[Callable[[Trial, Event, Row], None]] = []
        self._unstopped: dict[str, None] = {}
        self._released_at = -_HANDOVER_SECONDS
        self._refusal: str | None = None
        self._failed_early: set[str] = set()

    def subscribe(self, listener: Callable[[Trial, Event, Row], None]) -> None:
        """It hears of each commit, late score and decision, with all the metrics of the step that it is about."""
        self._listeners.append(listener)

    def started(self, trial: Trial, start: Started, t: float | None, address: str) -> None:
        """The trial has an actor, which has neither restored nor written anything yet."""
        assert self.ledger is not None
        brief = self.ledger.started(trial, start, t)
        inbox = None if trial.is_class else Inbox(self.ledger.post, address, brief)
        attempt = self.attempts[trial.id] = Attempt(start.held_since or start.time, inbox)
        attempt.steps = {brief.resumed[1]: start.step} if brief.resumed else {}
        if trial.id in self.stops:
            self._take(trial, Input.HALT)

    def heard(self, trial: Trial, note: Note, pausable: bool) -> None:
        """A result has come. It is ``pausable`` if Tune has its checkpoint, or can have one made."""
        if trial.id not in self.attempts:  # Without a ledger, its first result is the first that is heard of it.
            self.attempts[trial.id] = Attempt(0.0)
            if trial.id in self.stops:
                self._take(trial, Input.STOP)
        attempt = self.attempts[trial.id]
        if note.mail and attempt.inbox:
            attempt.inbox.receive(note.mail)
            self._open_letters(trial)
        attempt.saves += [note.name] if note.name and note.in_flight else []
        attempt.pausable = pausable or note.in_flight or bool(note.receipt and note.receipt.manifest)
        attempt.has_saved |= attempt.pausable
        attempt.report = Input.LAST if note.last else Input.SAVE if attempt.pausable else Input.REPORT
        attempt.owed = note.name if note.scored_later and attempt.phase is not Phase.OWING else attempt.owed
        attempt.unstored, attempt.unanswered = False, True

    def answer(self, trial: Trial, verdict: Input | None, result: Row) -> Order:
        """What follows that result, given the scheduler's ``verdict``: ``WAIT``, ``PAUSE``, ``STOP`` or none."""
        attempt = self.attempts[trial.id]
        if verdict is Input.STOP:
            self._take(trial, verdict)
        order = self._take(trial, verdict if verdict and verdict is not Input.STOP else attempt.report)
        attempt.unanswered = False
        if attempt.phase is Phase.MOVING:
            self.decide(trial, Decision("pause", "notice", str(attempt.notice)), result)
        if attempt.phase in HELD and attempt.phase is not Phase.WAITING and not attempt.saves:
            order = self._take(trial, Input.STORED)
        return order or Order.CONTINUE

    def reported(self, trial: Trial, result: Row, note: Note, outcomes: Mapping[str, Outcomes]) -> None:
        assert self.ledger is not None
        attempt = self.attempts[trial.id]
        if (began := self.ledger.reported(trial, result, note, outcomes)) and note.name:
            attempt.steps[began.name] = began.step

    def decide(self, trial: Trial, decision: Decision, metrics: Row, t: float | None = None) -> None:
        """Journal a decision, and see to it if it is a stop."""
        t = step_of(metrics) if t is None and metrics else t
        event = Decided(**asdict(decision), t=t, time=self.clock.time(), global_step=global_step_of(metrics))
        if self.ledger:
            self.ledger.engine.record(trial.key, event)
        if decision.action == "stop":
            self.will_stop(trial, decision.cause)
        self._publish(trial, event, metrics)

    def will_stop(self, trial: Trial, cause: str) -> None:
        """A running trial stops at its next report. One that a user stops or a winner ends does not wait for that."""
        self.stops[trial.id], self._unstopped[trial.id] = cause, None
        if (attempt := self.attempts.get(trial.id)) is None:
            return
        if cause == "max_t" and attempt.unanswered and attempt.owed and attempt.owed not in attempt.steps:
            self._take(trial, Input.STOP_WHEN_SCORED)
            attempt.report = Input.LAST if attempt.report is Input.LAST else Input.REPORT
        else:
            self._take(trial, Input.HALT if cause in ("user", "experiment") else Input.STOP)

    def request_stop(self, trial: Trial, reason: str) -> None:
        """A user's request."""
        if not (is_over(trial) or trial.id in self.stops):
            logger.info(f"Stopping trial {trial.id}: {reason}.")
            self.decide(trial, Decision("stop", "user", reason), trial.last)

    def need_save(self, trial: Trial) -> None:
        self._take(trial, Input.NEED_SAVE)

    def notice(self, trial: Trial, why: str) -> None:
        """Its machine is about to go."""
        attempt = self.attempts[trial.id]
        attempt.notice, waited = why, attempt.phase is Phase.WAITING
        self._take(trial, Input.NOTICE)
        if waited and self.rungs:
            self.rungs.pauses(trial, why)

    def refuse(self, reason: str) -> None:
        """End the sweep with this error at the next step. It stays fit to resume."""
        self._refusal = self._refusal or reason

    def wind_down(self, why: str) -> None:
        """Have every trial save and pause, and start no other."""
        self.winding_down = True
        for key in list(self.attempts):
            self.notice(self.trials[key], why)

    def wanted(self) -> bool:
        """Whether anything waits for resources."""
        evaluating = bool(self.ledger and self.ledger.evaluations)
        return bool(self.tune.unmade or evaluating or self.tune.unplaced or (self.rungs and self.rungs.promoted()))

    def step(self) -> None:
        self.take_scores()
        for trial in [self.trials[key] for key in self.attempts]:
            if trial.state == "running":
                self._fetch(trial)
                self._advance(trial)
            # A time budget or a stopper's stop_all ends trials without completing them. Their actors may still write.
            if trial.state != "running" and not self._is_halted(trial):
                self.end(trial)
        self.stop_idle()
        if self.ledger:
            self.ledger.storage.step()
            self.take_commits()
        if self._refusal:
            raise ValueError(f"{self._refusal} The sweep is stopped, and can be resumed.")

    def stop_idle(self) -> None:
        for trial in [self.trials[key] for key in self._unstopped]:
            if trial.state in ("queued", "paused") and trial.id not in self.attempts:
                trial.carry_out(Order.STOP)
            if is_over(trial):
                self._unstopped.pop(trial.id)

    def completed(self, trial: Trial, grace_seconds: float) -> None:
        """Stored at once, so that no snapshot can call the trial finished before the journal does."""
        assert self.ledger is not None
        if (attempt := self.attempts.get(trial.id)) and attempt.phase is not Phase.STOPPED:
            self.wait_for_saves([trial.id], grace_seconds)
        self.ledger.set_state(trial, "finished")
        self.ledger.storage.flush(trial.key)

    def wait_for_saves(self, keys: list[str], seconds: float) -> None:
        """Tune is about to end these trials, and offers no decision that could be put off."""
        deadline = self.clock.monotonic() + seconds
        while (keys := [key for key in keys if self.attempts[key].saves]) and self.clock.monotonic() < deadline:
            self.clock.sleep(_FETCH_SECONDS_FOR_A_SAVE)
            for key in keys:
                self._fetch(self.trials[key])

    def end(self, trial: Trial, stays_running: bool = False) -> None:
        """The attempt has lost its actor. If the sweep was interrupted, the journal ``stays_running`` for a resume."""
        self._fetch(trial, if_due=False)
        attempt = self.attempts[trial.id]
        if attempt.saves:
            logger.warning(f"Trial {trial.id} ended before {' and '.join(attempt.saves)} could be stored.")
        if self.ledger and not stays_running:
            self.ledger.ended(trial, self._is_halted(trial))
            self.take_commits()
            self._join_late(trial)
            self.ledger.warn_of_owed_scores(trial)
        del self.attempts[trial.id]
        if attempt.inbox:
            attempt.inbox.close()
        # The actors that it started end only with its process, and a node that is about to go must not be reused.
        if attempt.groups is not None or attempt.notice:
            self.tune.release(attempt.groups or ())
        cut_short = trial.state in ("queued", "failed") and (attempt.saves or trial.last.get("done"))
        if cut_short and self.stops.get(trial.id) in NEED_THEIR_SAVE:
            del self.stops[trial.id]
            self._unstopped.pop(trial.id, None)
        elif attempt.phase is Phase.MOVED and trial.state == "paused" and not self.winding_down:
            trial.put_in("queued")  # A scheduler that did not pause it would not know to start it again.

    def close(self) -> None:
        """The sweep is over. Bring the journals of the trials that it halted up to date."""
        assert self.ledger is not None
        for trial in self.trials.values():
            if trial.id in self.attempts:
                self.end(trial)
            else:
                self.ledger.set_state(trial, "halted" if self._is_halted(trial) else trial.state)

    def take_scores(self, timeout: float = 0) -> None:
        """All are journalled before any is acted on, as a scheduler may raise."""
        for key, scored, metrics in list(self.ledger.evaluated(timeout)) if self.ledger else ():
            self._publish(self._trial_at(key), scored, metrics)

    def take_commits(self) -> None:
        assert self.ledger is not None
        while commits := self.ledger.engine.commits:
            key, checkpoint = commits.pop(0)
            self.ledger.evaluations.add(key, checkpoint)
            event = Committed(
                checkpoint.name, checkpoint.metrics, checkpoint.time, scored_later=checkpoint.scored_later
            )
            self._publish(self._trial_at(key), event, checkpoint.metrics)

    def _trial_at(self, key: str) -> Trial:
        assert self.ledger is not None
        return self.trials[self.ledger.engine[key].trial_id]

    def _is_halted(self, trial: Trial) -> bool:
        return self.ledger is not None and trial.state == "finished" and self.ledger[trial].state != "finished"

    def _publish(self, trial: Trial, event: Event, metrics: Row) -> None:
        for listener in self._listeners:
            listener(trial, event, metrics)

    def _take(self, trial: Trial, what: Input) -> Order | None:
        attempt = self.attempts[trial.id]
        order = attempt.take(what, self.clock.monotonic())
        if attempt.notice and attempt.phase is Phase.TRAINING:
            self._take(trial, Input.NOTICE)
        if order is Order.ASK_TO_SAVE and attempt.inbox:
            attempt.inbox.tell(save_requests=len(attempt.steps) + 1, notice=bool(attempt.notice))
        return order

    def _advance(self, trial: Trial) -> None:
        attempt, now = self.attempts[trial.id], self.clock.monotonic()
        if attempt.deadline is None or trial.saving:
            return
        if attempt.phase is Phase.WAITING and trial.is_class and not (trial.saved or attempt.unstored):
            attempt.unstored = True  # Until ``saved`` says otherwise. A pause would have saved it.
            return trial.save()
        overdue, was_waiting = now >= attempt.deadline, attempt.phase is Phase.WAITING
        if attempt.phase in HELD and not trial.has_workers():
            what: Input | None = Input.DEATH
        elif was_waiting:
            what = self._after_waiting(trial, overdue)
        else:
            what = Input.TIMEOUT if overdue else self._after_saves(trial) if attempt.phase in HELD else None
        order = what and self._take(trial, what)
        if order in (Order.PAUSE, Order.STOP) or what is Input.PAUSE:
            self._released_at = now
        if order in (Order.CONTINUE, Order.PAUSE, Order.STOP):
            trial.carry_out(order)
        elif order is Order.HOLD:
            self._advance(trial)

    def _after_waiting(self, trial: Trial, overdue: bool) -> Input | None:
        assert self.rungs is not None
        if not self.rungs.holds(trial):
            return Input.PROMOTE
        if overdue:
            self.rungs.pauses(trial, f"it has kept its place for {DEADLINES[Phase.WAITING]:g} s")
            return Input.TIMEOUT
        if self.attempts[trial.id].saves or self._is_handing_over() or not self.wanted():
            return None
        self.rungs.pauses(trial, "another trial needs its place")
        return Input.PAUSE

    def _after_saves(self, trial: Trial) -> Input | None:
        attempt = self.attempts[trial.id]
        if attempt.saves:
            return None
        if attempt.phase is Phase.STOPPING:
            busy = self._is_handing_over() and self.tune.has_idle and self.rungs and self.rungs.promoted()
            return None if busy else Input.STORED
        return Input.STORED if (trial.saved if attempt.pausable else not attempt.unstored) else Input.UNSTORED

    def _is_handing_over(self) -> bool:
        return self.clock.monotonic() - self._released_at < _HANDOVER_SECONDS

    def _fetch(self, trial: Trial, if_due: bool = True) -> None:
        attempt, now = self.attempts[trial.id], self.clock.monotonic()
        period = _FETCH_SECONDS_FOR_A_SCORE if attempt.steps else _FETCH_SECONDS
        period = _FETCH_SECONDS_FOR_A_SAVE if attempt.saves else period
        if attempt.inbox and (not if_due or now - attempt.fetched_at >= period * 0.99):
            attempt.fetched_at = now
            attempt.inbox.fetch()
            self._open_letters(trial)

    def _open_letters(self, trial: Trial) -> None:
        attempt, ledger = self.attempts[trial.id], self.ledger
        assert attempt.inbox is not None and ledger is not None
        for letter in attempt.inbox.letters(attempt.steps):
            match letter:
                case Receipt() if letter.name in attempt.saves:  # Two ranks may each say that it failed.
                    attempt.saves.remove(letter.name)
                    attempt.unstored = letter.failure is not None
                    ledger.received(trial, letter)
                    ledger.storage.flush(trial.key)
                case LateScore():
                    attempt.late.append(letter)
                case Owned():
                    attempt.groups = [*(attempt.groups or ()), *letter.groups]
                case Refusal(after_trials=int(limit)):
                    self._failed_before_reporting(trial, letter.reason, limit)
                case Refusal() if trial.request:  # The fault may lie in what the user changed.
                    self.request_stop(trial, letter.reason.rstrip("."))
                case Refusal():
                    self.refuse(f"Trial {trial.id}: {letter.reason}")
        self.take_commits()
        self._join_late(trial)

    def _failed_before_reporting(self, trial: Trial, reason: str, limit: int) -> None:
        self._failed_early.add(trial.id)
        has_reports = any(step_of(other.last) for other in self.trials.values())
        if len(self._failed_early) >= limit and not has_reports:
            self.refuse(f"No trial has reported, and {len(self._failed_early)} failed. {reason}")

    def _join_late(self, trial: Trial) -> None:
        attempt, ledger = self.attempts[trial.id], self.ledger
        assert ledger is not None
        ready = [one for one in attempt.late if one.name not in ledger[trial].saving]
        attempt.late = [one for one in attempt.late if one.name in ledger[trial].saving]
        for late in ready:
            if ledger.came_too_late(trial, late):
                self.refuse(
                    f"Trial {trial.id} reported one of its best scores, for step {global_step_of(late.metrics)}, after "
                    "that checkpoint was deleted. Report each checkpoint with scored_later=True, and it waits."
                )
        joined: list[tuple[Scored, Row]] = [ledger.join(trial, one, attempt.steps[one.name]) for one in ready]
        for scored, metrics in joined:
            if scored.name == attempt.owed:
                self._take(trial, Input.SCORED)
            self._publish(trial, scored, metrics)
