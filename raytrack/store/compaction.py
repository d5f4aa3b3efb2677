"""Fold an ended trial's records into an archive, a summary and Parquet files, a few thousand rows at a time.

``Writer`` runs ``compact`` on a thread.
"""

import io
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import IO

import pyarrow as pa

from raytrack.engine.events import Committed, Counted, Diagnosed, Event, Reported, SaveBegan, Scored
from raytrack.engine.history import History
from raytrack.engine.rows import without_config
from raytrack.engine.trial import TrialState
from raytrack.store import format, outcomes, table
from raytrack.store.folder import Folder
from raytrack.store.journal import ARCHIVE, RECORD, SUMMARY, Contents, File, Journal, opened
from raytrack.store.location import JOURNAL

_FRAME = 2**20  # An archive is compressed in frames of about so many bytes.


def compact(trial: Folder, last: int) -> None:
    """Replace the records up to ``last``. A damaged journal stays as it is, and only gets the tables that it lacks."""
    journal = Journal(trial / JOURNAL)
    contents = Contents()
    state = TrialState()
    history = History()
    archive_name = f"{last:08d}{ARCHIVE}"
    summary_name = f"{last:08d}{SUMMARY}"
    with SpooledTemporaryFile(table.IN_MEMORY) as archive:
        frame = bytearray()
        frame_sizes = []
        files = [file for file in journal.files() if file.number <= last]
        for body, events in journal.scan(files, contents):
            for event in events:
                state.replay(event)
                history.apply(event)
            frame += body
            if len(frame) >= _FRAME:
                frame_sizes.append(_flush(frame, archive))
        frame_sizes.append(_flush(frame, archive))

        damaged = bool(contents.damage or state.damage)
        if history and not (damaged and trial.has(table.HISTORY)):
            table.write(trial, state.trial_id, history.rows(_events(archive, frame_sizes)))
        if state.counted and not (damaged and trial.has(outcomes.file_name(min(state.counted)))):
            outcomes.Journalled(state.trial_id, history.outcomes(_events(archive, frame_sizes))).write(trial)
        if damaged:
            return
        summary_events = _summary(_events(archive, frame_sizes), state)
        summary = format.record(format.encode(event)[0] for event in summary_events)
        archive.seek(0)
        journal.folder.write(archive_name, archive)
        journal.folder.write(summary_name, summary)

    files = journal.files()
    if File(last, ARCHIVE, archive_name, sum(frame_sizes)) not in files:
        raise OSError(f"storage took {journal.folder.path}/{archive_name}, and does not hold it")
    tables = [name for name in trial.files() if name.endswith(".parquet")]
    trial.sync([*tables, f"{JOURNAL}/{archive_name}", f"{JOURNAL}/{summary_name}"])
    _delete_replaced(journal.folder, files, last)


def _delete_replaced(journal: Folder, files: list[File], last: int) -> None:
    """Delete the records up to ``last``, and the older archives and summaries."""
    for name in journal.folders():
        if name.isdigit() and int(name) <= last:
            journal.delete_folder(name)
    for file in files:
        if "/" in file.name:
            continue
        if file.number < last or (file.number == last and file.suffix.startswith(RECORD)):
            journal.delete_file(file.name)


def _flush(frame: bytearray, archive: IO[bytes]) -> int:
    """Move a frame into the archive, and return its compressed size."""
    written = archive.write(pa.compress(format.framed(frame), "zstd", asbytes=True))
    frame.clear()
    return written


def _events(archive: IO[bytes], frame_sizes: list[int]) -> Iterator[Event]:
    """Read the new archive back, one frame at a time."""
    archive.seek(0)
    for size in frame_sizes:
        for body in format.bodies(opened(io.BytesIO(archive.read(size)), ARCHIVE), "the new archive"):
            yield from format.decode(body, "the new archive")


def _summary(events: Iterable[Event], state: TrialState) -> Iterator[Event]:
    """Give events that add up to the same ``state``, without earlier rows or the checkpoints that are gone."""
    for event in events:
        gone = isinstance(event, SaveBegan | Committed | Scored | Diagnosed) and event.name not in state.checkpoints
        if not (gone or isinstance(event, Reported | Counted)):
            yield event
    yield from map(Counted, sorted(state.counted))
    if state.last_row is not None:
        yield Reported(without_config(state.last_row))
