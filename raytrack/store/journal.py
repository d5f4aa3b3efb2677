"""An append-only log of events, stored as numbered records that never change.

A writer's first record lies in the journal's folder, where an older raytrack finds it and refuses. Its further
records lie in a folder of the same number, which one request can delete.
"""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import pyarrow as pa

from raytrack._log import Once
from raytrack.engine.events import Event, Reported, Scored, Started
from raytrack.store import format
from raytrack.store.folder import Folder

RECORD = ".jsonl"
ARCHIVE = ".archive.jsonl.zst"  # All the records up to its number, after compaction.
SUMMARY = ".summary.jsonl"  # Only those of the archive's events that the trial's state needs.
_FILE = re.compile(r"(?:[0-9]{8}/)?([0-9]{8})(\..+)")


class File(NamedTuple):
    number: int
    suffix: str
    name: str
    size: int


@dataclass
class Contents:
    """What a reading of a journal found. ``last`` is the number of its newest file."""

    events: list[Event] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    last: int = 0
    brief: bool = False  # The events begin with a summary.
    rows_added: bool = False  # History has changed since the last compaction.
    compacted: bool = False  # Compaction has nothing to do.


class Journal:
    def __init__(self, folder: Folder, last: int = 0) -> None:
        self.folder = folder
        self.last = last
        self.newest_path = ""  # Of the record that ``append`` last stored.
        self._subfolder: str | None = None  # For further records, once this writer has stored its first.
        self._created = False  # Whether the next record's folder exists.
        self._once = Once()

    def append(self, events: Iterable[Event]) -> None:
        """Store the events as one record. If that raises, the next call takes the same record's place."""
        number = f"{self.last + 1:08d}"
        folder = self.folder
        if self._subfolder is not None:
            folder = folder / self._subfolder
        if not self._created:
            folder.create()
        folder.write(number + RECORD, format.record(map(self._line, events)))
        self.newest_path = f"{folder.path}/{number}{RECORD}"
        self.last += 1
        if self._subfolder is None:
            self._subfolder = number
        else:
            self._created = True

    def seal(self) -> int:
        """Return the last record's number. Later records go elsewhere, so all up to it can be deleted meanwhile."""
        self._subfolder = None
        self._created = False
        return self.last

    def files(self) -> list[File]:
        """List the numbered files, oldest first."""
        files = []
        for name, size in self.folder.sizes().items():
            # pyarrow starts an upload to Azure by making an empty file, which a reader may see and a crash may leave.
            if not size and self.folder.store == "abfs":
                continue
            match = _FILE.fullmatch(name)
            if match:
                files.append(File(int(match[1]), match[2], name, size))
        return sorted(files)

    def read(self, brief: bool = False) -> Contents:
        """Every event so far. ``brief`` may leave out what compaction did not put in the summary."""
        contents = None
        with suppress(FileNotFoundError):
            contents = self._read(brief)
        if contents is None or contents.damage:  # The sweep may have added to it or compacted it meanwhile.
            contents = self._read(brief)
        self.last = contents.last
        return contents

    def scan(self, files: list[File], contents: Contents, brief: bool = False) -> Iterator[tuple[bytes, list[Event]]]:
        """Give each whole record among ``files``, as stored and as events. Fills in the rest of ``contents``."""
        whole = [file for file in files if file.suffix in (RECORD, ARCHIVE, SUMMARY)]
        contents.last = max((file.number for file in whole), default=0)

        bases = [file for file in whole if file.suffix == ARCHIVE or (brief and file.suffix == SUMMARY)]
        base, data, skipped = self._base(bases)
        covered = 0
        if base:
            covered = base.number
            contents.brief = base.suffix == SUMMARY
            yield from self._records(base, data, contents.damage)

        later = [file for file in whole if file.suffix == RECORD and file.number > covered]
        for file, data in zip(later, self.folder.each(lambda file: self.folder.read(file.name), later), strict=True):
            for body, events in self._records(file, data, contents.damage):
                contents.rows_added |= any(isinstance(event, Started | Reported | Scored) for event in events)
                yield body, events

        gap = _first_gap([file.number for file in later], covered + 1, contents.last)
        if gap is not None:  # A torn archive matters only if the records that it was to replace are gone.
            contents.damage += skipped or [f"{gap:08d}{RECORD} is missing from {self.folder.path}"]
        folded = [(file.number, file.suffix) for file in files if file.number <= covered]
        is_tidy = folded == [(covered, ARCHIVE), (covered, SUMMARY)]
        contents.compacted = is_tidy and not skipped and not contents.rows_added

    def _read(self, brief: bool) -> Contents:
        contents = Contents()
        for _, events in self.scan(self.files(), contents, brief):
            contents.events += events
        return contents

    def _base(self, candidates: list[File]) -> tuple[File | None, bytes, list[str]]:
        """The newest summary or archive that is whole, and what is wrong with any newer."""
        skipped: list[str] = []
        for file in reversed(candidates):
            data = self.folder.read(file.name)
            try:
                for _ in format.bodies(opened(data, file.suffix), f"{self.folder.path}/{file.name}"):
                    pass
            except format.DamagedRecord as error:
                skipped.append(str(error))
            else:
                return file, data, skipped
        return None, b"", skipped

    def _records(self, file: File, data: bytes, damage: list[str]) -> Iterator[tuple[bytes, list[Event]]]:
        where = f"{self.folder.path}/{file.name}"
        try:
            for body in format.bodies(opened(data, file.suffix), where):
                yield body, format.decode(body, where)
        except format.DamagedRecord as error:
            damage.append(str(error))

    def _line(self, event: Event) -> bytes:
        line, error = format.encode(event)
        if error is not None:
            self._once.warn("limits", f"In {self.folder.path}, {error}. It is stored as a short repr.")
        return line


def opened(data: bytes | IO[bytes], suffix: str) -> IO[bytes]:
    """Open a journal's file as a stream of records."""
    if isinstance(data, bytes):
        data = io.BytesIO(data)
    if suffix == ARCHIVE:
        return io.BufferedReader(pa.CompressedInputStream(data, "zstd"))
    return data


def _first_gap(numbers: list[int], first: int, last: int) -> int | None:
    """Return the first number that is out of place, or None if ``numbers`` count from ``first`` to ``last``."""
    expected = first
    for number in numbers:
        if number != expected:
            return expected
        expected += 1
    if expected <= last:
        return expected
    return None
