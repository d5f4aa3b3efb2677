"""Flat and merged views of nested metrics. The metrics themselves are never changed."""

from collections.abc import Mapping
from typing import Any


def flatten(metrics: Mapping[Any, Any]) -> dict[str, Any]:
    """Give each value its slash name.

    Where two values share a name, the one that ``unflattened_lookup`` finds keeps it and the other
    gets a ``#`` after it, so that neither is lost.
    """
    flat: dict[str, Any] = {}
    groups = []
    for key, value in metrics.items():
        if isinstance(value, dict):
            groups.append((str(key), value))
        elif type(key) is str:
            if key in flat:
                _place(flat, key, flat[key])
            flat[key] = value
        else:
            _place(flat, str(key), value)
    for prefix, group in sorted(groups, key=lambda pair: -pair[0].count("/")):
        for name, value in flatten(group).items():
            _place(flat, f"{prefix}/{name}", value)
    return flat


def _place(flat: dict[str, Any], name: str, value: Any) -> None:
    while name in flat:
        name += "#"
    flat[name] = value


def merged(base: Mapping[Any, Any], extra: Mapping[Any, Any]) -> dict[Any, Any]:
    """``base`` with ``extra`` laid over it, group by group."""
    result = dict(base)
    for key, value in extra.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = merged(base[key], value)
        else:
            result[key] = value
    return result


def is_plain(value: Any) -> bool:
    """Whether it has only JSON's kinds of value, and none that the journal could store only as its repr."""
    if isinstance(value, dict):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, str):
        return not value.startswith("<repr ")
    return isinstance(value, int | float | None)
