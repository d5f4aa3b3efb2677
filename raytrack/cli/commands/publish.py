"""``raytrack report`` and ``sync``: send a sweep's results to a page, or to W&B.

Each imports its library only when it runs, so that the other commands start quickly.
"""

from pathlib import Path

import click

from raytrack.cli.commands.options import experiment_argument, price_option, ranking_options, seed_option
from raytrack.cli.terminal import show
from raytrack.results.experiment import open_sweep


@click.command()
@experiment_argument
@ranking_options
@click.option("-o", "--output", type=click.Path(dir_okay=False), default="report.html", show_default=True)
@price_option
@seed_option
def report(path: str, metric: str | None, mode: str | None, output: str, price: float | None, seed: str | None) -> None:
    """Write one self-contained HTML page."""
    from raytrack.cli.report.page import render

    Path(output).write_bytes(render(open_sweep(path), metric, mode, price, seed))
    show(f"Wrote {output}")


@click.command()
@experiment_argument
@click.option("--project", help="[default: that of the sweep's WandbCallback]")
@click.option("--entity", help="The team or user that owns the project.")
@click.option(
    "--timeout", type=click.FloatRange(min=1), default=60, show_default=True, help="Seconds without progress."
)
def sync(path: str, project: str | None, entity: str | None, timeout: float) -> None:
    """Send W&B the rows and checkpoints that it lacks, each once."""
    from raytrack.integrations.wandb import sync as wandb_sync

    sweep = open_sweep(path)
    behind = wandb_sync.sync(sweep, project, entity, timeout)
    show(f"W&B has all {len(sweep.trials)} trials. {behind} were brought up to date.")
