"""Turn a trial's rows into an Arrow table or a Parquet file, for compaction and for those who read history."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrack.engine.rows import Row
from raytrack.metrics.shape import flatten
from raytrack.store.folder import Folder

HISTORY = "history.parquet"
KEYS = ("trial_id", "training_iteration")
IN_MEMORY = 8 * 2**20  # A larger file is put together on local disk.
_CHUNK_VALUES = 200_000
# Dictionaries and statistics cost more than they save on a column of a few thousand floats.
_OPTIONS = {"use_dictionary": False, "write_statistics": False, "store_schema": False}


def from_rows(trial_id: str, rows: Sequence[Row]) -> pa.Table:
    """Make a table with the key columns first, and then a column for each flat name."""
    id_column, step_column = KEYS
    values: defaultdict[str, list[Any]] = defaultdict(lambda: [None] * len(rows))
    values[step_column] = [None] * len(rows)
    for index, row in enumerate(rows):
        for name, value in flatten(row).items():
            values[name][index] = value
    columns = {_storable(name): _column(column) for name, column in values.items() if name != id_column}
    return pa.table({id_column: pa.array([trial_id] * len(rows), pa.string()), **columns})


def write(folder: Folder, trial_id: str, rows: Iterable[Row]) -> None:
    """Store a trial's history, a chunk of rows at a time.

    A later row can add a column or widen one, so the chunks are set aside until the last is known.
    """
    with SpooledTemporaryFile(IN_MEMORY) as aside, SpooledTemporaryFile(IN_MEMORY) as file:
        chunks = _chunks(trial_id, iter(rows))
        first = next(chunks)
        sizes = []
        shapes = [first.schema.empty_table()]
        for chunk in chunks:
            sizes.append(aside.write(to_parquet(chunk)))
            shapes.append(chunk.schema.empty_table())
        if sizes:
            aside.seek(0)
            shape = join(shapes)
            with pq.ParquetWriter(file, shape.schema, **_OPTIONS) as writer:
                writer.write_table(join([shape, first]).cast(shape.schema))
                for size in sizes:
                    writer.write_table(join([shape, read(aside.read(size), None)]).cast(shape.schema))
        else:
            file.write(to_parquet(first))
        file.seek(0)
        folder.write(HISTORY, file)


def _chunks(trial_id: str, rows: Iterator[Row]) -> Iterator[pa.Table]:
    count = 512
    while chunk := list(islice(rows, count)):
        table = from_rows(trial_id, chunk)
        count = max(16, _CHUNK_VALUES // table.num_columns)
        yield table


def to_parquet(table: pa.Table) -> bytes:
    stream = pa.BufferOutputStream()
    pq.write_table(table, stream, **_OPTIONS)
    return bytes(stream.getvalue().to_pybytes())


def read(data: bytes, columns: Sequence[str] | None) -> pa.Table:
    file = pq.ParquetFile(pa.BufferReader(data))
    if columns is not None:
        columns = chosen(file.schema_arrow.names, columns)
    return file.read(columns, use_threads=False)


def chosen(names: Iterable[str], columns: Sequence[str]) -> list[str]:
    """The key columns and those asked for. The name of a group takes all that is in it."""
    groups = tuple(f"{column}/" for column in columns)
    return [name for name in names if name in KEYS or name in columns or name.startswith(groups)]


def join(tables: list[pa.Table]) -> pa.Table:
    """Stack the trials. A column with several types becomes floats if all are numbers, else text."""
    if not tables:
        return pa.table({KEYS[0]: pa.array([], pa.string()), KEYS[1]: pa.array([], pa.int64())})
    if all(table.schema.equals(tables[0].schema) for table in tables):
        return pa.concat_tables(tables)
    kinds: dict[str, set[pa.DataType]] = {}
    for table in tables:
        for name, kind in zip(table.schema.names, table.schema.types, strict=True):
            if kind != pa.null():
                kinds.setdefault(name, set()).add(kind)
    mixed = {name: _common(column_kinds) for name, column_kinds in kinds.items() if len(column_kinds) > 1}
    return pa.concat_tables([_widened(table, mixed) for table in tables], promote_options="default")


def _common(kinds: set[pa.DataType]) -> pa.DataType | None:
    """Return the type of floats, or of lists of them, if that holds all of ``kinds``."""
    if all(map(pa.types.is_list, kinds)):
        inner = _common({kind.value_type for kind in kinds} - {pa.null()})
        if inner is None:
            return None
        return pa.list_(inner)
    if all(map(is_number, kinds)):
        return pa.float64()
    return None


def _widened(table: pa.Table, mixed: dict[str, pa.DataType | None]) -> pa.Table:
    """Cast each of the ``mixed`` columns to its common type, or to text where there is none."""
    for name, kind in mixed.items():
        index = table.schema.get_field_index(name)
        if index < 0:
            continue
        column = table.column(index)
        if kind is None:
            table = table.set_column(index, name, _texts(column.to_pylist()))
        else:
            table = table.set_column(index, name, column.cast(kind, safe=False))
    return table


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _column(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values))
    if any(issubclass(kind, np.generic | np.ndarray) for kind in kinds):
        values = [value.tolist() if isinstance(value, np.generic | np.ndarray) else value for value in values]
        kinds = set(map(type, values))
    kinds.discard(type(None))
    try:
        if len(kinds) > 1 and kinds <= {bool, int, float}:
            return pa.array([None if value is None else float(value) for value in values])
        if len(kinds) <= 1 or kinds == {list, tuple}:
            column = pa.array(values)
            if _fits_parquet(column.type):
                return column
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
        pass  # Arrow has no one type for these values.
    return _texts(values)


def _fits_parquet(kind: pa.DataType, depth: int = 0) -> bool:
    if pa.types.is_list(kind):
        return depth < 8 and _fits_parquet(kind.value_type, depth + 1)
    return not pa.types.is_nested(kind)


def _texts(values: list[Any]) -> pa.Array:
    return pa.array([None if value is None else _storable(_text(value)) for value in values], pa.string())


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        return str(value)


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
