"""Values to JSON and back with their types, and without pickle.

What JSON cannot say is written as ``{"$": tag, "v": payload}``. docs/format.md lists the tags.
"""

import base64
import reprlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from datetime import date, datetime
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from raytrack.metrics.limits import Allowance, ReportError
from raytrack.metrics.plain import is_tensor, to_numpy

_COLLECTIONS = {tuple: "tuple", set: "set", frozenset: "frozenset"}
_NUMPY_KINDS = "biufcU"
_REPR = reprlib.Repr()
_REPR.maxother = 200


def dumps(value: Any) -> bytes:
    """One line of JSON. Raises ``ReportError`` past the limits."""
    # The depth starts below zero so that a journal event's own envelope does not count against a report.
    return orjson.dumps(_encode(value, -1, Allowance()))


def loads(line: bytes) -> Any:
    """The inverse of ``dumps``. An object of an unknown type comes back as ``"<repr ...>"``."""
    value = orjson.loads(line)
    if b'"$"' not in line:  # Nothing in it is tagged.
        return value
    return _decode(value)


def unstored(value: Any) -> str:
    return f"<repr {_REPR.repr(value)}>"


def _tagged(tag: str, payload: Any) -> dict[str, Any]:
    return {"$": tag, "v": payload}


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _encode(value: Any, depth: int, allowance: Allowance) -> Any:
    kind = type(value)
    if kind is float:
        if value - value == 0:  # It is finite, and this takes no call.
            return value
        return _tagged("float", repr(value))
    if kind is int:
        if -(2**63) <= value < 2**63:
            return value
        return _tagged("int", hex(value))
    if kind is str:
        allowance.spend(len(value))
        if value.isascii():
            return value
        return _encode_text(value)
    if kind is bool or value is None:
        return value
    if kind is dict or isinstance(value, Mapping):
        return _encode_mapping(value, depth, allowance)
    if isinstance(value, list | tuple | set | frozenset):
        allowance.enter(len(value), depth)
        items = [_encode(item, depth + 1, allowance) for item in value]
        for base, tag in _COLLECTIONS.items():
            if isinstance(value, base):
                return _tagged(tag, items)
        return items
    return _encode_rare(value, depth, allowance)


def _encode_text(text: str) -> Any:
    """Return the same text, unless it has a lone surrogate, which UTF-8 cannot hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return _tagged("str", _text(text.encode(errors="surrogatepass")))
    return text


def _encode_mapping(mapping: Mapping[Any, Any], depth: int, allowance: Allowance) -> Any:
    allowance.enter(len(mapping), depth)
    encoded = {}
    is_json_object = "$" not in mapping and type(mapping) is not OrderedDict
    for key, item in mapping.items():
        if type(key) is not str or not (key.isascii() or _encode_text(key) is key):
            is_json_object = False
        # Most of a report is finite floats, so they skip the call.
        if type(item) is float and item - item == 0:
            encoded[key] = item
            continue
        try:
            encoded[key] = _encode(item, depth + 1, allowance)
        except ReportError as error:
            error.path.insert(0, key)
            raise
    if is_json_object:
        return encoded
    pairs = [[_encode(key, depth + 1, allowance), item] for key, item in encoded.items()]
    if type(mapping) is OrderedDict:
        return _tagged("ordered", pairs)
    return _tagged("dict", pairs)


def _encode_rare(value: Any, depth: int, allowance: Allowance) -> Any:
    if is_tensor(value):
        return _encode(to_numpy(value)[()], depth, allowance)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in _NUMPY_KINDS:
        allowance.spend(value.nbytes)
        shape = None
        if isinstance(value, np.ndarray):
            shape = list(value.shape)
        array = np.asarray(value)
        return _tagged("numpy", [array.dtype.str, shape, _text(array.tobytes())])
    if isinstance(value, bytes):
        allowance.spend(len(value))
        return _tagged("bytes", _text(value))
    if isinstance(value, datetime):
        return _tagged("datetime", value.isoformat())
    if isinstance(value, date):
        return _tagged("date", value.isoformat())
    if isinstance(value, complex):
        return _tagged("complex", repr(complex(value)))
    if isinstance(value, Path):
        return _tagged("path", _encode(str(value), depth, allowance))
    # A subclass, such as an enum, is stored as its base.
    for base, exact in ((float, float.__float__), (int, int.__int__), (str, str.__str__)):
        if isinstance(value, base):
            return _encode(exact(value), depth, allowance)  # type: ignore[arg-type]
    return _encode(unstored(value), depth, allowance)


def _decode_numpy(payload: list[Any]) -> Any:
    name, shape, data = payload
    dtype = np.dtype(name)
    if dtype.kind not in _NUMPY_KINDS:
        raise ValueError(f"arrays of {name!r} are not stored")
    array = np.frombuffer(base64.b64decode(data), dtype)
    if shape is None:
        return array[0]
    return array.reshape(shape).copy()


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "int": lambda digits: int(digits, 16),
    "str": lambda data: base64.b64decode(data).decode(errors="surrogatepass"),
    "bytes": base64.b64decode,
    "complex": complex,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "path": Path,
    "numpy": _decode_numpy,
    "dict": dict,
    "ordered": OrderedDict,
    **{tag: base for base, tag in _COLLECTIONS.items()},
}


def _decode(value: Any) -> Any:
    if type(value) is list:
        return [_decode(item) for item in value]
    if type(value) is not dict:
        return value
    if "$" in value:
        return _DECODERS[value["$"]](_decode(value["v"]))
    # Most of a report is floats, so they skip the call.
    return {key: item if type(item) is float else _decode(item) for key, item in value.items()}
