"""The ``raytrack`` command."""

from raytrack.cli.commands import main
from raytrack.cli.sweep import sweep

main.add_command(sweep)

__all__ = ["main"]
