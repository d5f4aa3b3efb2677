"""The driver's side of W&B in a sweep file's sweep."""

from typing import Any

from raytrack._log import logger


def wandb_callbacks(place: dict[str, str]) -> list[Any]:
    """``place`` has the file's ``project`` and ``entity``. Without an account, the runs are logged offline."""
    if not place:
        return []
    from raytrack.integrations.wandb import client
    from raytrack.integrations.wandb.for_commands import CommandCallback

    options: dict[str, Any] = {"settings": {}}
    if client.mode_of(options) == "online" and not client.has_key(options):
        logger.info("There is no W&B API key, so the runs are logged offline. `raytrack sync` can send them later.")
        options["mode"] = "offline"
    return [CommandCallback(**place, **options)]  # type: ignore[arg-type]
