"""Copies what a trainer writes beside its checkpoints, such as TRL's completions, to the trial's storage."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from raytrack._log import Once
from raytrack.store.folder import Folder

NAME = "trainer_output"


class Outputs:
    def __init__(self, local: str, trial: Folder) -> None:
        self._local, self._target = Path(local), trial / NAME
        self._stored: dict[Path, tuple[int, int]] = {}
        self._once = Once()

    def store(self) -> bool:
        """Copy what is new or has changed. Returns whether all is stored."""
        try:
            for entry in self._own_entries():
                for path in filter(Path.is_file, [entry, *entry.rglob("*")]):
                    self._store(path)
        except OSError as error:
            self._once.warn("failed", f"The trainer's own files in {self._local} could not be stored: {error}")
            return False
        return True

    def close(self) -> None:
        if self.store():
            for entry in self._own_entries():
                shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink(missing_ok=True)
        with suppress(OSError):  # A checkpoint may be waiting in it.
            self._local.rmdir()

    def _own_entries(self) -> list[Path]:
        """A checkpoint goes with its report, and may be waiting here for its upload."""
        return [one for one in self._local.glob("*") if not one.name.startswith(("checkpoint-", ".raytrack-"))]

    def _store(self, path: Path) -> None:
        stat = path.stat()
        if self._stored.get(path) == (version := (stat.st_mtime_ns, stat.st_size)):
            return
        parent = os.path.dirname(path.relative_to(self._local).as_posix())
        folder = self._target / parent if parent else self._target
        folder.create()
        with path.open("rb") as file:
            folder.write(path.name, file)
        self._stored[path] = version
