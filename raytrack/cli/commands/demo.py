"""``raytrack demo``: run the sweep in ``cli/demo``, and show its results."""

from datetime import datetime
from pathlib import Path

import click

from raytrack.cli.commands.options import COUNT
from raytrack.cli.status_view import status_view
from raytrack.cli.terminal import show
from raytrack.results.leaderboard import leaderboard, ranking
from raytrack.results.seeds import by_config
from raytrack.results.winner import best_checkpoint


@click.command()
@click.option("--storage-path", default="~/ray_results", show_default=True, metavar="DIR", help="A folder or URI.")
@click.option("--name", help="An experiment of this name is resumed.  [default: raytrack-demo-<time>]")
@click.option("--workers", type=COUNT, help="Train each trial under DDP on this many Ray Train workers.")
@click.option("--steps", type=click.IntRange(min=30), default=300, show_default=True, help="Of a full trial.")
def demo(storage_path: str, name: str | None, workers: int | None, steps: int) -> None:
    """Sweep GRPO on a small transformer, in a minute or two."""
    from raytrack.cli.demo.sorting import run
    from raytrack.cli.report.page import render

    name = name or f"raytrack-demo-{datetime.now():%Y%m%d-%H%M%S}"
    if "://" not in storage_path:
        storage_path = str(Path(storage_path).expanduser().resolve())
    show(f"Teaching a small transformer to sort digits by GRPO. The experiment is {name}.")
    sweep, winner = run(storage_path, name, workers or 0, steps, click.echo)
    sweep.folder.write("report.html", render(sweep))
    board = leaderboard(sweep)
    show("", status_view(board, by_config(sweep, board)), "", f"Winner on fresh rollouts: {winner}")
    show(
        f"Report: {sweep.folder.path}/report.html",
        f"Best checkpoint: {best_checkpoint(sweep, ranking(sweep, None, None)).path}",
    )
