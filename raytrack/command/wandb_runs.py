"""The driver's side of W&B in a sweep file's sweep."""

from typing import Any

import raytrack


def wandb_callbacks(place: dict[str, str]) -> list[Any]:
    """``place`` has the file's ``project`` and ``entity``."""
    return [raytrack.WandbCallback(**place)] if place else []  # type: ignore[arg-type]
