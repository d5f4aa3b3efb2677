"""The ``raytrack`` command."""

from raytrack.cli.commands import main

__all__ = ["main"]
