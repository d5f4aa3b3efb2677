"""One record of a journal: a header with a version and a checksum, then an event on each line."""

import re
import zlib
from collections.abc import Iterable
from typing import Any

import orjson

from raytrack.metrics import codec

FORMAT = 1
Event = dict[str, Any]

# Nothing else is ever deleted as a checkpoint, and no such name can lead out of a trial's folder.
CHECKPOINT_NAME = re.compile(r"checkpoint_([0-9]{1,12})")

_NUMBER = (int, float)
_MAYBE = type(None)
_FIELDS: dict[str, dict[str, type | tuple[type, ...]]] = {
    "trial": {"trial_id": str, "name": str},
    "start": {"step": _NUMBER, "config": dict, "source": (dict, _MAYBE), "time": _NUMBER},
    "row": {"metrics": dict},
    "checkpoint": {"name": str, "metrics": dict, "time": _NUMBER},
    "evict": {"name": str},
    "evaluation": {"name": str, "evaluator": str, "metrics": dict},
    "decision": {"action": str, "cause": str, "reason": str, "peers": dict},
    "state": {"state": str, "time": _NUMBER},
    "session": {"retention": dict, "scheduler": dict, "time": _NUMBER},
}


class DamagedRecord(ValueError):
    """A record that does not hold what was written to it."""


class NewerFormat(ValueError):
    """A record that only a later raytrack can read."""


def pack(lines: Iterable[bytes]) -> bytes:
    body = bytearray()
    for line in lines:  # One at a time: orjson leaves each in a buffer of several kilobytes.
        body += line + b"\n"
    return b'{"raytrack":%d,"crc32":%d}\n' % (FORMAT, zlib.crc32(body)) + body


def unpack(data: bytes, where: str) -> list[Event]:
    head, _, body = data.partition(b"\n")
    try:
        header = orjson.loads(head)
        if header["raytrack"] > FORMAT:
            raise NewerFormat(
                f"{where} has format version {header['raytrack']}, and this raytrack reads up to {FORMAT}. "
                "Upgrade raytrack to open it."
            )
        if header["crc32"] != zlib.crc32(body):
            raise ValueError("its checksum does not match")
        return [_checked(codec.loads(line)) for line in body.splitlines()]
    except NewerFormat:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedRecord(f"{where} is damaged ({error!s:.100})") from None


def _checked(event: Event) -> Event:
    kind = event["event"]
    for name, expected in _FIELDS.get(kind, {}).items():
        if not isinstance(event[name], expected):
            raise ValueError(f"the {name} of its {kind} event is a {type(event[name]).__name__}")
    names = [event["name"]] if kind in ("checkpoint", "evict", "evaluation") else []
    if kind == "start" and (source := event["source"]):
        names.append(source["name"])
        if "/" in source["trial"] or source["trial"] in ("", ".", "..") or not isinstance(source["metrics"], dict):
            raise ValueError(f"{source['trial']!r} is not a trial's folder")
    for name in names:
        if not CHECKPOINT_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a checkpoint's name")
    return event
