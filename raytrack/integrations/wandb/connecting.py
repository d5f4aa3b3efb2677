"""Start or resume a trial's online run under the right id, through outages and deletions. ``Runs`` uses it."""

import time
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import wandb

from raytrack._log import Once
from raytrack._threads import in_background
from raytrack.integrations.wandb import client
from raytrack.integrations.wandb.records import RunRecord


class _Deleted(Exception):
    """The server refuses a run's id, as a run of that id was deleted."""


class Connector:
    """``folder`` has the client's files. A server that has not answered in ``slow_after`` seconds brings a warning."""

    def __init__(self, folder: str, slow_after: float) -> None:
        self._folder = folder
        self._slow_after = slow_after
        self._once = Once()
        self.orphans: list[Future[Any]] = []  # The client's calls for deleted runs, which may never return.

    def open(self, trial_id: str, record: RunRecord, options: dict[str, Any]) -> Any:
        """Return the run that the record names, or a new one. The record is kept up to date."""
        try:
            run = self._start_or_resume(trial_id, record, options)
        except _Deleted:
            record.start_over(trial_id)
            run = self._start_or_resume(trial_id, record, options)
        if record.entity != run.entity:
            record.entity = run.entity
            record.store()
        return run

    def connect(self, options: dict[str, Any]) -> Any:
        """Call ``wandb.init``. It waits out an outage, as no other run could log either. ``Runs`` has the deadline."""
        init = in_background(wandb.init, **options)
        began = time.monotonic()
        while not futures.wait([init], 0.5).done:
            if self.is_deleted(options["id"]):
                self.orphans.append(init)
                raise _Deleted
            if time.monotonic() - began > self._slow_after:
                self._once.warn("slow", "W&B has not answered within init_timeout. Its rows go once it does.")
        error = init.exception()
        if error and client.says_deleted(str(error)):
            raise _Deleted from error
        return init.result()

    def is_deleted(self, run_id: str) -> bool:
        return client.is_deleted(self._folder, run_id)

    def discard(self, deleted_run: Any) -> None:
        """Finish a run that was deleted, without waiting for that."""
        self.orphans.append(in_background(deleted_run.finish))

    def _start_or_resume(self, trial_id: str, record: RunRecord, options: dict[str, Any]) -> Any:
        """Connect to the trial's run. A new one has the trial's id, unless a trial of another sweep has taken that."""
        if record.run_id is None:
            record.store()
            try:
                run = self.connect({"resume": "never", **options, "id": trial_id})
            except wandb.Error as error:
                if not client.is_taken(error):
                    raise
                record.take_another_id(trial_id)
            else:
                record.run_id = trial_id
                record.store()
                return run
        record.finished = False
        record.store()
        return self.connect({"resume": "allow", **options, "id": record.run_id})
