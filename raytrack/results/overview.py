"""A finished sweep's leaderboard in one file, so that ``status`` makes as few requests for 200 trials as for 20.

It is a copy. Without it, or once it is out of date, each trial is read.
"""

import io
import json
import zipfile
import zlib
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


def build(experiment: Folder, objectives: Objectives) -> bytes:
    """Make the content of the overview. The caller stores it as ``OVERVIEW`` in the sweep's own folder."""
    metrics = objectives.metrics
    columns = [column for metric in metrics for column in curve_columns(metric)]

    def gather(name: str) -> tuple[StoredTrial, bytes, bool]:
        trial = StoredTrial(experiment / name)
        parquet = trial.folder.read(table.HISTORY) if trial.has_parquet else b""
        whole = len(parquet) <= _SMALL
        if parquet and trial.state.counted:
            _read_best_outcomes(trial, table.read(parquet, columns).to_pylist(), objectives.choose())
        return trial, parquet if whole else table.to_parquet(table.read(parquet, columns)), whole

    sweep, folders = Journal(experiment / SWEEP / JOURNAL).read(), experiment.folders()
    trials: dict[str, dict[str, Any]] = {}
    best: list[pa.Table] = []
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("sweep.jsonl", _record(sweep.events))
        for at, (trial, parquet, whole) in enumerate(experiment.each(gather, [f for f in folders if f != SWEEP])):
            if trial.contents.compacted and not trial.contents.damage:
                trials[trial.folder.name] = {"at": at, "whole": whole}
                archive.writestr(f"{at}.jsonl", _record(trial.contents.events))
                archive.writestr(f"{at}.parquet", parquet)
                trials[trial.folder.name]["outcomes"] = [[*key, len(one)] for key, one in trial.outcomes_at.items()]
                best += trial.outcomes_at.values()
        archive.writestr("outcomes.parquet", outcomes.to_parquet(outcomes.join(best)) if best else b"")
        index = {"last": sweep.last, "folders": folders, "metrics": list(metrics), "trials": trials}
        archive.writestr("index.json", json.dumps(index))
    return buffer.getvalue()


def read(
    experiment: Folder, folders: list[str], metric: str | None
) -> tuple[list[Event], dict[str, StoredTrial]] | None:
    """The sweep's events and the trials by folder, with history enough to rank them by ``metric``."""
    where = f"{experiment.path}/{SWEEP}/{OVERVIEW}"
    try:
        with zipfile.ZipFile(io.BytesIO((experiment / SWEEP).read(OVERVIEW))) as archive:
            index = json.loads(archive.read("index.json"))
            last = max((file.number for file in Journal(experiment / SWEEP / JOURNAL).files()), default=0)
            if (index["last"], index["folders"]) != (last, folders):
                return None
            covered = metric in index["metrics"] if metric else bool(index["metrics"])
            trials, best, first = {}, None, 0
            for name, entry in index["trials"].items():
                contents = Contents(_events(archive.read(f"{entry['at']}.jsonl"), where), brief=True)
                parquet = archive.read(f"{entry['at']}.parquet") if covered or entry["whole"] else None
                trials[name] = StoredTrial(experiment / name, contents, parquet)
                for group, step, rows in entry.get("outcomes", ()):
                    best = outcomes.read(archive.read("outcomes.parquet")) if best is None else best
                    trials[name].outcomes_at[group, step], first = best.slice(first, rows), first + rows
            return _events(archive.read("sweep.jsonl"), where), trials
    except FileNotFoundError:
        return None
    except (zipfile.BadZipFile, zlib.error, format.DamagedRecord, KeyError):
        logger.warning(f"{where} is damaged, so each trial is read.")
        return None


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


def _events(data: bytes, where: str) -> list[Event]:
    return [event for body in format.bodies(io.BytesIO(data), where) for event in format.decode(body, where)]
