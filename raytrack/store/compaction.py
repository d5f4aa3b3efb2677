"""Fold an ended trial's records into an archive, a summary and Parquet files, a few thousand rows at a time."""

import io
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import IO

import pyarrow as pa

from raytrack.engine.events import Committed, Counted, Event, Reported, SaveBegan, Scored
from raytrack.engine.history import History
from raytrack.engine.rows import without_config
from raytrack.engine.trial import TrialState
from raytrack.store import format, outcomes, table
from raytrack.store.folder import Folder
from raytrack.store.journal import ARCHIVE, RECORD, SUMMARY, Contents, File, Journal, opened
from raytrack.store.location import JOURNAL

_FRAME = 2**20


def compact(trial: Folder, last: int) -> None:
    """Replace the records up to ``last``."""
    journal, contents = Journal(trial / JOURNAL), Contents()
    state, history = TrialState(), History()
    with SpooledTemporaryFile(table.IN_MEMORY) as archive:
        frame = bytearray()
        frames = []
        for body, events in journal.scan([file for file in journal.files() if file.number <= last], contents):
            for event in events:
                state.replay(event)
                history.apply(event)
            frame += body
            if len(frame) >= _FRAME:
                frames.append(_flush(frame, archive))
        frames.append(_flush(frame, archive))

        damaged = bool(contents.damage or state.damage)
        if history and not (damaged and trial.has(table.HISTORY)):
            table.write(trial, state.trial_id, history.rows(_events(archive, frames)))
        if state.counted and not (damaged and trial.has(outcomes.file_name(min(state.counted)))):
            outcomes.Journalled(state.trial_id, history.outcomes(_events(archive, frames))).write(trial)
        if damaged:
            return
        summary = format.record(format.encode(event)[0] for event in _summary(_events(archive, frames), state))
        archive.seek(0)
        journal.folder.write(f"{last:08d}{ARCHIVE}", archive)
        journal.folder.write(f"{last:08d}{SUMMARY}", summary)

    files = journal.files()
    if File(last, ARCHIVE, f"{last:08d}{ARCHIVE}", sum(frames)) not in files:
        raise OSError(f"storage took {journal.folder.path}/{last:08d}{ARCHIVE}, and does not hold it")
    tables = [name for name in trial.files() if name.endswith(".parquet")]
    trial.sync([*tables, f"{JOURNAL}/{last:08d}{ARCHIVE}", f"{JOURNAL}/{last:08d}{SUMMARY}"])
    for run in journal.folder.folders():
        if run.isdigit() and int(run) <= last:
            journal.folder.delete_folder(run)
    for file in files:
        if "/" not in file.name and (file.number < last or (file.number == last and file.suffix.startswith(RECORD))):
            journal.folder.delete_file(file.name)


def _flush(frame: bytearray, archive: IO[bytes]) -> int:
    written = archive.write(pa.compress(format.framed(frame), "zstd", asbytes=True))
    frame.clear()
    return written


def _events(archive: IO[bytes], frames: list[int]) -> Iterator[Event]:
    archive.seek(0)
    for size in frames:
        for body in format.bodies(opened(io.BytesIO(archive.read(size)), ARCHIVE), "the new archive"):
            yield from format.decode(body, "the new archive")


def _summary(events: Iterable[Event], state: TrialState) -> Iterator[Event]:
    """Events that give the same ``state``, without the rows before the last or the checkpoints that are gone."""
    for event in events:
        gone = isinstance(event, SaveBegan | Committed | Scored) and event.name not in state.checkpoints
        if not (gone or isinstance(event, Reported | Counted)):
            yield event
    yield from map(Counted, sorted(state.counted))
    if state.last_row is not None:
        yield Reported(without_config(state.last_row))
