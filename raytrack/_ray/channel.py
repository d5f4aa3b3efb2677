"""How a trial's workers and the driver tell each other what Ray's results and arguments have no place for.

A note rides in a result. Briefs and receipts go through Ray's key-value store, as they cannot wait for a report.
"""

import pickle
from dataclasses import dataclass
from typing import Any

import ray
from ray.experimental import internal_kv

from raytrack.engine.manifests import Files
from raytrack.store.folder import Folder

NOTE = "raytrack_note"  # The driver takes it out of a result before anything else sees that.


@dataclass(frozen=True)
class Note:
    """Not a dict, which Ray would flatten into the result.

    The save of this ``name`` has a ``manifest`` or a ``failure``. With neither, a receipt will bring one of them.
    """

    name: str | None = None
    manifest: Files | None = None
    failure: str | None = None
    saving: float = 0.0  # Seconds that the loop stood still since the last report.
    validating: float = 0.0
    step: int | None = None
    scored_later: bool = False

    @property
    def in_flight(self) -> bool:
        return self.name is not None and self.manifest is None and self.failure is None


@dataclass(frozen=True)
class Brief:
    """What the driver tells one attempt. There is none without ``TrackingCallback``."""

    claim: str  # A file that the workers see if they share the driver's storage.
    t: float | None  # Where the attempt begins, as its scheduler counts.
    global_step: int | None  # Of its own checkpoint that it begins from.
    foreground: bool  # The scheduler needs each checkpoint to be whole when it is reported.
    seconds_held: float  # By the whole sweep, as are the interruptions.
    interruptions: int
    save_requests: int = 0
    notice: bool = False


def post(folder: Folder, message: object) -> None:
    """A trial's folder has its brief, and a checkpoint's its receipt."""
    internal_kv._internal_kv_put(_key(folder), pickle.dumps(message))


def read(folder: Folder) -> Any:
    message = internal_kv._internal_kv_get(_key(folder))
    return pickle.loads(message) if message else None


def take(folder: Folder) -> Any:
    if (message := read(folder)) is not None:
        withdraw(folder)
    return message


def late_report(trial: Folder, number: int) -> Folder:
    """Where an attempt posts a step and the metrics that are to join its checkpoint."""
    return trial / f"late/{number}"


def groups(trial: Folder) -> Folder:
    """Where an attempt with a handle posts the placement groups that are to end with it."""
    return trial / "groups"


def withdraw(folder: Folder) -> None:
    internal_kv._internal_kv_del(_key(folder))


def _key(folder: Folder) -> bytes:
    return f"raytrack/{ray.get_runtime_context().get_job_id()}/{folder.path}".encode(errors="surrogatepass")


def not_shared(folder: Folder, who: str) -> RuntimeError:
    return RuntimeError(
        f"{who} does not see the files that the driver writes to {folder.path}, so its checkpoints would be lost. "
        "Give a storage_path that all nodes share, such as s3://bucket/runs or a folder on NFS."
    )
