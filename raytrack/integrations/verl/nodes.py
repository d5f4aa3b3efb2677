"""Spread verl's own Ray over a trial's nodes, and bring their shards to one checkpoint.

The command runs on every node, so each has the environment that its script sets up. On node 0 it goes on as usual, and
its trainer calls ``gather``. On the others it gets no further than ``follow``, which joins the trainer's Ray and then
does the trainer's errands on that node's disk. They join only once the trainer runs, so that is always on node 0.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any, NoReturn

import ray
from pyarrow.fs import LocalFileSystem

from raytrack._ranks import Ranks
from raytrack._threads import in_background
from raytrack.engine.mailbox import SAVE_SECONDS
from raytrack.engine.manifests import Files
from raytrack.inside import notes, placement
from raytrack.session import loop
from raytrack.session.checkpoints import Save
from raytrack.session.trial_loop import TrialLoop
from raytrack.store.folder import Folder
from raytrack.store.uploads import Upload, require_room_for

_JOIN_SECONDS = 1800.0  # One node's script may prepare its data for much longer than another's.
_RETRY_SECONDS = 0.2


class Disk:
    """The errands that the trainer has done on each node, its own too."""

    def __init__(self) -> None:
        self._borrowed = ExitStack()
        self._saved_in: set[Path] = set()

    def files(self, path: str) -> Files:
        self._saved_in.add(Path(path).parent)
        if not os.path.isdir(path):  # The node may have only a reward model.
            return {}
        return Folder(LocalFileSystem(), path).sizes()

    def upload(self, path: str, target: Folder, share: Files) -> None:
        if share:
            Upload(Folder(LocalFileSystem(), path), target, share, link=True)()

    def remove(self, path: str) -> None:
        shutil.rmtree(path, ignore_errors=True)

    def borrow(self, checkpoint: Any, link: Path, folder: Path) -> None:
        """Have ``link`` lead to the checkpoint here, as it does on node 0. Either path may be on a shared disk."""
        is_download = folder != Path(checkpoint.path).absolute()
        if is_download and not folder.exists():
            self._borrowed.callback(shutil.rmtree, folder, ignore_errors=True)
            checkpoint.to_directory(str(folder))
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            self._saved_in.add(link.parent)
            link.symlink_to(folder)
            self._borrowed.callback(link.unlink, missing_ok=True)

    def give_back(self) -> None:
        self._borrowed.close()

    def clear(self) -> None:
        """Remove what the attempt has left on this node: a download, and the shards of saves that were not stored."""
        self.give_back()
        for folder in self._saved_in:
            for save in folder.glob("global_step_*"):
                shutil.rmtree(save, ignore_errors=True)
            with suppress(OSError):
                folder.rmdir()
                folder.parent.rmdir()


class OtherNodes:
    """The trainer's lines to the trial's other nodes."""

    def __init__(self, lines: dict[int, Connection]) -> None:
        self._lines = dict(sorted(lines.items()))
        self._asking = threading.Lock()

    def ask(self, errand: str, arguments: Callable[[int], tuple[Any, ...]]) -> list[Any]:
        """Have each node call this method of its ``Disk``, all at once. Raises ``OSError`` unless every one did."""
        with self._asking:
            calls = [in_background(self._call, node, errand, arguments(node)) for node in self._lines]
            errors = [call.exception() for call in calls]
        for error in errors:
            if error is not None:
                raise error
        return [call.result() for call in calls]

    def _call(self, node: int, errand: str, arguments: tuple[Any, ...]) -> Any:
        line = self._lines[node]
        try:
            line.send((errand, arguments))
            if not line.poll(SAVE_SECONDS):
                line.close()  # A late answer must not be taken for that of the next errand.
                raise TimeoutError(f"no answer in {SAVE_SECONDS:g} s")
            answer, problem = line.recv()
        except (OSError, EOFError) as error:
            raise OSError(f"node {node} of the trial is gone or stuck ({error!r})") from error
        if problem:
            raise OSError(f"on node {node}: {problem}")
        return answer


class ShardsJob:
    """Stores what verl has saved under one path on all nodes. It is a ``Job`` of ``session/saves.py``.

    Each node uploads its own files. Unless every node has listed and uploaded them, there is no manifest.
    """

    can_wait = True  # verl never writes to a step's folder again.
    not_finite: str | None = None

    def __init__(self, path: str, others: OtherNodes) -> None:
        self._path = path
        self._others = others
        self._disk = Disk()

    def write(self, folder: Folder, ranks: Ranks | None) -> Files:
        listings = [self._disk.files(self._path), *self._others.ask("files", lambda node: (self._path,))]
        manifest: Files = {}
        shares = []
        for files in listings:  # On a shared disk, node 0 has them all.
            shares.append({name: size for name, size in files.items() if name not in manifest})
            manifest.update(shares[-1])
        require_room_for(manifest, folder)
        own_upload = in_background(self._disk.upload, self._path, folder, shares[0])
        try:
            self._others.ask("upload", lambda node: (self._path, folder, shares[node]))
        finally:
            own_upload.result()
        return manifest

    def finish(self, stored: bool) -> None:
        self._disk.remove(self._path)
        with suppress(OSError):  # That node's disk is gone too.
            self._others.ask("remove", lambda node: (self._path,))


_others: OtherNodes | None = None


def gather() -> None:
    """Have the trial's other nodes join this process's Ray, and store their shards with each save."""
    global _others
    place = placement.current()
    if place.nodes == 1 or _others is not None:
        return
    with Listener((place.leader, place.port), backlog=place.nodes, authkey=place.key.encode()) as listener:
        admitted = in_background(_admit, listener, place.nodes - 1, ray.get_runtime_context().gcs_address)
        others = _others = OtherNodes(admitted.result(_JOIN_SECONDS))
    trial_loop = loop.current()
    assert isinstance(trial_loop, TrialLoop)

    def job_for(save: Save, folder: Folder, ranks: Ranks | None) -> ShardsJob:
        return ShardsJob(save.checkpoint.path, others)

    trial_loop.saves.store_with(job_for)


def _admit(listener: Listener, count: int, ray_address: str) -> dict[int, Connection]:
    """Tell each node where Ray is. It answers with its number once it has joined."""
    lines = []
    for _ in range(count):
        lines.append(listener.accept())
        lines[-1].send(ray_address)
    try:
        return {line.recv(): line for line in lines}
    except EOFError:
        raise OSError("verl's trainer lost its connection to a node that was joining its Ray") from None


@contextmanager
def lent(checkpoint: Any, link: Path) -> Iterator[None]:
    """Let the other nodes read a checkpoint by the ``link`` that leads to it on this one."""
    if _others is None:
        yield
        return
    _others.ask("borrow", lambda node: (checkpoint, link, link.readlink()))
    try:
        yield
    finally:
        with suppress(OSError):
            _others.ask("give_back", lambda node: ())


def follow(gpus: int, cpus: int) -> NoReturn:
    """Join the trainer's Ray, and do its errands until it has ended. The keeper then ends this node's part of Ray."""
    place = placement.current()
    disk = Disk()
    signal.signal(signal.SIGTERM, _exit)
    with _connect(place) as line:
        _join_ray(line.recv(), place, gpus, cpus)
        line.send(place.node)
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    line.send(_answer(disk, line.recv_bytes()))
        finally:
            disk.clear()
    sys.exit(0)


def _answer(disk: Disk, request: bytes) -> tuple[Any, str | None]:
    try:
        errand, arguments = pickle.loads(request)
        return getattr(disk, errand)(*arguments), None
    except Exception as error:  # A user's own filesystem can raise anything.
        return None, f"{type(error).__name__}: {error}"


def _connect(place: placement.Placement) -> Connection:
    deadline = time.monotonic() + _JOIN_SECONDS
    while time.monotonic() < deadline:
        with suppress(ConnectionRefusedError):
            return Client((place.leader, place.port), authkey=place.key.encode())
        time.sleep(_RETRY_SECONDS)
    raise TimeoutError(f"verl's trainer has not started on node 0 in {_JOIN_SECONDS:g} s")


def _join_ray(address: str, place: placement.Placement, gpus: int, cpus: int) -> None:
    options = {
        "address": address,
        "node-ip-address": place.address,
        "num-gpus": gpus,
        "num-cpus": cpus,
        "temp-dir": notes.scratch() / "ray",
        # The sweep's own Ray has the usual ports of this node.
        "min-worker-port": 0,
        "max-worker-port": 0,
        "dashboard-agent-listen-port": 0,
    }
    words = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run([sys.executable, "-m", "ray.scripts.scripts", "start", *words], check=True, timeout=_JOIN_SECONDS)


def _exit(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)
