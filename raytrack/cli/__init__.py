"""The ``raytrack`` command. ``commands/`` has what it can do."""

from typing import Any

import click

from raytrack._log import printable
from raytrack.cli.commands import COMMANDS
from raytrack.store.lease import LeaseHeld, LeaseLost

__all__ = ["main"]


class _OneLineErrors(click.Group):
    """Shows an error that the user can mend as one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, LeaseHeld, LeaseLost) as error:
            raise click.ClickException(printable(error)) from error


@click.group(cls=_OneLineErrors, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="raytrack")
def main() -> None:
    """Run a Ray Tune sweep, or look at one. Only `sweep` and `demo` start Ray.

    EXPERIMENT is its folder or URI: <storage_path>/<name>.
    """
