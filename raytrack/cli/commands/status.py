"""``raytrack status``: how the trials stand."""

import time
from dataclasses import asdict
from typing import Any

import click
from rich.console import Group
from rich.live import Live

from raytrack.cli import terminal
from raytrack.cli.commands.options import COUNT, experiment_argument, json_option, ranking_options, seed_option
from raytrack.cli.status_view import status_view
from raytrack.cli.terminal import show, show_json
from raytrack.results import versions
from raytrack.results.activity import activity_of
from raytrack.results.leaderboard import Leaderboard, leaderboard
from raytrack.results.seeds import by_config
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store.location import locate


@click.command()
@experiment_argument
@ranking_options
@click.option("--top", type=COUNT, help="Show only this many trials.")
@click.option("--watch", is_flag=True, help="Refresh until the sweep ends.")
@click.option(
    "--interval", type=click.FloatRange(min=0.1), default=5.0, show_default=True, help="Seconds, for --watch."
)
@seed_option
@json_option
def status(
    path: str,
    metric: str | None,
    mode: str | None,
    top: int | None,
    watch: bool,
    interval: float,
    seed: str | None,
    as_json: bool,
) -> None:
    """Show the leaderboard, the time left, silent trials, waiting requests and errors."""
    if watch and as_json:
        raise click.UsageError("--watch draws a table, and cannot be combined with --json")
    if as_json:
        sweep = StoredSweep.for_leaderboard(locate(path), metric)
        show_json(_as_json(sweep, leaderboard(sweep, metric, mode), seed, top))
        return

    def look() -> tuple[Group, bool]:
        sweep = StoredSweep.for_leaderboard(locate(path), metric)
        board = leaderboard(sweep, metric, mode)
        notes = map(terminal.line, versions.version_lines(sweep))
        view = status_view(board, by_config(sweep, board, seed), top, activity_of(sweep))
        return Group(view, *notes), board.finished

    shown, finished = look()
    if not watch:
        show(shown)
        return
    with Live(shown, auto_refresh=False) as live:
        while not finished:
            live.refresh()
            time.sleep(interval)
            shown, finished = look()
            live.update(shown)


def _as_json(sweep: StoredSweep, board: Leaderboard, seed: str | None, top: int | None) -> dict[str, Any]:
    seeds = by_config(sweep, board, seed)
    activity = activity_of(sweep)
    trials = [asdict(entry) | asdict(activity.trials[entry.trial_id]) for entry in board.trials[:top]]
    for trial in trials:
        del trial["curve"]
    fields = dict(vars(board))
    fields["trials"] = trials
    fields["requests"] = activity.requests
    fields["versions"] = versions.trial_versions(sweep)
    fields["configs"] = []
    if seeds.repeated:
        fields["configs"] = seeds.configs[:top]
    fields["lucky_trial"] = seeds.lucky
    if not board.ranked:
        fields["metric"] = None
        fields["mode"] = None
    return fields
