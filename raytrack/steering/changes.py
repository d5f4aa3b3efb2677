"""Turn the NAME=VALUE words of ``raytrack add`` into changes to a config. ``adding.py`` makes the requests of them."""

import ast
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from raytrack.engine.rows import Row
from raytrack.metrics.lookup import suggest
from raytrack.metrics.shape import is_plain, merged

KeyPath = tuple[Any, ...]  # The keys that lead to a value in a nested config.
_UNFIT = object()  # In place of a value, as None is one.


def values_by_path(config: Row, words: Sequence[str], trial_id: str) -> dict[KeyPath, list[Any]]:
    """Read the values that the words give to each place in a trial's config. One that is repeated counts once."""
    present = dict(leaves(config))
    paths = {}
    for separator in "./":
        for path in present:
            paths[separator.join(map(str, path))] = path

    values: dict[KeyPath, dict[str, Any]] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise ValueError(f"{word!r} is not NAME=VALUE")
        if name not in paths:
            known = ["/".join(map(str, path)) for path in present]
            raise ValueError(f"{name!r} is not in the config of trial {trial_id}. {suggest(name, known)}")
        path = paths[name]
        value = _value(name, text, present[path])
        values.setdefault(path, {})[repr(value)] = value
    return {path: list(distinct.values()) for path, distinct in values.items()}


def combinations(values: dict[KeyPath, list[Any]]) -> Iterator[Row]:
    """Yield the changes of each trial: one for each way to choose a value at every path."""
    for choice in itertools.product(*values.values()):
        changes: Row = {}
        for path, value in zip(values, choice, strict=True):
            changes = merged(changes, _nested(path, value))
        yield changes


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each value of a nested config, with its path."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def _nested(path: KeyPath, value: Any) -> Any:
    for key in reversed(path):
        value = {key: value}
    return value


def _value(name: str, text: str, present: Any) -> Any:
    """Read what was typed as a value of the kind that the config has there."""
    if getattr(present, "shape", None) == ():
        present = present.tolist()  # A scalar of numpy or torch.
    if not is_plain(present):
        raise ValueError(f"{name!r} holds an object, and a request can give only numbers, text and lists")
    if isinstance(present, str):
        return text
    value = _converted(_parsed(text), text, present)
    if value is _UNFIT:
        raise ValueError(f"{name!r} is {present!r:.60}, so it takes {_kind_of(present)}, and not {text!r:.60}")
    return value


def _parsed(text: str) -> Any:
    value: Any = text
    for read in (float, ast.literal_eval, json.loads):  # The last that can read it counts.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text)
    return value


def _converted(value: Any, text: str, present: Any) -> Any:
    """Convert a value that was typed as ``text`` to the type of ``present``. ``_UNFIT`` if it cannot replace that."""
    if not is_plain(value) or isinstance(value, dict):
        return _UNFIT
    if value is None or present is None:
        return value
    if isinstance(present, bool) and isinstance(value, bool):
        return value
    if isinstance(present, list | tuple) and isinstance(value, list | tuple):
        return type(present)(value)
    if type(present) not in (int, float) or type(value) not in (int, float):
        return _UNFIT
    if type(present) is float:
        try:
            return float(value)
        except OverflowError:
            return _UNFIT
    if isinstance(value, float) and value.is_integer() and "." not in text:
        return int(value)  # Such as 1e3.
    return value


def _kind_of(present: Any) -> str:
    if isinstance(present, bool):
        return "true or false"
    if isinstance(present, list | tuple):
        return "a list"
    return "a number"
