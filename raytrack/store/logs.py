"""A trial's log in storage: what its processes printed. ``raytrack logs`` reads it.

Each process that prints has a file of its own for each attempt, ``output_<time>[.<source>].log``. On a disk that grows.
A bucket's files cannot, so there it is replaced as it grows, and a long one goes on in ``<name>.<part>``.
"""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from raytrack import _masking
from raytrack._log import Once
from raytrack.store.folder import Folder

UPLOAD_SECONDS = 5.0
BLOCK_BYTES = 1 << 20
_PART_BYTES = 2 << 20
_TIME = "%Y-%m-%d_%H-%M-%S.%f"
_NAME = re.compile(r"(output_(\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\.\d{6})(?:\.([\w-]+))?\.log)(?:\.(\d+))?")
_LONGEST_SECRET = 4096


def now() -> str:
    """Write the present time as a log's name has it."""
    return datetime.now(timezone.utc).strftime(_TIME)


def write(folder: Folder, source: str, text: str) -> None:
    """Store a finished text as a file of a trial's log."""
    text = _masking.without(_masking.secrets_among(os.environ), text)
    folder.create()
    folder.write(_name_of(now(), source), text.encode(errors="backslashreplace"))


def whole_lines(data: bytes) -> int:
    """Count the bytes that can be masked now. A secret may have been cut in two at the end of ``data``."""
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    if len(data) - end < BLOCK_BYTES:
        return end
    return data.rfind(b" ", -_LONGEST_SECRET) + 1 or len(data)


@dataclass
class Source:
    """A local file that a process prints to, and how much of it has been copied."""

    path: Path
    copied: int = 0


class LogCopier:
    """Copies what is added to local files into a trial's log, without the secrets of this process's environment.

    ``mask`` takes out anything else that is not to be stored.
    """

    def __init__(
        self,
        folder: Folder,
        sources: Sequence[Source],
        mask: Callable[[str], str] | None = None,
        source_name: str = "",
        began: str | None = None,
    ) -> None:
        self.began = began or now()
        self.name = _name_of(self.began, source_name)
        self._folder = folder
        self._sources = sources
        self._mask = mask
        self._secrets = _masking.secrets_among(os.environ)
        self._part = 0
        self._in_part = b""  # What a bucket has of the present part.
        self._exists = False
        self._due = time.monotonic()
        self._once = Once()

    def masked(self, text: str) -> str:
        if self._mask is not None:
            text = self._mask(text)
        return _masking.without(self._secrets, text)

    def copy_if_due(self) -> None:
        began = time.monotonic()
        if began < self._due:
            return
        self.copy(to_the_end=False)
        if not self._folder.is_local:
            self._due = time.monotonic() + max(UPLOAD_SECONDS, 10 * (time.monotonic() - began))

    def copy(self, to_the_end: bool = True) -> None:
        """Copy what is new, with or without a last line that has no end yet. What storage refuses is tried again."""
        try:
            for source in self._sources:
                self._copy_from(source, to_the_end)
            if not self._exists:
                self._append(b"")
        except OSError as error:
            self._due = time.monotonic() + UPLOAD_SECONDS
            self._once.warn("storage", f"The trial's log could not be stored in {self._folder.path}: {error}")

    def _copy_from(self, source: Source, to_the_end: bool) -> None:
        size = source.path.stat().st_size
        if size < source.copied:  # It was emptied, as by `> /dev/stderr` in a shell.
            source.copied = 0
        while source.copied < size:
            with source.path.open("rb") as file:
                file.seek(source.copied)
                data = file.read(min(size - source.copied, _PART_BYTES))
            if not (to_the_end and source.copied + len(data) == size):
                data = data[: whole_lines(data)]
            if not data:
                return
            self._append(self.masked(data.decode(errors="surrogateescape")).encode(errors="surrogateescape"))
            source.copied += len(data)

    def _append(self, data: bytes) -> None:
        if not self._exists:
            self._folder.create()
        if self._folder.is_local:
            with Path(self._folder.path, self.name).open("ab") as file:
                file.write(data)
        else:
            self._folder.write(_name_of_part(self.name, self._part), self._in_part + data)
            self._in_part += data
            if len(self._in_part) >= _PART_BYTES // 2:
                self._part += 1
                self._in_part = b""
        self._exists = True


@dataclass
class StoredLog:
    """The output of one process during one attempt. ``source`` is empty for the trial's own process or program."""

    name: str
    began: float
    source: str
    sizes: dict[int, int] = field(default_factory=dict)  # By part.


def listed(folder: Folder) -> list[StoredLog]:
    """List the files of a trial's log, oldest first."""
    logs: dict[str, StoredLog] = {}
    for file_name, entry in folder.entries().items():
        match = _NAME.fullmatch(file_name)
        if match is None or not entry.is_file:
            continue
        name, began, source, part = match.groups()
        if name not in logs:
            moment = datetime.strptime(began, _TIME).replace(tzinfo=timezone.utc)
            logs[name] = StoredLog(name, moment.timestamp(), source or "")
        logs[name].sizes[int(part or 0)] = entry.size
    return sorted(logs.values(), key=lambda log: (log.began, len(log.source), log.source))


@dataclass
class Place:
    """How far a log has been read."""

    part: int = 0
    offset: int = 0


def blocks(folder: Folder, log: StoredLog, place: Place) -> Iterator[bytes]:
    """Read a log from ``place`` to where it ended when it was listed, and move ``place`` along."""
    for part, size in sorted(log.sizes.items()):
        if part < place.part:
            continue
        if part > place.part:
            place.part = part
            place.offset = 0
        if size <= place.offset:
            continue
        with folder.filesystem.open_input_file(f"{folder.path}/{_name_of_part(log.name, part)}") as file:
            file.seek(min(place.offset, file.size()))  # On Azure a file is empty while it is replaced.
            while place.offset < size and (data := file.read(min(BLOCK_BYTES, size - place.offset))):
                place.offset += len(data)
                yield data
        if place.offset < size:
            return


def _name_of(began: str, source: str) -> str:
    if source:
        return f"output_{began}.{source}.log"
    return f"output_{began}.log"


def _name_of_part(name: str, part: int) -> str:
    if part:
        return f"{name}.{part:04d}"
    return name
