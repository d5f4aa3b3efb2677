"""How a trial's workers and the driver tell each other what Ray's results and arguments have no place for."""

from dataclasses import dataclass

import ray
from ray.experimental import internal_kv

from raytrack.engine.manifests import Files
from raytrack.store.folder import Folder

NOTE = "raytrack_note"  # In a result. The driver takes it out before anything else sees the result.


@dataclass(frozen=True)
class Note:
    """Not a dict, which Ray would flatten into the result. The report's checkpoint has a manifest or a failure."""

    name: str
    manifest: Files | None = None
    failure: str | None = None


def _key(folder: Folder, topic: str) -> bytes:
    return f"raytrack/{ray.get_runtime_context().get_job_id()}/{folder.path}/{topic}".encode(errors="surrogatepass")


def announce(experiment: Folder, claim: str) -> None:
    """Tell workers that this driver reads notes, and the path of a file that they see if they share its storage."""
    internal_kv._internal_kv_put(_key(experiment, "driver"), claim.encode(errors="surrogatepass"))


def withdraw(experiment: Folder) -> None:
    if ray.is_initialized():
        internal_kv._internal_kv_del(_key(experiment, "driver"))


def announced(experiment: Folder) -> str | None:
    claim = internal_kv._internal_kv_get(_key(experiment, "driver"))
    return claim.decode(errors="surrogatepass") if claim else None


def not_shared(experiment: Folder, who: str) -> RuntimeError:
    return RuntimeError(
        f"{who} does not see the files that the driver writes to {experiment.path}, so its checkpoints would be lost. "
        "Give a storage_path that all nodes share, such as s3://bucket/runs or a folder on NFS."
    )
