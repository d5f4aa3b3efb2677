"""A checkpoint as users get it: from ``Experiment``, in an evaluator, and in ``revalidate``."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from pyarrow.fs import FileSystem

from raytrack.engine.rows import global_step_of
from raytrack.engine.trial import Checkpoint as Committed
from raytrack.metrics.lookup import as_score, unflattened_lookup
from raytrack.store.folder import Folder


@dataclass(frozen=True)
class TrackedCheckpoint:
    """A checkpoint, with what was reported beside it.

    Attributes:
        trial_id: Its trial.
        step: The ``training_iteration`` of its report.
        path: Its folder, on ``filesystem``.
        metrics: As they were reported, never flattened, with any late scores.
        config: The trial's config when it was saved.
        filesystem: The ``pyarrow.fs.FileSystem`` that holds it.
    """

    trial_id: str
    step: int
    path: str
    metrics: dict[str, Any] = field(repr=False, compare=False)
    config: dict[str, Any] = field(compare=False)
    filesystem: FileSystem = field(repr=False, compare=False)

    @property
    def global_step(self) -> int | None:
        """The ``step=`` of its report, if that had one."""
        return global_step_of(self.metrics)

    @property
    def checkpoint(self) -> Any:
        """Ray's ``Checkpoint``."""
        from ray.tune import Checkpoint

        return Checkpoint(self.path, self.filesystem)

    def as_directory(self) -> AbstractContextManager[str]:
        """The checkpoint as a local folder, downloaded if need be."""
        return self.checkpoint.as_directory()

    def score(self, name: str) -> float | None:
        """A metric's value, or ``None`` if it is missing, NaN, infinite or not a number.

        Args:
            name: Such as ``val/pass_k``.
        """
        return as_score(unflattened_lookup(name, self.metrics, default=None))


def tracked(trial: Folder, trial_id: str, saved: Committed) -> TrackedCheckpoint:
    """Make the public form of a checkpoint that is in the folder ``trial``."""
    path = (trial / saved.name).path
    return TrackedCheckpoint(trial_id, saved.step, path, saved.metrics, saved.config, trial.filesystem)
