"""Draw the leaderboard for a terminal. ``status``, ``sweep`` and ``demo`` show it."""

from rich.console import Group, RenderableType
from rich.table import Table

from raytrack.cli import phrases
from raytrack.cli.terminal import line, table
from raytrack.results.leaderboard import BoardEntry, Leaderboard
from raytrack.results.seeds import Seeds

_MOST_ERRORS = 10


def status_view(board: Leaderboard, seeds: Seeds, top: int | None = None) -> Group:
    """Draw the first ``top`` trials, then the configs over their seeds, then the errors."""
    shown = board.trials[:top]
    parts: list[RenderableType]
    if board.ranked:
        parts = [line(f"{board.metric} ({board.mode}): {phrases.headline(board)}"), _ranked_table(board, shown)]
    else:
        parts = [line(f"{phrases.not_ranked(board)}: {phrases.headline(board)}"), _unranked_table(shown)]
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


def _ranked_table(board: Leaderboard, shown: list[BoardEntry]) -> Table:
    rows = [
        [
            "=" if entry.tied else place,
            entry.trial_id,
            phrases.settings(entry.config, entry.config) + phrases.fork(entry),
            phrases.best_cell(board, entry),
            entry.best and entry.best.shown_step,
            phrases.point(entry.last),
            entry.shown_step,
            _shown_state(entry),
        ]
        for place, entry in enumerate(shown, 1)
    ]
    return table(["#", "trial", "config", "best", "at step", "last", "step", "state"], rows)


def _unranked_table(shown: list[BoardEntry]) -> Table:
    rows = [
        [
            entry.trial_id,
            phrases.settings(entry.config, entry.config) + phrases.fork(entry),
            entry.shown_step,
            _shown_state(entry),
        ]
        for entry in shown
    ]
    return table(["trial", "config", "step", "state"], rows)


def _shown_state(entry: BoardEntry) -> str:
    if entry.stopped_early:
        return "stopped"
    return entry.state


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
