"""The ``raytrack export`` command for a sweep, as its last lines and its report show it."""

import shlex

from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.winner import best_checkpoint
from raytrack.store.location import without_key

_SCHEMES = {"s3": "s3://", "gcs": "gs://", "abfs": "abfs://"}


def export_command(sweep: StoredSweep, storage: str = "", metric: str | None = None, mode: str | None = None) -> str:
    """Spell the command. ``storage`` is ``--storage``, whose query may say where a bucket is."""
    folder = sweep.folder
    address = _SCHEMES.get(folder.store, "") + folder.path
    if "://" in storage and not folder.is_local:
        root, mark, query = without_key(storage).partition("?")
        address = f"{root.rstrip('/')}/{folder.name}{mark}{query}"
    words = ["raytrack", "export", address, f"{folder.name.lstrip('-~')}-model".lstrip("-")]
    if metric is not None and metric != sweep.objectives.choose().metric:
        words += ["--metric", metric]
    if mode is not None and mode != sweep.objectives.choose(metric).mode:
        words += ["--mode", mode]
    return shlex.join(words)


def export_lines(sweep: StoredSweep, storage: str) -> list[str]:
    """Say how to take the winner away, if it has a checkpoint."""
    try:
        best_checkpoint(sweep, sweep.objectives.choose())
    except ValueError:
        return []
    lines = [f"To take the model: {export_command(sweep, storage)}"]
    if without_key(storage) != storage:
        lines.append("That leaves out the key that --storage has. Put it back, or have it in your environment.")
    return lines
