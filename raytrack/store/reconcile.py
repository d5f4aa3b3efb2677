"""Give the engine a trial that a restore has found in storage.

An unfinished save is one that the journal saw begin, or the folder at the very next index. After damage, failed writes
or a run without raytrack, unknown folders are adopted and kept instead.
"""

from collections.abc import Mapping
from dataclasses import replace

from raytrack._log import logger
from raytrack.engine.events import Committed, Named
from raytrack.engine.history import rows_of
from raytrack.engine.pins import protect_if_damaged
from raytrack.engine.rows import Row, index_of
from raytrack.engine.trial import TrialState
from raytrack.policy.retention import Retention
from raytrack.store import plain_ray
from raytrack.store.folder import Folder
from raytrack.store.writer import Writer

_LONGEST_GAP = 16  # Each save that fails leaves a name unused. A folder further ahead is someone else's.


def reconcile(
    writer: Writer,
    key: str,
    identity: Named,
    retention: Retention,
    in_snapshot: Mapping[str, Row] | None = None,
    ran_without_us: bool = False,
) -> list[Row]:
    """Read the trial in the folder ``key`` into the writer's engine, and return its rows.

    Folders that the journal does not name are adopted whenever it may not have seen everything. ``in_snapshot`` has the
    metrics of the checkpoints that Ray's snapshot names.
    """
    engine = writer.engine
    folder = writer.experiment / key
    in_snapshot = in_snapshot or {}
    contents = writer.journal(key).read()
    events = contents.events
    state = TrialState(events)
    present = plain_ray.checkpoint_folders(folder, state.checkpoints)
    state.damage[:0] = contents.damage
    for problem in contents.damage or state.damage[:1]:
        logger.warning(f"{problem}. It is skipped, and the checkpoints that {folder.path} has now all stay.")
    engine.add(key, state, retention, identity, contents.compacted)

    newest_is_gone = state.latest is not None and state.latest.name not in present
    journal_is_stale = ran_without_us or bool(state.damage) or newest_is_gone
    adopted = []
    if journal_is_stale or _writes_failed(state, present, in_snapshot) or not events:
        adopted = plain_ray.events_for(folder, state, plain_ray.read_results(folder), in_snapshot, ran_without_us)
    engine.forget_missing(key, present)
    replaced = {event.name for event in adopted if isinstance(event, Committed)}
    _check_files(writer, key, state, retention, replaced)

    for event in adopted:
        if isinstance(event, Committed):
            event = _with_files(event, folder, state, journal_is_stale)
        engine.record(key, event)
        events.append(event)
    protect_if_damaged(state)
    if retention.limit and state.checkpoints:
        folder.sync(state.checkpoints)  # The last driver may have died before it did. No trial is running yet.
    ended_cleanly = contents.compacted and state.state == "finished"
    if not ended_cleanly or state.next_name in present:
        engine.attempt_ended(key)
    return rows_of(events)


def _writes_failed(state: TrialState, present: list[str], in_snapshot: Mapping[str, Row]) -> bool:
    """Tell whether the trial went on saving while its journal could not be written.

    A crash leaves one unrecorded folder, the next. A later one, or one that Ray knows, takes more than a crash.
    """
    if any(1 < index_of(name) - state.last_index <= _LONGEST_GAP for name in present):
        return True
    return state.next_name in present and state.next_name in in_snapshot


def _check_files(writer: Writer, key: str, state: TrialState, retention: Retention, replaced: set[str]) -> None:
    """Have the engine compare checkpoints with their manifests, but for those that adopted ones have ``replaced``."""
    folder = writer.experiment / key
    names = []
    if retention.limit:  # A damaged checkpoint must not take a whole one's place. With no limit there are no places.
        names = [name for name, checkpoint in state.checkpoints.items() if checkpoint.usable and name not in replaced]
    listings = folder.each(lambda name: (folder / name).sizes(), names)
    for name, files in zip(names, listings, strict=True):
        writer.engine.compare(key, name, files)

    # The one to resume from is always checked. If it is damaged, an earlier one becomes the latest.
    settled = {*names, *replaced}
    while state.latest and state.latest.name not in settled:
        name = state.latest.name
        settled.add(name)
        writer.engine.compare(key, name, (folder / name).sizes())


def _with_files(adopted: Committed, folder: Folder, state: TrialState, journal_is_stale: bool) -> Committed:
    """Give an adopted checkpoint its manifest, and settle whether the trial may resume from it."""
    files = (folder / adopted.name).sizes()
    resumable = adopted.resumable and bool(files)
    step_is_guessed = adopted.protected is not None
    if step_is_guessed and not journal_is_stale:
        resumable = False  # The journal has a true point to resume from, and a guess would leave a gap in history.
    adopted = state.with_doubts(replace(adopted, files=files, resumable=resumable))
    if not adopted.resumable and not journal_is_stale:
        logger.warning(
            f"{(folder / adopted.name).path} was saved while the journal could not be written. It is kept, but "
            "not resumed from."
        )
    return adopted
