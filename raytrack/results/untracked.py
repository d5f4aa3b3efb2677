"""Read a trial that has no journal: one of plain Tune, of any version, or a plain Ray Train run."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from raytrack._log import logger
from raytrack.engine.events import Committed, Event, Named, Reported, Started, StateChanged
from raytrack.engine.rows import Row, index_of, step_of
from raytrack.engine.trial import TrialState
from raytrack.results.listed import Listed, snapshot_files
from raytrack.store import plain_ray
from raytrack.store.folder import Folder
from raytrack.store.probe import is_older

TRAIN_RUN = "checkpoint_manager_snapshot.json"
_CONFIG, _ERROR = "params.json", "error.txt"
_BEFORE_2_7 = {"timesteps_since_restore", "warmup_time", "experiment_id"}  # Keys of that era's results.
# Ray rewrites its snapshot every 10 s or so while it runs, and copies it to remote storage up to 300 s apart.
_STALE_SECONDS, _STALE_SECONDS_REMOTELY = 60.0, 600.0


def events_of(folder: Folder, listed_as: Callable[[str], Listed | None]) -> list[Event]:
    """None if the folder is not a trial's."""
    files = folder.files()
    if TRAIN_RUN in files:
        return _train_run(folder)
    rows, listed = plain_ray.read_results(folder), listed_as(folder.name)
    saved = _saved_rows(folder, rows, listed)
    events = plain_ray.events_for(folder, TrialState(), rows, saved)
    if rows and not saved and not any("checkpoint_dir_name" in row for row in rows):
        events = _evenly_spaced(events, step_of(rows[-1]))
    if not (events or listed or _CONFIG in files or _ERROR in files):
        return []
    if not rows:
        config = listed.config if listed else {}
        with suppress(FileNotFoundError, ValueError, TypeError):
            config = {**json.loads(folder.read(_CONFIG))}
        events.insert(0, Started(0, config, 0.0))
    state = listed.state if listed else "failed" if _ERROR in files and not rows else "unknown"
    named: list[Event] = [Named(listed.trial_id, folder.name)] if listed and not rows else []
    return [*named, *events, StateChanged(state, 0.0)]


def is_stale(experiment: Folder) -> bool:
    """Whether plain Ray has stopped rewriting its snapshot."""
    entries = experiment.entries()
    written = max((entries[name].mtime_ns or 0 for name in snapshot_files(experiment) if name in entries), default=0)
    limit = _STALE_SECONDS if experiment.is_local else _STALE_SECONDS_REMOTELY
    return bool(written) and is_older(experiment, written / 1e9, limit)


def _saved_rows(folder: Folder, rows: list[Row], listed: Listed | None) -> dict[str, Row]:
    """The result of each checkpoint that no result names, where its step can be told."""
    names = plain_ray.checkpoint_folders(folder)
    if not names or any("checkpoint_dir_name" in row for row in rows):
        return {}
    by_step, indexes = {step_of(row): row for row in rows}, list(map(index_of, names))
    last = max(by_step, default=0)
    if _is_before_2_7(folder, names, rows, listed):
        # A class's folder had its step. A function's had the number that it chose, by default counting from 0.
        asked = {step for step, row in by_step.items() if row.get("should_checkpoint")}
        from_zero = 0 in indexes or {index + 1 for index in indexes} <= asked
        steps = {name: index_of(name) + from_zero for name in names}
    else:
        steps, frequency = listed.checkpoints() if listed else ({}, None)
        # Where Ray's snapshot is behind, the frequency gives the rest, unless pauses have saved as well. The newest
        # folder may have been cut short.
        if frequency and all(step == min(last, frequency * (index_of(name) + 1)) for name, step in steps.items()):
            steps = {name: frequency * (index_of(name) + 1) for name in names[:-1]} | steps
    return {name: by_step.get(step, {"training_iteration": step}) for name, step in steps.items()}


def _evenly_spaced(events: list[Event], last: int) -> list[Event]:
    """With no record of a class's saves, a count of them that divides its steps suggests their frequency."""
    count = max((index_of(event.name) + 1 for event in events if isinstance(event, Committed)), default=0)
    if not count or not last or last % count:
        return events
    return [
        replace(one, metrics={"training_iteration": (index_of(one.name) + 1) * last // count})
        if isinstance(one, Committed)
        else one
        for one in events
    ]


def _is_before_2_7(folder: Folder, names: list[str], rows: list[Row], listed: Listed | None) -> bool:
    if listed is not None:
        return listed.before_2_7
    unpadded = any(len(name) < len("checkpoint_000000") for name in names)
    return unpadded or any(_BEFORE_2_7 & row.keys() for row in rows[:1]) or (folder / names[0]).has(".is_checkpoint")


def _train_run(folder: Folder) -> list[Event]:
    """Ray Train stores only the reports that have a checkpoint. Each counts with its place among all reports."""
    try:
        snapshot = json.loads(folder.read(TRAIN_RUN))
        results, latest = snapshot["checkpoint_results"], snapshot.get("latest_checkpoint_result")
        results = results + [latest] * bool(latest and latest not in results)
        by_name = sorted(results, key=lambda result: (result == latest, result["checkpoint_dir_name"]))
        places = snapshot.get("checkpoint_report_indices") or [by_name.index(result) for result in results]
        places += [max(places, default=0) + 1] * (len(results) - len(places))
        saved = [
            (at, str(one["checkpoint_dir_name"]), {**one["metrics"]}) for at, one in zip(places, results, strict=False)
        ]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{folder.path}/{TRAIN_RUN} is damaged, so this Train run cannot be read: {error!r}") from None
    events: list[Event] = [Named(folder.name, folder.name), Started(0, {}, 0.0)]
    for at, name, metrics in sorted(saved, key=lambda one: one[:2]):
        metrics["training_iteration"] = at + 1
        events.append(Reported(metrics))
        if ".." in name.split("/") or name.startswith("/"):
            logger.warning(f"The checkpoint {name} is outside {folder.path}, and is left out.")
        else:
            events.append(Committed(name, metrics, float(at)))
    return [*events, StateChanged("unknown", 0.0)]
