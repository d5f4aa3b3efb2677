"""The loop of a process that ``as_command`` has started, or that such a process has."""

import os
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from raytrack._ranks import DEFAULT_TIMEOUT, Ranks
from raytrack.engine.mailbox import Note
from raytrack.session.checkpoints import Save
from raytrack.session.remote import Address, RemoteLink
from raytrack.session.trial_loop import TrialEnded, TrialLoop

VARIABLE, GPUS, TRIAL_ID = "RAYTRACK_TRIAL", "RAYTRACK_GPUS", "RAYTRACK_TRIAL_ID"
_joining = threading.Lock()


def as_variables(address: Address, gpus: list[Any]) -> dict[str, str]:
    devices = dict.fromkeys((GPUS, "CUDA_VISIBLE_DEVICES"), ",".join(map(str, gpus)))
    return {VARIABLE: f"{address.host} {address.port} {address.key.hex()}"} | devices


def current() -> "ProgramLoop | None":
    if VARIABLE not in os.environ:
        return None
    with _joining:
        return _loop_of(os.getpid())  # A forked child must not use its parent's connections.


@cache
def _loop_of(pid: int) -> "ProgramLoop":
    host, port, key = os.environ[VARIABLE].split()
    link = RemoteLink(Address(host, int(port), bytes.fromhex(key)))
    own = ProgramLoop(link, threading.main_thread(), rank_timeout=DEFAULT_TIMEOUT)
    own.command_trial = os.environ[TRIAL_ID]
    # ``atexit`` is too late: thread pools refuse an upload's work by then. And multiprocessing's children skip it.
    threading._register_atexit(lambda: own.finish() if os.getpid() == pid else None)  # type: ignore[attr-defined]
    return own


class ProgramLoop(TrialLoop):
    def hand_over(self, metrics: dict[str, Any], note: Note, save: Save | None, ranks: Ranks | None) -> float:
        if ranks is None and (rank := os.environ.get("RANK", "0")) != "0":
            self.refuse(
                f"Rank {rank} reports outside a process group, so each step would count once for every rank. Report "
                "between torch.distributed's init_process_group and destroy_process_group."
            )
        return super().hand_over(metrics, note, save, ranks)

    def finish(self) -> None:
        """See the last reports and saves arrive. After an error the other ranks may be anywhere, so none is met."""
        with suppress(TrialEnded):
            try:
                if not hasattr(sys, "last_value"):
                    self.backlog.flush()
                self.saves.wait()
            finally:
                self.link.goes_on(DEFAULT_TIMEOUT)
