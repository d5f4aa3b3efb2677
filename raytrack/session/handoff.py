"""The one place where a finished report is handed to Ray."""

from typing import Any

from raytrack._log import Once
from raytrack.session.destinations import Destination

_once = Once()


def hand_over(destination: Destination | None, metrics: dict[str, Any], checkpoint: Any, any_saves: bool) -> None:
    """Every rank calls this once for each report, in order, with the merged metrics and its own checkpoint."""
    if destination is not None:
        destination.send(metrics, checkpoint, any_saves)
    elif any_saves:
        _once.warn("no ray", "Outside Ray, session.report leaves a checkpoint where it is and tracks nothing.")
