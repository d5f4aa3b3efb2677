"""Find the model that a trial began with: to merge an adapter into, or for a config or a tokenizer that is missing."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from raytrack.export.layouts import CONFIG

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py"]
GIVE_BASE = "Give --base with its folder, or with NAME@REVISION on the Hub."


@dataclass(frozen=True)
class Base:
    """A model's folder, or its name on the Hub."""

    name: str
    revision: str | None = None
    is_folder: bool = False

    def __str__(self) -> str:
        if self.revision:
            return f"{self.name}@{self.revision}"
        return self.name

    @property
    def is_on_hub(self) -> bool:
        return not self.is_folder and bool(_HUB_NAME.fullmatch(self.name))

    def small_files(self) -> Path:
        """Return a folder with its config and its tokenizer. It is an ``OSError`` if there is none."""
        if self.is_folder and os.path.isfile(os.path.join(self.name, CONFIG)):
            return Path(self.name)
        if not self.is_on_hub:
            raise FileNotFoundError(f"{self.name} has no {CONFIG}")
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=_SMALL_FILES))


def given(text: str) -> Base:
    """Read the value of ``--base``."""
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        return Base(os.path.abspath(path), is_folder=True)
    name, _, revision = text.partition("@")
    base = Base(name, revision or None)
    if not base.is_on_hub:
        raise ValueError(f"--base {text} is neither a folder nor a name on the Hub")
    return base


def candidates(name: str, folder: str | None, revisions: list[str], projects: Iterable[str]) -> list[Base]:
    """List what the base that a script called ``name`` may be, the likeliest first.

    ``folder`` and ``revisions`` are what the save recorded, if anything. ``projects`` are the folders that a relative
    name may start from.
    """
    if not name:
        return []
    if revisions:
        return [Base(name, revision) for revision in revisions]
    paths = [os.path.abspath(os.path.join(project, os.path.expanduser(name))) for project in projects]
    if folder:
        paths.insert(0, folder)
    existing = [Base(path, is_folder=True) for path in dict.fromkeys(paths) if os.path.isdir(path)]
    if existing:
        return existing
    if folder or not _HUB_NAME.fullmatch(name):
        return [Base(folder or name, is_folder=True)]
    return [Base(name)]


def reachable(bases: Iterable[Base]) -> Iterator[tuple[Base, Path]]:
    """Give each base whose small files can be had, with their folder."""
    for base in bases:
        try:
            folder = base.small_files()
        except OSError:
            continue
        yield base, folder
