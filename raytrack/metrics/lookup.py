"""The one rule that turns a metric's name into its value."""

import difflib
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

MISSING: Any = object()
_WORDS = {"True": True, "False": False, "None": None}
_MOST_NAMES = 5000


def unflattened_lookup(flat_key: str, lookup: Any, delimiter: str = "/", default: Any = MISSING) -> Any:
    """Find ``flat_key`` in any mix of nested dicts, keys with the delimiter, int keys and sequences.

    The longest literal key wins, and a dead end falls back to a shorter one. A name that fits two
    values gives a warning. A miss returns ``default``, or raises a ``KeyError`` with the nearest names.

    Args:
        flat_key: A name such as ``val/loss``.
        lookup: The metrics.
        delimiter: What separates the levels of the name.
        default: What a miss returns.

    >>> unflattened_lookup("val/math/pass@4", {"val": {"math/pass@4": 0.5}})
    0.5
    >>> unflattened_lookup("by_k/1", {"by_k": [0.1, 0.3]})
    0.3
    """
    if not isinstance(flat_key, str):
        raise TypeError(f"a metric's name must be a string, got {flat_key!r}")
    if not delimiter:
        raise ValueError("the delimiter must not be empty")
    for _, value in _matches(flat_key, lookup, delimiter):
        doubt = ambiguity(flat_key, lookup, delimiter)
        if doubt:
            warnings.warn(doubt, stacklevel=2)
        return value
    if default is not MISSING:
        return default
    raise KeyError(f"{flat_key!r} was not found. {suggest(flat_key, names(lookup, delimiter))}")


def find(name: str, metrics: Mapping[Any, Any]) -> Any:
    """``unflattened_lookup`` for hot paths: silent, with ``MISSING`` for a miss."""
    if name in metrics:
        return metrics[name]
    for _, value in _matches(name, metrics, "/"):
        return value
    return MISSING


def ambiguity(name: str, metrics: Any, delimiter: str = "/") -> str | None:
    """Say which two values ``name`` could mean, if there are two."""
    paths = [path for path, _ in islice(_matches(name, metrics, delimiter), 2)]
    if len(paths) < 2:
        return None
    return f"{name!r} names both {_as_subscripts(paths[0])} and {_as_subscripts(paths[1])}; the first is used"


def _as_subscripts(path: tuple[Any, ...]) -> str:
    return "".join(f"[{key!r}]" for key in path)


def as_score(value: Any) -> float | None:
    """A value as something to rank by; ``None`` if it is missing, NaN, infinite or not one number."""
    if getattr(value, "shape", None) in ((), (1,)):
        value = value.item()
    elif isinstance(value, list) and len(value) == 1:  # What a tensor of shape (1,) is reported as.
        value = value[0]
    if not isinstance(value, Real):
        return None
    try:
        number = float(value)
    except OverflowError:
        return None
    if not math.isfinite(number):
        return None
    return number


def score(name: str | None, metrics: Mapping[Any, Any]) -> float | None:
    """Look a metric up as something to rank by."""
    if name is None:
        return None
    return as_score(find(name, metrics))


def sibling(name: str, leaf: str) -> str:
    """The name of ``leaf`` in the group that holds ``name``."""
    return name[: name.rfind("/") + 1] + leaf


def names(metrics: Any, delimiter: str = "/") -> list[str]:
    """The names of the values in ``metrics``; the shallowest few thousand where there are more."""
    leaves: list[str] = []
    queue = [("", metrics)]
    for prefix, node in queue:
        room = _MOST_NAMES - len(leaves) - len(queue) + 1
        for key, value in islice(_children(node), room):
            if isinstance(value, Mapping) or (_indexable(value) and 0 < len(value) <= 16):
                queue.append((f"{prefix}{key}{delimiter}", value))
            else:
                leaves.append(f"{prefix}{key}")
    return leaves


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return node.items()
    if _indexable(node):
        return enumerate(node)
    return ()


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with up to three of ``known``, likeliest first. The right name in the wrong group leads."""
    known = sorted(known)
    misplaced = [other for other in known if other.endswith(f"/{name}") or name.endswith(f"/{other}")]
    similar = difflib.get_close_matches(name, known, cutoff=0)
    nearest = list(dict.fromkeys(misplaced + similar))[:3]
    if not nearest:
        return "There are no names at all."
    return f"Nearest names: {', '.join(map(repr, nearest))}."


def _matches(name: str, root: Any, delimiter: str) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Every reading of ``name``, as keys and value, the preferred one first."""
    parts = name.split(delimiter)
    stack: list[tuple[Any, int, tuple[Any, ...]]] = [(root, 0, ())]
    # Holding each visited node keeps its id from being reused; skipping it keeps backtracking polynomial.
    visited = {}
    while stack:
        node, start, path = stack.pop()
        if start == len(parts):
            yield path, node
        elif (id(node), start) not in visited:
            visited[id(node), start] = node
            for end in range(start + 1, len(parts) + 1):
                keys = _keys(delimiter.join(parts[start:end]), node)
                stack.extend((node[key], end, (*path, key)) for key in keys)


def _keys(text: str, node: Any) -> list[Any]:
    """The keys of ``node`` that are spelt ``text``, the preferred one last."""
    typed = _WORDS.get(text, MISSING)
    if text[-1:].isdigit():
        try:
            typed = _number(text)
        except ValueError:
            typed = MISSING
    if isinstance(node, Mapping):
        return [key for key in (typed, text) if key is not MISSING and key in node]
    if type(typed) is int and _indexable(node) and -len(node) <= typed < len(node):
        return [typed]
    return []


def _number(text: str) -> float:
    if text.lstrip("-").isdigit():
        return int(text)
    return float(text)


def _indexable(node: Any) -> bool:
    if isinstance(node, np.ndarray):
        return node.ndim > 0
    return isinstance(node, Sequence) and not isinstance(node, str | bytes)
