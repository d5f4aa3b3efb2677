"""Which version of its program each trial of ``raytrack sweep`` ran, by what ``command/memory`` has stored."""

import json
from bisect import bisect_right
from dataclasses import dataclass
from datetime import datetime

from raytrack.engine.events import Started
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.store.location import RECORD, SWEEP

_MOST_NAMED = 12


@dataclass(frozen=True)
class _Version:
    time: float
    changes: list[str]


def trial_versions(sweep: StoredSweep) -> dict[str, list[int]]:
    """Number the versions that each trial's steps were trained by, from 1. It is empty if the sweep has only one."""
    return _by_trial(sweep, _read(sweep))


def version_lines(sweep: StoredSweep) -> list[str]:
    """Say which trials ran which version, if the program has changed since the sweep began."""
    versions = _read(sweep)
    by_trial = _by_trial(sweep, versions)
    if not any(number > 1 for numbers in by_trial.values() for number in numbers):
        return []
    lines = []
    for number, version in enumerate(versions, start=1):
        trials = [trial_id for trial_id, numbers in by_trial.items() if number in numbers]
        named = ", ".join(trials[:_MOST_NAMED]) or "no trial"
        if len(trials) > _MOST_NAMED:
            named += f" and {len(trials) - _MOST_NAMED} more"
        what = "as the sweep began"
        if number > 1:
            what = f"which changed {', '.join(version.changes)}"
        lines.append(f"Version {number} of {datetime.fromtimestamp(version.time):%Y-%m-%d %H:%M}, {what}, ran {named}.")
    return lines


def _read(sweep: StoredSweep) -> list[_Version]:
    try:
        record = json.loads((sweep.folder / SWEEP).read(RECORD))
    except (FileNotFoundError, ValueError):
        return []
    return [_Version(version["time"], version["changes"]) for version in record.get("versions", [])]


def _by_trial(sweep: StoredSweep, versions: list[_Version]) -> dict[str, list[int]]:
    if len(versions) < 2:
        return {}
    times = [version.time for version in versions]
    by_trial = {}
    for trial, starts in zip(sweep.trials, sweep.folder.each(_standing_starts, sweep.trials), strict=True):
        by_trial[trial.state.trial_id] = sorted({max(1, bisect_right(times, start.time)) for start in starts})
    return by_trial


def _standing_starts(trial: StoredTrial) -> list[Started]:
    """List the starts of a trial's attempts, but for those whose steps a later attempt did again."""
    starts: list[Started] = []
    for event in trial.all_events():
        if isinstance(event, Started):
            starts = [start for start in starts if start.step < event.step]
            starts.append(event)
    return starts
