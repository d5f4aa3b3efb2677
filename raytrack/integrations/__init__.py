"""``fit`` for the trainers of transformers, TRL and Lightning. Each module is imported on first use."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("lightning", "transformers", "trl"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
