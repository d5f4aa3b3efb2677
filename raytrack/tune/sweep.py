"""What ``TrackingCallback`` does during one run of a sweep."""

import time
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from ray.tune.experiment import Trial

from raytrack._log import logger
from raytrack._ray import trials
from raytrack._ray.link import Link
from raytrack._ray.manager import TrackedManager, retention_of
from raytrack._ray.snapshot import Snapshot
from raytrack.metrics.lookup import MISSING, find
from raytrack.policy.retention import Retention
from raytrack.policy.stopping import Decision
from raytrack.store import snapshots
from raytrack.store.attempts import Attempts
from raytrack.store.journal import Journal
from raytrack.store.keeper import Keeper
from raytrack.store.ledger import Ledger
from raytrack.store.location import SWEEP
from raytrack.store.trial_log import JOURNAL, RAY_STATES, Row, Saved, step_of, without_config
from raytrack.tune import resuming
from raytrack.tune.evaluators import Evaluations, Evaluator
from raytrack.tune.scheduler import PassKScheduler
from raytrack.tune.scores import ScoreAdvice

# Reports without a checkpoint are stored when there are this many, or after this long.
_BATCH_ROWS, _BATCH_SECONDS = 256, 5.0
_RETRY_SECONDS = 1.0


class Sweep:
    def __init__(self, link: Link, keep_overall: int | None, evaluators: list[Evaluator]) -> None:
        self._link = link
        self._keep_overall = keep_overall
        self._scheduler = link.scheduler if isinstance(link.scheduler, PassKScheduler) else None
        self._evaluations = Evaluations(evaluators)
        self._journal = Journal(link.folder / SWEEP / JOURNAL)
        self._journal.read()
        self._attempt = Attempts(link.folder.path)
        self._snapshot = Snapshot(link)
        self._snapshot.resume_despite_tear()
        self._snapshot.take_over()
        self.retention = self._retention(link.checkpoint_config)
        self._keeper = Keeper(self._pins, link.names.missing)
        self._advice = ScoreAdvice(self.retention.metric)
        self._ledgers: dict[str, Ledger] = {}
        self._borrowers: dict[str, str] = {}
        self._due: dict[str, float] = {}  # The trials that need attention, and when to store their reports.
        self._started: set[str] = set()
        self._retry_at = 0.0
        self._finished = False

        link.sweep, link.on_trial_add = self, self._add
        link.names.more_may_come = bool(evaluators)
        self._begin_session()
        self._complete = bool(link.trials) and link.controller.is_finished()

    def start(self, trial: Trial) -> None:
        """The trial has an actor, which has neither restored nor written anything yet."""
        ledger, manager = self._ledgers[trial.trial_id], trials.manager_of(trial)
        if not self._snapshot.covers(trial.trial_id):
            self._store_sweep(whole=bool(self._attempt.failing))
        ledger.awaits_checkpoint = False
        self._clear_orphans(ledger)
        source = self._source(manager)
        step = step_of(latest.metrics) if (latest := manager.latest_checkpoint_result) else 0
        if ledger.log.last_row is not None:
            self._snapshot.wait_for_sync()
            ledger.attempt("store Ray's logs", lambda: trials.roll_back_results(trial, step))
        ledger.record({"event": "start", "step": step, "config": trial.config, "source": source, "time": time.time()})
        self._started.add(trial.trial_id)
        self._due[trial.trial_id] = time.monotonic() + _BATCH_SECONDS * ledger.commit()

    def result(self, trial: Trial, result: Row) -> None:
        ledger = self._ledgers[trial.trial_id]
        ledger.record({"event": "row", "metrics": without_config(result)})
        ledger.awaits_checkpoint = True
        self._advice.result(trial.trial_id, result)
        self._due.setdefault(trial.trial_id, 0.0)
        if self._scheduler is None and trial.trial_id in self._link.stopped_by_scheduler:
            reason = self._link.stop_reasons[trial.trial_id] = f"stopped by {type(self._link.scheduler).__name__}"
            self.decided(trial, Decision("stop", "scheduler", reason), step_of(result))

    def decided(self, trial: Trial, decision: Decision, t: float | None) -> None:
        self._ledgers[trial.trial_id].record({"event": "decision", **asdict(decision), "t": t, "time": time.time()})
        self._due[trial.trial_id] = 0.0

    def saved(self, trial: Trial) -> None:
        # Ray counts every save, even PBT's second one of the same folder.
        if trials.manager_of(trial).borrowed is None:
            trials.set_checkpoint_index(trial, self._ledgers[trial.trial_id].log.last_index)

    def completed(self, trial: Trial) -> None:
        """Stored at once, so that no snapshot can call the trial finished before the journal does."""
        ledger = self._ledgers[trial.trial_id]
        ledger.awaits_checkpoint = False
        ledger.set_state("finished")
        ledger.commit()
        self._due[trial.trial_id] = 0.0

    def evaluating(self, trial: Trial) -> bool:
        return self._evaluations.busy_with(self._ledgers[trial.trial_id])

    def step(self) -> None:
        self._take_scores()
        now = time.monotonic()
        for trial_id, due in list(self._due.items()):
            trial, ledger = self._link.trials[trial_id], self._ledgers[trial_id]
            if trial.is_saving:
                continue
            ledger.awaits_checkpoint = False
            running = trial.status == Trial.RUNNING
            if now < self._retry_at or (running and now < due and ledger.pending < _BATCH_ROWS):
                continue
            if not (ledger.commit() if running else self._settle(trial)):
                self._retry_at = now + _RETRY_SECONDS
            elif running:
                self._due[trial_id] = now + _BATCH_SECONDS
            else:
                del self._due[trial_id]
        if (self._attempt.failing or self._snapshot.due) and now >= self._retry_at and not self._store_sweep():
            self._retry_at = now + _RETRY_SECONDS
        if self._keeper.unsettled and now >= self._retry_at:
            self._prune_unsettled()
        self._complete = self._link.controller.is_finished()

    def finish(self) -> None:
        """Ray has ended every actor, and calls all trials terminated even if the sweep was interrupted."""
        if self._finished:
            return
        self._finished = True
        try:
            while self._complete and self._evaluations and not self._link.interrupted:
                self._evaluations.check_feasible()
                self._take_scores(timeout=0.2)
        finally:
            whole = self._complete and not self._evaluations
            if not whole:
                self._abandon()
        if not whole:
            return
        for attempt in range(3):
            time.sleep(_RETRY_SECONDS * attempt)
            if self._close():
                return
        logger.error(f"Storage still fails, so the last reports may be missing from {self._link.folder.path}.")

    def _abandon(self) -> None:
        """Store what can be stored. Checkpoints that wait for a score are pinned again on the restore."""
        self._evaluations.cancel()
        for ledger in self._ledgers.values():
            ledger.awaits_checkpoint &= ledger.log.done
            ledger.commit()

    def _close(self) -> bool:
        settled = [
            self._settle(trial)
            for key, trial in self._link.trials.items()
            if key in self._started or not self._ledgers[key].compacted
        ]
        self._prune_unsettled()
        for trial in self._link.trials.values():
            trials.changed(self._link.controller, trial)
        if all(settled):
            self._journal.add({"event": "state", "state": "finished", "time": time.time()})
        return all(settled) and self._store_sweep()

    def _retention(self, config: Any) -> Retention:
        retention = retention_of(config)
        if self._keep_overall is not None:
            if retention.metric is None:
                if self._link.metric is None or self._link.mode is None:
                    raise ValueError("keep_overall needs a checkpoint_score_attribute, or the sweep's metric and mode")
                retention = Retention(self._link.metric, self._link.mode)
            retention = replace(retention, per_trial=None, overall=self._keep_overall)
        self._link.names.expect(retention.metric, "the checkpoints' score")
        return retention

    def _begin_session(self) -> None:
        link = self._link
        if self._keep_overall is not None and link.checkpoint_config.num_to_keep is not None:
            logger.warning(f"keep_overall={self._keep_overall} replaces the limit of num_to_keep for each trial.")
        ran_without_us = bool(link.trials) and snapshots.ran_without_raytrack(link.folder)
        for trial in link.trials.values():
            stock = trials.manager_of(trial)
            ledger = self._track(trial)
            log = resuming.resume(link, trial, ledger, stock, ran_without_us)
            self._keeper.watch(ledger, self._retention(stock.checkpoint_config))
            if self._scheduler is not None:
                self._scheduler._replay(trial, log)
            for saved in list(ledger.log.saved.values()):
                self._evaluations.add(ledger, saved)
            trials.changed(link.controller, trial)
        # Only now are all pins and all scores known.
        for key, ledger in self._ledgers.items():
            if link.trials[key].is_finished():
                self._due[key] = 0.0
            elif ledger.log.state == "finished":
                ledger.set_state("queued")
        for ledger in self._ledgers.values():
            self._keeper.prune(ledger)
        if link.trials:
            link.search.catch_up()
        described = {} if self._scheduler is None else self._scheduler._describe()
        self._journal.add(
            {
                "event": "session",
                "time": time.time(),
                "metric": link.metric,
                "mode": link.mode,
                "trials": link.search.total_samples,
                "retention": asdict(self.retention),
                "scheduler": {"name": type(link.scheduler).__name__, **described},
            }
        )
        self._store_sweep()

    def _add(self, trial: Trial) -> None:
        if (folder := trials.folder_of(trial)).folders():
            trials.rename_folder(trial, f"{folder.name}_{trial.trial_id}")
            logger.warning(f"{folder.path} holds an earlier run's trial, so this one goes to {trial.path}.")
        config = trials.manager_of(trial).checkpoint_config
        self._keeper.watch(self._track(trial), self._retention(config))

    def _track(self, trial: Trial) -> Ledger:
        ledger = self._ledgers[trial.trial_id] = Ledger(trials.folder_of(trial), trial.trial_id, str(trial))
        config = trials.manager_of(trial).checkpoint_config
        on_checkpoint = partial(self._checkpointed, ledger)
        trials.set_manager(
            trial, TrackedManager(config, ledger, self._retention(config), on_checkpoint, self._borrowers)
        )
        return ledger

    def _checkpointed(self, ledger: Ledger, saved: Saved) -> None:
        self._advice.checkpoint(ledger.log.trial_id, saved)
        self._evaluations.add(ledger, saved)
        self._keeper.prune(ledger)

    def _pins(self) -> set[str]:
        return {*self._borrowers.values(), *self._link.offered_for_cloning(), *self._evaluations.pins()}

    def _source(self, manager: TrackedManager) -> Row | None:
        """The other trial's checkpoint that this attempt starts from, if any."""
        if manager.borrowed is None:
            return None
        path = manager.borrowed.checkpoint.path
        parent, _, name = path.rpartition("/")
        lender = next((ledger for ledger in self._ledgers.values() if ledger.folder.path == parent), None)
        if lender is None or name not in lender.log.saved:
            return None
        metrics = lender.log.saved[name].metrics
        manager.borrow(path, dict(metrics))  # PBT's own copy of them is flattened.
        return {"trial": lender.folder.name, "name": name, "metrics": metrics}

    def _clear_orphans(self, ledger: Ledger) -> bool:
        prefix = f"{ledger.folder.path}/"
        return ledger.clear_orphans({path.removeprefix(prefix) for path in self._pins()})

    def _settle(self, trial: Trial) -> bool:
        """Bring the storage of a trial that is not running up to date."""
        ledger = self._ledgers[trial.trial_id]
        ledger.awaits_checkpoint = False
        # A time budget, fail_fast or a stopper's stop_all ends trials without completing them, and drops their saves.
        halted = trial.status == Trial.TERMINATED and ledger.log.state != "finished"
        if halted and not self._finished:
            return ledger.commit()  # The rest waits for the sweep's end, as the actor may still be writing.
        ledger.set_state("halted" if halted else RAY_STATES[trial.status])
        if not trial.is_finished():
            return ledger.commit()
        if ledger.log.state == "finished":
            trials.manager_of(trial).give_back()
        if not ledger.attempt("look for a last checkpoint", partial(ledger.claim_last_checkpoint, halted)):
            return False
        self.saved(trial)
        self._keeper.prune(ledger)
        trials.changed(self._link.controller, trial)
        return ledger.commit() and self._clear_orphans(ledger) and (self.evaluating(trial) or ledger.compact())

    def _prune_unsettled(self) -> None:
        for ledger in list(self._keeper.unsettled):
            if not ledger.pending or ledger.log.evicted or ledger.attempt.failing:
                self._keeper.prune(ledger)
            if ledger.attempt.failing:
                self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _store_sweep(self, whole: bool = True) -> bool:
        """Store what belongs to no one trial: the sweep's own journal, and Ray's snapshot or its new trials."""

        def store() -> None:
            self._journal.commit()
            if not whole:
                self._snapshot.add_new_trials()
            elif self._link.trials:
                self._snapshot.save()

        return self._attempt("store the sweep's state", store)

    def _take_scores(self, timeout: float = 0) -> None:
        if not self._evaluations:
            return
        for ledger, saved, metrics in self._evaluations.poll(timeout):
            trial = self._link.trials[ledger.log.trial_id]
            self._link.names.observe(metrics)
            self._link.names.more_may_come = not self._evaluations.all_answered
            trials.count_metrics(trial, metrics, saved.step)
            self._link.search.remember(trial.trial_id, {}, metrics)
            if self._scheduler is not None and find(self._scheduler._name, metrics) is not MISSING:
                self._scheduler._validated(trial, saved.metrics)
            for listener in self._link.on_late_score if metrics else ():
                listener(trial, {**metrics, "training_iteration": saved.step})
            self._keeper.prune(ledger)
            self._due[trial.trial_id] = 0.0
