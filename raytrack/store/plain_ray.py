"""What stock Ray left in a trial's folder, as journal events. Nothing is unpickled."""

import json
import time
from collections.abc import Iterable, Mapping

from raytrack._log import logger
from raytrack.engine import manifests
from raytrack.engine.events import Committed, Event, Reported, Started
from raytrack.engine.rows import CHECKPOINT_NAME, Row, index_of, step_of, without_config
from raytrack.engine.trial import TrialState
from raytrack.metrics.lookup import as_score
from raytrack.store.folder import Folder

RESULTS = "result.json"
UNKNOWN = "adopted, and its score is unknown"


def checkpoint_folders(folder: Folder, expected: Iterable[str] = ()) -> list[str]:
    """List a trial's checkpoints, oldest first. One that is ``expected`` is asked for by name if it is not listed."""
    listed = set(filter(CHECKPOINT_NAME.fullmatch, folder.folders()))
    unlisted = {name for name in expected if name not in listed and folder.has(name)}
    return sorted(listed | unlisted, key=index_of)


def read_results(folder: Folder) -> list[Row]:
    if not folder.has(RESULTS):
        return []
    rows = []
    for number, line in enumerate(folder.read(RESULTS).splitlines(), 1):
        if line.strip():
            try:
                rows.append({**json.loads(line)})
            except (ValueError, TypeError, RecursionError):
                logger.warning(f"Line {number} of {folder.path}/{RESULTS} is not a whole result, and is skipped.")
    return rows


def events_for(
    folder: Folder, state: TrialState, rows: list[Row], in_snapshot: Mapping[str, Row], ran_since: bool = False
) -> list[Event]:
    """Events for the ``rows`` and checkpoint folders that ``state`` does not have.

    ``in_snapshot`` has the metrics of each checkpoint that Ray's snapshot names, where that can be read.
    If plain Ray ``ran_since`` the journal was written, it may have used a folder's name again.
    """
    known = {row["checkpoint_dir_name"]: row for row in rows if isinstance(row.get("checkpoint_dir_name"), str)}
    known = {name: row for name, row in {**known, **in_snapshot}.items() if CHECKPOINT_NAME.fullmatch(name)}
    present = checkpoint_folders(folder)

    def is_new(name: str) -> bool:
        saved = state.checkpoints.get(name)
        if saved is None:
            return ran_since or name not in state.discarded
        return ran_since and name in known and _origin(known[name]) != _origin(saved.metrics)

    events = _row_events(state, rows)
    steps = {index_of(name): saved.step for name, saved in state.checkpoints.items()}
    steps |= {index_of(name): step_of(row) for name, row in known.items()}
    saved_at = max((saved.time for saved in state.checkpoints.values()), default=0.0)
    for name in filter(is_new, present):
        metrics = known.get(name, {"training_iteration": _likely_step(index_of(name), steps)})
        saved_at = max(time_of(metrics), saved_at + 1e-6)
        if name in known:
            protected = None
            resumable = True
        else:
            protected = UNKNOWN
            resumable = _looks_whole(folder, name, present, bool(steps))
        events.append(Committed(name, without_config(metrics), saved_at, None, protected, resumable))
    return events


def _row_events(state: TrialState, rows: list[Row]) -> list[Event]:
    """Make events of the rows after the journal's last. A step that goes back, or a new config, starts an attempt."""
    journalled = None
    if state.last_row:
        journalled = step_of(state.last_row)
    events: list[Event] = []
    config = state.config
    previous = journalled
    for row in rows:
        step = step_of(row)
        if journalled is not None and step <= journalled:
            continue
        if previous is None or step <= previous or row.get("config", config) != config:
            if isinstance(row.get("config"), dict):
                config = row["config"]
            events.append(Started(step - 1, config, time_of(row)))
        events.append(Reported(without_config(row)))
        previous = step
    return events


def _origin(row: Row) -> list[object]:
    return [row.get(key) for key in ("training_iteration", "timestamp", "pid")]


def time_of(row: Row) -> float:
    return as_score(row.get("timestamp")) or time.time()


def _likely_step(index: int, steps: dict[int, int]) -> int:
    """Extend the pace at which the nearest known checkpoints were saved."""
    before = [(-1, 0), *sorted(pair for pair in steps.items() if pair[0] < index)]
    after = sorted(pair for pair in steps.items() if pair[0] > index)
    pairs = before[-2:]
    if after:
        pairs = [before[-1], after[0]]
    if len(pairs) < 2:
        return index + 1
    (first, first_step), (second, second_step) = pairs
    pace = max(1, (second_step - first_step) / (second - first))
    return round(second_step + (index - second) * pace)


def _looks_whole(folder: Folder, name: str, present: list[str], others_were_saved: bool) -> bool:
    """Guess whether a checkpoint with no record was saved in full.

    Only the newest folder can have been cut short, and Ray deletes none until a newer one is whole.
    """
    files = (folder / name).sizes()
    if not files or name != present[-1]:
        return bool(files)
    if len(present) == 1:
        return others_were_saved or index_of(name) > 0
    return manifests.about_as_large(files, (folder / present[-2]).sizes())
