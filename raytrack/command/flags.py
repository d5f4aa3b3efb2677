"""The flags of ``raytrack sweep``, and those that a sweep file holds under its ``raytrack`` key."""

import re
from dataclasses import dataclass
from pathlib import Path

from raytrack.command.entries import Entry


@dataclass(frozen=True)
class Flags:
    storage: str = "~/ray_results"
    name: str | None = None
    cpus: float = 1
    gpus: float | None = None
    concurrent: int | None = None
    keep: int = 2
    retries: int = 3
    max_steps: int | None = None
    first_rung: int | None = None
    budget: float | None = None
    trainer: str | None = None
    k: int | None = None
    reward: str | None = None
    threshold: float | None = None
    notices: str | None = None
    grace_seconds: float = 30
    rehearse: bool = False
    dry_run: bool = False


def written_in(file: Entry) -> dict[str, Entry]:
    """By the name as it was spelt, with hyphens or underscores."""
    keys = file.keys()
    if "raytrack" not in keys:
        return {}
    names = [spelt for name in Flags.__annotations__ for spelt in dict.fromkeys([name, name.replace("_", "-")])]
    return keys["raytrack"].keys(names)


def sweep_name(file: Entry, flags: Flags) -> str:
    """The name of the experiment's folder."""
    keys = file.keys()
    name = flags.name or (keys["name"].text() if "name" in keys else Path(file.file).stem)
    if not name.strip(". "):
        raise ValueError(f"{name!r} cannot be the name of the sweep's folder")
    return re.sub(r"[/\\]", "-", name)
