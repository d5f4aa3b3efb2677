"""Read a trial that has no journal: one of plain Tune, of any version, or a plain Ray Train run.

``StoredTrial`` gets from here the events that its journal would have had.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from raytrack._log import logger
from raytrack.engine.events import Committed, Event, Named, Reported, Started, StateChanged
from raytrack.engine.rows import Row, index_of, step_of
from raytrack.engine.trial import TrialState
from raytrack.results.listed import Listed, snapshot_files
from raytrack.store import plain_ray
from raytrack.store.folder import Folder
from raytrack.store.probe import is_older

TRAIN_RUN = "checkpoint_manager_snapshot.json"
_CONFIG = "params.json"
_ERROR = "error.txt"
_BEFORE_2_7 = {"timesteps_since_restore", "warmup_time", "experiment_id"}  # Keys of that era's results.
# Ray rewrites its snapshot every 10 s or so while it runs, and copies it to remote storage up to 300 s apart.
_STALE_SECONDS = 60.0
_STALE_SECONDS_REMOTELY = 600.0


@dataclass
class _TrainReport:
    index: int  # Its place among all the run's reports, from 0.
    checkpoint_name: str
    metrics: Row


def events_of(folder: Folder, listed_as: Callable[[str], Listed | None]) -> list[Event]:
    """Make a trial's events from Ray's own files. There are none if the folder is not a trial's."""
    files = folder.files()
    if TRAIN_RUN in files:
        return _train_run(folder)
    rows = plain_ray.read_results(folder)
    listed = listed_as(folder.name)
    saved = _saved_rows(folder, rows, listed)
    events = plain_ray.events_for(folder, TrialState(), rows, saved)
    if rows and not saved and not _names_checkpoints(rows):
        events = _evenly_spaced(events, step_of(rows[-1]))
    if not (events or listed or _CONFIG in files or _ERROR in files):
        return []
    if not rows:
        events.insert(0, Started(0, _config_of(folder, listed), 0.0))
        if listed:
            events.insert(0, Named(listed.trial_id, folder.name))

    if listed:
        state = listed.state
    elif _ERROR in files and not rows:
        state = "failed"
    else:
        state = "unknown"
    return [*events, StateChanged(state, 0.0)]


def _names_checkpoints(rows: list[Row]) -> bool:
    return any("checkpoint_dir_name" in row for row in rows)


def _config_of(folder: Folder, listed: Listed | None) -> Row:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return {**json.loads(folder.read(_CONFIG))}
    if listed:
        return listed.config
    return {}


def is_stale(experiment: Folder) -> bool:
    """Whether plain Ray has stopped rewriting its snapshot."""
    entries = experiment.entries()
    written = max((entries[name].mtime_ns or 0 for name in snapshot_files(experiment) if name in entries), default=0)
    limit = _STALE_SECONDS_REMOTELY
    if experiment.is_local:
        limit = _STALE_SECONDS
    return bool(written) and is_older(experiment, written / 1e9, limit)


def _saved_rows(folder: Folder, rows: list[Row], listed: Listed | None) -> dict[str, Row]:
    """Find the result of each checkpoint that no result names, where its step can be told."""
    names = plain_ray.checkpoint_folders(folder)
    if not names or _names_checkpoints(rows):
        return {}
    by_step = {step_of(row): row for row in rows}
    steps = {}
    if _is_before_2_7(folder, names, rows, listed):
        steps = _steps_by_name(names, by_step)
    elif listed:
        steps = _steps_by_snapshot(names, listed, max(by_step, default=0))
    return {name: by_step.get(step, {"training_iteration": step}) for name, step in steps.items()}


def _steps_by_name(names: list[str], by_step: dict[int, Row]) -> dict[str, int]:
    """Read the steps from the names that Ray gave before 2.7.

    A class's folder had its step. A function's had the number that it chose, by default counting from 0.
    """
    indexes = [index_of(name) for name in names]
    saving_steps = {step for step, row in by_step.items() if row.get("should_checkpoint")}
    if 0 in indexes or {index + 1 for index in indexes} <= saving_steps:
        return {name: index_of(name) + 1 for name in names}
    return {name: index_of(name) for name in names}


def _steps_by_snapshot(names: list[str], listed: Listed, last_step: int) -> dict[str, int]:
    """Take the steps from Ray's snapshot. Where that is behind, the frequency of saves gives the rest."""
    steps, frequency = listed.checkpoints()
    if not frequency:
        return steps
    for name, step in steps.items():
        if step != min(last_step, frequency * (index_of(name) + 1)):
            return steps  # Pauses have saved as well.
    # The newest folder may have been cut short.
    return {name: frequency * (index_of(name) + 1) for name in names[:-1]} | steps


def _evenly_spaced(events: list[Event], last_step: int) -> list[Event]:
    """Guess the steps of a class's saves, of which there is no record, if their count divides its steps."""
    count = max((index_of(event.name) + 1 for event in events if isinstance(event, Committed)), default=0)
    if not count or not last_step or last_step % count:
        return events
    spaced = []
    for event in events:
        if isinstance(event, Committed):
            step = (index_of(event.name) + 1) * last_step // count
            event = replace(event, metrics={"training_iteration": step})
        spaced.append(event)
    return spaced


def _is_before_2_7(folder: Folder, names: list[str], rows: list[Row], listed: Listed | None) -> bool:
    if listed is not None:
        return listed.before_2_7
    unpadded = any(len(name) < len("checkpoint_000000") for name in names)
    return unpadded or any(_BEFORE_2_7 & row.keys() for row in rows[:1]) or (folder / names[0]).has(".is_checkpoint")


def _train_run(folder: Folder) -> list[Event]:
    """Make the events of a Ray Train run, which stores only the reports that have a checkpoint."""
    try:
        reports = _train_reports(json.loads(folder.read(TRAIN_RUN)))
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{folder.path}/{TRAIN_RUN} is damaged, so this Train run cannot be read: {error!r}") from None
    events: list[Event] = [Named(folder.name, folder.name), Started(0, {}, 0.0)]
    for report in sorted(reports, key=lambda report: (report.index, report.checkpoint_name)):
        name = report.checkpoint_name
        metrics = report.metrics | {"training_iteration": report.index + 1}
        events.append(Reported(metrics))
        if ".." in name.split("/") or name.startswith("/"):
            logger.warning(f"The checkpoint {name} is outside {folder.path}, and is left out.")
        else:
            events.append(Committed(name, metrics, float(report.index)))
    return [*events, StateChanged("unknown", 0.0)]


def _train_reports(snapshot: Row) -> list[_TrainReport]:
    results = snapshot["checkpoint_results"]
    latest = snapshot.get("latest_checkpoint_result")
    unlisted = []
    if latest and latest not in results:
        unlisted.append(latest)
    results = results + unlisted

    # Where Train recorded no places, the names give the order, with the latest last.
    by_name = sorted(results, key=lambda result: (result == latest, result["checkpoint_dir_name"]))
    indexes = snapshot.get("checkpoint_report_indices") or [by_name.index(result) for result in results]
    indexes += [max(indexes, default=0) + 1] * (len(results) - len(indexes))
    return [
        _TrainReport(index, str(result["checkpoint_dir_name"]), {**result["metrics"]})
        for index, result in zip(indexes, results, strict=False)
    ]
