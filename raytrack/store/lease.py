"""One writer at a time, on storage that has no put-if-absent.

Each contender writes a claim of its own and then lists the claims, so of two at once at least one sees the other.
The one that sees no live rival writes its token to ``holder``. It renews by writing its claim and then reading
``holder``; a rival that takes over writes ``holder`` and then reads the claim again. Again one sees the other.

It needs listings that show a new file at once. A driver that freezes for over 15 seconds between checking its lease and
one write can still make that write. The workers of a driver that was taken over, and Ray's own syncing of logs, can
write until that driver notices. Plain Ray takes no lease. Nor does ``revalidate``, which only adds files of its own.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
from pyarrow.fs import FileInfo

from raytrack._log import logger
from raytrack.store.folder import Folder
from raytrack.store.location import SWEEP
from raytrack.store.probe import is_older

# A holder stops writing well before a rival may take over, which leaves time for a request that is under way.
RENEW_SECONDS, VALID_SECONDS, TAKEOVER_SECONDS = 10.0, 30.0, 45.0
_HOLDER, _CLAIM = "holder", ".json"


class LeaseHeld(RuntimeError):
    """Another process is writing to the experiment."""


class LeaseLost(RuntimeError):
    """Another process has taken the experiment over."""


@dataclass(frozen=True)
class Process:
    """``machine`` is the same only for processes that can see each other's ids."""

    host: str
    machine: str
    pid: int
    started: float


class Host:
    """This process and its clock. The simulation has others."""

    def now(self) -> float:
        return time.monotonic()

    def pause(self) -> None:
        """Of two contenders that saw each other, one then comes back first."""
        time.sleep(0.1 + secrets.randbelow(900) / 1000)

    def process(self) -> Process:
        boot, ids = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
        machine = f"{boot.read_text().strip()} {ids.readlink()}" if boot.exists() else f"{psutil.boot_time():.0f}"
        return Process(socket.gethostname(), machine, os.getpid(), _started(psutil.Process()))

    def is_alive(self, process: Process, token: str) -> bool:
        if process.pid == os.getpid():
            return token in _held and _held[token].in_use()
        try:
            other = psutil.Process(process.pid)
            return other.status() != psutil.STATUS_ZOMBIE and abs(_started(other) - process.started) < 2
        except psutil.NoSuchProcess:
            return False

    def keep_renewing(self, lease: "Lease") -> None:
        threading.Thread(target=lease.renew_until_released, name="raytrack-lease", daemon=True).start()


def _started(process: psutil.Process) -> float:
    """In seconds since the boot, which setting the clock does not change."""
    return float(process.create_time() - psutil.boot_time())


_held: dict[str, "Lease"] = {}  # By token, in this process.


class Lease:
    """``purpose`` names the holder to those who are refused. It ends by itself once ``in_use`` is false."""

    def __init__(
        self, experiment: Folder, purpose: str, in_use: Callable[[], bool] = lambda: True, host: Host | None = None
    ) -> None:
        self.in_use = in_use
        self.folder = replace(experiment, guard=self.check)  # Each write or deletion through it checks the lease.
        self._claims = experiment / SWEEP / "lease"
        self._host = host or Host()
        self._process = self._host.process()
        self._claim = {"purpose": purpose, "since": time.time(), **vars(self._process)}
        self._token = secrets.token_hex(8)
        self._writes = 0
        self._renewed_at = self._host.now()
        self._lost = False
        self._crashed: list[dict[str, Any]] = []
        self._released = threading.Event()
        self._lock = threading.Lock()

    @property
    def claim(self) -> str:
        """The path of a file that exists for as long as the lease is held."""
        return f"{self._claims.path}/{self._token}{_CLAIM}"

    def __enter__(self) -> "Lease":
        return self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()

    def acquire(self) -> "Lease":
        """Raises ``LeaseHeld`` if the holder is alive. A holder on another host is watched until that is known."""
        self._claims.create()
        _held[self._token] = self
        watched: dict[str, tuple[bytes, float]] = {}
        began = self._host.now()
        try:
            while rival := self._try_to_take(watched):
                self._claims.delete_file(self._token + _CLAIM)
                if self._host.now() - began > 2 * TAKEOVER_SECONDS:
                    raise self._refusal(rival)
                self._host.pause()
        except Exception:
            self.release()
            raise
        self._host.keep_renewing(self)
        return self

    def crashed_after(self, moment: float) -> float:
        """When the holder of that ``moment`` last renewed its lease, if it never released it; else the ``moment``."""
        return max([moment, *(one["at"] for one in self._crashed if one.get("since", moment) < moment)])

    def check(self) -> None:
        """Call before a write. Raises ``LeaseLost``, or storage's error if a lapsed lease cannot be renewed."""
        if not self._lost and self._host.now() - self._renewed_at >= VALID_SECONDS:
            self.renew()
            if self._host.now() - self._renewed_at >= VALID_SECONDS:
                raise TimeoutError("storage is too slow to renew the lease")
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        if self._lost:
            raise LeaseLost(
                f"another process has taken over {self.folder.path}, as this one did not renew its lease for "
                f"{TAKEOVER_SECONDS:g} s. This one stops, and stores and deletes nothing more."
            )

    def renew(self) -> None:
        with self._lock:
            began = self._host.now()
            if not (self._lost or self._released.is_set()):
                self._write_claim()
                self._lost = self._holder() != self._token
                self._renewed_at = began
        self.raise_if_lost()

    def renew_until_released(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            if self._lost or not self.in_use():
                return self.release()
            with suppress(Exception):  # The next write finds that the lease has lapsed, and says why.
                self.renew()

    def release(self) -> None:
        with self._lock, suppress(Exception):  # A claim that is left behind expires.
            if _held.pop(self._token, None):
                self._released.set()
                self._claims.delete_file(self._token + _CLAIM)

    def _try_to_take(self, watched: dict[str, tuple[bytes, float]]) -> bytes | None:
        """Take the lease, or return a claim that is in the way."""
        self._renewed_at = self._host.now()
        self._write_claim()
        rivals = self._rivals()
        for token, (claim, age) in rivals.items():
            alive = self._is_alive(token, claim, age, watched)
            if alive and self._holder() == token:
                raise self._refusal(claim)
            if alive is not False:
                return claim
        self._claims.write(_HOLDER, self._token.encode())
        for token, (claim, _) in self._rivals().items() if rivals else ():
            if token in rivals and claim != rivals[token][0]:
                raise self._refusal(claim)
        for token, (claim, _) in rivals.items():
            self._crashed.append(_parsed(claim))
            with suppress(FileNotFoundError):
                self._claims.delete_file(token + _CLAIM)
        return None

    def _rivals(self) -> dict[str, tuple[bytes, float]]:
        """Each other claim, with its age by storage's own clock."""
        entries = _claims_in(self._claims)
        if (own := entries.pop(self._token, None)) is None:
            raise OSError(f"storage took {self.claim}, and does not list it")
        rivals = {}
        for token, entry in entries.items():
            with suppress(FileNotFoundError):
                age = (own.mtime_ns - entry.mtime_ns) / 1e9 if own.mtime_ns and entry.mtime_ns else 0.0
                rivals[token] = self._claims.read(entry.base_name), age
        return rivals

    def _is_alive(self, token: str, claim: bytes, age: float, watched: dict[str, tuple[bytes, float]]) -> bool | None:
        """``None`` while it is too early to tell."""
        if neighbour := _neighbour(claim, self._process):
            return self._host.is_alive(neighbour, token)
        if token not in watched and age < TAKEOVER_SECONDS:
            logger.info(f"Waiting up to {TAKEOVER_SECONDS - age:.0f} s to see whether {_described(claim)} is alive.")
        before, since = watched.setdefault(token, (claim, self._host.now()))
        if claim != before:
            watched[token] = claim, self._host.now()
            return True
        return False if max(age, self._host.now() - since) >= TAKEOVER_SECONDS else None

    def _write_claim(self) -> None:
        self._writes += 1
        self._claims.write(
            self._token + _CLAIM, json.dumps({**self._claim, "at": time.time(), "writes": self._writes}).encode()
        )

    def _holder(self) -> str | None:
        try:
            return self._claims.read(_HOLDER).decode(errors="replace")
        except FileNotFoundError:
            return None

    def _refusal(self, claim: bytes) -> LeaseHeld:
        return LeaseHeld(
            f"{self.folder.path} is in use by {_described(claim)}. Only one process may write to an experiment; "
            "wait for that one, or end it. Nothing was changed."
        )


def _parsed(claim: bytes) -> dict[str, Any]:
    try:
        fields = dict(json.loads(claim))
    except (ValueError, TypeError):
        return {}
    return fields if {"purpose", "host", "machine", "pid", "started"} <= fields.keys() else {}


def _described(claim: bytes) -> str:
    fields = _parsed(claim)
    return "{purpose} (process {pid} on {host})".format(**fields) if fields else "a process whose claim is unreadable"


def _claims_in(folder: Folder) -> dict[str, FileInfo]:
    return {name.removesuffix(_CLAIM): entry for name, entry in folder.entries().items() if name.endswith(_CLAIM)}


def _neighbour(claim: bytes, own: Process) -> Process | None:
    """The claim's process, if ``own`` can see whether it runs."""
    fields = _parsed(claim)
    near = (fields.get("host"), fields.get("machine")) == (own.host, own.machine)
    return Process(*(fields[name] for name in vars(own))) if near else None


def is_held(experiment: Folder) -> bool:
    """Whether a live process has a claim, as far as one look tells."""
    folder, host = experiment / SWEEP / "lease", Host()
    for token, entry in _claims_in(folder).items():
        with suppress(FileNotFoundError):
            claim = folder.read(entry.base_name)
            written = (entry.mtime_ns or 0) / 1e9 or _parsed(claim).get("at", 0)
            neighbour = _neighbour(claim, host.process())
            if host.is_alive(neighbour, token) if neighbour else not is_older(folder, written, TAKEOVER_SECONDS):
                return True
    return False
