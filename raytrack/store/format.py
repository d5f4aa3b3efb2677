"""The stored form of events. docs/format.md describes the same, and a change here is a new format version.

A record is a header line with a version, a length and a checksum, and then one event on each line.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import orjson

from raytrack.engine import events
from raytrack.engine.events import Event
from raytrack.engine.rows import CHECKPOINT_NAME
from raytrack.metrics import codec
from raytrack.metrics.limits import ReportError

FORMAT = 4

_NUMBER = (int, float)
_NONE = type(None)
_Fields = dict[str, type | tuple[type, ...]]


class _Kind(NamedTuple):
    event: type
    required: _Fields
    optional: _Fields


_KINDS = {
    "trial": _Kind(events.Named, {"trial_id": str, "name": str}, {"tag": str}),
    "added": _Kind(
        events.Added,
        {"trial_id": str, "like": str, "config": dict, "changes": dict, "time": _NUMBER},
        {"source": dict, "t": _NUMBER},
    ),
    "start": _Kind(
        events.Started,
        {"step": _NUMBER, "config": dict, "source": (dict, _NONE), "time": _NUMBER},
        {"gpus": _NUMBER, "held_since": _NUMBER, "nodes": list},
    ),
    "row": _Kind(events.Reported, {"metrics": dict}, {"time": _NUMBER, "saving": _NUMBER, "validating": _NUMBER}),
    "saving": _Kind(events.SaveBegan, {"name": str, "time": _NUMBER}, {}),
    "checkpoint": _Kind(
        events.Committed,
        {"name": str, "metrics": dict, "time": _NUMBER},
        {"files": dict, "protected": str, "resumable": bool, "doubt": str, "scored_later": bool, "arrived": _NUMBER},
    ),
    "abandon": _Kind(events.Abandoned, {"name": str, "reason": str, "cut_short": bool}, {}),
    "evict": _Kind(events.Evicted, {"name": str}, {}),
    "diagnosis": _Kind(events.Diagnosed, {"name": str}, {"problem": str}),
    "spoilt": _Kind(events.Spoilt, {}, {"step": _NUMBER}),
    "evaluation": _Kind(events.Scored, {"name": str, "evaluator": str, "metrics": dict}, {"problem": str}),
    "outcomes": _Kind(
        events.Counted,
        {"metric": str, "prompt_set": str, "counts": bytes},
        {"prompts": bytes, "name": str, "completions": bytes},
    ),
    "decision": _Kind(
        events.Decided,
        {"action": str, "cause": str, "reason": str, "peers": dict},
        dict.fromkeys(("score", "rung", "cutoff", "allowance", "t", "time", "global_step"), object),
    ),
    "failure": _Kind(
        events.Failed,
        {"error": str, "time": _NUMBER},
        {
            "trace": str,
            "kind": str,
            "step": _NUMBER,
            "global_step": int,
            "reports": int,
            "saved": _NUMBER,
            "nodes": list,
            "log": str,
            "silent": _NUMBER,
            "final": str,
        },
    ),
    "state": _Kind(events.StateChanged, {"state": str, "time": _NUMBER}, {}),
    "session": _Kind(
        events.SessionBegan,
        {"retention": dict, "scheduler": dict, "time": _NUMBER},
        {
            "metric": str,
            "mode": str,
            "trials": object,
            "evaluators": list,
            "stopper": str,
            "samples": int,
            "space": dict,
            "resumed": bool,
            "snapshot": str,
            "replaced": list,
        },
    ),
    "finalist": _Kind(
        events.Revalidated,
        {
            "round": int,
            "metric": str,
            "trial_id": str,
            "step": _NUMBER,
            "time": _NUMBER,
            "entrant": int,
            "score": _NUMBER,
            "low": object,
            "high": object,
            "rollouts_per_prompt": object,
            "tied": bool,
        },
        {"mode": str, "name": str, "k": int},
    ),
}
_NAMES = {kind.event: name for name, kind in _KINDS.items()}


class DamagedRecord(ValueError):
    """A record that does not hold what was written to it."""


class NewerFormat(ValueError):
    """A record that only a later raytrack can read."""


def as_dict(event: Event) -> dict[str, Any]:
    name = _NAMES[type(event)]
    kind = _KINDS[name]
    return {"event": name} | {field: getattr(event, field) for field in (*kind.required, *kind.optional)}


def encode(event: Event) -> tuple[bytes, ReportError | None]:
    """Return an event's line, and the limit that it was cut down to fit, if any."""
    fields = {key: value for key, value in as_dict(event).items() if value is not None or key == "source"}
    try:
        return codec.dumps(fields), None
    except ReportError as error:
        # A report that did not come through session.report is already on the driver, and must not end the sweep.
        del error.path[:1]
        smaller = {
            key: _within_limits(fields[key]) for key in ("metrics", "config", "source", "space") if key in fields
        }
        return codec.dumps(fields | smaller), error


def record(lines: Iterable[bytes]) -> bytes:
    """Join encoded events into a record."""
    body = bytearray()
    for line in lines:  # One at a time: orjson leaves each in a buffer of several kilobytes.
        body += line + b"\n"
    return framed(body)


def framed(body: bytes | bytearray) -> bytes:
    """Put the header before a record's body."""
    return b'{"raytrack":%d,"bytes":%d,"crc32":%d}\n' % (FORMAT, len(body), zlib.crc32(body)) + body


def bodies(stream: IO[bytes], where: str) -> Iterator[bytes]:
    """Give the checked body of each record in ``stream``, which must hold at least one."""
    try:
        head = stream.readline()
        while True:
            header = orjson.loads(head)
            if header["raytrack"] > FORMAT:
                raise NewerFormat(
                    f"{where} has format version {header['raytrack']}, and this raytrack reads up to {FORMAT}. "
                    "Upgrade raytrack to open it."
                )
            size = -1  # In the first format, a record takes the rest of its file.
            if header["raytrack"] > 1:
                size = header["bytes"]
            body = stream.read(size)
            if header["crc32"] != zlib.crc32(body):
                raise ValueError("its checksum does not match")
            yield body
            head = stream.readline()
            if not head:
                return
    except NewerFormat:
        raise
    except (ValueError, LookupError, TypeError, OSError) as error:
        raise DamagedRecord(f"{where} is damaged ({error!s:.100})") from None


def decode(body: bytes, where: str) -> list[Event]:
    """Read the events of a record's body. Kinds of event that this version does not know are skipped."""
    try:
        lines = map(codec.loads, body.splitlines())
        return [_event(fields) for fields in lines if fields["event"] in _KINDS]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedRecord(f"{where} is damaged ({error!s:.100})") from None


def _event(fields: dict[str, Any]) -> Event:
    name = fields["event"]
    kind = _KINDS[name]
    arguments = {field: fields[field] for field in kind.required}
    arguments |= {field: fields[field] for field in kind.optional if fields.get(field) is not None}
    for field, value in arguments.items():
        if not isinstance(value, kind.required.get(field) or kind.optional[field]):
            raise ValueError(f"the {field} of its {name} event is a {type(value).__name__}")
    _check_folders(name, arguments)
    event: Event = kind.event(**arguments)
    return event


def _check_folders(event_name: str, fields: dict[str, Any]) -> None:
    """Check what an event says of folders and their files. Its names become paths, which may be deleted."""
    checkpoints = []
    if "name" in fields and event_name != "trial":
        checkpoints.append(fields["name"])
    trials = fields.get("replaced", ())
    source = fields.get("source")
    if source:
        checkpoints.append(source["name"])
        if not isinstance(source["metrics"], dict):
            raise ValueError("its source has no metrics")
        trials = [source["trial"]]

    for trial in trials:
        if "/" in trial or trial in ("", ".", ".."):
            raise ValueError(f"{trial!r} is not a trial's folder")
    for checkpoint in checkpoints:
        if not CHECKPOINT_NAME.fullmatch(checkpoint):
            raise ValueError(f"{checkpoint!r} is not a checkpoint's name")
    if "/" in fields.get("log", ""):
        raise ValueError(f"{fields['log']!r} is not a file in a trial's folder")
    if not all(isinstance(node, str) for node in fields.get("nodes", ())):
        raise ValueError("it has a node whose id is not a string")
    if not all(isinstance(size, int) for size in fields.get("files", {}).values()):
        raise ValueError("its manifest has a size that is not a whole number")


def _within_limits(value: object, depth: int = 0) -> object:
    """Keep the numbers and short strings of the first few levels, which is where scores are."""
    if isinstance(value, dict) and (depth == 0 or (depth < 3 and len(value) <= 10_000)):
        return {key: _within_limits(item, depth + 1) for key, item in list(value.items())[:100_000]}
    small = isinstance(value, int | float | None) or (isinstance(value, str) and len(value) <= 1000)
    if small or getattr(value, "shape", None) == ():
        return value
    return codec.unstored(value)
