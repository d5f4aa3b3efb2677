"""The flags of ``raytrack sweep``, and those that a sweep file holds under its ``raytrack`` key."""

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from raytrack.command.sweep_file.entries import Entry


@dataclass(frozen=True)
class Flags:
    """The flags of ``raytrack sweep``, with their defaults.

    A new flag needs a field here and a click option of the same name on the command. It can then stand in a sweep file
    too, and a resume remembers it unless it is in ``_FOR_ONE_RUN``. ``tuner.py`` passes flags on to Tune, and
    ``schedule.py`` to the scheduler. A resume may change any flag that ``memory/again.py`` does not refuse.
    """

    storage: str = "~/ray_results"
    name: str | None = None
    cpus: float = 1
    gpus: float | None = None
    nodes: int = 1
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
    stall_seconds: float | None = None
    rehearse: bool = False
    dry_run: bool = False
    accept_changes: bool = False


_FOR_ONE_RUN = ("storage", "name", "rehearse", "dry_run", "accept_changes")
REMEMBERED = tuple(field.name for field in fields(Flags) if field.name not in _FOR_ONE_RUN)
SCORING = ("k", "reward", "threshold")  # These say how rollouts are scored, and only TRL and verl have rollouts.


def remembered(flags: Flags) -> dict[str, Any]:
    """Select the flags that a sweep stores."""
    return {name: value for name, value in asdict(flags).items() if name in REMEMBERED}


def kept(stored: dict[str, Any], this_run: dict[str, Any], forgotten: Collection[str] = ()) -> dict[str, Any]:
    """Select the stored flags that stay in force, because this run leaves them out."""
    dropped = {*this_run, *forgotten}
    trainer_has_no_rollouts = "trainer" in this_run and this_run["trainer"] not in ("trl", "verl")
    if "trainer" in forgotten or trainer_has_no_rollouts:
        dropped.update(SCORING)
    return {name: value for name, value in stored.items() if name in REMEMBERED and name not in dropped}


def spelt(name: str, value: Any = None) -> str:
    """Spell a flag as it is typed."""
    flag = "--" + name.replace("_", "-")
    if value is None:
        return flag
    if isinstance(value, float):
        return f"{flag} {value:g}"
    return f"{flag} {value}"


def written_in(file: Entry) -> dict[str, Entry]:
    """Return the flags under the file's ``raytrack`` key, by their names as spelt, with hyphens or underscores."""
    keys = file.keys()
    if "raytrack" not in keys:
        return {}
    names = [field.name for field in fields(Flags)]
    with_hyphens = [name.replace("_", "-") for name in names if "_" in name]
    return keys["raytrack"].keys(names + with_hyphens)


def sweep_name(file: Entry, flags: Flags) -> str:
    """Name the experiment's folder: after ``--name``, else the file's ``name`` key, else the file itself."""
    keys = file.keys()
    if flags.name:
        name = flags.name
    elif "name" in keys:
        name = keys["name"].text()
    else:
        name = Path(file.file).stem
    if not name.strip(". "):
        raise ValueError(f"{name!r} cannot be the name of the sweep's folder")
    return re.sub(r"[/\\]", "-", name)
