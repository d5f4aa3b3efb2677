"""What is stored for the sweep as a whole: Ray's snapshot, the mark that it has finished, and the overview."""

import time
from collections.abc import Callable
from functools import partial

from raytrack.engine.events import StateChanged
from raytrack.results import overview
from raytrack.store.lease import Lease
from raytrack.store.location import SWEEP
from raytrack.store.writer import Retries
from raytrack.tune.resume.opening import Opening
from raytrack.tune.run import TuneRun

_SNAPSHOT = "store the sweep's state"


class SweepFiles:
    def __init__(self, run: TuneRun, opening: Opening, lease: Lease, retries: Retries) -> None:
        self._run = run
        self._opening = opening
        self._lease = lease
        self._retries = retries
        self._snapshot = opening.snapshot
        self._where = run.folder.path

    def name_trial(self, trial_id: str) -> None:
        """Put a trial in the snapshot before it starts. If storage fails, it starts anyway, and this is retried."""
        if self._snapshot.covers(trial_id):
            return
        if self._retries.failed(_SNAPSHOT, self._where):
            self.attempt(_SNAPSHOT, self._snapshot.save)
        else:
            self.attempt(_SNAPSHOT, self._snapshot.add_new_trials)

    def store_if_due(self) -> None:
        due = self._retries.failed(_SNAPSHOT, self._where) or self._snapshot.due
        if due and not self._retries.resting(self._where):
            self.store()

    def store(self) -> bool:
        return not self._run.trials or self.attempt(_SNAPSHOT, self._snapshot.save)

    def finish(self) -> bool:
        """Store the snapshot, the mark and the overview. False if storage failed, but for the overview, a mere copy."""
        mark = partial(self._opening.journal.append, [StateChanged("finished", time.time())])
        if not (self.store() and self.attempt("mark the sweep as finished", mark)):
            return False
        self.attempt("write the overview", self._write_overview)
        return True

    def _write_overview(self) -> None:
        folder = self._lease.folder
        content = overview.build(folder, self._opening.objectives)
        (folder / SWEEP).write(overview.OVERVIEW, content)

    def attempt(self, what: str, operation: Callable[[], None], where: str | None = None) -> bool:
        """Check the lease, and do a write. Returns whether it succeeded."""

        def checked() -> None:
            self._lease.check()
            operation()

        return self._retries.attempt(what, where or self._where, checked)
