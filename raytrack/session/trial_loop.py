"""A loop that works for a Tune trial: its function, one of its Train workers, or an actor with a handle."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from raytrack import _ranks
from raytrack._ranks import Ranks, RanksApart, gather
from raytrack.engine.mailbox import Note, Owned, Refusal
from raytrack.session import checkpoints
from raytrack.session.base_loop import Loop
from raytrack.session.checkpoints import Save
from raytrack.session.links import FLUSH_SECONDS, Link, Machine, in_a_thread
from raytrack.session.remote import ENDED, Ended, Server
from raytrack.session.saves import Saves

# A loop that goes on without Tune's answer hears of a stop one step late. Past this, that costs more than the wait.
_QUICK_STEP_SECONDS = 3.0


class TrialEnded(SystemExit):
    """Unwinds the user's loop, past its ``except Exception``, when Tune stops or pauses the trial."""


class TrialLoop(Loop):
    """Stores a loop's checkpoints in its trial's folder, and delivers its reports over the trial's link.

    ``thread`` runs the loop. It is ``None`` for a handle, where raytrack cannot see the loop end, and so holds back no
    report and leaves no save in flight.

    A loop with a ``rank_timeout`` is one of several ranks. Only its reports with a checkpoint wait for Tune.
    """

    in_ray = True

    def __init__(
        self,
        link: Link,
        thread: threading.Thread | None,
        rank_timeout: float | None = None,
        machine: Machine = Machine(),  # noqa: B008
    ) -> None:
        self.link = link
        self.brief = link.brief
        self.thread = thread
        self.has_ranks = rank_timeout is not None
        self._timeout = rank_timeout or _ranks.DEFAULT_TIMEOUT
        super().__init__(link.plan, link.news, machine.clock)
        self.saves = Saves(link, machine, in_background=thread is not None)
        self.closing = ExitStack()  # What must not outlive the attempt in a reused process.
        self._server: Server | None = None
        self._owes_score = False  # Its last report may be at a rung, where Tune answers it only with the next.
        self._reported_at = self.clock.monotonic()

    def checkpoint(self) -> Any:
        return self.link.checkpoint()

    def ranks(self, timeout: float | None = None) -> Ranks | None:
        self._timeout = timeout or self._timeout
        return super().ranks(self._timeout)

    def refuse(self, reason: str) -> None:
        """Tell the driver, and wait for it to end the attempt, so that the trial does not count as failed."""
        self.link.post(Refusal(reason))
        deadline = self.clock.monotonic() + FLUSH_SECONDS
        while self.link.news() and self.clock.monotonic() < deadline:
            self.clock.sleep(0.1)
        super().refuse(reason)

    def serve(self) -> Any:
        if self.has_ranks or self.thread is None:
            return super().serve()
        if self._server is None:
            import ray

            self._server = Server(self.link, ray.util.get_node_ip_address())
            self.link.post(Owned())
            in_a_thread(partial(_close_after, self.thread, self._server))
        return self._server.address

    def own(self, group: Any) -> None:
        """Have the driver remove this placement group when the attempt ends."""
        if self.brief is None:
            raise ValueError("handle.own needs TrackingCallback, which is what removes the group")
        self.link.post(Owned((group,)))
        self.link.flush()

    def hand_over(self, metrics: dict[str, Any], note: Note, save: Save | None, ranks: Ranks | None) -> float:
        leads = ranks is None or ranks.rank == 0
        if save:
            note = self._store(save, note, ranks)
        if leads:
            self.link.deliver(metrics, note)
        if save or self._owes_score:
            self.wait_for_tune(ranks)
        self._owes_score = note.scored_later and bool(self.plan)
        return self.saves.write_seconds

    def wait_for_tune(self, ranks: Ranks | None = None) -> None:
        """Wait for Tune's answer to the reports so far, and end the loop if the trial does not go on."""
        timeout = None
        if ranks:
            # Tune may keep a trial at a rung for longer than the ranks wait for each other, so they meet meanwhile.
            timeout = min(5.0, self._timeout / 2)
        answers = gather(ranks, self.link.goes_on(timeout))
        while None in answers:
            answers = gather(ranks, self.link.goes_on(timeout))
        if not all(answers):
            self.end()

    def is_stopped(self) -> bool:
        return self.link.goes_on(0) is False

    def end(self) -> None:
        self.closing.close()
        if self.thread is None:
            raise Ended(ENDED)
        raise TrialEnded(0)

    def catch_up(self) -> None:
        """Send every held report and wait for Tune. Call it before a result that is not ours goes to Tune."""
        self.backlog.flush()
        self.link.release()
        self.wait_for_tune()

    def settle(self) -> None:
        """Wait until the saves and letters have arrived. Call it before anything that may end the attempt."""
        self.saves.wait()
        self.link.flush()

    def run(self, train: Callable[[], object]) -> None:
        """Run one rank's training function, and see its last reports and saves arrive."""
        with suppress(TrialEnded):
            try:
                train()
                self.backlog.flush()
            finally:
                self.closing.close()
                self.saves.wait()
                self.link.goes_on(self._timeout)
            # A rank that still reports hears of it here at once. One that is only slow to end is no fault.
            with suppress(RanksApart):
                gather(self.ranks(), None)

    def _store(self, save: Save, note: Note, ranks: Ranks | None) -> Note:
        """Store a checkpoint, or begin to, and return the note with its name. Every rank calls it."""
        began = self.clock.monotonic()
        # Nothing is uploaded for a trial that an earlier report has already stopped.
        self.wait_for_tune(ranks)
        name = None
        if _ranks.rank_of(ranks) == 0:
            name = self.link.reserve()
        rank_zeros_name = gather(ranks, name)[0]
        receipt = self.saves.store(rank_zeros_name, save, ranks)
        stalled = save.seconds + self.clock.monotonic() - began
        return replace(note, name=rank_zeros_name, receipt=receipt, saving=stalled)

    def _prepare(self, save: Save) -> None:
        if save.move:
            checkpoints.check_movable(save.checkpoint, self.link.folder)
        self.saves.wait_for_room()
        super()._prepare(save)

    def _can_hold_back(self) -> bool:
        return self.thread is threading.current_thread() or super()._can_hold_back()

    def _after_report(self, urgent: bool) -> None:
        if self.has_ranks:
            return  # Ranks hear of a stop together, in the backlog's next exchange.
        if urgent or self.clock.monotonic() - self._reported_at >= _QUICK_STEP_SECONDS:
            self.wait_for_tune()
        elif self.is_stopped():
            self.end()
        self._reported_at = self.clock.monotonic()


def _close_after(thread: threading.Thread, server: Server) -> None:
    thread.join()
    server.close()
