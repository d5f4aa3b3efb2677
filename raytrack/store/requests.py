"""A user's requests to stop a trial: an empty file for each, which is never removed.

So a request needs no lease, and no crash can lose one. A driver that finds one carried out has nothing to do.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote, unquote

from raytrack.store.folder import Folder
from raytrack.store.location import SWEEP

_REQUESTS, _STOP = "requests", ".stop"
_POLL_SECONDS = 3.0


def ask_to_stop(experiment: Folder, trial_id: str) -> None:
    folder = experiment / SWEEP / _REQUESTS
    folder.create()
    folder.write(quote(trial_id, safe="") + _STOP, b"")


class StopRequests:
    def __init__(self, experiment: Folder, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._clock, self._due = experiment / SWEEP / _REQUESTS, clock, clock()
        self._found: list[str] = []

    def trial_ids(self) -> list[str]:
        """As of the last look. A failure of storage leaves the rest to the next."""
        if self._clock() >= self._due:
            with suppress(OSError):
                names = self._folder.files()
                self._found = [unquote(name.removesuffix(_STOP)) for name in names if name.endswith(_STOP)]
            self._due = self._clock() + _POLL_SECONDS
        return self._found
