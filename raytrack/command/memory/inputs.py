"""Take and compare versions of what a sweep's trials run: the command, its variables and the files that it names.

``claim.py`` takes a version before and after each run, and ``again.py`` compares it with the stored one.
"""

import os
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raytrack.command.memory import named_files
from raytrack.command.sweep_file.reading import SweepFile


@dataclass(frozen=True)
class Version:
    """The inputs at one time. ``command`` has its macros, which ``variables`` and a trial's config fill in."""

    time: float
    folder: str
    command: list[str]
    trainer: str | None
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # The digest of each, by its path from the folder.
    changes: list[str] = field(default_factory=list)  # From the version before.
    accepted: bool = True  # False for an edit that was made while the sweep ran.


def present_version(file: SweepFile, skipped: Collection[str]) -> Version:
    """Look at the inputs as they are now. ``skipped`` has the files and folders that are not inputs."""
    settings: list[tuple[str, str]] = []
    for parameter in file.parameters:
        settings += _texts(parameter.path[-1], parameter.values)
    command = file.command
    files = named_files.digests(command.public_words, settings, skipped)
    return Version(time.time(), os.getcwd(), command.template, file.flags.trainer, command.variables, files)


def changes(before: Version, now: Version) -> list[str]:
    """Name what differs. A file that is new is no change, as whatever names it would then have changed too."""
    folders = [before.folder, now.folder]
    changed = []
    if _comparable_command(before, folders) != _comparable_command(now, folders):
        changed.append("the command")
    if before.trainer != now.trainer:
        changed.append("--trainer")
    for name, value in before.variables.items():
        if _portable(value, folders) != _portable(now.variables.get(name, value), folders):
            changed.append(f"${{envvar:{name}}} (from {value} to {now.variables[name]})")
    return changed + _file_changes(before, now, folders)


def _file_changes(before: Version, now: Version, folders: list[str]) -> list[str]:
    """Name the files that were edited, and then those that are gone."""
    digests_now = {_portable(name, folders): digest for name, digest in now.files.items()}
    edited = []
    missing = []
    for name, digest_before in before.files.items():
        digest_now = digests_now.get(_portable(name, folders))
        if digest_now is None:
            if not os.path.exists(name):
                missing.append(f"{name} (now missing)")
        elif digest_now != digest_before:
            edited.append(name)
    return edited + missing


def without(version: Version, names: Collection[str]) -> Version:
    """Leave these files out of a version."""
    return replace(version, files={name: digest for name, digest in version.files.items() if name not in names})


def written_by_trials(before: Version, now: Version, began: float, ended: float) -> set[str]:
    """Find the files that the command names and that were written while trials ran, unless people edit such files."""
    written = set()
    for name, digest in now.files.items():
        if digest == before.files.get(name):
            continue
        if name in before.files and named_files.is_source(name):
            continue
        if began <= os.path.getmtime(name) <= ended:
            written.add(name)
    return written


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Give each text within a value, with the name of the nearest key above it."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(str(key), item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(name, item)


def _comparable_command(version: Version, folders: list[str]) -> list[str]:
    return [_portable(word, folders) for word in version.command]


def _portable(word: str, folders: list[str]) -> str:
    """Spell a word so that it is the same in another folder, and with another Python environment."""
    if re.fullmatch(r"\S*/bin/python[\d.]*", word):
        return "python"
    if _is_installed_command(word):
        return os.path.basename(word)
    for folder in sorted(filter(None, folders), key=len, reverse=True):
        if folder != "/":
            word = word.replace(f"{folder}/", "")
            word = re.sub(rf"{re.escape(folder)}$", ".", word)
    return word.removeprefix("./")


def _is_installed_command(word: str) -> bool:
    """Tell whether a word is the path of an installed command. Its environment may no longer exist."""
    if "/bin/" not in word:
        return False
    return named_files.is_installed(Path(word)) or bool(re.search(r"(env[\w.-]*|envs/[^/]+)/bin/", word))
