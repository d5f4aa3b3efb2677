"""An append-only log of events, stored as numbered records that never change."""

import re
from dataclasses import dataclass, field

import pyarrow as pa

from raytrack.metrics import codec
from raytrack.store import records
from raytrack.store.folder import PARTIAL, Folder
from raytrack.store.records import DamagedRecord, Event

_RECORD, _ARCHIVE, _SUMMARY = ".jsonl", ".archive.jsonl.zst", ".summary.jsonl"
_FILE = re.compile(r"([0-9]{8})(\..+)")


@dataclass
class Contents:
    events: list[Event] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    added: list[Event] = field(default_factory=list)  # Those that came after the last compaction.
    last: int = 0
    brief: bool = False  # The events begin with a summary.
    compacted: bool = False  # Nothing has been added since ``Journal.compact``.


class Journal:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.last = 0
        self._pending: list[bytes] = []
        self._created = False

    @property
    def pending(self) -> int:
        return len(self._pending)

    def add(self, event: Event) -> None:
        self._pending.append(codec.dumps(event))

    def commit(self) -> None:
        """Store the added events as one record. If that raises, they are still there to commit."""
        if not self._pending:
            return
        if not self._created:
            self.folder.create()
            self._created = True
        self.folder.write(f"{self.last + 1:08d}{_RECORD}", records.pack(self._pending))
        self.last += 1
        self._pending = []

    def read(self, brief: bool = False) -> Contents:
        """Every event so far. ``brief`` may leave out what ``compact`` did not put in the summary."""
        try:
            contents = self._read(brief)
        except FileNotFoundError:  # The sweep compacted this journal between the listing and a read.
            contents = self._read(brief)
        self.last = contents.last
        return contents

    def compact(self, events: list[Event], summary: list[Event]) -> None:
        """Replace all records by an archive of ``events``, with a ``summary`` for readers in a hurry."""
        stream = pa.BufferOutputStream()
        with pa.CompressedOutputStream(stream, "zstd") as compressed:
            compressed.write(records.pack(map(codec.dumps, events)))
        self.folder.write(f"{self.last:08d}{_ARCHIVE}", stream.getvalue().to_pybytes())
        self.folder.write(f"{self.last:08d}{_SUMMARY}", records.pack(map(codec.dumps, summary)))
        for number, suffix in self._files():
            if number < self.last or suffix == _RECORD or suffix.endswith(PARTIAL):
                self.folder.delete_file(f"{number:08d}{suffix}")

    def _files(self) -> list[tuple[int, str]]:
        return [(int(match[1]), match[2]) for name in self.folder.files() if (match := _FILE.fullmatch(name))]

    def _read(self, brief: bool) -> Contents:
        files = [(number, suffix) for number, suffix in self._files() if suffix in (_RECORD, _ARCHIVE, _SUMMARY)]
        contents = Contents(last=max(files)[0] if files else 0)
        covered, skipped = 0, []
        for number, suffix in sorted(files, reverse=True):
            if suffix == _ARCHIVE or (brief and suffix == _SUMMARY):
                try:
                    contents.events, covered = self._events(number, suffix), number
                    contents.brief = suffix == _SUMMARY
                    break
                except DamagedRecord as error:
                    skipped.append(str(error))
        numbers = [number for number, suffix in files if suffix == _RECORD and number > covered]
        for number in numbers:
            try:
                contents.added += self._events(number, _RECORD)
            except DamagedRecord as error:
                contents.damage.append(str(error))
        contents.events += contents.added
        # A torn archive matters only if the records that it was to replace are gone.
        if len(numbers) < contents.last - covered:
            gap = next(n for n, found in enumerate([*numbers, 0], covered + 1) if n != found)
            contents.damage += skipped or [f"{self.folder.path}/{gap:08d}{_RECORD} is missing"]
        contents.compacted = files == [(covered, _ARCHIVE), (covered, _SUMMARY)] and not skipped
        return contents

    def _events(self, number: int, suffix: str) -> list[Event]:
        name = f"{number:08d}{suffix}"
        data, where = self.folder.read(name), f"{self.folder.path}/{name}"
        if suffix == _ARCHIVE:
            try:
                data = pa.CompressedInputStream(pa.BufferReader(data), "zstd").read()
            except OSError as error:
                raise DamagedRecord(f"{where} is damaged ({error})") from None
        return records.unpack(data, where)
