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
    """Returns the trial's rows. ``in_snapshot`` has the metrics of the checkpoints that Ray's snapshot names.

    Folders that the journal does not name are adopted whenever it may not have seen everything.
    """
    engine, folder, in_snapshot = writer.engine, writer.experiment / key, in_snapshot or {}
    contents = writer.journal(key).read()
    events, state = contents.events, TrialState(contents.events)
    present = plain_ray.checkpoint_folders(folder, state.checkpoints)
    state.damage[:0] = contents.damage
    for problem in contents.damage or state.damage[:1]:
        logger.warning(f"{problem}. It is skipped, and the checkpoints that {folder.path} has now all stay.")
    engine.add(key, state, retention, identity, contents.compacted)

    newest_is_gone = state.latest is not None and state.latest.name not in present
    # A crash leaves one unrecorded folder, the next. A later one, or one that Ray knows, means that writes failed.
    later = any(1 < index_of(name) - state.last_index <= _LONGEST_GAP for name in present)
    fell_behind = later or (state.next_name in present and state.next_name in in_snapshot)
    adopted = []
    unseen = ran_without_us or bool(state.damage) or newest_is_gone
    if unseen or fell_behind or not events:
        adopted = plain_ray.events_for(folder, state, plain_ray.read_results(folder), in_snapshot, ran_without_us)
    engine.forget_missing(key, present)

    # A damaged checkpoint must not take a whole one's place. With no limit there are no places to take.
    replaced = {event.name for event in adopted if isinstance(event, Committed)}
    names = [name for name, one in state.checkpoints.items() if retention.limit and one.usable and name not in replaced]
    for name, found in zip(names, folder.each(lambda name: (folder / name).sizes(), names), strict=True):
        engine.compare(key, name, found)
    while state.latest and state.latest.name not in {*names, *replaced}:
        names.append(state.latest.name)
        engine.compare(key, names[-1], (folder / names[-1]).sizes())

    for event in adopted:
        if isinstance(event, Committed):
            files = (folder / event.name).sizes()
            # Where the journal has a true point to resume from, a guessed step would only leave a gap in history.
            resumable = event.resumable and bool(files) and (unseen or event.protected is None)
            event = state.with_doubts(replace(event, files=files, resumable=resumable))
            if not (event.resumable or unseen):
                logger.warning(
                    f"{(folder / event.name).path} was saved while the journal could not be written. It is kept, but "
                    "not resumed from."
                )
        engine.record(key, event)
        events.append(event)
    protect_if_damaged(state)
    if retention.limit and state.checkpoints:
        folder.sync(state.checkpoints)  # The last driver may have died before it did. No trial is running yet.
    if not (contents.compacted and state.state == "finished") or state.next_name in present:
        engine.attempt_ended(key)
    return rows_of(events)
