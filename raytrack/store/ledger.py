"""The writer of one trial's folder: commit first, delete after."""

import time
from collections.abc import Collection, Iterable, Mapping

from raytrack._log import Once, logger
from raytrack.metrics import codec
from raytrack.metrics.limits import ReportError
from raytrack.store import plain_ray, table
from raytrack.store.attempts import Attempts
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal
from raytrack.store.records import Event
from raytrack.store.trial_log import JOURNAL, Row, TrialLog, checkpoint_name, index_of, without_config

DAMAGED = "its journal is damaged"


class Ledger:
    """No method but ``reconcile`` raises for a storage fault: it is logged, and the caller tries again."""

    def __init__(self, folder: Folder, trial_id: str, name: str) -> None:
        self.folder = folder
        self.log = TrialLog(keep_rows=False)
        self.log.trial_id, self.log.name = trial_id, name
        self.damaged = False
        self.compacted = False
        # A result and its checkpoint are stored together: a stop that is stored alone would orphan the checkpoint.
        self.awaits_checkpoint = False
        self._journal = Journal(folder / JOURNAL)
        self._named = False
        self._saved_at = 0.0
        self.attempt = Attempts(folder.path)
        self._once = Once()

    @property
    def pending(self) -> int:
        """How many events are not stored yet."""
        return self._journal.pending

    def reconcile(self, in_snapshot: Mapping[str, Row], ran_without_us: bool = False) -> TrialLog:
        """Pick up after a restore, and return the whole log with its rows.

        Folders that the journal does not name are adopted whenever it may not have seen everything.
        """
        contents = self._journal.read()
        events, present = contents.events, plain_ray.checkpoint_folders(self.folder)
        whole = TrialLog(events)
        self.damaged, self.compacted = bool(contents.damage), contents.compacted
        self._named = bool(whole.trial_id)
        for problem in contents.damage:
            logger.warning(f"{problem}. It is skipped, and the checkpoints that this trial has now all stay.")

        identity = {"event": "trial", "trial_id": self.log.trial_id, "name": self.log.name}
        self.log = TrialLog([identity, *events], keep_rows=False)
        whole.apply(identity)
        newest_is_gone = whole.latest is not None and whole.latest.name not in present
        # A crash leaves one unrecorded folder. A second, or one that Ray knows, means that writes were failing.
        first, second = (checkpoint_name(whole.last_index + ahead) for ahead in (1, 2))
        fell_behind = first in present and (second in present or first in in_snapshot)
        if not events or ran_without_us or self.damaged or newest_is_gone or fell_behind:
            adopted = plain_ray.events_for(
                self.folder, whole, plain_ray.read_results(self.folder), in_snapshot, ran_without_us
            )
            for event in adopted:
                self.record(event)
                whole.apply(event)
        self.forget_missing(present)
        self.log.evicted &= set(present)
        for saved in self.log.saved.values():
            saved.protected = saved.protected or (DAMAGED if self.damaged else None)
            self._saved_at = max(self._saved_at, saved.time)
        self.commit()
        return whole

    def forget_missing(self, present: Collection[str]) -> None:
        for name in self.log.saved.keys() - present:
            logger.warning(f"{self.folder.path}/{name} was removed by something other than raytrack.")
            del self.log.saved[name]

    def record(self, event: Event) -> None:
        """Add an event to the next commit."""
        if not self._named:
            self._named = True
            self._journal.add({"event": "trial", "trial_id": self.log.trial_id, "name": self.log.name})
        try:
            self._journal.add(event)
        except ReportError as error:
            # A report that did not come through session.report is already on the driver, and must not end the sweep.
            del error.path[:1]
            self._once.warn("limits", f"Trial {self.log.trial_id}: {error}. It is stored as a short repr.")
            self._journal.add({key: _within_limits(value) for key, value in event.items()})
        self.log.apply(event)
        self.compacted = False

    def add_checkpoint(self, name: str, metrics: Row) -> None:
        self.awaits_checkpoint = False
        # Ties go to the newer checkpoint, so a clock that steps back must not reorder a trial's own.
        self._saved_at = max(time.time(), self._saved_at + 1e-6)
        self.record({"event": "checkpoint", "name": name, "metrics": without_config(metrics), "time": self._saved_at})

    def claim_last_checkpoint(self, halted: bool) -> None:
        """Track the checkpoint of a trial's last report, if the trial was ended before Ray registered it."""
        row, following = self.log.unsaved, checkpoint_name(self.log.last_index + 1)
        # A function's report names its folder, which is whole by then. A class saves after it has reported.
        if row is None or row.get("checkpoint_dir_name", following if halted else None) != following:
            return
        present = plain_ray.checkpoint_folders(self.folder)
        if following in present and (
            "checkpoint_dir_name" in row or len(present) == 1 or plain_ray.looks_whole(self.folder, following, present)
        ):
            self.add_checkpoint(following, row)

    def set_state(self, state: str) -> None:
        if state != self.log.state:
            self.record({"event": "state", "state": state, "time": time.time()})

    def evict(self, names: Iterable[str]) -> None:
        for name in names:
            self.record({"event": "evict", "name": name})

    def commit(self) -> bool:
        """Store the recorded events, and only then delete what they evict. True if all is done."""
        if self.awaits_checkpoint:
            return False
        return self.attempt("write the journal", self._journal.commit) and self.attempt("delete", self._delete_evicted)

    def clear_orphans(self, spare: Collection[str] = ()) -> bool:
        """Remove what a cut-short attempt wrote after the last commit: the next indices, and no others."""

        def clear() -> None:
            present = plain_ray.checkpoint_folders(self.folder)
            self.forget_missing(present)
            orphans: list[str] = []
            while (name := checkpoint_name(self.log.last_index + 1 + len(orphans))) in present:
                orphans.append(name)
            # Highest first, so that those left by a crash here still follow on from the last commit.
            for name in sorted(set(orphans) - set(spare), key=index_of, reverse=True):
                self.folder.delete_folder(name)

        return self.attempt("remove an unfinished checkpoint", clear)

    def compact(self) -> bool:
        """Write the trial's Parquet file and fold its records into one."""

        def compact() -> None:
            contents = self._journal.read()
            whole = TrialLog(contents.events)
            if contents.damage and self.folder.has(table.HISTORY):
                return
            if whole.rows:
                table.write(self.folder, table.from_rows(self.log.trial_id, whole.rows))
            if not contents.damage:
                self._journal.compact(contents.events, whole.summary(contents.events))

        self.compacted = self.compacted or (self.commit() and self.attempt("compact the journal", compact))
        return self.compacted

    def _delete_evicted(self) -> None:
        for name in sorted(self.log.evicted):
            self.folder.delete_folder(name)
            self.log.evicted.remove(name)


def _within_limits(value: object, depth: int = 0) -> object:
    """Keep the numbers and short strings of the first few levels, which is where scores are."""
    if isinstance(value, dict) and depth < 3 and len(value) <= 10_000:
        return {key: _within_limits(item, depth + 1) for key, item in value.items()}
    small = isinstance(value, int | float | None) or (isinstance(value, str) and len(value) <= 1000)
    return value if small or getattr(value, "shape", None) == () else codec.unstored(value)
