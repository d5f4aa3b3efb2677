"""Copy what a trainer writes beside its checkpoints, such as TRL's completions, to the trial's storage."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from raytrack._log import Once
from raytrack.store.folder import Folder

NAME = "trainer_output"


class Outputs:
    """The files in an attempt's output folder. ``Reporting`` stores them with each checkpoint, and at the end."""

    def __init__(self, local: str, trial: Folder) -> None:
        self._local = Path(local)
        self._target = trial / NAME
        self._stored: dict[Path, tuple[int, int]] = {}  # Each file's time and size when it was copied.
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
        """Store the files, and delete them here if that worked."""
        if self.store():
            for entry in self._own_entries():
                if entry.is_dir():
                    shutil.rmtree(entry, ignore_errors=True)
                else:
                    entry.unlink(missing_ok=True)
        with suppress(OSError):  # A checkpoint may be waiting in it.
            self._local.rmdir()

    def _own_entries(self) -> list[Path]:
        """List all but the checkpoints. One of those goes with its report, and may be waiting here for its upload."""
        return [path for path in self._local.glob("*") if not path.name.startswith(("checkpoint-", ".raytrack-"))]

    def _store(self, path: Path) -> None:
        stat = path.stat()
        version = (stat.st_mtime_ns, stat.st_size)
        if self._stored.get(path) == version:
            return
        parent = os.path.dirname(path.relative_to(self._local).as_posix())
        folder = self._target
        if parent:
            folder = folder / parent
        folder.create()
        with path.open("rb") as file:
            folder.write(path.name, file)
        self._stored[path] = version
