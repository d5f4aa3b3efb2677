"""Per-prompt outcomes in storage: as events in a trial's journal, and as Parquet once the trial has ended."""

import io
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from tempfile import SpooledTemporaryFile
from typing import Any
from urllib.parse import quote

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raytrack.engine.events import Counted
from raytrack.passk.completions import unpack
from raytrack.store.folder import Folder
from raytrack.store.table import IN_MEMORY

_GROUP_ROWS = 500_000
_OPTIONS = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 2**28}


def of(trial_id: str, step: Any, ids: pa.Array, n: np.ndarray, passes: np.ndarray) -> pa.Table:
    """Make the table of one validation's outcomes, with a row for each prompt."""
    return pa.table(
        {
            "trial_id": pa.repeat(trial_id, len(ids)),
            "training_iteration": pa.repeat(int(step), len(ids)),
            "prompt_id": ids,
            "n": pa.array(n, pa.int32()),
            "passes": pa.array(passes, pa.int32()),
        }
    )


def completions_of(trial_id: str, step: Any, ids: pa.Array, texts: Sequence[str], passed: Sequence[bool]) -> pa.Table:
    """Make the table of one validation's sampled completions."""
    keys = of(trial_id, step, ids, np.zeros(len(ids)), np.zeros(len(ids))).select(range(3))
    keys = keys.append_column("completion", pa.array(texts, pa.string()))
    return keys.append_column("passed", pa.array(passed, pa.bool_()))


def join(tables: Iterable[pa.Table]) -> pa.Table:
    """Stack tables of outcomes. Where some ids are integers and others text, all become text."""
    parts = [part for part in tables if len(part)]
    if not parts:
        return of("", 0, pa.array([], pa.int64()), np.zeros(0), np.zeros(0))
    if len({part["prompt_id"].type for part in parts}) > 1:
        parts = list(map(with_text_ids, parts))
    return pa.concat_tables(parts)


def at(table: pa.Table, trial_id: str, step: Any) -> pa.Table:
    """Select the outcomes of one trial at one step."""
    return table.filter(pc.and_(pc.equal(table["trial_id"], trial_id), pc.equal(table["training_iteration"], step)))


def group_of(metric: str, counted: Collection[str]) -> str:
    """Return the name under which a metric's outcomes are kept.

    A pass@k over all the prompts of a group, such as ``val/pass_k``, stands for that group.
    """
    match = re.fullmatch(r"(?:(.*?)/)??(?:pooled/)?pass(?:_k|@\d+)", metric)
    if match is None or metric in counted:
        return metric
    group = match[1] or ""
    if group in counted:
        return group
    return metric


def k_in(metric: str) -> int | None:
    """Return the k of a name such as ``val/pass@4``."""
    match = re.search(r"(?:^|/)pass@(\d+)$", metric)
    if match is None:
        return None
    return int(match[1])


def advice(metric: str, counted: Collection[str]) -> str:
    """Say what to do about outcomes of ``metric`` that were asked for and not found."""
    if metric in counted:
        return "Its step has no validation that kept them."
    if counted:
        return f"There are outcomes of {', '.join(map(repr, sorted(counted)))}."
    return "Report score_rollouts(..., keep_outcomes=True) in a sweep with TrackingCallback."


def with_text_ids(table: pa.Table) -> pa.Table:
    return table.set_column(2, "prompt_id", table["prompt_id"].cast(pa.string()))


class Journalled:
    """A trial's outcomes, from its events, each with its row's step and whether that row is wanted."""

    def __init__(self, trial_id: str, events: Iterable[tuple[Counted, Any, bool]]) -> None:
        self._trial_id = trial_id
        self._ids: dict[str, pa.Array] = {}
        self.by_metric: dict[str, dict[Any, Counted]] = defaultdict(dict)
        for event, step, wanted in events:
            if event.prompts:
                self._ids[event.prompt_set] = pa.array(orjson.loads(zlib.decompress(event.prompts)))
            steps = self.by_metric[event.metric]
            if wanted and event.prompt_set in self._ids:  # A damaged record may have taken the ids with it.
                steps[step] = event

    def tables(self, metric: str, step: Any = None) -> Iterator[pa.Table]:
        for event_step, event in sorted(self.by_metric.get(metric, {}).items()):
            if step in (None, event_step):
                # The counts are 32-bit integers, stored as four planes of bytes so that they compress well.
                planes = np.frombuffer(zlib.decompress(event.counts), "u1").reshape(4, -1)
                n, passes = planes.T.copy().view("<i4").reshape(2, -1)
                yield of(self._trial_id, event_step, self._ids[event.prompt_set], n, passes)

    def completions(self, metric: str, step: Any = None) -> Iterator[pa.Table]:
        for event_step, event in sorted(self.by_metric.get(metric, {}).items()):
            if step in (None, event_step) and event.completions:
                places, passed, texts = zip(*unpack(event.completions), strict=True)
                ids = self._ids[event.prompt_set].take(list(places))
                yield completions_of(self._trial_id, event_step, ids, texts, passed)

    def write(self, folder: Folder) -> None:
        """Store a Parquet file for each metric."""
        for metric, steps in self.by_metric.items():
            empty = join([])
            groups = _grouped(self.tables(metric))
            if any(self._ids[event.prompt_set].type == pa.string() for event in steps.values()):
                empty = with_text_ids(empty)
                groups = map(with_text_ids, groups)
            with SpooledTemporaryFile(IN_MEMORY) as file:
                with pq.ParquetWriter(file, empty.schema, **_OPTIONS) as writer:
                    for group in groups:
                        writer.write_table(group)
                file.seek(0)
                folder.write(file_name(metric), file)


def _grouped(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Join tables into row groups. Parquet stores the ids once for each, and each is held in memory."""
    group = []
    rows = 0
    for table in tables:
        group.append(table)
        rows += len(table)
        if rows >= _GROUP_ROWS:
            yield join(group)
            group = []
            rows = 0
    if group:
        yield join(group)


def file_name(metric: str) -> str:
    name = quote(metric, safe="", errors="backslashreplace")
    if len(name) > 120:
        name = f"{name[:110]}-{zlib.crc32(name.encode()):08x}"
    return f"outcomes-{name}.parquet"


def to_parquet(table: pa.Table) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(table, buffer, **_OPTIONS)
    return buffer.getvalue()


def read(data: bytes, step: Any = None) -> pa.Table:
    """Read a Parquet file of outcomes. For one ``step``, only the row groups that may hold it are read."""
    if step is None:
        return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    file = pq.ParquetFile(pa.BufferReader(data), read_dictionary=["trial_id", "prompt_id"])
    groups = []
    for group in range(file.num_row_groups):
        steps = file.metadata.row_group(group).column(1).statistics
        if steps.min <= step <= steps.max:
            groups.append(group)
    table = file.read_row_groups(groups)
    table = table.filter(pa.array(table["training_iteration"].to_numpy() == step))
    without_dictionaries = [(field.name, getattr(field.type, "value_type", field.type)) for field in table.schema]
    return table.cast(pa.schema(without_dictionaries))
