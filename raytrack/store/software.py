"""The git commit and the libraries' versions that a sweep runs with, for the model card of an export."""

import importlib.metadata
import json
import platform
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from raytrack.store.folder import Folder
from raytrack.store.location import RECORD, SWEEP

_FILE = "software.json"
_LIBRARIES = ["raytrack", "ray", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "deepspeed"]
_LIBRARIES += ["lightning", "pytorch-lightning", "verl", "vllm", "wandb"]
_GIT_SECONDS = 5


@dataclass(frozen=True)
class Software:
    """What a driver had when it began. These fields are the stored format."""

    time: float
    git_commit: str | None
    git_dirty: bool | None
    libraries: dict[str, str]


def present() -> Software:
    edited = _git("status", "--porcelain", "--untracked-files=no")
    dirty = None
    if edited is not None:
        dirty = bool(edited)
    return Software(time.time(), _git("rev-parse", "HEAD"), dirty, libraries())


def libraries() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def note(experiment: Folder) -> None:
    """Add the present software to a ``Tuner``'s sweep. ``raytrack sweep`` has it in its own record."""
    with suppress(OSError):  # The sweep can do without it, and its journal says what is wrong with storage.
        if not (experiment / SWEEP).has(RECORD):
            entries = [*noted(experiment), asdict(present())]
            (experiment / SWEEP).write(_FILE, json.dumps(entries, indent=2).encode())


def noted(experiment: Folder) -> list[dict[str, Any]]:
    """Read what each session has noted, oldest first."""
    try:
        return list(json.loads((experiment / SWEEP).read(_FILE)))
    except (FileNotFoundError, ValueError):
        return []


def _git(*words: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *words], capture_output=True, timeout=_GIT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):  # There is no git, or no repository.
        return None
    return done.stdout.decode(errors="replace").strip()
