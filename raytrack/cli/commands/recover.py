"""``raytrack recover``: make a sweep resumable after a crash."""

import click

from raytrack.cli.commands.options import experiment_argument
from raytrack.cli.terminal import show
from raytrack.store import snapshots


@click.command()
@experiment_argument
def recover(path: str) -> None:
    """Mend a Ray snapshot that a crash has torn."""
    was_torn = snapshots.recover(path)
    if was_torn:
        show("The experiment can be resumed.")
    else:
        show("No snapshot is torn; nothing was changed.")
