"""The ``raytrack`` logger."""

import logging
import sys


def printable(text: object) -> str:
    """Spell out control characters, so that a user's text cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


class _UnlessConfigured(logging.Handler):
    """Show stops and restores in a script that has not set up logging, and never twice in one that has."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            print(f"raytrack: {printable(record.getMessage())}", file=sys.stderr, flush=True)


logger = logging.getLogger("raytrack")
logger.setLevel(logging.INFO)
logger.addHandler(_UnlessConfigured())


class Once:
    """Warnings that are each given one time by their owner."""

    def __init__(self) -> None:
        self._given: set[object] = set()

    def warn(self, topic: object, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            logger.warning(message)
