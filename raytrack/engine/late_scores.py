"""What a late score adds to the row of its step.

A score joins its row in one of two places: in the loop's process if the row still waits at a rung
(``session/rungs.py``), and otherwise in the driver (``ledger.py``). Both ask here.
"""

from raytrack.engine.rows import Row

_TIMERS = ("timing/", "wait/", "throughput/")


def without_repeated_timers(late: Row, earlier: Row) -> Row:
    """Return the late metrics without the timers that the ``earlier`` row has, so that it keeps the step's own."""
    return {name: value for name, value in late.items() if not (name in earlier and str(name).startswith(_TIMERS))}
