"""Carry out the engine's commands on storage."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from raytrack._log import logger
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.commands import Command, Compact, Delete, ListCheckpoints, ListFiles, Store, Sync
from raytrack.engine.events import Abandoned
from raytrack.store import plain_ray
from raytrack.store.compaction import compact
from raytrack.store.folder import Folder, is_full
from raytrack.store.journal import Journal
from raytrack.store.lease import Lease, LeaseLost
from raytrack.store.location import JOURNAL
from raytrack.store.syncs import Syncs

_SYNC_SECONDS = 600.0  # The longest that a sweep's end waits for the disk. A resume or ``prune`` deletes what is left.
# Each of these can take a round: a sync, an eviction, one in another trial, and the deletions after the next syncs.
_ROUNDS = 5

_DOING = {
    ListFiles: "list a checkpoint's files",
    ListCheckpoints: "list the checkpoints",
    Store: "write the journal",
    Delete: "delete",
}


class Retries:
    """Storage faults, each reported once and tried again after a pause."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._failing: set[tuple[str, str]] = set()
        self._resting: dict[str, float] = {}

    def failed(self, what: str, where: str) -> bool:
        return (what, where) in self._failing

    def resting(self, where: str) -> bool:
        return self._clock() < self._resting.get(where, -math.inf)

    def attempt(self, what: str, where: str, operation: Callable[[], object]) -> bool:
        """Whether ``operation`` went through."""
        began = self._clock()
        try:
            operation()
        except LeaseLost:
            raise
        except Exception as error:  # A user's own filesystem can raise anything.
            if not self.failed(what, where):
                logger.warning(f"Could not {what} in {where}: {error}. Nothing is deleted, and it is retried.")
            self._failing.add((what, where))
            # A store that fails slowly must leave the driver most of its time.
            self._resting[where] = self._clock() + max(1.0, 4 * (self._clock() - began))
            return False
        if self.failed(what, where):
            self._failing.remove((what, where))
            logger.info(f"Storage works again in {where}.")
        return True


class Writer:
    """Does on storage what the engine asks for. A ``trial`` is named by its folder, as in the engine's commands.

    It raises only ``LeaseLost``. After any other fault the engine gives the same command again.
    """

    def __init__(
        self,
        experiment: Folder,
        engine: Engine,
        lease: Lease,
        clock: Callable[[], float] = time.monotonic,
        background: Executor | None = None,
    ) -> None:
        self.experiment = replace(experiment, guard=lease.check)
        self.engine = engine
        self.retries = Retries(clock)
        self._clock = clock
        self._background = background or ThreadPoolExecutor(2, "raytrack-compaction")
        self._syncs = Syncs(self.experiment, background or ThreadPoolExecutor(1, "raytrack-sync"))
        self._awaiting_sync: set[str] = set()  # The trials whose next deletion waits for the journals' sync.
        self._journals: dict[str, Journal] = {}
        self._compacting: dict[str, Future[None]] = {}

    def journal(self, trial: str) -> Journal:
        if trial not in self._journals:
            self._journals[trial] = Journal(self.experiment / trial / JOURNAL)
            self._syncs.journal_changed(f"{trial}/{JOURNAL}")  # An earlier driver may have left records unsynced.
        return self._journals[trial]

    def flush(self, trial: str, now: float = math.inf) -> bool:
        """Do all that can be done for one trial without waiting for a sync. False if storage failed."""
        where = (self.experiment / trial).path
        self._awaiting_sync.discard(trial)
        while trial not in self._awaiting_sync:
            command = self.engine.next_command(trial, now)
            if command is None:
                break
            if isinstance(command, Compact):
                return self._begin_compaction(command)
            if isinstance(command, Sync):
                self._begin_sync(command)
                succeeded = self._collect_syncs()
            else:
                succeeded = self.retries.attempt(_DOING[type(command)], where, partial(self._carry_out, command))
            if not succeeded:
                return False
        return True

    def step(self) -> None:
        """Do what is due, for all trials."""
        self._collect_compactions(wait=False)
        self._collect_syncs()
        done: set[str] = set()
        # One trial's checkpoint can give another something to delete.
        while True:
            waiting = [trial for trial in self.engine.busy if trial not in done]
            if not waiting:
                return
            done.update(waiting)
            for trial in waiting:
                if not self.retries.resting((self.experiment / trial).path):
                    self.flush(trial, self._clock())

    def drain(self) -> bool:
        """Do everything now, and wait for it. False if storage failed."""
        stored = self._collect_compactions(wait=True)
        stored &= self.settle(_SYNC_SECONDS)
        return self._collect_compactions(wait=True) and stored

    def settle(self, seconds: float) -> bool:
        """Flush every trial, and wait this long for the syncs that deletions need. False if storage failed."""
        deadline = time.monotonic() + seconds
        stored = True
        for _ in range(_ROUNDS):
            stored &= self._collect_syncs()
            for trial in self.engine.busy:
                stored &= self.flush(trial)
            self._syncs.wait(max(0.0, deadline - time.monotonic()))
        return stored

    def close(self) -> None:
        self._syncs.close()
        self._background.shutdown(cancel_futures=True)

    def _carry_out(self, command: Command) -> None:
        folder = self.experiment / command.trial
        answer: Any = None
        match command:
            case ListFiles():
                answer = (folder / command.name).sizes()
            case ListCheckpoints():
                answer = plain_ray.checkpoint_folders(folder, self.engine[command.trial].checkpoints)
            case Store():
                self._store(command)
            case Delete():
                discarded = self.engine[command.trial].discarded
                if folder.is_on_disk and not self._syncs.may_delete(command.trial, command.name, discarded):
                    self._awaiting_sync.add(command.trial)
                    return
                folder.delete_folder(command.name)
        self.engine.done(command, answer)

    def _store(self, command: Store) -> None:
        journal = self.journal(command.trial)
        try:
            journal.append(command.events)
        except OSError as error:
            if is_full(error):
                self._empty_abandoned_saves(command)
            raise
        self._syncs.journal_changed(journal.newest_path.removeprefix(f"{self.experiment.path}/"))

    def _empty_abandoned_saves(self, command: Store) -> None:
        """Make room to record the end of a save that filled the disk. Its folder stays, so its name is not reused."""
        for event in command.events:
            if isinstance(event, Abandoned):
                folder = self.experiment / command.trial / event.name
                folder.discard(folder.sizes())

    def _begin_sync(self, command: Sync) -> None:
        self.engine.done(command)
        if self.experiment.is_on_disk:
            self._syncs.begin_checkpoints(command.trial, command.names)
        else:
            self.engine.synced(command.trial, command.names)

    def _collect_syncs(self) -> bool:
        """Tell the engine of the checkpoints whose syncs have ended. False if one failed."""
        succeeded = True
        for sync in self._syncs.take_checkpoints():
            where = (self.experiment / sync.trial).path
            if self.retries.attempt("sync a checkpoint", where, sync.future.result):
                self.engine.synced(sync.trial, sync.names)
            else:
                self.engine.sync_failed(sync.trial, sync.names)
                succeeded = False
        return succeeded

    def _begin_compaction(self, command: Compact) -> bool:
        if command.trial not in self._compacting:
            folder = self.experiment / command.trial
            last = self.journal(command.trial).seal()
            self._compacting[command.trial] = self._background.submit(compact, folder, last)
            self.engine.done(command)
        return True

    def _collect_compactions(self, wait: bool) -> bool:
        succeeded = True
        for trial in [trial for trial, future in self._compacting.items() if wait or future.done()]:
            future = self._compacting.pop(trial)
            if not self.retries.attempt("compact the journal", (self.experiment / trial).path, future.result):
                self.engine.compaction_failed(trial)
                succeeded = False
        return succeeded
