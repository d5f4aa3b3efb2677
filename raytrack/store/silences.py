"""The watchdog's file: what it has learnt of the sweep's pace, and which trials have long been silent.

The driver writes it, a resume takes the pace from it, and ``status`` the silences. It is no part of the journal, and a
sweep that has lost it only learns again.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from raytrack.policy.silence import Pace, Silence
from raytrack.store.folder import Folder
from raytrack.store.location import SWEEP

_FILE = "watch.json"


class WatchFile:
    """The driver's ``watchdog.Notebook``."""

    def __init__(self, experiment: Folder) -> None:
        self._experiment = experiment

    def pace(self) -> Pace:
        try:
            return Pace(**_content(self._experiment)["pace"])
        except (OSError, ValueError, TypeError, KeyError):
            return Pace()

    def write(self, pace: Pace, silences: Mapping[str, Silence]) -> None:
        content = {
            "pace": asdict(pace),
            "silent": {trial_id: asdict(silence) for trial_id, silence in silences.items()},
        }
        (self._experiment / SWEEP).write(_FILE, json.dumps(content).encode())


def read(experiment: Folder) -> dict[str, Silence]:
    """Return the long silences by trial id. One that began before a trial's newest report or start is over."""
    try:
        return {trial_id: Silence(**fields) for trial_id, fields in _content(experiment)["silent"].items()}
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return {}


def _content(experiment: Folder) -> Any:
    return json.loads((experiment / SWEEP).read(_FILE))
