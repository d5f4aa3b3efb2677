"""``raytrack stop`` and ``add``: requests to a sweep's driver."""

import click

from raytrack.cli.commands.options import experiment_argument
from raytrack.cli.terminal import show
from raytrack.results.experiment import open_sweep
from raytrack.steering import adding, stopping


@click.command()
@experiment_argument
@click.argument("trial")
def stop(path: str, trial: str) -> None:
    """Stop TRIAL (an id, or the end of one) for good, from any machine that reaches the storage."""
    show(stopping.stop(open_sweep(path), trial))


@click.command()
@experiment_argument
@click.argument("changes", metavar="NAME=VALUE...", nargs=-1)
@click.option("--like", metavar="TRIAL", help="Take this trial's config.  [default: the leader's, or the checkpoint's]")
@click.option("--from", "fork", metavar="CHECKPOINT", help="Start at this checkpoint, or at this trial's newest.")
def add(path: str, changes: tuple[str, ...], like: str | None, fork: str | None) -> None:
    """Add a trial with a changed config. A name given twice adds a trial for each value."""
    sweep = open_sweep(path)
    for news in adding.add(sweep, adding.additions(sweep, changes, like, fork)):
        show(news)
