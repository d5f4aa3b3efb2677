"""Turn a program's calls of ``wandb.log`` into the rows that W&B would make of them."""

import os
from collections.abc import Mapping
from functools import cache
from numbers import Real
from typing import Any

from raytrack.inside import notes, process, signs
from raytrack.inside.notes import LOGGED_STEP

_LONGEST_TEXT = 200
# Tune acts on these, or overwrites them. An RL script may well log ``done``.
_TUNES_OWN = {"done", "should_checkpoint", "config", "training_iteration", "trial_id", "timestamp", "time_total_s"}


class Rows:
    """The rows go to the trial as they are made, unless they are held.

    They are held where a trainer or ``session.report`` makes the trial's rows, or may yet. A trainer takes them into
    the row of its step. Those that are left when the process exits go to the trial then.
    """

    def __init__(self) -> None:
        self.are_held = False
        self.step = 0  # W&B's own step, of the open row.
        self._open_row: dict[str, Any] = {}
        self._held: list[dict[str, Any]] = []
        self._sent = 0  # How many of those the trial has.
        self._over_file = str(notes.scratch() / notes.OVER)
        process.join().at_exit(self.send_the_rest)

    def log(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> None:
        """Follow W&B: a row ends at a commit or at a later step, and an earlier step is dropped."""
        signs.give()
        if step is not None and step < self.step:
            return
        if step is not None and step > self.step:
            self.end_row()
            self.step = int(step)
        values = scalars(data)
        if values and step is not None:
            values = {"global_step": self.step, **self._open_row, **values, LOGGED_STEP: self.step}
        self._open_row |= values
        if commit or (commit is None and step is None):
            self.end_row()
            self.step += 1

    def end_row(self) -> None:
        row, self._open_row = self._open_row, {}
        if row and self.are_held:
            self._held.append(row)
        elif row:
            notes.write(notes.Logged(row))

    def take(self) -> dict[str, Any]:
        """All that has been logged since the last call, without W&B's steps."""
        self.end_row()
        values = {name: value for row in self._held for name, value in row.items()}
        self._held = []
        self._sent = 0
        return without_steps(values)

    @property
    def trial_is_over(self) -> bool:
        return not self.are_held and os.path.exists(self._over_file)

    def send_the_rest(self) -> None:
        self.end_row()
        for row in self._held[self._sent :]:
            notes.write(notes.Logged(row, held=True))
        self._sent = len(self._held)


def current() -> Rows:
    return _rows(os.getpid())


@cache
def _rows(pid: int) -> Rows:
    return Rows()


def without_steps(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in ("global_step", LOGGED_STEP)}


def scalars(data: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The numbers and short texts, by the dotted names that a sweep file has for them. Media stay with W&B."""
    found: dict[str, Any] = {}
    for key, value in data.items():
        name = f"{prefix}{key}"
        if name in _TUNES_OWN:
            name = f"logged/{name}"
        if isinstance(value, Mapping):
            found |= scalars(value, f"{name}.")
        elif isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_TEXT):
            found[name] = value
        elif _is_one_number(value):
            found[name] = value.item()
        elif isinstance(value, Real):
            found[name] = float(value)
    return found


def _is_one_number(value: Any) -> bool:
    """Whether it is a tensor or an array with one element."""
    shape = getattr(value, "shape", None)
    return isinstance(shape, tuple) and all(size == 1 for size in shape) and hasattr(value, "item")
