"""The replacement for Ray's ``_CheckpointManager``."""

from collections.abc import Callable
from typing import Any

from ray.train._internal.checkpoint_manager import _CheckpointManager
from ray.train._internal.session import _TrainingResult
from ray.tune import Checkpoint

from raytrack._log import logger
from raytrack.metrics.lookup import score
from raytrack.policy.retention import Retention, rank
from raytrack.store.ledger import Ledger
from raytrack.store.records import CHECKPOINT_NAME
from raytrack.store.trial_log import Row, Saved


def retention_of(config: Any) -> Retention:
    return Retention(config.checkpoint_score_attribute, config.checkpoint_score_order, config.num_to_keep)


class TrackedManager(_CheckpointManager):
    """Ray's view of a ledger. It holds no bookkeeping of its own but the checkpoint borrowed from elsewhere."""

    def __init__(
        self,
        config: Any,
        ledger: Ledger,
        retention: Retention,
        on_checkpoint: Callable[[Saved], None],
        borrowers: dict[str, str],
    ) -> None:
        self._checkpoint_config = config
        self._ledger = ledger
        self._retention = retention
        self._on_checkpoint = on_checkpoint
        self._borrowers = borrowers
        self.borrowed: _TrainingResult | None = None

    def borrow(self, path: str, metrics: Row) -> None:
        self._latest_checkpoint_result = _TrainingResult(Checkpoint(path, self._ledger.folder.filesystem), metrics)

    def give_back(self) -> None:
        self._latest_checkpoint_result = None

    def register_checkpoint(self, checkpoint_result: _TrainingResult) -> None:
        path = checkpoint_result.checkpoint.path
        parent, _, name = path.rpartition("/")
        if parent != self._ledger.folder.path or not CHECKPOINT_NAME.fullmatch(name):
            logger.warning(f"{path} is not where Ray puts this trial's checkpoints, so it is not tracked.")
            self._latest_checkpoint_result = checkpoint_result
        elif name not in self._ledger.log.saved:  # PBT has a function's last checkpoint saved a second time.
            self._ledger.add_checkpoint(name, checkpoint_result.metrics)
            self.give_back()
            self._on_checkpoint(self._ledger.log.saved[name])

    @property
    def _latest_checkpoint_result(self) -> _TrainingResult | None:
        latest = self._ledger.log.latest
        return self.borrowed or (latest and self._result(latest))

    @_latest_checkpoint_result.setter
    def _latest_checkpoint_result(self, result: _TrainingResult | None) -> None:
        """PBT assigns another trial's checkpoint here."""
        self.borrowed = result if result and result.checkpoint else None
        self._borrowers.pop(self._ledger.log.trial_id, None)
        if self.borrowed:
            self._borrowers[self._ledger.log.trial_id] = self.borrowed.checkpoint.path

    @property
    def _checkpoint_results(self) -> list[_TrainingResult]:
        """Worst first, as Ray has them."""
        metric, mode = self._retention.metric, self._retention.mode
        kept = [saved for saved in self._ledger.log.saved.values() if saved.resumable]
        kept.sort(key=lambda saved: rank(score(metric, saved.metrics), mode, saved.time))
        return [self._result(saved) for saved in kept]

    def _result(self, saved: Saved) -> _TrainingResult:
        folder = self._ledger.folder / saved.name
        # A copy, because Ray makes these metrics the trial's last result and then writes to it.
        return _TrainingResult(Checkpoint(folder.path, folder.filesystem), {**saved.metrics, "config": saved.config})

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the stock class, so that Ray's snapshot opens where raytrack is not installed."""
        state = {
            "_checkpoint_results": self._checkpoint_results,
            "_latest_checkpoint_result": self._latest_checkpoint_result,
        }
        return _CheckpointManager, (self._checkpoint_config,), state
