"""Print lines, tables and JSON for the commands. What a user named is never read as markup or as control codes."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, is_dataclass
from typing import Any

import click
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from raytrack._log import printable
from raytrack.cli.phrases import cell


def show(*parts: RenderableType) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # A pipe or a file gets whole lines.
    for part in parts:
        if isinstance(part, str):
            console.print(line(part), soft_wrap=True)
        else:
            console.print(part, soft_wrap=False)


def show_json(value: Any) -> None:
    click.echo(json.dumps(_jsonable(value), indent=2))


def _jsonable(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if hasattr(value, "tolist"):
        return _jsonable(value.tolist())
    if isinstance(value, str | int | float | None):
        return value
    return str(value)


def line(text: object) -> Text:
    return Text(printable(text))


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        result.add_column(line(header), overflow="fold")
    for row in rows:
        result.add_row(*(line(cell(value)) for value in row))
    return result
