"""Ray's hooks, turned into the engine's events, for one run of a sweep."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import ray
from ray.tune.experiment import Trial

from raytrack._log import logger
from raytrack._ray import actors, channel, trials
from raytrack._ray.channel import Brief, Note
from raytrack._ray.manager import TrackedManager
from raytrack._ray.run import TuneRun
from raytrack._ray.trials import key_of
from raytrack.engine.events import Abandoned, Committed, Decided, Event, Named, Reported, Scored, Started
from raytrack.engine.pins import Pins, Place
from raytrack.engine.rows import CHECKPOINT_NAME, Row, global_step_of, index_of, step_of, without_config
from raytrack.engine.sweep import Engine
from raytrack.engine.trial import Checkpoint, TrialState
from raytrack.results.listed import RAY_STATES
from raytrack.store import settings
from raytrack.store.lease import Lease, LeaseLost
from raytrack.store.outcomes import record_outcomes
from raytrack.store.reconcile import reconcile
from raytrack.store.writer import Writer
from raytrack.tune.background import BackgroundSaves
from raytrack.tune.clones import Clones, source_of
from raytrack.tune.evaluators import Evaluations, Evaluator
from raytrack.tune.late import LateReports
from raytrack.tune.notices import Notices
from raytrack.tune.resume import trials as resuming
from raytrack.tune.resume.opening import open_session
from raytrack.tune.resume.sweep_files import SweepFiles
from raytrack.tune.schedulers.stopping import PassKScheduler
from raytrack.tune.scores import ScoreAdvice


class Tracker:
    """The engine knows a trial by the name of its folder, its ``key``."""

    def __init__(
        self, run: TuneRun, lease: Lease, keep_overall: int | None, evaluators: list[Evaluator], grace_seconds: float
    ) -> None:
        self._run, self._lease = run, lease
        self._scheduler = run.scheduler if isinstance(run.scheduler, PassKScheduler) else None
        self._trials: dict[str, Trial] = {}
        self._attempts: set[str] = set()  # The trials that had an actor when last looked at.
        self._changed: set[str] = set()  # Others whose status may have changed.
        self._held_since: dict[Trial, float] = {}
        self._clones = Clones(run)
        self._winners: set[Place] = set()
        self._finished = False

        names = [evaluator.name for evaluator in evaluators]
        self._engine = Engine(Pins(names, self._winners, self._in_use), run.names.missing, self._committed)
        self._evaluations = Evaluations(evaluators, self._engine, run.folder)
        self._writer = Writer(run.folder, self._engine, lease)
        self._opening = open_session(run, keep_overall, names)
        self._files = SweepFiles(run, self._opening, lease, self._writer.retries)
        self._advice = ScoreAdvice(self._opening.retention.objective)
        self._background = BackgroundSaves(run, self._engine, grace_seconds)
        self._late = LateReports(self._engine, self._scored)
        run.tracker, run.on_trial_add, run.saves_in_flight = self, self._add, self._background.in_flight
        run.before_halt, run.has_tasks = self._background.wait, lambda: bool(self._evaluations)
        run.names.more_may_come = bool(evaluators)
        run.subscribe(self._heard)
        self._restore()
        self._notices = Notices(run, grace_seconds)
        self._complete = bool(run.trials) and run.controller.is_finished()

    def started(self, trial: Trial) -> None:
        """The trial has an actor, which has neither restored nor written anything yet."""
        key, manager, folder = key_of(trial), trials.manager_of(trial), trials.folder_of(trial)
        state = self._engine[key]
        if not folder.is_bucket and len(ray.nodes()) > 1 and not trials.sees_file(trial, self._lease.claim):
            self._lease.renew()  # Unless the file is gone because the lease is.
            raise channel.not_shared(self._run.folder, f"The node of trial {trial.trial_id}")
        self._files.name_trial(trial.trial_id)
        if state.latest is not None and manager.foreign is None:
            self._engine.check_resume_point(key)
            self._flush(key)
        source = source_of(manager, self._engine)
        step = step_of(latest.metrics) if (latest := manager.latest_checkpoint_result) else 0
        if state.last_row is not None:
            self._opening.snapshot.wait_for_sync()
            self._writer.retries.attempt(
                "store Ray's logs", folder.path, partial(trials.roll_back_results, trial, step)
            )
        gpus = trial.placement_group_factory.required_resources.get("GPU", 0)
        held_since = self._held_since.pop(trial, None)
        self._run.held_since[trial.trial_id] = held_since or time.time()
        if (reason := trials.reason_of(trial)) and not state.started_at:
            self._engine.record(key, Decided("try", "search", reason, time=time.time()))
        self._engine.record(key, Started(step, trial.config, time.time(), source, gpus, held_since))
        self._attempts.add(key)
        self._flush(key)
        states = [self._engine[other] for other in self._trials]
        held, interruptions = sum(one.seconds_held for one in states), sum(one.interruptions for one in states)
        t = self._scheduler.time_of(trial, latest.metrics) if self._scheduler and latest else 0
        own = state.latest if manager.foreign is None else None
        global_step = global_step_of(own.metrics) if own else None
        if own:
            self._late.expect(trial, global_step, own)
        self._notices.began(trial, Brief(self._lease.claim, t, global_step, self._run.clones, held, interruptions))

    def reported(self, trial: Trial, result: Row) -> None:
        key, engine, note = key_of(trial), self._engine, self._run.note or Note()
        engine.record(key, Reported(without_config(result), time.time(), note.saving or None, note.validating or None))
        record_outcomes(engine, key, self._run.outcomes)
        self._advice.result(trial.trial_id, result)
        if self._scheduler is None and trial.trial_id in self._run.stopped_by_scheduler:
            reason = f"stopped by {type(self._run.scheduler).__name__}"
            self._run.publish(trial, Decided("stop", "scheduler", reason, t=step_of(result), time=time.time()), result)
        # A function has uploaded its checkpoint before it reports. A class saves afterwards.
        name = note.name or (result.get("should_checkpoint") and result.get("checkpoint_dir_name"))
        # Two actors with a handle may report their folders out of order.
        if isinstance(name, str) and (
            note.name or (CHECKPOINT_NAME.fullmatch(name) and index_of(name) > engine[key].last_index)
        ):
            self._late.collect(trial)
            engine.save_began(key, name, time.time(), note.in_flight, note.scored_later)
            self._late.expect(trial, note.step, engine[key].saving[name])
            if not note.in_flight:
                self._background.collect(trial)  # Its loop has waited for the earlier saves.
            if note.name:
                self._background.take(trial, note)
            else:
                engine.save_uploaded(key, name, None)
            self._notices.saved(trial)
            self._number_next_save(trial)
        self._background.hold_if_needed(trial, stops=result.get("done") is True)

    def ask_to_save(self, trial: Trial) -> None:
        self._notices.ask_to_save(trial)

    def flush(self, trial: Trial) -> None:
        self._flush(key_of(trial))

    def saved(self, trial: Trial) -> None:
        """Ray has the answer to a save. It counts every one, even PBT's second of the same folder."""
        key = key_of(trial)
        if not trials.manager_of(trial).names_are_rays:
            for name in list(self._engine[key].saving):
                self._engine.record(key, Abandoned(name, "the trial saved elsewhere"))
        self._number_next_save(trial)

    def completed(self, trial: Trial) -> None:
        """Stored at once, so that no snapshot can call the trial finished before the journal does."""
        self._background.wait(trial)
        self._late.collect(trial)
        self._engine.set_state(key_of(trial), "finished", time.time())
        self._changed.add(key_of(trial))
        self._flush(key_of(trial))

    def evaluating(self, trial: Trial) -> bool:
        return self._evaluations.busy_with(key_of(trial))

    def unstored(self, trial: Trial) -> Sequence[Event]:
        return self._engine.unstored(key_of(trial))

    def kept(self, trial: Trial) -> list[Checkpoint]:
        return [one for one in self._engine[key_of(trial)].checkpoints.values() if one.usable]

    def step(self) -> None:
        self._lease.raise_if_lost()
        self._take_scores()
        self._background.poll()
        self._late.poll()
        starting = [trial for trial in actors.holders(self._run.controller) if trial.status == Trial.PENDING]
        self._held_since = {trial: self._held_since.get(trial) or time.time() for trial in starting}
        for key in [*self._attempts, *self._changed - self._attempts]:
            trial, state = self._trials[key], self._engine[key]
            if trial.status != Trial.RUNNING:
                self._left_actor(trial)
            elif trial.is_saving and state.unsaved and not trials.is_function(trial):
                self._engine.save_began(key, state.next_name, time.time())
        self._writer.step()
        self._notices.step()
        self._files.store_if_due()
        self._complete = self._run.controller.is_finished()

    def finish(self) -> None:
        """Ray has ended every actor, and calls all trials terminated even if the sweep was interrupted."""
        if self._finished:
            return
        self._finished = True
        try:
            while self._complete and self._evaluations and not (self._run.interrupted or self._notices.signalled):
                self._evaluations.check_feasible()
                self._take_scores(timeout=0.2)
                self._writer.step()
            if self._complete and not self._evaluations:
                self._close()
        finally:
            self._evaluations.cancel()
            for key in self._attempts:
                self._background.give_up(self._trials[key])
            with suppress(LeaseLost):
                for key in self._engine.busy:
                    self._writer.flush(key)
            self._writer.close()
            self._lease.release()
            self._notices.close()

    def _in_use(self) -> dict[Place, str]:
        return self._clones.in_use() | self._run.in_use.copy()

    def _close(self) -> None:
        self._run.before_closing()
        for key, trial in self._trials.items():
            if key in self._attempts or key in self._changed or self._engine[key].state != RAY_STATES[trial.status]:
                self._left_actor(trial)
        for pause in range(3):
            time.sleep(pause)
            stored = self._writer.drain()
            for trial in self._trials.values():
                trials.changed(self._run.controller, trial)
            if stored and self._files.finish():
                return
        logger.error(f"Storage still fails, so the last reports may be missing from {self._run.folder.path}.")

    def _restore(self) -> None:
        run, engine, opening = self._run, self._engine, self._opening
        for trial in list(run.trials.values()):
            self._resume(trial)
        for key in opening.replaced:
            identity = Named(key, key)
            reconcile(self._writer, key, identity, opening.retention)
            engine.set_state(key, "replaced", time.time())
        if run.trials:
            run.search.catch_up()
            states = {key: engine[key] for key in (*self._trials, *opening.replaced)}
            self._winners.update(settings.winners(settings.finalists(run.folder), states).values())
        kept = [one for key in (*self._trials, *opening.replaced) for one in engine[key].checkpoints.values()]
        resuming.say_what_goes(opening.retention, kept, engine.begin_evicting(), run.names.missing)
        for key in engine.busy:
            self._flush(key)
        for trial in run.trials.values():
            trials.changed(run.controller, trial)
        self._files.store()

    def _resume(self, trial: Trial) -> None:
        run, engine, key, stock = self._run, self._engine, key_of(trial), trials.manager_of(trial)
        in_snapshot = {path.rpartition("/")[2]: metrics for path, metrics in trials.kept_checkpoints(trial, stock)}
        plain = self._opening.ran_without_us
        rows = reconcile(self._writer, key, _identity(trial), self._opening.retention, in_snapshot, plain)
        state = self._track(trial)
        for awaited in filter(None, (getattr(one, "_awaited", None) for one in run.callbacks)):
            names = awaited(trials.folder_of(trial), [one.name for one in self.kept(trial)])
            run.in_use |= {(key, name): why for name, why in names.items()}
        extended = self._scheduler is not None and state.latest is not None and self._scheduler.outgrows(state)
        after = resuming.catch_up(run, trial, state, rows, stock, plain, extended)
        if state.stop and state.stop.cause == "user" and not run.reruns_finished:
            run.stopping.add(trial.trial_id)
        if self._scheduler is not None:
            self._scheduler.replay(trial, state, rows)
        if state.state == "running":  # The attempt ended with its driver, not now.
            engine.set_state(key, "queued" if after == "running" else after, self._lease.crashed_after(state.last_seen))
        else:
            engine.set_state(key, after, time.time())
        for checkpoint in list(state.checkpoints.values()):
            self._evaluations.add(key, checkpoint)
        if trial.is_finished():
            self._changed.add(key)
        self._prepare_next_attempt(trial)
        # Until the journal has what was adopted from result.json, that file is the only record of it.
        if run.writes_result_json and rows and engine.is_stored(key):
            fill = partial(resuming.fill_results, trial, state, rows)
            self._writer.retries.attempt("fill the gaps in result.json", trial.path, fill)

    def _add(self, trial: Trial) -> None:
        if (folder := trials.folder_of(trial)).folders():
            trials.rename_folder(trial, f"{folder.name}_{trial.trial_id}")
            logger.warning(f"{folder.path} holds an earlier run's trial, so this one goes to {trial.path}.")
        if key_of(trial) in self._engine:
            trials.rename_folder(trial, f"{folder.name}_{trial.trial_id}")
        self._opening.settings.apply_to_new(trial)
        self._engine.add(key_of(trial), TrialState(), self._opening.retention, _identity(trial))
        self._track(trial)

    def _track(self, trial: Trial) -> TrialState:
        key, config = key_of(trial), trials.manager_of(trial).checkpoint_config
        state, objective = self._engine[key], self._opening.retention.objective
        self._trials[key] = trial
        on_register = partial(self._registered, key)
        trials.set_manager(
            trial, TrackedManager(config, trials.folder_of(trial), state, objective, on_register, self._clones.paths)
        )
        return state

    def _registered(self, key: str, name: str, metrics: Row) -> None:
        state = self._engine[key]
        if index_of(name) > state.last_index:
            self._engine.save_began(key, name, time.time())
        if name in state.saving and not trials.is_function(self._trials[key]):
            state.saving[name].metrics = without_config(metrics)  # With buffered results, a later step's.
        self._engine.save_uploaded(key, name, None)
        self._flush(key)

    def _committed(self, key: str, checkpoint: Checkpoint) -> None:
        trial = self._trials[key]
        # PBT may have given the trial another's checkpoint on this very report, and then its attempt is over.
        if trial.status == Trial.RUNNING and checkpoint is self._engine[key].latest:
            trials.manager_of(trial).resume_from_own()
        if not checkpoint.scored_later:
            self._advice.checkpoint(trial.trial_id, checkpoint)
        self._evaluations.add(key, checkpoint)
        self._run.publish(trial, Committed(checkpoint.name, checkpoint.metrics, checkpoint.time), checkpoint.metrics)
        self._late.collect(trial)
        trials.changed(self._run.controller, trial)

    def _heard(self, trial: Trial, event: Event, metrics: Row) -> None:
        if isinstance(event, Decided):
            self._engine.record(key_of(trial), replace(event, global_step=global_step_of(metrics)))

    def _left_actor(self, trial: Trial) -> None:
        """Bring the journal of a trial that is not running up to date."""
        key, engine = key_of(trial), self._engine
        state = engine[key]
        self._background.give_up(trial)
        # A time budget, fail_fast or a stopper's stop_all ends trials without completing them, and drops their saves.
        halted = trial.status == Trial.TERMINATED and state.state != "finished"
        if halted and not self._finished:
            return  # The rest waits for the sweep's end, as the actor may still be writing.
        if halted and key in self._attempts and not trials.is_function(trial):
            if state.unsaved:
                engine.save_began(key, state.next_name, time.time())
            for name in state.saving:
                engine.save_uploaded(key, name, None, finished=False)
        engine.set_state(key, "halted" if halted else RAY_STATES[trial.status], time.time())
        if state.state == "finished":
            trials.manager_of(trial).resume_from_own()
        if key in self._attempts:
            engine.attempt_ended(key)
            if trial.status in (Trial.PENDING, Trial.ERROR):
                engine.attempt_failed(key)
            self._late.attempt_ended(trial)
        self._attempts.discard(key)
        self._changed.discard(key)
        self._prepare_next_attempt(trial)
        if not self._finished:
            self._notices.ended(trial)
        trials.changed(self._run.controller, trial)

    def _prepare_next_attempt(self, trial: Trial) -> None:
        self._flush(key_of(trial))
        if not trial.is_finished():
            self._engine.attempt_is_near(key_of(trial))
        self._number_next_save(trial)

    def _number_next_save(self, trial: Trial) -> None:
        if trials.manager_of(trial).names_are_rays:
            trials.set_checkpoint_index(trial, self._engine[key_of(trial)].last_index)

    def _flush(self, key: str) -> None:
        with suppress(LeaseLost):  # Ray would take it for a fault of the trial's. The step's end raises it.
            self._writer.flush(key)

    def _take_scores(self, timeout: float = 0) -> None:
        if not self._evaluations:
            return
        for key, checkpoint, scored in self._evaluations.poll(timeout):
            self._run.names.more_may_come = not self._evaluations.all_answered
            self._scored(self._trials[key], scored, checkpoint.metrics)

    def _scored(self, trial: Trial, scored: Scored, metrics: Row) -> None:
        run = self._run
        run.names.observe(scored.metrics)
        trials.count_metrics(trial, scored.metrics, step_of(metrics))
        run.search.remember(trial.trial_id, {}, scored.metrics)
        run.publish(trial, scored, metrics)
        trials.changed(run.controller, trial)


def _identity(trial: Trial) -> Named:
    return Named(trial.trial_id, str(trial), trial.experiment_tag)
