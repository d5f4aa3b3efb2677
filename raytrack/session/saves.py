"""Store a trial's checkpoints, while the loop waits or while it goes on. Each ``TrialLoop`` has one ``Saves``."""

from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Protocol, TypeVar

from raytrack._log import Once, logger
from raytrack._ranks import Ranks, RanksApart, gather, rank_of
from raytrack.engine.mailbox import SAVE_SECONDS, Receipt
from raytrack.engine.manifests import Files
from raytrack.session.checkpoints import Save, StateJob
from raytrack.session.folders import FolderJob
from raytrack.session.links import Link, Machine
from raytrack.store.folder import Folder
from raytrack.store.uploads import Patience

IN_FLIGHT = 2  # One is being written and one waits, each with its copy in host memory or on local disk.
_once = Once()
T = TypeVar("T")


class Job(Protocol):
    """One rank's work for one checkpoint: a ``FolderJob`` or a ``StateJob``."""

    can_wait: bool  # Its source is ours, so the loop need not wait for it.
    not_finite: str | None  # After a write: a weight that has diverged.

    def write(self, folder: Folder, ranks: Ranks | None) -> Files:
        """Write the files, and return the whole manifest. All ranks call it together, and all raise if one does."""

    def finish(self, stored: bool) -> None:
        """Let go of the source, after the last try."""


def _job_for(save: Save, folder: Folder, ranks: Ranks | None) -> Job:
    if save.staged is None:
        return FolderJob(save, folder, ranks)
    return StateJob(save)


class Saves:
    """Writes one loop's saves on a thread, one after another, so that the ranks' exchanges for them pair up."""

    def __init__(self, link: Link, machine: Machine, in_background: bool) -> None:
        self._link = link
        self._clock = machine.clock
        self._in_background = in_background
        self._job_for: Callable[[Save, Folder, Ranks | None], Job] = _job_for
        self._patience = Patience(machine.clock)
        self._writer = machine.writer()
        self._in_flight: deque[Future[None]] = deque()
        self._background_ranks: Ranks | None = None
        self._writing = ""  # The name of the save that is being written.
        self._given_up = ""  # The name of the last save that a rank was too slow for.
        self.write_seconds = 0.0  # Of the last save in the background.

    def store_with(self, job_for: Callable[[Save, Folder, Ranks | None], Job]) -> None:
        """Have this function make the job of each later save."""
        self._job_for = job_for

    def wait_for_room(self) -> None:
        self.wait(leaving=IN_FLIGHT - 1)

    def wait(self, leaving: int = 0) -> None:
        """Wait until at most ``leaving`` saves are in flight, and raise the error of any that has ended with one."""
        while self._in_flight and (len(self._in_flight) > leaving or self._in_flight[0].done()):
            self._finished(self._in_flight.popleft())

    def store(self, name: str, save: Save, ranks: Ranks | None) -> Receipt | None:
        """Store a checkpoint and return its receipt, or leave it in flight and return ``None``. Every rank calls it."""
        folder = self._link.folder / name
        brief = self._link.brief
        job = self._job_for(save, folder, ranks)
        if job.can_wait and self._in_background:
            if brief and not brief.foreground:
                self._begin_in_background(job, folder, ranks)
                return None
            why = "without TrackingCallback"
            if brief:
                why = "under PBT or HyperBand, which need it at once"
            _once.warn("foreground", f"The loop waits for each checkpoint's upload {why}.")
        self.wait()
        receipt = self._finished(self._writer.submit(self._write, job, folder, ranks))
        # Without a driver to hear of the failure, the loop must.
        if receipt.failure and brief is None:
            raise OSError(f"{folder.path} could not be stored, as {receipt.failure}")
        return receipt

    def _begin_in_background(self, job: Job, folder: Folder, ranks: Ranks | None) -> None:
        if ranks and self._background_ranks is None:
            self._background_ranks = ranks.another(self._give_up)
        self._in_flight.append(self._writer.submit(self._write_in_background, job, folder))

    def _finished(self, save: Future[T]) -> T:
        try:
            return save.result(SAVE_SECONDS)
        except futures.TimeoutError:
            raise TimeoutError(f"{self._writing} has not reached storage in {SAVE_SECONDS:g} s") from None

    def _write(self, job: Job, folder: Folder, ranks: Ranks | None) -> Receipt:
        name = folder.name
        self._writing = name
        stored = False

        def any_gives_up(gives_up: bool = False) -> bool:
            return any(gather(ranks, gives_up or self._given_up == name))

        try:
            manifest = self._patience.keep_trying(folder.path, lambda: job.write(folder, ranks), any_gives_up)
            if any_gives_up():
                return Receipt(name, failure="one rank's upload took too long")
            if not manifest:
                return Receipt(name, failure="the folder that was reported has no files")
            stored = True
            self._link.stored(name)
            return Receipt(name, manifest, not_finite=job.not_finite)
        except RanksApart:
            raise
        except Exception as error:  # A user's own filesystem can raise anything.
            return Receipt(name, failure=f"its upload failed ({type(error).__name__}: {error})")
        finally:
            job.finish(stored)

    def _write_in_background(self, job: Job, folder: Folder) -> None:
        began = self._clock.monotonic()
        ranks = self._background_ranks
        try:
            receipt = self._write(job, folder, ranks)
        except RanksApart as error:
            # The loop meets the same at its next report. Its attempt then fails, and makes this checkpoint again.
            logger.error(f"{folder.path} was not stored: {error}")
            return
        self.write_seconds = self._clock.monotonic() - began
        if rank_of(ranks) == 0:
            self._link.post(receipt)

    def _give_up(self, seconds: float) -> None:
        """Tell the driver that this save has failed. The ranks still see it through, to be in step for the next."""
        self._given_up = self._writing
        self._link.post(Receipt(self._writing, failure=f"one rank's upload outlasted another's by {seconds:g} s"))
