"""A loop that works for a Tune trial: its function, one of its Train workers, or an actor with a handle."""

import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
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
    """``thread`` is ``None`` where raytrack cannot see the loop end, and so leaves nothing for then.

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
        self.link, self.brief, self.thread = link, link.brief, thread
        self.has_ranks, self._timeout = rank_timeout is not None, rank_timeout or _ranks.DEFAULT_TIMEOUT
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
        """It waits to be ended, so that the trial does not count as failed."""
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

            server, thread = Server(self.link, ray.util.get_node_ip_address()), self.thread
            self._server = server
            self.link.post(Owned())
            in_a_thread(lambda: (thread.join(), server.close()))  # type: ignore[func-returns-value]
        return self._server.address

    def own(self, group: Any) -> None:
        if self.brief is None:
            raise ValueError("handle.own needs TrackingCallback, which is what removes the group")
        self.link.post(Owned((group,)))
        self.link.flush()

    def hand_over(self, metrics: dict[str, Any], note: Note, save: Save | None, ranks: Ranks | None) -> float:
        leads, began = ranks is None or ranks.rank == 0, self.clock.monotonic()
        if save:
            # Nothing is uploaded for a trial that an earlier report has already stopped.
            self.wait_for_tune(ranks)
            name = gather(ranks, self.link.reserve() if leads else None)[0]
            receipt = self.saves.store(name, save, ranks)
            note = replace(note, name=name, receipt=receipt, saving=save.seconds + self.clock.monotonic() - began)
        if leads:
            self.link.deliver(metrics, note)
        if save or self._owes_score:
            self.wait_for_tune(ranks)
        self._owes_score = note.scored_later and bool(self.plan)
        return self.saves.write_seconds

    def wait_for_tune(self, ranks: Ranks | None = None) -> None:
        """Tune may keep a trial at a rung for longer than the ranks wait for each other, so they meet meanwhile."""
        answers: list[bool | None] = [None]
        while None in answers:
            answers = gather(ranks, self.link.goes_on(min(5.0, self._timeout / 2) if ranks else None))
        if not all(answers):
            self.end()

    def is_stopped(self) -> bool:
        return self.link.goes_on(0) is False

    def end(self) -> None:
        self.closing.close()
        raise Ended(ENDED) if self.thread is None else TrialEnded(0)

    def catch_up(self) -> None:
        """Before anything goes to Tune that is not a report of ours."""
        self.backlog.flush()
        self.link.release()
        self.wait_for_tune()

    def settle(self) -> None:
        """Before anything that may end the attempt: see its saves and letters arrive."""
        self.saves.wait()
        self.link.flush()

    def run(self, loop: Any) -> None:
        """Run a rank's whole loop."""
        with suppress(TrialEnded):
            try:
                loop()
                self.backlog.flush()
            finally:
                self.closing.close()
                self.saves.wait()
                self.link.goes_on(self._timeout)
            # A rank that still reports hears of it here at once. One that is only slow to end is no fault.
            with suppress(RanksApart):
                gather(self.ranks(), None)

    def _prepare(self, save: Save) -> None:
        if save.move:
            checkpoints.check_movable(save.checkpoint, self.link.folder)
        self.saves.wait_for_room()
        super()._prepare(save)

    def _can_hold_back(self) -> bool:
        return self.thread is threading.current_thread() or super()._can_hold_back()

    def _after_report(self, urgent: bool) -> None:
        if self.has_ranks:
            return
        if urgent or self.clock.monotonic() - self._reported_at >= _QUICK_STEP_SECONDS:
            self.wait_for_tune()
        elif self.is_stopped():
            self.end()
        self._reported_at = self.clock.monotonic()
