"""The driver. It owns every attempt, gives each its inputs, and carries out the orders that the table returns.

Tune's hooks call it, and so does the simulation. For each result the calls are ``heard``, then the scheduler's, then
``answer``, then ``reported``. Tune asks no scheduler about a result that meets the sweep's own stop criteria.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from typing import Protocol

from raytrack._log import logger
from raytrack.engine.attempt import DEADLINES, HELD, HELD_FOR_SAVES, Attempt, Input, Order, Phase
from raytrack.engine.events import KILLED, LOST, Committed, Decided, Event, Failed, Started
from raytrack.engine.ledger import Ledger
from raytrack.engine.mailbox import Inbox, LateScore, Note, Owned, Receipt, Refusal
from raytrack.engine.ports import Clock, Trial, Tune, is_over
from raytrack.engine.retrying import stalls_at
from raytrack.engine.rows import Row, global_step_of, step_of
from raytrack.engine.trial import NEED_THEIR_SAVE
from raytrack.engine.watchdog import STACKS_SECONDS, Watchdog
from raytrack.passk.outcomes import Outcomes
from raytrack.policy.stop_rule import Decision

# The time between looks at an attempt's mail.
_FETCH_SECONDS_FOR_A_SAVE = 0.05  # While a save is in flight.
_FETCH_SECONDS_FOR_A_SCORE = 0.25  # While a late score may come.
_FETCH_SECONDS = 2.0
# Ray keeps only one spare actor, so each must have gone to the trial that needs it before the next is freed.
_HANDOVER_SECONDS = 1.0
_URGENT_CAUSES = ("user", "experiment")  # A stop for one of these does not wait for the trial's next report.

Listener = Callable[[Trial, Event, Row], None]


class Rungs(Protocol):
    """A scheduler that holds trials at rungs for their verdicts."""

    def holds(self, trial: Trial) -> bool:
        """Tell whether the trial still waits for a verdict."""

    def parked(self) -> int:
        """Count the paused trials that it holds."""

    def promoted(self) -> list[Trial]:
        """List the paused trials that may go on."""

    def pauses(self, trial: Trial, why: str) -> None:
        """Hear that the driver pauses a trial which had kept its place at a rung."""


class Driver:
    """Runs the attempts of one sweep. Its dicts are by trial id."""

    def __init__(self, tune: Tune, clock: Clock) -> None:
        self.tune = tune
        self.clock = clock
        self.ledger: Ledger | None = None
        self.watchdog: Watchdog | None = None
        self.rungs: Rungs | None = None
        self.trials: dict[str, Trial] = {}
        self.attempts: dict[str, Attempt] = {}
        self.stops: dict[str, str] = {}  # The trials that are to end for good, or have, each with the cause.
        self.winding_down = False
        self._listeners: list[Listener] = []
        self._unstopped: dict[str, None] = {}  # An ordered set: those of ``stops`` that have yet to end.
        self._released_at = -_HANDOVER_SECONDS  # When a held trial last gave up its actor.
        self._refusal: str | None = None
        self._failed_early: set[str] = set()  # The trials that failed before their first report.

    def subscribe(self, listener: Listener) -> None:
        """Tell ``listener`` of each commit, late score and decision, with all the metrics of the step in question."""
        self._listeners.append(listener)

    def watch_with(self, watchdog: Watchdog) -> None:
        """Have this watchdog time the attempts and evaluations that begin from now on."""
        assert self.ledger is not None
        self.watchdog = watchdog
        self.ledger.evaluations.watch_with(watchdog)

    # An attempt's start, and its results.

    def started(self, trial: Trial, start: Started, t: float | None, address: str) -> None:
        """Begin an attempt. The trial has an actor, which has neither restored nor written anything yet."""
        assert self.ledger is not None
        brief = self.ledger.started(trial, start, t)
        attempt = Attempt(start.held_since or start.time)
        if not trial.is_class:
            attempt.inbox = Inbox(self.ledger.post, address, brief)
        if brief.resumed:
            _, name = brief.resumed
            attempt.steps[name] = start.step
        self.attempts[trial.id] = attempt
        if self.watchdog:
            attempt.watch = self.watchdog.begin(is_resumed=start.step > 0)
            self.watchdog.processes.watch(trial, attempt.watch.stamp)
        if trial.id in self.stops:
            self._take(trial, Input.HALT)

    def heard(self, trial: Trial, note: Note, pausable: bool) -> None:
        """Take the note of a new result. The result is ``pausable`` if Tune has its checkpoint, or can have one."""
        if trial.id not in self.attempts:  # Without a ledger, its first result is the first that is heard of it.
            self.attempts[trial.id] = Attempt(0.0)
            if trial.id in self.stops:
                self._take(trial, Input.STOP)
        attempt = self.attempts[trial.id]
        if note.mail and attempt.inbox:
            attempt.inbox.receive(note.mail)
            self._open_letters(trial)
        attempt.note_report(note, pausable)
        self._progress(attempt)

    def answer(self, trial: Trial, verdict: Input | None, result: Row) -> Order:
        """Return the order that follows that result. The scheduler's ``verdict`` is WAIT, PAUSE, STOP or none."""
        attempt = self.attempts[trial.id]
        self._stop_if_diverged(trial, result)
        if verdict is Input.STOP:
            self._take(trial, Input.STOP)
        if verdict is None or verdict is Input.STOP:
            order = self._take(trial, attempt.report)
        else:
            order = self._take(trial, verdict)
        attempt.unanswered = False

        if attempt.phase is Phase.MOVING:
            self.decide(trial, Decision("pause", "notice", str(attempt.notice)), result)
        if attempt.phase in HELD_FOR_SAVES and not attempt.saves:
            order = self._take(trial, Input.STORED)
        return order or Order.CONTINUE

    def reported(self, trial: Trial, result: Row, note: Note, outcomes: Mapping[str, Outcomes]) -> None:
        """Journal that result, and the save that it began."""
        assert self.ledger is not None
        attempt = self.attempts[trial.id]
        began = self.ledger.reported(trial, result, note, outcomes)
        if began and note.name:
            attempt.steps[began.name] = began.step
        if self.watchdog and attempt.watch:
            self.watchdog.reported(attempt.watch, note.last, self._is_scored(attempt, result))

    def _is_scored(self, attempt: Attempt, result: Row) -> bool:
        return attempt.inbox is not None and attempt.inbox.brief.keeping.objective.score(result) is not None

    def _stop_if_diverged(self, trial: Trial, result: Row) -> None:
        if self.ledger is None:
            return
        stop = self.ledger.diverged(trial, result)
        if stop and trial.id not in self.stops:
            logger.warning(f"Stopping trial {trial.id}, which {stop.reason}.")
            self.decide(trial, stop, result)

    # What schedulers, users and the cluster ask for.

    def decide(self, trial: Trial, decision: Decision, metrics: Row, t: float | None = None) -> None:
        """Journal a decision, and see to it if it is a stop."""
        if t is None and metrics:
            t = step_of(metrics)
        event = Decided(**asdict(decision), t=t, time=self.clock.time(), global_step=global_step_of(metrics))
        if self.ledger:
            self.ledger.engine.record(trial.key, event)
        if decision.action == "stop":
            self.will_stop(trial, decision.cause)
        self._publish(trial, event, metrics)

    def will_stop(self, trial: Trial, cause: str) -> None:
        """Have a trial end for good. A running one stops at its next report, unless the cause is urgent."""
        self.stops[trial.id] = cause
        self._unstopped[trial.id] = None
        attempt = self.attempts.get(trial.id)
        if attempt is None:
            return
        if cause == "max_t" and attempt.owes_score_of_this_report():
            self._take(trial, Input.STOP_WHEN_SCORED)
            if attempt.report is not Input.LAST:
                attempt.report = Input.REPORT  # As a ``SAVE``, this very report would end the wait for its score.
        elif cause in _URGENT_CAUSES:
            self._hurry(trial)
        else:
            self._take(trial, Input.STOP)

    def request_stop(self, trial: Trial, reason: str) -> None:
        """Stop a trial for a user. One that is ending already keeps its reason, and gets no more time."""
        if is_over(trial):
            return
        if trial.id in self.stops:
            if trial.id in self.attempts:
                self._hurry(trial)
            return
        logger.info(f"Stopping trial {trial.id}: {reason}.")
        self.decide(trial, Decision("stop", "user", reason), trial.last)

    def _hurry(self, trial: Trial) -> None:
        self._take(trial, Input.HALT)
        self.attempts[trial.id].hurry(self.clock.monotonic())

    def need_save(self, trial: Trial) -> None:
        """Ask the trial's loop for a checkpoint."""
        self._take(trial, Input.NEED_SAVE)

    def notice(self, trial: Trial, why: str) -> None:
        """Have a trial save and leave, as its machine is about to go."""
        attempt = self.attempts[trial.id]
        was_waiting = attempt.phase is Phase.WAITING
        attempt.notice = why
        self._take(trial, Input.NOTICE)
        if was_waiting and self.rungs:
            self.rungs.pauses(trial, why)

    def refuse(self, reason: str) -> None:
        """End the sweep with this error at the next step. It stays fit to resume."""
        self._refusal = self._refusal or reason

    def wind_down(self, why: str) -> None:
        """Have every trial save and pause, and start no other."""
        self.winding_down = True
        for trial_id in list(self.attempts):
            self.notice(self.trials[trial_id], why)

    def wanted(self) -> bool:
        """Tell whether anything waits for resources."""
        evaluating = bool(self.ledger and self.ledger.evaluations)
        if self.tune.unmade or evaluating or self.tune.unplaced:
            return True
        return bool(self.rungs and self.rungs.promoted())

    # Each turn of Tune's loop.

    def step(self) -> None:
        """Take in scores and mail, move on the attempts that wait, and let storage catch up."""
        self.take_scores()
        looks = self.watchdog is not None and self.watchdog.is_due()
        for trial in [self.trials[trial_id] for trial_id in self.attempts]:
            if trial.state == "running":
                self._fetch_if_due(trial)
                self._advance(trial)
            if trial.state == "running" and looks:
                self._look_at(trial)
            # A time budget or a stopper's stop_all ends trials without completing them. Their actors may still write.
            if trial.state != "running" and not self._is_halted(trial):
                self.end(trial)
        self.stop_idle()
        if self.ledger:
            self.ledger.storage.step()
            self.take_commits()
        if self.watchdog and looks:
            watches = {trial_id: attempt.watch for trial_id, attempt in self.attempts.items() if attempt.watch}
            self.watchdog.write_if_due(watches)
        if self._refusal:
            raise ValueError(f"{self._refusal} The sweep is stopped, and can be resumed.")

    def stop_idle(self) -> None:
        """Stop the trials that are to end and have no actor, as no report of theirs will come."""
        for trial in [self.trials[trial_id] for trial_id in self._unstopped]:
            if trial.state in ("queued", "paused") and trial.id not in self.attempts:
                self._stop_unstarted(trial)
            if is_over(trial):
                self._unstopped.pop(trial.id)

    def _stop_unstarted(self, trial: Trial) -> None:
        """Stop a trial that has no attempt. It may have an actor, which hangs as it is made."""
        is_killed = False
        if self.watchdog and self.stops[trial.id] in _URGENT_CAUSES:
            is_killed = self.watchdog.processes.kill(trial)
        trial.carry_out(Order.STOP)
        if is_killed:
            self.tune.release(())

    def kill_halted(self) -> None:
        """Kill the attempts that Tune has just ended with the whole sweep, if they are in the middle of a step."""
        for trial_id, attempt in self.attempts.items():
            trial = self.trials[trial_id]
            if attempt.is_stepping and not attempt.is_killed and self._is_halted(trial):
                self._kill(trial)

    def take_scores(self, timeout: float = 0) -> None:
        """Publish the evaluators' new scores. All are journalled before any is acted on, as a scheduler may raise."""
        if self.ledger is None:
            return
        for joined in self.ledger.evaluated(timeout):
            self._publish(self._trial_at(joined.trial_key), joined.scored, joined.metrics)

    def take_commits(self) -> None:
        """Give each newly committed checkpoint to the evaluators, and publish it."""
        assert self.ledger is not None
        while self.ledger.engine.commits:
            trial_key, checkpoint = self.ledger.engine.commits.pop(0)
            self.ledger.evaluations.add(trial_key, checkpoint)
            event = Committed(
                checkpoint.name, checkpoint.metrics, checkpoint.time, scored_later=checkpoint.scored_later
            )
            trial = self._trial_at(trial_key)
            attempt = self.attempts.get(trial.id)
            if self.watchdog and attempt and attempt.watch:
                self.watchdog.saved(attempt.watch)
            self._publish(trial, event, checkpoint.metrics)

    # An attempt's end.

    def completed(self, trial: Trial, grace_seconds: float) -> None:
        """Store at once that a trial has finished, so that no snapshot can say so before the journal does."""
        assert self.ledger is not None
        attempt = self.attempts.get(trial.id)
        if attempt and attempt.phase is not Phase.STOPPED:
            self.wait_for_saves([trial.id], grace_seconds)
        if self.watchdog and attempt and self.stops.get(trial.id, "max_t") == "max_t":
            self.watchdog.validated()
        self.ledger.set_state(trial, "finished")
        self.ledger.storage.flush(trial.key)

    def failed(self, trial: Trial, failure: Failed, retries: int | None = None, alive: Collection[str] = ()) -> Failed:
        """Journal an attempt's failure before Tune acts on it. The trial is tried again unless that is ``final``."""
        assert self.ledger is not None
        attempt = self.attempts.get(trial.id)
        if attempt is not None:
            self._fetch(trial)  # A checkpoint that has just arrived is progress.
            if attempt.notice and failure.kind == KILLED:
                failure = replace(failure, kind=LOST)
        return self.ledger.failed(trial, failure, retries, alive)

    def wait_for_saves(self, trial_ids: list[str], seconds: float) -> None:
        """Block until these trials' saves arrive. Tune is about to end them, and offers no way to put that off."""
        deadline = self.clock.monotonic() + seconds
        saving = self._still_saving(trial_ids)
        while saving and self.clock.monotonic() < deadline:
            self.clock.sleep(_FETCH_SECONDS_FOR_A_SAVE)
            for trial_id in saving:
                self._fetch_if_due(self.trials[trial_id])
            saving = self._still_saving(saving)

    def end(self, trial: Trial, stays_running: bool = False) -> None:
        """End an attempt that has lost its actor. In an interrupted sweep the journal ``stays_running``, to resume."""
        self._fetch(trial)
        attempt = self.attempts[trial.id]
        if attempt.saves:
            logger.warning(f"Trial {trial.id} ended before {' and '.join(attempt.saves)} could be stored.")
        if self.ledger and not stays_running:
            self.ledger.ended(trial, self._is_halted(trial))
            self.take_commits()
            self._join_late_scores(trial)
            self.ledger.warn_of_owed_scores(trial)

        if self._may_hang(attempt) and not (attempt.is_killed or stays_running):
            self._kill(trial)
        if self.watchdog and attempt.watch:
            self.watchdog.forget(attempt.watch)
            self.watchdog.processes.forget(trial)

        del self.attempts[trial.id]
        if attempt.inbox:
            attempt.inbox.close()
        # The actors that it started end only with its process, and a node that is about to go must not be reused.
        if attempt.groups is not None or attempt.notice or attempt.is_killed:
            self.tune.release(attempt.groups or ())

        if self._stop_lost_its_save(trial, attempt):
            del self.stops[trial.id]
            self._unstopped.pop(trial.id, None)
        elif attempt.phase is Phase.MOVED and trial.state == "paused" and not self.winding_down:
            trial.put_in("queued")  # A scheduler that did not pause it would not know to start it again.

    def close(self) -> None:
        """Bring every journal up to date, now that the sweep is over."""
        assert self.ledger is not None
        for trial in self.trials.values():
            if trial.id in self.attempts:
                self.end(trial)
            elif self._is_halted(trial):
                self.ledger.set_state(trial, "halted")
            else:
                self.ledger.set_state(trial, trial.state)

    def _may_hang(self, attempt: Attempt) -> bool:
        """Tell whether the actor of an attempt that has ended may never get to Tune's call to stop."""
        if attempt.is_hurried or attempt.stall:
            return True
        return attempt.is_stepping and attempt.phase is Phase.STOPPED

    def _kill(self, trial: Trial) -> None:
        if self.watchdog is None:
            return
        attempt = self.attempts[trial.id]
        attempt.is_killed = True
        if attempt.inbox:
            attempt.inbox.tell(killed=True)
        self.watchdog.processes.kill(trial)

    def _still_saving(self, trial_ids: list[str]) -> list[str]:
        return [trial_id for trial_id in trial_ids if self.attempts[trial_id].saves]

    def _stop_lost_its_save(self, trial: Trial, attempt: Attempt) -> bool:
        """Tell whether the attempt failed before it stored the checkpoint that its stop needs. That stop is void."""
        if trial.state not in ("queued", "failed"):
            return False
        cut_short = bool(attempt.saves or trial.last.get("done"))
        return cut_short and self.stops.get(trial.id) in NEED_THEIR_SAVE

    def _is_halted(self, trial: Trial) -> bool:
        """Tell whether Tune has ended the trial without completing it."""
        return self.ledger is not None and trial.state == "finished" and self.ledger[trial].state != "finished"

    def _trial_at(self, trial_key: str) -> Trial:
        assert self.ledger is not None
        return self.trials[self.ledger.engine[trial_key].trial_id]

    def _publish(self, trial: Trial, event: Event, metrics: Row) -> None:
        for listener in self._listeners:
            listener(trial, event, metrics)

    # An attempt's silence.

    def _progress(self, attempt: Attempt) -> None:
        if self.watchdog and attempt.watch:
            self.watchdog.progress(attempt.watch)

    def _look_at(self, trial: Trial) -> None:
        """Time the attempt's silence. If it has stalled, have its stacks written, and then end it."""
        attempt = self.attempts[trial.id]
        watch = attempt.watch
        assert self.watchdog and self.ledger and watch
        if attempt.phase in HELD and not trial.saving:
            self.watchdog.excuse(watch)
            return
        if watch.stall:
            is_overdue = self.clock.monotonic() >= watch.stalled_at + STACKS_SECONDS
            if is_overdue or self.watchdog.processes.has_stacks(trial):
                self._end_stalled(trial, watch.stall)
            return

        state = self.ledger[trial]
        stalls = stalls_at(state.failures, step_of(state.last_row or {}))
        if self.watchdog.has_stalled(watch, trial.saving or bool(attempt.saves), stalls):
            logger.warning(f"Trial {trial.id} is ended, and its log gets its stacks. {watch.stall}")
            self.ledger.stalled(trial, watch.silent)
            if attempt.inbox:
                attempt.inbox.tell(stall=watch.stall)
            self.watchdog.processes.write_stacks(trial)

    def _end_stalled(self, trial: Trial, error: str) -> None:
        """Fail a stalled attempt. If its training is over and stored, a retry would gain nothing, and it is done."""
        assert self.watchdog is not None
        attempt = self.attempts[trial.id]
        if attempt.report is Input.LAST and not (attempt.saves or attempt.unstored):
            self._hurry(trial)
        else:
            self.watchdog.processes.fail(trial, error)

    # Giving an attempt its inputs.

    def _take(self, trial: Trial, happened: Input) -> Order | None:
        """Give the attempt an input, and return its order. Only an order to save is carried out here."""
        attempt = self.attempts[trial.id]
        order = attempt.take(happened, self.clock.monotonic())
        if attempt.notice and attempt.phase is Phase.TRAINING:  # It is back from a hold, and the notice still stands.
            self._take(trial, Input.NOTICE)
        if order is Order.ASK_TO_SAVE and attempt.inbox:
            attempt.inbox.tell(save_requests=len(attempt.steps) + 1, notice=bool(attempt.notice))
        return order

    def _advance(self, trial: Trial) -> None:
        """End an attempt's wait, if what it waits for has come or its deadline has passed."""
        attempt = self.attempts[trial.id]
        now = self.clock.monotonic()
        if attempt.deadline is None:
            return
        if trial.saving and not (attempt.is_hurried and now >= attempt.deadline):
            return
        if self._is_unsaved_class_at_a_rung(trial):
            attempt.unstored = True  # Until ``saved`` says otherwise. A pause would have saved it.
            trial.save()
            return

        happened = self._end_of_wait(trial, overdue=now >= attempt.deadline)
        if happened is None:
            return
        order = self._take(trial, happened)
        if order in (Order.PAUSE, Order.STOP) or happened is Input.PAUSE:
            self._released_at = now
        if order in (Order.CONTINUE, Order.PAUSE, Order.STOP):
            trial.carry_out(order)
        elif order is Order.HOLD:
            self._advance(trial)  # Its new wait may be over already.

    def _is_unsaved_class_at_a_rung(self, trial: Trial) -> bool:
        attempt = self.attempts[trial.id]
        return attempt.phase is Phase.WAITING and trial.is_class and not (trial.saved or attempt.unstored)

    def _end_of_wait(self, trial: Trial, overdue: bool) -> Input | None:
        """Return the input that ends the attempt's wait, or ``None`` if it is to wait on."""
        phase = self.attempts[trial.id].phase
        if phase in HELD and not trial.has_workers():
            return Input.DEATH
        if phase is Phase.WAITING:
            return self._end_of_wait_at_rung(trial, overdue)
        if overdue:
            return Input.TIMEOUT
        if phase in HELD_FOR_SAVES:
            return self._end_of_wait_for_saves(trial)
        return None

    def _end_of_wait_at_rung(self, trial: Trial, overdue: bool) -> Input | None:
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

    def _end_of_wait_for_saves(self, trial: Trial) -> Input | None:
        attempt = self.attempts[trial.id]
        if attempt.saves:
            return None
        if attempt.phase is Phase.STOPPING:
            if self._promoted_trial_awaits_spare_actor():
                return None
            return Input.STORED
        if self._can_resume(trial):
            return Input.STORED
        return Input.UNSTORED

    def _can_resume(self, trial: Trial) -> bool:
        """Tell whether a pause may go ahead, which it may not if the save that it counts on has failed."""
        attempt = self.attempts[trial.id]
        if attempt.pausable:
            return trial.saved
        return not attempt.unstored

    def _is_handing_over(self) -> bool:
        return self.clock.monotonic() - self._released_at < _HANDOVER_SECONDS

    def _promoted_trial_awaits_spare_actor(self) -> bool:
        if not (self._is_handing_over() and self.tune.has_idle):
            return False
        return bool(self.rungs and self.rungs.promoted())

    # An attempt's mail.

    def _fetch_if_due(self, trial: Trial) -> None:
        attempt = self.attempts[trial.id]
        if attempt.saves:
            period = _FETCH_SECONDS_FOR_A_SAVE
        elif attempt.steps:
            period = _FETCH_SECONDS_FOR_A_SCORE
        else:
            period = _FETCH_SECONDS
        # A little under the period, so that a sleep of exactly that long is enough.
        if self.clock.monotonic() - attempt.fetched_at >= period * 0.99:
            self._fetch(trial)

    def _fetch(self, trial: Trial) -> None:
        attempt = self.attempts[trial.id]
        if attempt.inbox:
            attempt.fetched_at = self.clock.monotonic()
            attempt.inbox.fetch()
            self._open_letters(trial)

    def _open_letters(self, trial: Trial) -> None:
        attempt = self.attempts[trial.id]
        assert attempt.inbox is not None and self.ledger is not None
        for letter in attempt.inbox.letters(attempt.steps):
            self._progress(attempt)
            match letter:
                case Receipt() if letter.name in attempt.saves:  # Two ranks may each say that it failed.
                    attempt.saves.remove(letter.name)
                    attempt.unstored = letter.failure is not None
                    self.ledger.received(trial, letter)
                    self.ledger.storage.flush(trial.key)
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
        self._join_late_scores(trial)

    def _failed_before_reporting(self, trial: Trial, reason: str, limit: int) -> None:
        """End the sweep once ``limit`` trials have failed like this, if no trial has ever reported."""
        self._failed_early.add(trial.id)
        has_reports = any(step_of(other.last) for other in self.trials.values())
        if len(self._failed_early) >= limit and not has_reports:
            self.refuse(f"No trial has reported, and {len(self._failed_early)} failed. {reason}")

    def _join_late_scores(self, trial: Trial) -> None:
        """Journal and publish the loop's late scores, but for those whose checkpoints are still on the way."""
        assert self.ledger is not None
        attempt = self.attempts[trial.id]
        saving = self.ledger[trial].saving
        ready = [late for late in attempt.late if late.name not in saving]
        attempt.late = [late for late in attempt.late if late.name in saving]
        for late in ready:
            if self.ledger.came_too_late(trial, late):
                self.refuse(
                    f"Trial {trial.id} reported one of its best scores, for step {global_step_of(late.metrics)}, after "
                    "that checkpoint was deleted. Report each checkpoint with scored_later=True, and it waits."
                )
        # All are journalled before any is acted on, as a scheduler may raise.
        scores = [self.ledger.join(trial, late, attempt.steps[late.name]) for late in ready]
        if scores and self.watchdog:
            self.watchdog.validated()
        for joined in scores:
            if joined.scored.name == attempt.owed:
                self._take(trial, Input.SCORED)
            self._publish(trial, joined.scored, joined.metrics)
