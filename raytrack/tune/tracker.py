"""``TrackingCallback`` for one run of a sweep: it gives the driver a ledger, and keeps Ray's own records in step.

The callback passes each of Tune's hooks on to ``Tracker``. The driver calls ``flush`` and ``step``, as its storage.
A ``key`` is the name of a trial's folder, by which the engine knows the trial.
"""

import secrets
import time
from contextlib import suppress
from functools import partial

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
from raytrack.tune import outputs
from raytrack.tune.additions import Additions
from raytrack.tune.clones import Clones, source_of
from raytrack.tune.evaluators import Evaluator, EvaluatorTasks
from raytrack.tune.failing import Failing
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
        self._run = run
        self._driver = run.driver
        self._lease = lease
        self.grace_seconds = grace_seconds
        self._held_since: dict[Trial, float] = {}  # Trials whose actors are starting, and since when.
        self._clones = Clones(run)
        self._winners: set[Place] = set()  # The checkpoints that have won a ``revalidate``.
        self._requests = Requests(lease.folder)
        self._finished = False
        self._restoring = True

        backlogs = {evaluator.name: evaluator.max_backlog for evaluator in evaluators}
        self._unanswered = set(backlogs)  # The evaluators that have given no metrics yet.
        self._engine = Engine(Pins(backlogs, self._winners, self._in_use), run.names.missing)
        self._tasks = EvaluatorTasks(evaluators, self._engine, run.folder)
        self._writer = Writer(run.folder, self._engine, lease)
        self._opening = open_session(run, lease, keep_overall, list(backlogs))
        self._files = SweepFiles(run, self._opening, lease, self._writer.retries)
        self._advice = ScoreAdvice(self._opening.retention.objective)
        terms = self._terms(evaluated=bool(evaluators))
        evaluations = Evaluations(backlogs, self._engine, self._tasks)
        self._ledger = Ledger(self._engine, self, evaluations, KeyValuePost(), terms, time)
        self._failing = Failing(run, self._ledger)

        run.tracker = self
        run.driver.ledger = self._ledger
        run.names.more_may_come = bool(evaluators)
        run.driver.subscribe(self._heard)
        self._additions = Additions(run, self._opening.settings.in_force)
        self._steering = Steering(run.driver, self._ledger, run.judge, self._requests, self._make)
        self._restore()
        self._signals = Signals(run, grace_seconds)
        self.notices = Notices(run, notices, self._signals)
        self._complete = bool(run.trials) and run.controller.tune.is_finished()  # No trial has anything left to do.

    def _terms(self, evaluated: bool) -> Brief:
        """Make the part of the brief that is the same for every attempt."""
        # HyperBand ends a bracket's paused trials, and would miss one that is still held for its save.
        foreground = self._clones.are_made or isinstance(self._run.scheduler, HyperBandScheduler)
        keeping = Keeping(self._opening.objectives.choose(), self._opening.retention.limit)
        return Brief(
            secrets.token_hex(4), self._lease.claim, foreground=foreground, evaluated=evaluated, keeping=keeping
        )

    def add(self, trial: Trial) -> None:
        """Take on a new trial, from the searcher or from ``raytrack add``."""
        trials.set_storage(trial, self._run.controller.storage)
        requested = self._driver.trials[trial.trial_id].request
        if not requested:
            self._give_unused_folder(trial)
        self._opening.settings.apply_to_new(trial)
        if requested and self._restoring:
            return  # It may have begun in a session whose snapshot is lost, so ``_make`` resumes it.
        self._engine.add(key_of(trial), TrialState(), self._opening.retention, _identity(trial))
        self._track(trial)

    def _give_unused_folder(self, trial: Trial) -> None:
        folder = trials.folder_of(trial)
        unique_name = f"{folder.name}_{trial.trial_id}"
        if folder.folders():
            trials.rename_folder(trial, unique_name)
            logger.warning(f"{folder.path} holds an earlier run's trial, so this one goes to {trial.path}.")
        if key_of(trial) in self._engine:
            trials.rename_folder(trial, unique_name)

    def started(self, trial: Trial) -> None:
        """Begin an attempt. The trial has its actor, and Ray is about to give that a checkpoint to resume from."""
        tracked = self._driver.trials[trial.trial_id]
        manager = trials.manager_of(trial)
        folder = trials.folder_of(trial)
        state = self._ledger[tracked]
        if not folder.is_bucket:
            self._check_shared(trial)
        self._run.controller.forget_hold(trial)
        self._files.name_trial(trial.trial_id)
        outputs.keep_of(trial)

        self._choose_resume_point(tracked, manager)
        source = source_of(manager, self._engine)
        resume_point = manager.latest_checkpoint_result
        step = 0
        if resume_point:
            step = step_of(resume_point.metrics)
        if state.last_row is not None:
            self._opening.snapshot.wait_for_sync()
            self._files.attempt("store Ray's logs", partial(trials.roll_back_results, trial, step), folder.path)

        reason = trials.reason_of(trial)
        if reason and not state.started_at:
            self._engine.record(tracked.key, Decided("try", "search", reason, time=time.time()))
        gpus = trial.placement_group_factory.required_resources.get("GPU", 0)
        held_since = self._held_since.pop(trial, None)
        start = Started(step, trial.config, time.time(), source, gpus, held_since, self._failing.started(trial))
        progress: float | None = 0  # In the units of the scheduler's ``time_attr``.
        if self._run.judge and resume_point:
            progress = self._run.judge.time_of(tracked, resume_point.metrics)
        self._driver.started(tracked, start, progress, folder.path)
        if source is None:
            self._steering.stop_if_stranded(tracked)

    def _check_shared(self, trial: Trial) -> None:
        """Refuse a storage folder that the trial's node does not share with the driver."""
        if len(ray.nodes()) > 1 and not trials.sees_file(trial, self._lease.claim):
            self._lease.renew()  # It raises if the file is gone because the lease is.
            raise not_shared(self._run.folder, f"The node of trial {trial.trial_id}")

    def _choose_resume_point(self, tracked: ports.Trial, manager: TrackedManager) -> None:
        """Point the manager at PBT's choice, else at a fork's origin, else at the trial's own newest checkpoint."""
        if tracked.request and not self._clones.are_made:
            manager.resume_from_own()
        if manager.foreign is not None:
            return
        self._ledger.check_resume_point(tracked)
        origin = self._steering.starting_point(tracked)
        if origin:
            folder = self._run.folder / origin["trial"] / origin["name"]
            manager.resume_from(folder.path, origin["metrics"])

    def reported(self, trial: Trial, result: Row) -> None:
        run = self._run
        tracked = self._driver.trials[trial.trial_id]
        if self._driver.attempts[trial.trial_id].unanswered:
            run.answer_criteria(tracked)
        self._driver.reported(tracked, result, run.note, run.outcomes)
        self._advice.result(trial.trial_id, result)
        self._signals.reported(trial.trial_id, run.note)

    def saved(self, trial: Trial) -> None:
        """Number the trial's saves by the journal, as Ray counts every one, even PBT's second of the same folder."""
        tracked = self._driver.trials[trial.trial_id]
        if not trials.manager_of(trial).names_are_rays:
            for name in list(self._ledger[tracked].saving):
                self._engine.record(tracked.key, Abandoned(name, "the trial saved elsewhere"))
        tracked.number_saves(self._ledger[tracked].last_index)

    def completed(self, trial: Trial) -> None:
        self._driver.completed(self._driver.trials[trial.trial_id], self.grace_seconds)
        trials.manager_of(trial).resume_from_own()

    def failed(self, trial: Trial) -> None:
        """Store the trial's failure at once, as the count of its retries rests on that."""
        self.flush(key_of(trial))

    def flush(self, key: str) -> None:
        with suppress(LeaseLost):  # Ray would take it for a fault of the trial's. The step's end raises it.
            self._writer.flush(key)

    def step(self) -> None:
        """Take requests, and carry out the engine's commands. The driver calls it at the end of its own step."""
        self._lease.raise_if_lost()
        holders = self._run.controller.holders()
        starting = {trial: group for trial, group in holders.items() if trial.status == Trial.PENDING}
        self._failing.step(starting)
        self._held_since = {trial: self._held_since.get(trial) or time.time() for trial in starting}
        self._note_saves_of_classes()
        self._requests.poll()
        self._steering.step()
        self._writer.step()
        self.notices.step()

    def _note_saves_of_classes(self) -> None:
        """Journal the saves that Tune has asked of class trainables, which send no note of them."""
        for trial_id in self._driver.attempts:
            tracked = self._driver.trials[trial_id]
            if tracked.is_class and tracked.saving:
                state = self._ledger[tracked]
                if state.unsaved:
                    self._ledger.save_began(tracked, state.next_name)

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
        """End this run, and close the sweep if it is complete.

        Ray has ended every actor, and calls all trials terminated even if the sweep was interrupted.
        """
        if self._finished:
            return
        self._finished = True
        evaluations = self._ledger.evaluations
        try:
            while self._complete and evaluations and not self._is_interrupted():
                self._tasks.check_feasible()
                self._driver.take_scores(timeout=0.2)
                self._writer.step()
            if self._complete and not evaluations:
                self._close()
        finally:
            evaluations.cancel()
            for trial_id in list(self._driver.attempts):
                self._driver.end(self._driver.trials[trial_id], stays_running=True)
            with suppress(LeaseLost):
                self._writer.settle(sync_seconds)
            self._writer.close()
            self._lease.release()
            self._signals.close()
            self.notices.close()

    def _is_interrupted(self) -> bool:
        return self._run.interruption.is_set() or self._signals.came is not None

    def _make(self, request: Added) -> ports.Trial | str:
        """Make the trial that ``raytrack add`` asks for. Returns it, or the reason why it cannot be made."""
        made = self._additions.make(request)
        if isinstance(made, str):
            return made
        trial = self._run.trials[made.id]
        if self._restoring:
            self._resume(trial)
        else:
            self._additions.prepare(trial, request)
        return made

    def _in_use(self) -> dict[Place, str]:
        """Return the checkpoints that a clone, a fork or a callback still needs, each with the reason."""
        return self._clones.in_use() | self._steering.origins() | self._run.in_use.copy()

    def _close(self) -> None:
        """Store all that is left, and mark the sweep as finished. Storage gets three tries."""
        for holder in resuming.holders_among(self._run.controller.callbacks):
            holder.release_checkpoints()
        self._driver.close()
        for seconds in range(3):
            time.sleep(seconds)
            stored = self._writer.drain()
            for trial in self._run.trials.values():
                self._run.controller.changed(trial)
            if stored and self._files.finish():
                return
        logger.error(f"Storage still fails, so the last reports may be missing from {self._run.folder.path}.")

    def _restore(self) -> None:
        """Bring every trial up to its journal. Nothing is evicted until all pins and scores are known."""
        run = self._run
        self._requests.look()
        for trial in list(run.trials.values()):
            self._resume(trial)
        for key in self._opening.replaced:
            reconcile(self._writer, key, Named(key, key), self._opening.retention)
            self._engine.set_state(key, "replaced", time.time())
        self._steering.step()
        self._restoring = False

        keys = [*map(key_of, run.trials.values()), *self._opening.replaced]
        states = {key: self._engine[key] for key in keys}
        if run.trials:
            run.search.catch_up()
            winners = settings.winners(settings.finalists(run.folder), states)
            self._winners.update(winners.values())

        kept = [checkpoint for state in states.values() for checkpoint in state.checkpoints.values()]
        evicted = self._engine.begin_evicting()
        resuming.say_what_goes(self._opening.retention, kept, evicted, run.names.missing)
        for key in self._engine.busy:
            self.flush(key)
        for trial in run.trials.values():
            run.controller.changed(trial)
        self._files.store()

    def _resume(self, trial: Trial) -> None:
        """Bring one trial from Ray's snapshot up to its journal."""
        run = self._run
        resume = self._opening.resume
        key = key_of(trial)
        stock = trials.manager_of(trial)  # The snapshot's manager, which ``_track`` replaces.
        in_snapshot = {path.rpartition("/")[2]: metrics for path, metrics in trials.kept_checkpoints(trial, stock)}
        rows = reconcile(
            self._writer, key, _identity(trial), self._opening.retention, in_snapshot, resume.ran_without_us
        )
        state = self._track(trial)
        self._pin_held_checkpoints(trial, state)
        resuming.catch_up(run, trial, state, rows)

        tracked = self._driver.trials[trial.trial_id]
        restore(self._driver, run.judge, tracked, rows, resume, self._lease.crashed_after(state.last_seen))
        self._steering.restored(tracked)
        for request in self._requests.additions:
            if request.trial_id == tracked.request:
                self._additions.prepare(trial, request, begun=bool(state.started_at))
                break
        resuming.go_on(run, trial, state, stock, resume.ran_without_us)

        # Until the journal has what was adopted from result.json, that file is the only record of it.
        if rows and resuming.writes_result_json(run) and self._engine.is_stored(key):
            fill = partial(resuming.fill_results, trial, state, rows)
            self._files.attempt("fill the gaps in result.json", fill, trial.path)

    def _pin_held_checkpoints(self, trial: Trial, state: TrialState) -> None:
        """Keep the checkpoints that another callback has yet to read."""
        for holder in resuming.holders_among(self._run.controller.callbacks):
            usable = [checkpoint.name for checkpoint in state.usable]
            for name, reason in holder.held_checkpoints(trials.folder_of(trial), usable).items():
                self._run.in_use[key_of(trial), name] = reason

    def _track(self, trial: Trial) -> TrialState:
        """Replace the trial's checkpoint manager with one that shows the engine's state, and return that state."""
        config = trials.manager_of(trial).checkpoint_config
        folder = trials.folder_of(trial)
        state = self._engine[key_of(trial)]
        objective = self._opening.retention.objective
        on_register = partial(self._registered, self._driver.trials[trial.trial_id])
        trials.set_manager(trial, TrackedManager(config, folder, state, objective, on_register, self._clones.paths))
        self._failing.watch(trial)
        return state

    def _registered(self, tracked: ports.Trial, name: str, metrics: Row) -> None:
        """Commit a checkpoint that Ray has handed to the trial's manager."""
        state = self._ledger[tracked]
        if index_of(name) > state.last_index:
            self._ledger.save_began(tracked, name)
        if name in state.saving and tracked.is_class:
            state.saving[name].metrics = without_config(metrics)  # With buffered results, a later step's.
        self._engine.save_uploaded(tracked.key, name, None, at=time.time())
        self.flush(tracked.key)
        self._driver.take_commits()

    def _heard(self, tracked: ports.Trial, event: Event, metrics: Row) -> None:
        """Bring Ray's records up to an event of the driver's."""
        trial = self._run.trials[tracked.id]
        if isinstance(event, Committed):
            self._on_commit(trial, tracked, event, metrics)
        elif isinstance(event, Scored):
            self._on_late_score(trial, event, metrics)
        self._run.controller.changed(trial)

    def _on_commit(self, trial: Trial, tracked: ports.Trial, event: Committed, metrics: Row) -> None:
        # PBT may have given the trial another's checkpoint on this very report, and then its attempt is over.
        if tracked.state == "running":
            latest = self._ledger[tracked].latest
            if latest and latest.name == event.name:
                trials.manager_of(trial).resume_from_own()
        if not event.scored_later:
            self._advice.checkpoint(tracked.id, metrics)

    def _on_late_score(self, trial: Trial, event: Scored, metrics: Row) -> None:
        if event.metrics:
            self._unanswered.discard(event.evaluator)
        self._run.names.more_may_come = bool(self._unanswered)
        self._run.observe(trial.trial_id, event.metrics)
        trials.count_metrics(trial, event.metrics, step_of(metrics))
        self._run.search.remember(trial.trial_id, {}, event.metrics)


def _identity(trial: Trial) -> Named:
    return Named(trial.trial_id, str(trial), trial.experiment_tag)
