"""Draw the leaderboard for a terminal. ``status``, ``sweep`` and ``demo`` show it.

A new column is one more line in ``_COLUMNS``. If it needs a new fact, that is a field of ``BoardEntry``,
or of ``TrialActivity``.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.table import Table

from raytrack.cli import phrases
from raytrack.cli.terminal import line, table
from raytrack.metrics.shape import flatten
from raytrack.results.activity import Activity, TrialActivity, WaitingRequest
from raytrack.results.failures import SharedError
from raytrack.results.leaderboard import BoardEntry, Leaderboard
from raytrack.results.seeds import Seeds

_MOST_ERRORS = 10
_DOING = {
    "start": " as it starts",
    "validation": " in a validation",
    "save": " in a save",
    "end": " after its last step",
    "exit": " as it exits",
}


@dataclass
class _Row:
    board: Leaderboard
    entry: BoardEntry
    place: int  # From 1.
    activity: TrialActivity


@dataclass
class _Column:
    header: str
    value: Callable[[_Row], object]
    needs_ranking: bool = False  # Such a column is left out while the sweep has no metric.
    may_be_empty: bool = True  # If not, it is left out while no trial has a value.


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
    state = row.entry.state
    if row.activity.diverged:
        state = "diverged"
    elif row.entry.stopped_early:
        state = "stopped"
    if row.activity.retries and row.entry.state != "failed":
        state += ", retried"
    return state


def _silence(row: _Row) -> str | None:
    if row.activity.silent_seconds is None:
        return None
    return phrases.duration(row.activity.silent_seconds)


_COLUMNS = [
    _Column("#", _place, needs_ranking=True),
    _Column("trial", lambda row: row.entry.trial_id),
    _Column("config", _config),
    _Column("best", lambda row: phrases.best_cell(row.board, row.entry), needs_ranking=True),
    _Column("at step", _best_step, needs_ranking=True),
    _Column("last", lambda row: phrases.point(row.entry.last), needs_ranking=True),
    _Column("step", lambda row: row.entry.shown_step),
    _Column("state", _state),
    _Column("silent", _silence, may_be_empty=False),
]


def status_view(board: Leaderboard, seeds: Seeds, top: int | None = None, activity: Activity | None = None) -> Group:
    """Draw the first ``top`` trials, the configs over their seeds, and then whatever needs attention."""
    activity = activity or Activity({}, [])
    shown = board.trials[:top]
    title = phrases.not_ranked(board)
    if board.ranked:
        title = f"{board.metric} ({board.mode})"
    headline = phrases.headline(board, activity.longest_overdue, activity.idle_seconds)
    parts: list[RenderableType] = [line(f"{title}: {headline}"), _trials_table(board, shown, activity)]
    if board.expected:
        parts.append(line(f"Trial {board.trials[0].trial_id} leads. {board.expected}"))
    note = phrases.leader_note(board)
    if note:
        parts.append(line(note))
    if any(entry.tied for entry in shown):
        parts.append(line(phrases.tie_rule(board)))
    if len(shown) < len(board.trials):
        parts.append(line(f"{len(board.trials) - len(shown)} more trials are not shown."))
    if seeds.repeated:
        parts += _configs(board, seeds, top)
    parts += _silences(activity)
    parts += [line(_request_line(request)) for request in activity.requests]
    if board.errors:
        parts += map(line, error_texts(board.errors))
    return Group(*parts)


def _trials_table(board: Leaderboard, shown: list[BoardEntry], activity: Activity) -> Table:
    rows = []
    for place, entry in enumerate(shown, 1):
        rows.append(_Row(board, entry, place, activity.trials.get(entry.trial_id, TrialActivity())))
    columns = []
    for column in _COLUMNS:
        has_values = column.may_be_empty or any(column.value(row) for row in rows)
        if has_values and (board.ranked or not column.needs_ranking):
            columns.append(column)
    cells = [[column.value(row) for column in columns] for row in rows]
    return table([column.header for column in columns], cells)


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


def _silences(activity: Activity) -> list[RenderableType]:
    """Name the trials that are overdue, as the table may not reach down to them."""
    texts = []
    for trial_id, trial in activity.trials.items():
        if trial.overdue and trial.silent_seconds:
            doing = _DOING.get(trial.doing or "", "")
            text = f"Trial {trial_id} has been silent for {phrases.duration(trial.silent_seconds)}{doing}."
            if trial.restarted_after:
                text += f" It is restarted after {phrases.duration(trial.restarted_after)}."
            texts.append(text)
    return [line(text) for text in texts[:_MOST_ERRORS]]


def _request_line(request: WaitingRequest) -> str:
    text = f"Request not yet taken: {request.action} trial {request.trial_id}"
    changes = flatten(request.changes)
    if changes:
        text += f", with {phrases.settings(changes, changes)}"
    return f"{text}."


def error_texts(errors: list[SharedError]) -> list[str]:
    """Write a line for each error, and one that says how to see more."""
    texts = [phrases.error_line(error) for error in errors[:_MOST_ERRORS]]
    hint = "`raytrack logs EXPERIMENT TRIAL` prints a trial's output, and `raytrack why` its traceback."
    if len(errors) > _MOST_ERRORS:
        hint = f"{len(errors) - _MOST_ERRORS} more errors are not shown. {hint}"
    return [*texts, hint]
