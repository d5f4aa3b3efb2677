"""verl as a program's trial. ``launch`` acts in verl's driver, and ``trainer`` in the actor that runs its loop."""

from importlib.metadata import version

TESTED = "0.9.1"


def lacks(name: str) -> str:
    """Say that the installed verl lacks something that raytrack needs."""
    return f"raytrack needs {name}, which verl {version('verl')} does not have. It is tested with verl {TESTED}."
