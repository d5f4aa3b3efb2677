"""A finished sweep's leaderboard in one file, so that ``status`` makes as few requests for 200 trials as for 20.

It is a copy. Without it, or once it is out of date, each trial is read. The driver and ``prune`` store it.
"""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raytrack._log import logger
from raytrack.engine.events import Event
from raytrack.engine.rows import Row, step_of
from raytrack.policy.objective import Objective, Objectives
from raytrack.results.curves import curve_columns
from raytrack.results.stored_trial import StoredTrial
from raytrack.store import format, outcomes, table
from raytrack.store.folder import Folder
from raytrack.store.journal import Contents, Journal
from raytrack.store.location import JOURNAL, SWEEP

OVERVIEW = "overview.zip"
_SMALL = 64_000  # A Parquet file of up to this many bytes is copied whole.


@dataclass
class Overview:
    events: list[Event]  # The sweep's own.
    trials: dict[str, StoredTrial]  # By folder.


@dataclass
class _TrialCopy:
    trial: StoredTrial
    parquet: bytes
    whole: bool  # Whether ``parquet`` has every column, and not only the scores.


def build(experiment: Folder, objectives: Objectives) -> bytes:
    """Make the content of the overview. The caller stores it as ``OVERVIEW`` in the sweep's own folder."""
    sweep = Journal(experiment / SWEEP / JOURNAL).read()
    folders = experiment.folders()
    trial_folders = [name for name in folders if name != SWEEP]
    copies = experiment.each(lambda name: _copy_trial(experiment / name, objectives), trial_folders)

    entries: dict[str, dict[str, Any]] = {}
    best_outcomes: list[pa.Table] = []
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("sweep.jsonl", _record(sweep.events))
        for number, copy in enumerate(copies):
            trial = copy.trial
            if not trial.contents.compacted or trial.contents.damage:
                continue
            archive.writestr(f"{number}.jsonl", _record(trial.contents.events))
            archive.writestr(f"{number}.parquet", copy.parquet)
            slices = [[group, step, len(rows)] for (group, step), rows in trial.outcomes_at.items()]
            entries[trial.folder.name] = {"at": number, "whole": copy.whole, "outcomes": slices}
            best_outcomes += trial.outcomes_at.values()

        outcomes_parquet = b""
        if best_outcomes:
            outcomes_parquet = outcomes.to_parquet(outcomes.join(best_outcomes))
        archive.writestr("outcomes.parquet", outcomes_parquet)
        index = {"last": sweep.last, "folders": folders, "metrics": list(objectives.metrics), "trials": entries}
        archive.writestr("index.json", json.dumps(index))
    return buffer.getvalue()


def _copy_trial(folder: Folder, objectives: Objectives) -> _TrialCopy:
    columns = [column for metric in objectives.metrics for column in curve_columns(metric)]
    trial = StoredTrial(folder)
    parquet = b""
    if trial.has_parquet:
        parquet = folder.read(table.HISTORY)
    if parquet and trial.state.counted:
        _read_best_outcomes(trial, table.read(parquet, columns).to_pylist(), objectives.choose())
    if len(parquet) <= _SMALL:
        return _TrialCopy(trial, parquet, whole=True)
    return _TrialCopy(trial, table.to_parquet(table.read(parquet, columns)), whole=False)


def read(experiment: Folder, folders: list[str], metric: str | None) -> Overview | None:
    """Read the overview, with history enough to rank by ``metric``. ``None`` if it is missing, stale or damaged."""
    path = f"{experiment.path}/{SWEEP}/{OVERVIEW}"
    try:
        with zipfile.ZipFile(io.BytesIO((experiment / SWEEP).read(OVERVIEW))) as archive:
            index = json.loads(archive.read("index.json"))
            last = max((file.number for file in Journal(experiment / SWEEP / JOURNAL).files()), default=0)
            if index["last"] != last or index["folders"] != folders:
                return None
            trials = _read_trials(experiment, archive, index, metric, path)
            return Overview(_events(archive.read("sweep.jsonl"), path), trials)
    except FileNotFoundError:
        return None
    except (zipfile.BadZipFile, zlib.error, format.DamagedRecord, KeyError):
        logger.warning(f"{path} is damaged, so each trial is read.")
        return None


def _read_trials(
    experiment: Folder, archive: zipfile.ZipFile, index: dict[str, Any], metric: str | None, path: str
) -> dict[str, StoredTrial]:
    has_metric = bool(index["metrics"])
    if metric:
        has_metric = metric in index["metrics"]
    trials = {}
    best_outcomes = None  # One table, with the rows of each trial in turn.
    offset = 0
    for name, entry in index["trials"].items():
        contents = Contents(_events(archive.read(f"{entry['at']}.jsonl"), path), brief=True)
        parquet = None
        if has_metric or entry["whole"]:
            parquet = archive.read(f"{entry['at']}.parquet")
        trial = StoredTrial(experiment / name, contents, parquet)
        for group, step, length in entry.get("outcomes", ()):
            if best_outcomes is None:
                best_outcomes = outcomes.read(archive.read("outcomes.parquet"))
            trial.outcomes_at[group, step] = best_outcomes.slice(offset, length)
            offset += length
        trials[name] = trial
    return trials


def _read_best_outcomes(trial: StoredTrial, rows: list[Row], objective: Objective) -> None:
    """Read the outcomes of its best checkpoint, or else of its best step. ``status`` marks ties by them."""
    group = outcomes.group_of(objective.metric or "", trial.state.counted)
    if not rows or group not in trial.state.counted:
        return
    saved = [checkpoint.metrics for checkpoint in trial.state.usable]
    scored = [metrics for metrics in saved if objective.score(metrics) is not None]
    best = max(scored or rows, key=lambda row: objective.rank(row, step_of(row)))
    trial.outcomes(group, step_of(best))


def _record(events: list[Event]) -> bytes:
    return format.record(format.encode(event)[0] for event in events)


def _events(data: bytes, path: str) -> list[Event]:
    return [event for body in format.bodies(io.BytesIO(data), path) for event in format.decode(body, path)]
