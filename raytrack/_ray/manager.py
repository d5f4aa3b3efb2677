"""The replacement for Ray's ``_CheckpointManager``. It deletes nothing, and shows Ray what the engine keeps."""

from collections.abc import Callable
from typing import Any

from ray.train._internal.checkpoint_manager import _CheckpointManager
from ray.train._internal.session import _TrainingResult
from ray.tune import Checkpoint

from raytrack._log import logger
from raytrack._ray.post import NOTE
from raytrack.engine import trial
from raytrack.engine.rows import CHECKPOINT_NAME, Row
from raytrack.passk.outcomes import take_outcomes
from raytrack.policy.objective import Objective
from raytrack.store.folder import Folder


class TrackedManager(_CheckpointManager):
    """Ray's view of a trial's state. ``clones`` has, by trial, the path of a checkpoint that is not its own."""

    def __init__(
        self,
        config: Any,
        folder: Folder,
        state: trial.TrialState,
        objective: Objective,
        on_register: Callable[[str, Row], None],
        clones: dict[str, str],
    ) -> None:
        self._checkpoint_config = config
        self._folder = folder
        self._state = state
        self._objective = objective
        self._on_register = on_register
        self._clones = clones
        self.foreign: _TrainingResult | None = None  # Resumed from in place of its own newest.
        self.names_are_rays = True

    def resume_from(self, path: str, metrics: Row) -> None:
        self._latest_checkpoint_result = _TrainingResult(Checkpoint(path, self._folder.filesystem), metrics)

    def resume_from_own(self) -> None:
        self._latest_checkpoint_result = None

    def register_checkpoint(self, checkpoint_result: _TrainingResult) -> None:
        path = checkpoint_result.checkpoint.path
        parent, _, name = path.rpartition("/")
        checkpoint_result.metrics.pop(NOTE, None)
        take_outcomes(checkpoint_result.metrics)
        if parent == self._folder.path and CHECKPOINT_NAME.fullmatch(name):
            self._on_register(name, checkpoint_result.metrics)
        else:
            logger.warning(f"{path} is not where Ray puts this trial's checkpoints, so it is not tracked.")
            self._latest_checkpoint_result = checkpoint_result
            self.names_are_rays = False

    @property
    def _latest_checkpoint_result(self) -> _TrainingResult | None:
        if self.foreign:
            return self.foreign
        latest = self._state.latest
        if latest is None:
            return None
        return self._result(latest)

    @_latest_checkpoint_result.setter
    def _latest_checkpoint_result(self, result: _TrainingResult | None) -> None:
        """PBT assigns another trial's checkpoint here."""
        if not (result and result.checkpoint):
            result = None
        self.foreign = result
        self._clones.pop(self._folder.name, None)
        if self.foreign:
            self._clones[self._folder.name] = self.foreign.checkpoint.path

    @property
    def _checkpoint_results(self) -> list[_TrainingResult]:
        """Worst first, as Ray has them."""
        ranked = sorted(self._state.usable, key=lambda kept: self._objective.rank(kept.metrics, kept.time))
        return [self._result(checkpoint) for checkpoint in ranked]

    def _result(self, checkpoint: trial.Checkpoint) -> _TrainingResult:
        folder = self._folder / checkpoint.name
        # A copy, because Ray makes these metrics the trial's last result and then writes to it.
        return _TrainingResult(
            Checkpoint(folder.path, folder.filesystem), {**checkpoint.metrics, "config": checkpoint.config}
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the stock class, so that Ray's snapshot opens where raytrack is not installed."""
        state = {
            "_checkpoint_results": self._checkpoint_results,
            "_latest_checkpoint_result": self._latest_checkpoint_result,
        }
        return _CheckpointManager, (self._checkpoint_config,), state
