"""Read back an offline run: a 7-byte header, then LevelDB's log framing around protobuf records."""

import json
import struct
from dataclasses import dataclass, field

from wandb.proto.wandb_internal_pb2 import Record

BLOCK = 32768


@dataclass
class Run:
    id: str = ""
    rows: list = field(default_factory=list)
    configs: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    step_metrics: dict = field(default_factory=dict)
    artifacts: int = 0
    exit_code: int | None = None


def records(data):
    at, pieces = 7, b""
    while at + 7 <= len(data):
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read(path):
    run = Run()
    for record in records(path.read_bytes()):
        match record.WhichOneof("record_type"):
            case "run":
                run.id = record.run.run_id
            case "history":
                run.rows.append(values(record.history.item))
            case "config":
                run.configs.append(values(record.config.update))
            case "summary":
                run.summary |= values(record.summary.update)
            case "metric":
                run.step_metrics[record.metric.glob_name or record.metric.name] = record.metric.step_metric
            case "artifact":
                run.artifacts += 1
            case "exit":
                run.exit_code = record.exit.exit_code
    return run


def stored(folder):
    return [read(path) for path in sorted(folder.glob("**/wandb/offline-run-*/*.wandb"))]
