"""No trial pushes to the Hugging Face Hub, as all would push to one repository and the last would win."""

from typing import Any

from raytrack._log import Once

_once = Once()


def skip_push(*arguments: Any, **options: Any) -> None:
    """Stand in for a method that would push, or create a repository."""
    _once.warn(
        "push", "push_to_hub is set aside, as no trial is pushed to the Hub. Push the sweep's winner afterwards."
    )
