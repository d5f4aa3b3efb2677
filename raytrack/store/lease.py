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
RENEW_SECONDS = 10.0
VALID_SECONDS = 30.0
TAKEOVER_SECONDS = 45.0
_HOLDER = "holder"
_CLAIM = ".json"


class LeaseHeld(RuntimeError):
    """Another process is writing to the experiment."""


class LeaseLost(RuntimeError):
    """Another process has taken the experiment over."""


@dataclass(frozen=True)
class Process:
    """The process behind a claim. ``machine`` is the same only for processes that can see each other's ids."""

    host: str
    machine: str
    pid: int
    started: float


@dataclass(frozen=True)
class _Rival:
    """Another contender's claim, with its age by storage's own clock."""

    claim: bytes
    age: float


@dataclass(frozen=True)
class _Sighting:
    """A rival's claim, and since when we have seen it unchanged."""

    claim: bytes
    since: float


class Host:
    """This process and its clock. The simulation has others."""

    def now(self) -> float:
        return time.monotonic()

    def pause(self) -> None:
        """Sleep for a random time, so that of two contenders that saw each other, one comes back first."""
        time.sleep(0.1 + secrets.randbelow(900) / 1000)

    def process(self) -> Process:
        return Process(socket.gethostname(), _machine(), os.getpid(), _started(psutil.Process()))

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


def _machine() -> str:
    """Name this boot of this machine, and on Linux the namespace of its process ids."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    if not boot_id.exists():
        return f"{psutil.boot_time():.0f}"
    namespace = Path("/proc/self/ns/pid").readlink()
    return f"{boot_id.read_text().strip()} {namespace}"


def _started(process: psutil.Process) -> float:
    """Return when a process started, in seconds since the boot, which setting the clock does not change."""
    return float(process.create_time() - psutil.boot_time())


_held: dict[str, "Lease"] = {}  # By token, in this process.


class Lease:
    """The right to write to an experiment.

    ``purpose`` names the holder to those who are refused. The lease ends by itself once ``in_use`` is false.
    """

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
        watched: dict[str, _Sighting] = {}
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
        """Return when the holder at that ``moment`` last renewed, if it never released its lease; else ``moment``."""
        renewals = [claim["at"] for claim in self._crashed if claim.get("since", moment) < moment]
        return max([moment, *renewals])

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

    def _try_to_take(self, watched: dict[str, _Sighting]) -> bytes | None:
        """Take the lease, or return a claim that is in the way."""
        self._renewed_at = self._host.now()
        self._write_claim()
        rivals = self._rivals()
        for token, rival in rivals.items():
            alive = self._is_alive(token, rival, watched)
            if alive and self._holder() == token:
                raise self._refusal(rival.claim)
            if alive is not False:
                return rival.claim

        self._claims.write(_HOLDER, self._token.encode())
        if rivals:  # One that seemed dead may have renewed just before that write.
            for token, rival in self._rivals().items():
                if token in rivals and rival.claim != rivals[token].claim:
                    raise self._refusal(rival.claim)
        for token, rival in rivals.items():
            self._crashed.append(_parsed(rival.claim))
            with suppress(FileNotFoundError):
                self._claims.delete_file(token + _CLAIM)
        return None

    def _rivals(self) -> dict[str, _Rival]:
        """Read the other claims, by token."""
        entries = _claims_in(self._claims)
        our_entry = entries.pop(self._token, None)
        if our_entry is None:
            raise OSError(f"storage took {self.claim}, and does not list it")
        rivals = {}
        for token, entry in entries.items():
            age = 0.0
            if our_entry.mtime_ns and entry.mtime_ns:
                age = (our_entry.mtime_ns - entry.mtime_ns) / 1e9
            with suppress(FileNotFoundError):
                rivals[token] = _Rival(self._claims.read(entry.base_name), age)
        return rivals

    def _is_alive(self, token: str, rival: _Rival, watched: dict[str, _Sighting]) -> bool | None:
        """Tell whether a rival's process runs, or return None while it is too early to tell."""
        neighbour = _neighbour(rival.claim, self._process)
        if neighbour:
            return self._host.is_alive(neighbour, token)
        if token not in watched and rival.age < TAKEOVER_SECONDS:
            seconds = TAKEOVER_SECONDS - rival.age
            logger.info(f"Waiting up to {seconds:.0f} s to see whether {_described(rival.claim)} is alive.")
        sighting = watched.setdefault(token, _Sighting(rival.claim, self._host.now()))
        if rival.claim != sighting.claim:
            watched[token] = _Sighting(rival.claim, self._host.now())
            return True
        silent_for = max(rival.age, self._host.now() - sighting.since)
        if silent_for >= TAKEOVER_SECONDS:
            return False
        return None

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
    """Return a claim's fields, or none if it is unreadable."""
    try:
        fields = dict(json.loads(claim))
    except (ValueError, TypeError):
        return {}
    if {"purpose", "host", "machine", "pid", "started"} <= fields.keys():
        return fields
    return {}


def _described(claim: bytes) -> str:
    fields = _parsed(claim)
    if not fields:
        return "a process whose claim is unreadable"
    return f"{fields['purpose']} (process {fields['pid']} on {fields['host']})"


def _claims_in(folder: Folder) -> dict[str, FileInfo]:
    return {name.removesuffix(_CLAIM): entry for name, entry in folder.entries().items() if name.endswith(_CLAIM)}


def _neighbour(claim: bytes, observer: Process) -> Process | None:
    """Return the claim's process, if ``observer`` can see whether it runs."""
    fields = _parsed(claim)
    if fields.get("host") != observer.host or fields.get("machine") != observer.machine:
        return None
    return Process(fields["host"], fields["machine"], fields["pid"], fields["started"])


def is_held(experiment: Folder) -> bool:
    """Whether a live process has a claim, as far as one look tells."""
    folder = experiment / SWEEP / "lease"
    for token, entry in _claims_in(folder).items():
        with suppress(FileNotFoundError):
            if _seems_alive(folder, token, entry):
                return True
    return False


def _seems_alive(folder: Folder, token: str, entry: FileInfo) -> bool:
    host = Host()
    claim = folder.read(entry.base_name)
    neighbour = _neighbour(claim, host.process())
    if neighbour:
        return host.is_alive(neighbour, token)
    written = _parsed(claim).get("at", 0)
    if entry.mtime_ns:
        written = entry.mtime_ns / 1e9
    return not is_older(folder, written, TAKEOVER_SECONDS)
