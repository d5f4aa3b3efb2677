"""A finished sweep's leaderboard in one file, so that ``status`` makes as few requests for 200 trials as for 20.

It is a copy. Without it, or once it is out of date, each trial is read.
"""

import io
import json
import zipfile
import zlib
from collections.abc import Sequence

from raytrack._log import logger
from raytrack.engine.events import Event
from raytrack.engine.rows import GLOBAL_STEP
from raytrack.metrics.lookup import sibling
from raytrack.store import format, table
from raytrack.store.folder import Folder
from raytrack.store.journal import Contents, Journal
from raytrack.store.location import JOURNAL, SWEEP
from raytrack.store.stored_trial import StoredTrial

OVERVIEW = "overview.zip"
_SMALL = 64_000  # A Parquet file of up to this many bytes is copied whole.


def curve_columns(metric: str) -> list[str]:
    """A score, its interval, the interval and k that ``score_rollouts`` gives beside it, and the loop's step."""
    beside = [sibling(metric, leaf) for leaf in ("pass_k_low", "pass_k_high", "k")]
    return [metric, f"{metric}_low", f"{metric}_high", *beside, GLOBAL_STEP]


def write(experiment: Folder, metrics: Sequence[str]) -> None:
    """``metrics`` are those that the sweep ranks by."""
    columns = [column for metric in metrics for column in curve_columns(metric)]

    def gather(name: str) -> tuple[StoredTrial, bytes, bool]:
        trial = StoredTrial(experiment / name)
        parquet = trial.folder.read(table.HISTORY) if trial.has_parquet else b""
        whole = len(parquet) <= _SMALL
        return trial, parquet if whole else table.to_parquet(table.read(parquet, columns)), whole

    sweep, folders = Journal(experiment / SWEEP / JOURNAL).read(), experiment.folders()
    trials = {}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("sweep.jsonl", _record(sweep.events))
        for at, (trial, parquet, whole) in enumerate(experiment.each(gather, [f for f in folders if f != SWEEP])):
            if trial.contents.compacted and not trial.contents.damage:
                trials[trial.folder.name] = {"at": at, "whole": whole}
                archive.writestr(f"{at}.jsonl", _record(trial.contents.events))
                archive.writestr(f"{at}.parquet", parquet)
        index = {"last": sweep.last, "folders": folders, "metrics": list(metrics), "trials": trials}
        archive.writestr("index.json", json.dumps(index))
    (experiment / SWEEP).write(OVERVIEW, buffer.getvalue())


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
            trials = {}
            for name, entry in index["trials"].items():
                contents = Contents(_events(archive.read(f"{entry['at']}.jsonl"), where), brief=True)
                parquet = archive.read(f"{entry['at']}.parquet") if covered or entry["whole"] else None
                trials[name] = StoredTrial(experiment / name, contents, parquet)
            return _events(archive.read("sweep.jsonl"), where), trials
    except FileNotFoundError:
        return None
    except (zipfile.BadZipFile, zlib.error, format.DamagedRecord, KeyError):
        logger.warning(f"{where} is damaged, so each trial is read.")
        return None


def _record(events: list[Event]) -> bytes:
    return format.record(format.encode(event)[0] for event in events)


def _events(data: bytes, where: str) -> list[Event]:
    return [event for body in format.bodies(io.BytesIO(data), where) for event in format.decode(body, where)]
