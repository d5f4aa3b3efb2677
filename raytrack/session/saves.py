"""Store a trial's checkpoints from its workers, while the loop waits or while it goes on."""

from collections import deque
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Protocol

from raytrack._log import Once, logger
from raytrack._ranks import Ranks, RanksApart, gather
from raytrack.engine.mailbox import SAVE_SECONDS, Receipt
from raytrack.engine.manifests import Files
from raytrack.session.checkpoints import Save, StateJob
from raytrack.session.folders import FolderJob
from raytrack.session.links import Link, Machine
from raytrack.store.folder import Folder
from raytrack.store.uploads import Patience

IN_FLIGHT = 2  # One is being written and one waits, each with its copy in host memory or on local disk.
_once = Once()


class Job(Protocol):
    can_wait: bool  # Its source is ours, so the loop need not wait for it.

    def write(self, folder: Folder, ranks: Ranks | None) -> Files:
        """All ranks call it together, and all raise if one does. Returns the whole checkpoint's manifest."""

    def finish(self, stored: bool) -> None: ...


class Saves:
    """Background saves are written one after another, so the ranks' exchanges for them pair up."""

    def __init__(self, link: Link, machine: Machine, in_background: bool) -> None:
        self._link, self._clock, self._in_background = link, machine.clock, in_background
        self._patience, self._writer = Patience(machine.clock), machine.writer()
        self._in_flight: deque[Future[None]] = deque()
        self._background_ranks: Ranks | None = None
        self._writing, self._given_up = "", ""  # The names of a save, and of the last that a rank was too slow for.
        self.write_seconds = 0.0  # Of the last save in the background.

    def wait_for_room(self) -> None:
        self.wait(leaving=IN_FLIGHT - 1)

    def wait(self, leaving: int = 0) -> None:
        while self._in_flight and (len(self._in_flight) > leaving or self._in_flight[0].done()):
            self._finished(self._in_flight.popleft())

    def store(self, name: str, save: Save, ranks: Ranks | None) -> Receipt | None:
        """Every rank calls it. With no receipt, the save is in flight."""
        folder, brief = self._link.folder / name, self._link.brief
        job: Job = FolderJob(save, folder, ranks) if save.staged is None else StateJob(save)
        if job.can_wait and self._in_background:
            if brief and not brief.foreground:
                if ranks and self._background_ranks is None:
                    self._background_ranks = ranks.another(self._give_up)
                self._in_flight.append(self._writer.submit(self._write_in_background, job, folder))
                return None
            why = "under PBT or HyperBand, which need it at once" if brief else "without TrackingCallback"
            _once.warn("foreground", f"The loop waits for each checkpoint's upload {why}.")
        self.wait()
        receipt: Receipt = self._finished(self._writer.submit(self._write, job, folder, ranks))
        if receipt.failure and brief is None:
            raise OSError(f"{folder.path} could not be stored, as {receipt.failure}")
        return receipt

    def _finished(self, save: Future[Any]) -> Any:
        try:
            return save.result(SAVE_SECONDS)
        except futures.TimeoutError:
            raise TimeoutError(f"{self._writing} has not reached storage in {SAVE_SECONDS:g} s") from None

    def _write(self, job: Job, folder: Folder, ranks: Ranks | None) -> Receipt:
        name = self._writing = folder.name
        stored = False

        def any_gives_up(own: bool = False) -> bool:
            return any(gather(ranks, own or self._given_up == name))

        try:
            manifest = self._patience.keep_trying(folder.path, lambda: job.write(folder, ranks), any_gives_up)
            if any_gives_up():
                return Receipt(name, failure="one rank's upload took too long")
            if not manifest:
                return Receipt(name, failure="the folder that was reported has no files")
            stored = True
            self._link.stored(name)
            return Receipt(name, manifest)
        except RanksApart:
            raise
        except Exception as error:  # A user's own filesystem can raise anything.
            return Receipt(name, failure=f"its upload failed ({type(error).__name__}: {error})")
        finally:
            job.finish(stored)

    def _write_in_background(self, job: Job, folder: Folder) -> None:
        began, ranks = self._clock.monotonic(), self._background_ranks
        try:
            receipt = self._write(job, folder, ranks)
        except RanksApart as error:
            # The loop meets the same at its next report. Its attempt then fails, and makes this checkpoint again.
            return logger.error(f"{folder.path} was not stored: {error}")
        self.write_seconds = self._clock.monotonic() - began
        if ranks is None or ranks.rank == 0:
            self._link.post(receipt)

    def _give_up(self, seconds: float) -> None:
        """The driver stops waiting for this save. The ranks still see it through, so the next finds them in step."""
        self._given_up = self._writing
        self._link.post(Receipt(self._writing, failure=f"one rank's upload outlasted another's by {seconds:g} s"))
