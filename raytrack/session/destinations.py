"""Where this process's reports go."""

import sys
from typing import Any, Protocol

worker: Any = None  # The destination in a worker of ``as_trainable``.


class Destination(Protocol):
    @property
    def has_ranks(self) -> bool: ...

    @property
    def plan(self) -> dict[str, Any] | None: ...

    def checkpoint(self) -> Any: ...

    def send(self, metrics: dict[str, Any], checkpoint: Any, any_saves: bool) -> None: ...


def current() -> Destination | None:
    """``None`` outside Ray."""
    if worker is not None or "ray.train" not in sys.modules:
        return worker
    from raytrack._ray.context import destination

    return destination()
