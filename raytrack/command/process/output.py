"""The file that takes a program's output during one attempt."""

import os
import re
import time
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path

from raytrack._log import logger, printable
from raytrack.store.folder import Folder

_UPLOAD_SECONDS = 10.0
_LINES_SHOWN = 60  # torchrun puts 30 lines of its own after a rank's error.
_LAST_BYTES = 128_000  # These are searched for that error, as every other rank may print a traceback after it.
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ERROR = re.compile(r"(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)")
_LAUNCHERS_ERROR = re.compile(r"[\w.]*(ChildFailed|CalledProcess)Error")
_LOST_A_RANK = re.compile(r"Connection (closed|reset) by peer|remote process exited|lost its connection to")


class Output:
    """The program writes to ``path``. That is in the trial's folder if it can be, or is copied there now and then.

    It cannot be in a bucket, whose files do not grow. Nor can it for a command with secrets, which a script may echo,
    and which ``mask`` takes out of the copy.
    """

    def __init__(self, folder: Folder, scratch: Path, mask: Callable[[str], str] | None = None) -> None:
        self._folder, self._mask = folder, mask
        self._is_copied = mask is not None or not folder.is_local
        self._name = f"output_{datetime.now(timezone.utc):%Y-%m-%d_%H-%M-%S.%f}.log"
        self.path = Path(scratch if self._is_copied else folder.path, self._name)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._due = time.monotonic() + _UPLOAD_SECONDS
        self._stored_bytes = 0

    def store_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.store()

    def store(self) -> None:
        began, size = time.monotonic(), self.path.stat().st_size
        if self._is_copied and size > self._stored_bytes:
            try:
                with self._fit_to_store().open("rb") as file:
                    self._folder.create()
                    self._folder.write(self._name, file)
                self._stored_bytes = size
            except OSError as error:
                logger.warning(f"The program's log could not be stored in {self._folder.path}: {error}")
        self._due = time.monotonic() + max(_UPLOAD_SECONDS, 50 * (time.monotonic() - began))

    def explain(self, problem: str) -> str:
        """The end of the output, then the ``problem``, then the program's own last error if it printed one."""
        lines = self._last_lines()[-_LINES_SHOWN:]
        if not lines:
            return problem
        shown = "".join(f"    {line}\n" for line in lines)
        summary = f"{problem.strip()} {self.last_error()}".strip()
        return f"{self._folder.path}/{self._name} ends with:\n{shown}{summary}"

    def last_error(self) -> str:
        """Find the error that ended the program.

        When one rank fails, the others say that they have lost it, and then the launcher that a child has failed.
        """
        errors = []
        for line in self._last_lines():
            error = _ERROR.match(line.lstrip())
            if error and not _LAUNCHERS_ERROR.match(error[1]):
                errors.append(error[1])
        causes = [error for error in errors if not _LOST_A_RANK.search(error)]
        return (causes or errors or [""])[-1]

    def _fit_to_store(self) -> Path:
        if self._mask is None:
            return self.path
        masked = self.path.with_suffix(".masked")
        with self.path.open("rb") as source, masked.open("wb") as target:
            target.writelines(os.fsencode(self._mask(os.fsdecode(line))) for line in source)
        return masked

    def _last_lines(self) -> list[str]:
        with self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - _LAST_BYTES))
            text = _COLOUR.sub("", file.read().decode(errors="replace"))
        if self._mask is not None:
            text = self._mask(text)
        lines = [line.rstrip() for line in text.split("\n") if line.strip()]
        # Of a progress bar, only its last state.
        return [printable(line.rpartition("\r")[2]) for line in lines]
