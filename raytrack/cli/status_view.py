"""Draw the leaderboard for a terminal. ``status``, ``sweep`` and ``demo`` show it.

A new column is one more line in ``_COLUMNS``. If it needs a new fact, that is a field of ``BoardEntry``.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.table import Table

from raytrack.cli import phrases
from raytrack.cli.terminal import line, table
from raytrack.results.leaderboard import BoardEntry, Leaderboard
from raytrack.results.seeds import Seeds

_MOST_ERRORS = 10


@dataclass
class _Row:
    board: Leaderboard
    entry: BoardEntry
    place: int  # From 1.


@dataclass
class _Column:
    header: str
    value: Callable[[_Row], object]
    needs_ranking: bool = False  # Such a column is left out while the sweep has no metric.


def _place(row: _Row) -> int | str:
    if row.entry.tied:
        return "="
    return row.place


def _config(row: _Row) -> str:
    return phrases.settings(row.entry.config, row.entry.config) + phrases.fork(row.entry)


def _best_step(row: _Row) -> int | None:
    if row.entry.best is None:
        return None
    return row.entry.best.shown_step


def _state(row: _Row) -> str:
    if row.entry.stopped_early:
        return "stopped"
    return row.entry.state


_COLUMNS = [
    _Column("#", _place, needs_ranking=True),
    _Column("trial", lambda row: row.entry.trial_id),
    _Column("config", _config),
    _Column("best", lambda row: phrases.best_cell(row.board, row.entry), needs_ranking=True),
    _Column("at step", _best_step, needs_ranking=True),
    _Column("last", lambda row: phrases.point(row.entry.last), needs_ranking=True),
    _Column("step", lambda row: row.entry.shown_step),
    _Column("state", _state),
]


def status_view(board: Leaderboard, seeds: Seeds, top: int | None = None) -> Group:
    """Draw the first ``top`` trials, then the configs over their seeds, then the errors."""
    shown = board.trials[:top]
    title = phrases.not_ranked(board)
    if board.ranked:
        title = f"{board.metric} ({board.mode})"
    parts: list[RenderableType] = [line(f"{title}: {phrases.headline(board)}"), _trials_table(board, shown)]
    note = phrases.leader_note(board)
    if note:
        parts.append(line(note))
    if any(entry.tied for entry in shown):
        parts.append(line(phrases.tie_rule(board)))
    if len(shown) < len(board.trials):
        parts.append(line(f"{len(board.trials) - len(shown)} more trials are not shown."))
    if seeds.repeated:
        parts += _configs(board, seeds, top)
    if board.errors:
        parts += _errors(board)
    return Group(*parts)


def _trials_table(board: Leaderboard, shown: list[BoardEntry]) -> Table:
    columns = [column for column in _COLUMNS if board.ranked or not column.needs_ranking]
    rows = []
    for place, entry in enumerate(shown, 1):
        row = _Row(board, entry, place)
        rows.append([column.value(row) for column in columns])
    return table([column.header for column in columns], rows)


def _configs(board: Leaderboard, seeds: Seeds, top: int | None) -> list[RenderableType]:
    rows = []
    for place, config in enumerate(seeds.configs[:top], 1):
        name = phrases.settings(config.config, board.varied) + phrases.fork(config)
        rows.append([place, name, config.seeds, config.mean, phrases.interval(config)])
    title = f"Configs, by the mean of the best validations over {' and '.join(seeds.keys)}:"
    parts: list[RenderableType] = ["", line(title), table(["#", "config", "seeds", "mean", "95% interval"], rows)]
    luck = phrases.luck(board, seeds)
    if luck:
        parts.append(line(luck))
    return parts


def _errors(board: Leaderboard) -> list[RenderableType]:
    texts = [f"{phrases.who_failed(error)}: {error.error}" for error in board.errors[:_MOST_ERRORS]]
    hint = "`raytrack why EXPERIMENT TRIAL` shows a trial's traceback."
    if len(board.errors) > _MOST_ERRORS:
        hint = f"{len(board.errors) - _MOST_ERRORS} more errors are not shown. {hint}"
    return [line(text) for text in [*texts, hint]]
