"""``TrackingCallback`` for one run of a sweep: it gives the driver a ledger, and keeps Ray's own records in step."""

import secrets
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import ray
from ray.tune.experiment import Trial
from ray.tune.schedulers import HyperBandScheduler

from raytrack._log import logger
from raytrack._ray import trials
from raytrack._ray.manager import TrackedManager
from raytrack._ray.post import KeyValuePost
from raytrack._ray.trials import key_of
from raytrack.engine import ports
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.evaluations import Evaluations
from raytrack.engine.events import Abandoned, Added, Committed, Decided, Event, Named, Scored, Started
from raytrack.engine.failures import last_failure
from raytrack.engine.ledger import Ledger
from raytrack.engine.mailbox import Brief
from raytrack.engine.pins import Pins, Place
from raytrack.engine.rows import Row, index_of, step_of, without_config
from raytrack.engine.trial import TrialState
from raytrack.policy.retention import Keeping
from raytrack.scheduling.interventions import Steering
from raytrack.scheduling.restoring import restore
from raytrack.session.links import not_shared
from raytrack.store import settings
from raytrack.store.lease import Lease, LeaseLost
from raytrack.store.reconcile import reconcile
from raytrack.store.requests import Requests
from raytrack.store.writer import Writer
from raytrack.tune.additions import Additions
from raytrack.tune.clones import Clones, source_of
from raytrack.tune.evaluators import Evaluator, EvaluatorTasks
from raytrack.tune.notices import Notices, Source
from raytrack.tune.resume import trials as resuming
from raytrack.tune.resume.opening import open_session
from raytrack.tune.resume.sweep_files import SweepFiles
from raytrack.tune.run import TuneRun
from raytrack.tune.scores import ScoreAdvice
from raytrack.tune.signals import Signals

_SYNC_SECONDS = 2.0  # An interrupted sweep waits this long for the disk. Its resume deletes what is left.


class Tracker:
    def __init__(
        self,
        run: TuneRun,
        lease: Lease,
        keep_overall: int | None,
        evaluators: list[Evaluator],
        grace_seconds: float,
        notices: Source,
    ) -> None:
        self._run, self._driver, self._lease, self.grace_seconds = run, run.driver, lease, grace_seconds
        self._held_since: dict[Trial, float] = {}  # Those whose actors are starting.
        self._clones = Clones(run)
        self._winners: set[Place] = set()
        self._finished, self._requests = False, Requests(lease.folder)
        self._restoring = True

        backlogs = {evaluator.name: evaluator.max_backlog for evaluator in evaluators}
        self._unanswered = set(backlogs)
        engine = self._engine = Engine(Pins(backlogs, self._winners, self._in_use), run.names.missing)
        self._tasks = EvaluatorTasks(evaluators, engine, run.folder)
        self._writer = Writer(run.folder, engine, lease)
        self._opening = open_session(run, lease, keep_overall, list(backlogs))
        self._files = SweepFiles(run, self._opening, lease, self._writer.retries)
        self._advice = ScoreAdvice(self._opening.retention.objective)
        # HyperBand ends a bracket's paused trials, and would miss one that is still held for its save.
        foreground = self._clones.are_made or isinstance(run.scheduler, HyperBandScheduler)
        keeping = Keeping(self._opening.objectives.choose(), self._opening.retention.limit)
        terms = Brief(
            secrets.token_hex(4), lease.claim, foreground=foreground, evaluated=bool(evaluators), keeping=keeping
        )
        self._ledger = Ledger(engine, self, Evaluations(backlogs, engine, self._tasks), KeyValuePost(), terms, time)
        run.tracker, run.driver.ledger, run.names.more_may_come = self, self._ledger, bool(evaluators)
        run.driver.subscribe(self._heard)
        self._additions = Additions(run, self._opening.settings.in_force)
        self._steering = Steering(run.driver, self._ledger, run.judge, self._requests, self._make)
        self._restore()
        self._signals = Signals(run, grace_seconds)
        self.notices = Notices(run, notices, self._signals)
        self._complete = bool(run.trials) and run.controller.tune.is_finished()

    def add(self, trial: Trial) -> None:
        trials.set_storage(trial, self._run.controller.storage)
        if self._driver.trials[trial.trial_id].request:
            self._opening.settings.apply_to_new(trial)
            if not self._restoring:  # Else it may have begun in a session whose snapshot is lost.
                self._engine.add(key_of(trial), TrialState(), self._opening.retention, _identity(trial))
                self._track(trial)
            return
        if (folder := trials.folder_of(trial)).folders():
            trials.rename_folder(trial, f"{folder.name}_{trial.trial_id}")
            logger.warning(f"{folder.path} holds an earlier run's trial, so this one goes to {trial.path}.")
        if key_of(trial) in self._engine:
            trials.rename_folder(trial, f"{folder.name}_{trial.trial_id}")
        self._opening.settings.apply_to_new(trial)
        self._engine.add(key_of(trial), TrialState(), self._opening.retention, _identity(trial))
        self._track(trial)

    def started(self, trial: Trial) -> None:
        run, own = self._run, self._driver.trials[trial.trial_id]
        manager, folder, state = trials.manager_of(trial), trials.folder_of(trial), self._ledger[own]
        if not folder.is_bucket and len(ray.nodes()) > 1 and not trials.sees_file(trial, self._lease.claim):
            self._lease.renew()  # Unless the file is gone because the lease is.
            raise not_shared(run.folder, f"The node of trial {trial.trial_id}")
        run.controller.forget_hold(trial)
        self._files.name_trial(trial.trial_id)
        if own.request and not self._clones.are_made:
            manager.resume_from_own()
        if manager.foreign is None:
            self._ledger.check_resume_point(own)
            if origin := self._steering.starting_point(own):
                manager.resume_from((run.folder / origin["trial"] / origin["name"]).path, origin["metrics"])
        source = source_of(manager, self._engine)
        step = step_of(latest.metrics) if (latest := manager.latest_checkpoint_result) else 0
        if state.last_row is not None:
            self._opening.snapshot.wait_for_sync()
            self._files.attempt("store Ray's logs", partial(trials.roll_back_results, trial, step), folder.path)
        if (reason := trials.reason_of(trial)) and not state.started_at:
            self._engine.record(own.key, Decided("try", "search", reason, time=time.time()))
        gpus = trial.placement_group_factory.required_resources.get("GPU", 0)
        start = Started(step, trial.config, time.time(), source, gpus, self._held_since.pop(trial, None))
        self._driver.started(
            own, start, run.judge.time_of(own, latest.metrics) if run.judge and latest else 0, folder.path
        )
        if source is None:
            self._steering.stop_if_stranded(own)

    def reported(self, trial: Trial, result: Row) -> None:
        run, own = self._run, self._driver.trials[trial.trial_id]
        if self._driver.attempts[trial.trial_id].unanswered:
            run.answer_criteria(own)
        self._driver.reported(own, result, run.note, run.outcomes)
        self._advice.result(trial.trial_id, result)
        self._signals.reported(trial.trial_id, run.note)

    def saved(self, trial: Trial) -> None:
        """Ray has the answer to a save. It counts every one, even PBT's second of the same folder."""
        own = self._driver.trials[trial.trial_id]
        if not trials.manager_of(trial).names_are_rays:
            for name in list(self._ledger[own].saving):
                self._engine.record(own.key, Abandoned(name, "the trial saved elsewhere"))
        own.number_saves(self._ledger[own].last_index)

    def completed(self, trial: Trial) -> None:
        self._driver.completed(self._driver.trials[trial.trial_id], self.grace_seconds)
        trials.manager_of(trial).resume_from_own()

    def failed(self, trial: Trial) -> None:
        """Ray gives no callback the error, but has just added it to this file on the driver's disk."""
        with suppress(OSError):
            text = Path(trial.error_file or "").read_text(errors="replace")
            self._engine.record(key_of(trial), last_failure(text, time.time()))

    def flush(self, key: str) -> None:
        with suppress(LeaseLost):  # Ray would take it for a fault of the trial's. The step's end raises it.
            self._writer.flush(key)

    def step(self) -> None:
        """The driver calls it at the end of its own."""
        run = self._run
        self._lease.raise_if_lost()
        starting = [trial for trial in run.controller.holders() if trial.status == Trial.PENDING]
        self._held_since = {trial: self._held_since.get(trial) or time.time() for trial in starting}
        for own in (self._driver.trials[key] for key in self._driver.attempts):
            if own.is_class and own.saving and (state := self._ledger[own]).unsaved:
                self._engine.save_began(own.key, state.next_name, time.time())
        self._requests.poll()
        self._steering.step()
        self._writer.step()
        self.notices.step()

    def step_ended(self) -> None:
        try:
            self._signals.step()
        except (KeyboardInterrupt, SystemExit):  # A second Ctrl-C, after which Ray calls no hook.
            self._complete = False
            self.finish(sync_seconds=0)
            raise
        self._files.store_if_due()
        self._complete = self._run.controller.tune.is_finished()

    def finish(self, sync_seconds: float = _SYNC_SECONDS) -> None:
        """Ray has ended every actor, and calls all trials terminated even if the sweep was interrupted."""
        if self._finished:
            return
        self._finished, driver, evaluations = True, self._driver, self._ledger.evaluations
        try:
            while self._complete and evaluations and not (self._run.interruption.is_set() or self._signals.came):
                self._tasks.check_feasible()
                driver.take_scores(timeout=0.2)
                self._writer.step()
            if self._complete and not evaluations:
                self._close()
        finally:
            evaluations.cancel()
            for key in list(driver.attempts):
                driver.end(driver.trials[key], stays_running=True)
            with suppress(LeaseLost):
                self._writer.settle(sync_seconds)
            self._writer.close()
            self._lease.release()
            self._signals.close()
            self.notices.close()

    def _make(self, request: Added) -> ports.Trial | str:
        made = self._additions.make(request)
        if not isinstance(made, str):
            trial = self._run.trials[made.id]
            self._resume(trial) if self._restoring else self._additions.prepare(trial, request)
        return made

    def _in_use(self) -> dict[Place, str]:
        return self._clones.in_use() | self._steering.origins() | self._run.in_use.copy()

    def _close(self) -> None:
        for holder in resuming.holders_among(self._run.controller.callbacks):
            holder.release_checkpoints()
        self._driver.close()
        for pause in range(3):
            time.sleep(pause)
            stored = self._writer.drain()
            for trial in self._run.trials.values():
                self._run.controller.changed(trial)
            if stored and self._files.finish():
                return
        logger.error(f"Storage still fails, so the last reports may be missing from {self._run.folder.path}.")

    def _restore(self) -> None:
        run, engine, opening = self._run, self._engine, self._opening
        self._requests.look()
        for trial in list(run.trials.values()):
            self._resume(trial)
        for key in opening.replaced:
            reconcile(self._writer, key, Named(key, key), opening.retention)
            engine.set_state(key, "replaced", time.time())
        self._steering.step()
        self._restoring = False
        states = {key: engine[key] for key in (*map(key_of, run.trials.values()), *opening.replaced)}
        if run.trials:
            run.search.catch_up()
            self._winners.update(settings.winners(settings.finalists(run.folder), states).values())
        kept = [one for state in states.values() for one in state.checkpoints.values()]
        resuming.say_what_goes(opening.retention, kept, engine.begin_evicting(), run.names.missing)
        for key in engine.busy:
            self.flush(key)
        for trial in run.trials.values():
            run.controller.changed(trial)
        self._files.store()

    def _resume(self, trial: Trial) -> None:
        run, key, stock, how = self._run, key_of(trial), trials.manager_of(trial), self._opening.resume
        in_snapshot = {path.rpartition("/")[2]: metrics for path, metrics in trials.kept_checkpoints(trial, stock)}
        rows = reconcile(self._writer, key, _identity(trial), self._opening.retention, in_snapshot, how.ran_without_us)
        state = self._track(trial)
        for holder in resuming.holders_among(run.controller.callbacks):
            names = holder.held_checkpoints(trials.folder_of(trial), [one.name for one in state.usable])
            run.in_use |= {(key, name): why for name, why in names.items()}
        resuming.catch_up(run, trial, state, rows)
        own = self._driver.trials[trial.trial_id]
        restore(self._driver, run.judge, own, rows, how, self._lease.crashed_after(state.last_seen))
        self._steering.restored(own)
        if request := next((one for one in self._requests.additions if one.trial_id == own.request), None):
            self._additions.prepare(trial, request, begun=bool(state.started_at))
        resuming.go_on(run, trial, state, stock, how.ran_without_us)
        # Until the journal has what was adopted from result.json, that file is the only record of it.
        if rows and resuming.writes_result_json(run) and self._engine.is_stored(key):
            fill = partial(resuming.fill_results, trial, state, rows)
            self._files.attempt("fill the gaps in result.json", fill, trial.path)

    def _track(self, trial: Trial) -> TrialState:
        config, folder = trials.manager_of(trial).checkpoint_config, trials.folder_of(trial)
        state, objective = self._engine[key_of(trial)], self._opening.retention.objective
        on_register = partial(self._registered, self._driver.trials[trial.trial_id])
        trials.set_manager(trial, TrackedManager(config, folder, state, objective, on_register, self._clones.paths))
        return state

    def _registered(self, trial: ports.Trial, name: str, metrics: Row) -> None:
        state = self._ledger[trial]
        if index_of(name) > state.last_index:
            self._engine.save_began(trial.key, name, time.time())
        if name in state.saving and trial.is_class:
            state.saving[name].metrics = without_config(metrics)  # With buffered results, a later step's.
        self._engine.save_uploaded(trial.key, name, None, at=time.time())
        self.flush(trial.key)
        self._driver.take_commits()

    def _heard(self, own: ports.Trial, event: Event, metrics: Row) -> None:
        run, trial = self._run, self._run.trials[own.id]
        if isinstance(event, Committed):
            # PBT may have given the trial another's checkpoint on this very report, and then its attempt is over.
            if own.state == "running" and (latest := self._ledger[own].latest) and latest.name == event.name:
                trials.manager_of(trial).resume_from_own()
            if not event.scored_later:
                self._advice.checkpoint(own.id, metrics)
        elif isinstance(event, Scored):
            self._unanswered -= {event.evaluator} if event.metrics else set()
            run.names.more_may_come = bool(self._unanswered)
            run.observe(own.id, event.metrics)
            trials.count_metrics(trial, event.metrics, step_of(metrics))
            run.search.remember(own.id, {}, event.metrics)
        run.controller.changed(trial)


def _identity(trial: Trial) -> Named:
    return Named(trial.trial_id, str(trial), trial.experiment_tag)
