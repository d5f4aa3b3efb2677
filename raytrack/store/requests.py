"""A user's requests: a file for each, which is never removed. So a request needs no lease, and no crash can lose one.

A request names its trial. A driver that finds it carried out has nothing to do.
"""

import io
import re
import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote, unquote

from raytrack._log import Once
from raytrack.engine.events import Added
from raytrack.store import format
from raytrack.store.folder import Folder
from raytrack.store.location import SWEEP

# Letters, so that the digits by which a user names one of Ray's trials never name an added one too.
ADDED_ID = re.compile(r"added_[a-z]{6}")
_REQUESTS = "requests"
_STOP = ".stop"
_ADD = ".add"
_REFUSED = ".refused"
_POLL_SECONDS = 3.0
_LOCAL_POLL_SECONDS = 1.0


class Requests:
    """Writes and reads an experiment's requests. ``asked``, ``stops`` and ``additions`` are as of the last ``look``."""

    def __init__(self, experiment: Folder, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder = experiment / SWEEP / _REQUESTS
        self._clock = clock
        self._due = clock()
        self.asked: dict[str, Added] = {}  # By trial, even if it was refused.
        self._once = Once()
        self.stops: list[str] = []
        self.additions: list[Added] = []  # Oldest first, without those that were refused.

    def stop(self, trial_id: str) -> None:
        self._write(quote(trial_id, safe="") + _STOP, b"")

    def add(self, request: Added) -> None:
        line, error = format.encode(request)
        if error is not None:
            raise ValueError(f"this config is too large for a request: {error}")
        self._write(request.trial_id + _ADD, format.record([line]))

    def refuse(self, trial_id: str, reason: str) -> None:
        """Store why a request to add a trial is refused. If storage fails, the next driver refuses it again."""
        with suppress(OSError):
            self._write(trial_id + _REFUSED, reason.encode(errors="backslashreplace"))

    def refusal(self, trial_id: str) -> str | None:
        name = trial_id + _REFUSED
        if not self._folder.has(name):
            return None
        return self._folder.read(name).decode(errors="replace")

    def look(self) -> "Requests":
        """List the requests in storage, and read the new ones."""
        names = self._folder.files()
        wanted = [name.removesuffix(_ADD) for name in names if name.endswith(_ADD)]
        unread = [trial_id for trial_id in wanted if trial_id not in self.asked and ADDED_ID.fullmatch(trial_id)]
        self.asked |= {request.trial_id: request for request in self._folder.each(self._addition, unread) if request}
        refused = {name.removesuffix(_REFUSED) for name in names if name.endswith(_REFUSED)}
        self.stops = [unquote(name.removesuffix(_STOP)) for name in names if name.endswith(_STOP)]
        self.additions = [request for trial_id, request in self.asked.items() if trial_id not in refused]
        self.additions.sort(key=lambda request: request.time)
        return self

    def poll(self) -> None:
        """Look if that is due. A failure of storage leaves it to the next time."""
        if self._clock() < self._due:
            return
        with suppress(OSError):
            self.look()
        if self._folder.is_local:
            self._due = self._clock() + _LOCAL_POLL_SECONDS
        else:
            self._due = self._clock() + _POLL_SECONDS

    def _addition(self, trial_id: str) -> Added | None:
        where = f"{self._folder.path}/{trial_id}{_ADD}"
        data = self._folder.read(trial_id + _ADD)
        if not data:
            return None  # An upload to Azure begins with an empty file.
        try:
            match format.decode(next(format.bodies(io.BytesIO(data), where)), where):
                case [Added() as request] if request.trial_id == trial_id:
                    return request
            problem = f"{where} is no request for {trial_id}"
        except (format.DamagedRecord, format.NewerFormat) as error:
            problem = str(error).rstrip(".")
        self._once.warn(trial_id, f"{problem}. It is skipped.")
        return None

    def _write(self, name: str, data: bytes) -> None:
        self._folder.create()
        self._folder.write(name, data)
