"""A version of what a sweep's trials run: the command, its variables and the files that it names."""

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
    """``command`` has its macros. With ``variables`` and a trial's config, it gives that trial's command."""

    time: float
    folder: str
    command: list[str]
    trainer: str | None
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # The digest of each, by its path from the folder.
    changes: list[str] = field(default_factory=list)  # From the version before.
    accepted: bool = True  # False for an edit that was made while the sweep ran.


def present_version(file: SweepFile, skipped: Collection[str]) -> Version:
    """Look at the inputs as they are now. ``skipped`` has the files and folders that are none."""
    settings: list[tuple[str, str]] = []
    for parameter in file.parameters:
        settings += _texts(parameter.path[-1], parameter.values)
    command = file.command
    files = named_files.digests(command.public_words, settings, skipped)
    return Version(time.time(), os.getcwd(), command.template, file.flags.trainer, command.variables, files)


def changes(before: Version, now: Version) -> list[str]:
    """Name what differs. A file that is new is no change, as whatever names it would then have changed too."""
    folders = [before.folder, now.folder]
    found = []
    if _comparable_command(before, folders) != _comparable_command(now, folders):
        found.append("the command")
    if before.trainer != now.trainer:
        found.append("--trainer")
    for name, value in before.variables.items():
        if _portable(value, folders) != _portable(now.variables.get(name, value), folders):
            found.append(f"${{envvar:{name}}} (from {value} to {now.variables[name]})")

    digests = {_portable(name, folders): digest for name, digest in now.files.items()}
    missing = []
    for name, digest in before.files.items():
        present = digests.get(_portable(name, folders))
        if present is None and not os.path.exists(name):
            missing.append(f"{name} (now missing)")
        elif present not in (None, digest):
            found.append(name)
    return found + missing


def without(version: Version, names: Collection[str]) -> Version:
    """Leave these files out of a version."""
    return replace(version, files={name: digest for name, digest in version.files.items() if name not in names})


def written_by_trials(before: Version, now: Version, began: float, ended: float) -> set[str]:
    """Find the files that the command names and that were written while trials ran, unless people edit such files."""
    written = set()
    for name, digest in now.files.items():
        is_new = name not in before.files
        if digest == before.files.get(name) or (named_files.is_source(name) and not is_new):
            continue
        if began <= os.path.getmtime(name) <= ended:
            written.add(name)
    return written


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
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
    if "/bin/" in word and (named_files.is_installed(Path(word)) or re.search(r"(env[\w.-]*|envs/[^/]+)/bin/", word)):
        return os.path.basename(word)
    for folder in sorted(filter(None, folders), key=len, reverse=True):
        if folder != "/":
            word = word.replace(f"{folder}/", "")
            word = re.sub(rf"{re.escape(folder)}$", ".", word)
    return word.removeprefix("./")
