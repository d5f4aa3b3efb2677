"""Tables and JSON for the terminal. What a user named is never read as markup or as control codes."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, is_dataclass
from typing import Any

import click
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from raytrack._log import printable
from raytrack.engine.rows import Row
from raytrack.results.completions import SideBySide
from raytrack.results.curves import Point
from raytrack.results.failures import SharedError
from raytrack.results.leaderboard import BoardEntry, Leaderboard
from raytrack.results.seeds import RankedConfig, Seeds

_MOST_ERRORS = 10


def show(*parts: RenderableType) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # A pipe or a file gets whole lines.
    for part in parts:
        console.print(line(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))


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
    return value if isinstance(value, str | int | float | None) else str(value)


def line(text: object) -> Text:
    return Text(printable(text))


def lines(text: str) -> str:
    """As ``printable``, for a text whose line breaks are to stay."""
    return "\n".join(map(printable, text.expandtabs(4).split("\n")))


def cell(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        result.add_column(line(header), overflow="fold")
    for row in rows:
        result.add_row(*(line(cell(value)) for value in row))
    return result


def point(value: Point | None) -> str:
    if value is None:
        return ""
    if value.low is None or value.high is None:
        return f"{value.score:.4g}"
    return f"{value.score:.3f} ({value.low:.2f}-{value.high:.2f})"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h {minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m {rest:02d}s"


def time_unit(seconds: float) -> tuple[str, int]:
    """The unit for times of up to ``seconds``, and its length."""
    return ("hours", 3600) if seconds > 7200 else ("minutes", 60) if seconds > 1200 else ("seconds", 1)


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def who_failed(error: SharedError) -> str:
    trials = f"{len(error.trials)} trials ({some(error.trials)})" if error.trials[1:] else f"Trial {error.trials[0]}"
    return f"{trials} failed" + f" {error.attempts} times" * (error.attempts > len(error.trials))


def size(count: float) -> str:
    power = min(4, int(math.log(max(count, 1), 1000)))
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def how_to_resume(by_command: bool) -> str:
    if by_command:
        return "To resume it, run the same `raytrack sweep` command again."
    return 'To resume it, run its script again with raytrack.fit_or_resume(tuner), or with resume="AUTO" in tune.run.'


def no_timings(by_command: bool) -> str:
    if by_command:
        return "No timings were reported. Under --trainer, a sweep times the trainer's phases."
    return "No timings were reported. Pass a raytrack.Timer to session.report."


def not_ranked(board: Leaderboard) -> str:
    if board.finished:
        return "The trials are not ranked"
    return "The trials are not ranked yet"


def leader_note(board: Leaderboard) -> str | None:
    """Say why the leader does not have the best score that was seen, if it does not."""
    leader, better = board.leader, board.better_unsaved
    if leader and leader.finalist:
        return f"Trial {leader.trial_id} leads as the winner on fresh rollouts, with {leader.finalist.score:.4g}."
    if better and better.peak:
        return (
            f"A better validation has no checkpoint: {better.peak.score:.4g} at step {better.peak.shown_step} of "
            f"trial {better.trial_id}."
        )
    return None


def best_cell(board: Leaderboard, entry: BoardEntry) -> str:
    """Show a trial's score, and mark it if it ranks below the others for want of a checkpoint."""
    if entry.best and entry.checkpoint is None and board.leader and board.leader.checkpoint:
        return f"{point(entry.best)}, no checkpoint"
    return point(entry.best)


def headline(board: Leaderboard) -> str:
    counts = {state: f"{count} {state}" for state, count in board.states.items()}
    if early := sum(entry.stopped_early and entry.state == "finished" for entry in board.trials):
        counts["finished"] += f" ({early} stopped early)"
    states = ", ".join(counts.values()) or "no trials yet"
    if board.dead:
        return f"{states}. The sweep is dead: no driver is running it. {how_to_resume(board.by_command)}"
    if board.finished or not board.states.keys() - {"finished", "failed", "replaced"}:
        return f"{states}."
    return f"{states}. Time left: {'not known yet' if board.seconds_left is None else duration(board.seconds_left)}."


def tie_rule(board: Leaderboard) -> str:
    rules = {
        True: "a paired test on the prompts does not tell its best validation from the leader's",
        False: "a best score inside the leader's 95% interval, or equal to it",
    }
    used = {entry.paired for entry in board.trials if entry.tied} or {any(entry.paired for entry in board.trials)}
    return f"= marks a tie: {'; without outcomes, '.join(rule for paired, rule in rules.items() if paired in used)}."


def settings(config: Row, names: Iterable[str], between: str = " ") -> str:
    return between.join(f"{name}={cell(config[name]):.40}" for name in names if name in config)


def fork(one: BoardEntry | RankedConfig) -> str:
    return f" (fork of {one.fork_of})" if one.fork_of else ""


def interval(config: RankedConfig) -> str:
    return "" if config.low is None else f"{config.low:.3g} to {config.high:.3g}"


def luck(board: Leaderboard, seeds: Seeds) -> str | None:
    if (place := seeds.place_of(seeds.lucky)) is None:
        return None
    best, own = seeds.configs[0], seeds.configs[place]
    overlap = best.low is None or own.high is None or (best.low <= own.high and (own.low or 0) <= (best.high or 0))
    return (
        f"The best checkpoint is not of the best config. Its trial, {seeds.lucky}, has the config that ranks "
        f"{place + 1}, with a mean of {cell(own.mean)}. {settings(best.config, board.varied, ', ')}{fork(best)} "
        f"has {cell(best.mean)}.{' It takes more seeds to tell the two apart.' * overlap}"
    )


def configs(board: Leaderboard, seeds: Seeds, top: int | None) -> list[RenderableType]:
    rows = [
        [place, settings(one.config, board.varied) + fork(one), one.seeds, one.mean, interval(one)]
        for place, one in enumerate(seeds.configs[:top], 1)
    ]
    title = f"Configs, by the mean of the best validations over {' and '.join(seeds.keys)}:"
    shown = table(["#", "config", "seeds", "mean", "95% interval"], rows)
    return ["", line(title), shown, *map(line, filter(None, [luck(board, seeds)]))]


def _shown_state(entry: BoardEntry) -> str:
    if entry.stopped_early:
        return "stopped"
    return entry.state


def _ranked_table(board: Leaderboard, shown: list[BoardEntry]) -> Table:
    rows = [
        [
            "=" if entry.tied else place,
            entry.trial_id,
            settings(entry.config, entry.config) + fork(entry),
            best_cell(board, entry),
            entry.best and entry.best.shown_step,
            point(entry.last),
            entry.shown_step,
            _shown_state(entry),
        ]
        for place, entry in enumerate(shown, 1)
    ]
    return table(["#", "trial", "config", "best", "at step", "last", "step", "state"], rows)


def _unranked_table(shown: list[BoardEntry]) -> Table:
    rows = [
        [entry.trial_id, settings(entry.config, entry.config) + fork(entry), entry.shown_step, _shown_state(entry)]
        for entry in shown
    ]
    return table(["trial", "config", "step", "state"], rows)


def status(board: Leaderboard, seeds: Seeds, top: int | None = None) -> Group:
    shown = board.trials[:top]
    parts: list[RenderableType]
    if board.ranked:
        parts = [line(f"{board.metric} ({board.mode}): {headline(board)}"), _ranked_table(board, shown)]
    else:
        parts = [line(f"{not_ranked(board)}: {headline(board)}"), _unranked_table(shown)]
    if note := leader_note(board):
        parts.append(line(note))
    if any(entry.tied for entry in shown):
        parts.append(line(tie_rule(board)))
    if len(shown) < len(board.trials):
        parts.append(line(f"{len(board.trials) - len(shown)} more trials are not shown."))
    parts += configs(board, seeds, top) if seeds.repeated else []
    parts += [line(f"{who_failed(one)}: {one.error}") for one in board.errors[:_MOST_ERRORS]]
    if board.errors:
        more = f"{len(board.errors) - _MOST_ERRORS} more errors are not shown. " * (len(board.errors) > _MOST_ERRORS)
        parts.append(line(f"{more}`raytrack why EXPERIMENT TRIAL` shows a trial's traceback."))
    return Group(*parts)


def completions(pairs: list[SideBySide]) -> Table:
    result = Table(box=box.HORIZONTALS, show_lines=True, pad_edge=False, show_edge=False)
    for header, width in (("prompt", 24), ("first", 60), ("second", 60)):
        result.add_column(header, overflow="fold", max_width=width)
    for one in pairs:
        sides = (
            f"[{'passed' if own[0]['passed'] else 'failed'}] {own[0]['completion']}" if own else "(not kept)"
            for own in (one.a, one.b)
        )
        result.add_row(line(one.prompt_id), *(Text(lines(side)) for side in sides))
    return result
