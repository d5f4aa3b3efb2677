"""The loop of a command's program: a process that ``as_command`` has started, or a child of one.

The trial puts its address in the program's environment with ``as_variables``. ``loop.current`` finds it there.
"""

import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from raytrack._ranks import DEFAULT_TIMEOUT, Ranks
from raytrack.engine.mailbox import Note
from raytrack.inside import notes, process, wandb_hooks, wandb_rows
from raytrack.metrics.shape import flatten
from raytrack.session.checkpoints import Save
from raytrack.session.remote import Address, RemoteLink
from raytrack.session.trial_loop import TrialEnded, TrialLoop

VARIABLE = "RAYTRACK_TRIAL"  # The address of the trial's link.
GPUS = "RAYTRACK_GPUS"
TRIAL_ID = "RAYTRACK_TRIAL_ID"
_joining = threading.Lock()


def as_variables(address: Address, gpus: list[Any]) -> dict[str, str]:
    """Return the environment variables by which a program finds its trial and its GPUs."""
    devices = ",".join(map(str, gpus))
    return {
        VARIABLE: f"{address.host} {address.port} {address.key.hex()}",
        GPUS: devices,
        "CUDA_VISIBLE_DEVICES": devices,
    }


def current() -> "ProgramLoop | None":
    """Return this process's loop, or ``None`` if it is no command's program."""
    if VARIABLE not in os.environ:
        return None
    with _joining:
        return _loop_of(os.getpid())  # A forked child must not use its parent's connections.


@cache
def _loop_of(pid: int) -> "ProgramLoop":
    host, port, key = os.environ[VARIABLE].split()
    loop = ProgramLoop(RemoteLink(Address(host, int(port), bytes.fromhex(key))))
    process.join().at_exit(loop.finish)
    return loop


class ProgramLoop(TrialLoop):
    """Reports as any trial's loop does, and leaves notes from which the trial learns what the program did."""

    def __init__(self, link: RemoteLink) -> None:
        super().__init__(link, threading.main_thread(), rank_timeout=DEFAULT_TIMEOUT)
        self.command_trial = os.environ[TRIAL_ID]
        self._process = process.join()
        self._logs = wandb_rows.current()
        self._logs.are_held = True
        self._has_trainer = False
        self._has_reported = False

    def checkpoint(self) -> Any:
        if self.looked:
            notes.write(notes.Looked(self._process.pid))
        return super().checkpoint()

    def trainer_begins(self) -> None:
        self._has_trainer = True

    def take_logged(self) -> dict[str, Any]:
        return self._logs.take()

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        notes.write(notes.Settings(dict(settings)))

    def was_signalled(self) -> bool:
        return self._process.was_signalled()

    def hand_over(self, metrics: dict[str, Any], note: Note, save: Save | None, ranks: Ranks | None) -> float:
        if ranks is None:
            self._require_rank_zero()
        if not self._has_reported:
            self._has_reported = True
            notes.write(notes.Reported(self._process.pid))
        if not self._has_trainer:
            self._logs.take()  # Nothing tells whether they belong to this report or to the one before.
        if wandb_hooks.mirrors():
            is_scored = self.brief is not None and self.brief.keeping.objective.score(metrics) is not None
            wandb_hooks.mirror(wandb_rows.scalars(flatten(metrics)), is_scored)
        return super().hand_over(metrics, note, save, ranks)

    def _require_rank_zero(self) -> None:
        rank = os.environ.get("RANK", "0")
        if rank != "0":
            self.refuse(
                f"Rank {rank} reports outside a process group, so each step would count once for every rank. Report "
                "between torch.distributed's init_process_group and destroy_process_group."
            )

    def finish(self) -> None:
        """Wait for the last reports and saves to arrive, as the process exits."""
        with suppress(TrialEnded):
            try:
                # After an uncaught error the other ranks may be anywhere, so there is no exchange with them.
                has_failed = hasattr(sys, "last_value")
                if not has_failed:
                    self.backlog.flush()
                self.saves.wait()
            finally:
                self.link.goes_on(DEFAULT_TIMEOUT)
