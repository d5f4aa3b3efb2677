"""Lay out the report's leaderboard, with the facts that its filter searches. ``page.py`` hands it to the template."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raytrack._log import printable
from raytrack.cli import phrases
from raytrack.engine.rows import Row
from raytrack.metrics.shape import flatten
from raytrack.results.leaderboard import BoardEntry, Leaderboard

Fact = tuple[str, str]  # A name, and one way to write its value.

_MOST_NAMED = 6
_LONGEST_VALUE = 200
_LONGEST_UNWRAPPED = 24


@dataclass
class Cell:
    label: str
    shown: Any
    key: Any = None  # If it is a number, the column is sorted by it.
    wraps: bool = False


@dataclass
class TrialRow:
    place: int  # From 0.
    entry: BoardEntry
    title: str
    cells: list[Cell]
    facts: list[Fact]

    @property
    def rank(self) -> str:
        if self.entry.tied:
            return f"{self.place + 1} ="
        return f"{self.place + 1}"


@dataclass
class TrialTable:
    labels: list[str]
    rows: list[TrialRow]
    leaders: list[TrialRow]  # Those whose curves are in colour.
    shared_facts: list[Fact]  # The settings that all trials have alike.
    example: str  # Something to type in the filter, which the first trial matches.


def trial_table(
    board: Leaderboard, parameters: list[str], origins: Mapping[str, str], configs: list[Row], colours: int
) -> TrialTable:
    """Make a row of each trial. ``configs`` are the trials' whole configs, of which the board has only what differs."""
    rows = []
    for place, entry in enumerate(board.trials):
        cells = _cells(board, entry, parameters, origins.get(entry.trial_id))
        title = printable(f"{entry.trial_id}: {named(entry.config, parameters)}".removesuffix(": "))
        rows.append(TrialRow(place, entry, title, cells, _facts(entry, cells)))

    shared: Row = {}
    for config in configs:
        shared |= {name: value for name, value in flatten(config).items() if name not in parameters}
    example = "finished"
    if rows:
        example = f"{named(rows[0].entry.config, parameters[:1])} {rows[0].entry.state}".strip()
    labels = ["best", "at step", *parameters, "last", "steps", "trial", "outcome"]
    leaders = [row for row in rows[:colours] if row.entry.curve]
    return TrialTable(labels, rows, leaders, _config_facts(shared), example)


def named(config: Row, parameters: list[str]) -> str:
    """Name a config by its first few ``parameters``."""
    names = [name for name in parameters if name in config]
    text = phrases.settings(config, names[:_MOST_NAMED], ", ")
    if len(names) > _MOST_NAMED:
        text += ", …"
    return printable(text)


def in_full(config: Row) -> str:
    """Write every setting of a config, with all its digits."""
    return ", ".join(f"{printable(name)}={_unrounded(value)}" for name, value in flatten(config).items())


def _unrounded(value: Any) -> str:
    text = printable(str(value))
    if len(text) > _LONGEST_VALUE:
        return f"{text[:_LONGEST_VALUE]}…"
    return text


def _cells(board: Leaderboard, entry: BoardEntry, parameters: list[str], origin: str | None) -> list[Cell]:
    best_score = None
    best_step = None
    last_score = None
    if entry.best:
        best_score = entry.best.score
        best_step = entry.best.shown_step
    if entry.last:
        last_score = entry.last.score
    outcome = entry.reason or entry.state
    if origin:
        outcome += f". Added: {origin}"

    cells = [Cell("best", phrases.best_cell(board, entry), best_score), Cell("at step", best_step, best_step)]
    for name in parameters:
        value = entry.config.get(name)
        cells.append(Cell(name, value, value, wraps=len(phrases.cell(value)) > _LONGEST_UNWRAPPED))
    cells.append(Cell("last", last_score, last_score))
    cells.append(Cell("steps", entry.shown_step, entry.shown_step))
    cells.append(Cell("trial", entry.trial_id))
    cells.append(Cell("outcome", outcome, wraps=True))
    return cells


def _facts(entry: BoardEntry, cells: list[Cell]) -> list[Fact]:
    """List what a trial can be found by. Its path is left out, as Ray puts the date and every setting in that."""
    facts = [(printable(cell.label), _unrounded(phrases.cell(cell.shown))) for cell in cells]
    facts += _config_facts(entry.config)
    facts.append(("state", entry.state))
    if entry.stopped_early:
        facts += [("state", "stopped"), ("state", "stopped early")]
    return list(dict.fromkeys(facts))


def _config_facts(config: Row) -> list[Fact]:
    """Write each setting as the heading does, and in full."""
    facts = []
    for name, value in config.items():
        label = printable(name)
        facts.append((label, named(config, [name]).removeprefix(f"{label}=")))
        facts.append((label, _unrounded(value)))
    return list(dict.fromkeys(facts))
