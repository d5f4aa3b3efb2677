"""When a script's ``ModelCheckpoint`` callbacks would save. ``LightningReporting`` saves then in their place."""

import time
from typing import Any

from raytrack.integrations.common.surroundings import from_rank_zero


class SavePeriods:
    """With no ``savers``, every epoch is due."""

    def __init__(self, savers: list[Any]) -> None:
        self._every_steps = _private_settings(savers, "_every_n_train_steps")
        self._intervals = _private_settings(savers, "_train_time_interval")
        self._every_epochs = [1]
        if savers:
            self._every_epochs = [saver.every_n_epochs for saver in savers if saver.every_n_epochs]
        self.saves_at_epoch_end = bool(_private_settings(savers, "_save_on_train_epoch_end"))
        self._saved_at = time.monotonic()

    def step_is_due(self, step: int) -> bool:
        return any(step % every == 0 for every in self._every_steps)

    def epoch_is_due(self, epoch: int) -> bool:
        return any((epoch + 1) % every == 0 for every in self._every_epochs)

    def time_is_due(self) -> bool:
        """Whether rank 0 has gone long enough without a save. Every rank calls it."""
        if not self._intervals:
            return False
        waited = time.monotonic() - self._saved_at
        return bool(from_rank_zero(waited >= min(self._intervals).total_seconds()))

    def note_save(self) -> None:
        self._saved_at = time.monotonic()


def _private_settings(savers: list[Any], name: str) -> list[Any]:
    """Return the values of the savers that have set it. ``ModelCheckpoint`` shows only its period in epochs."""
    return [vars(saver)[name] for saver in savers if vars(saver).get(name)]
