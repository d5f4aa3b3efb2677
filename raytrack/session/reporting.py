"""``session.report``."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from raytrack import _ranks
from raytrack.metrics.plain import plain
from raytrack.reduce import combine
from raytrack.session import checkpoints, destinations
from raytrack.session.handoff import hand_over
from raytrack.session.validation import note_score
from raytrack.timing.reporting import Reporter
from raytrack.timing.timer import Timer
from raytrack.timing.timings import Timings


class _Part(NamedTuple):
    """What one rank brings to a report."""

    metrics: dict[str, Any]
    timings: Timings | None
    saves: bool
    stopping: bool


def report(
    metrics: Mapping[str, Any],
    checkpoint: Any = None,
    timer: Timer | None = None,
    *,
    step: int | None = None,
    final: bool = False,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Report one step, and return the metrics as they were sent. Every rank must call it equally often.

    Args:
        metrics: Nested as you like. Tensors and numpy values become numbers. ``raytrack.reduce`` marks
            those to combine across ranks.
        checkpoint: Ray's ``Checkpoint`` or a local folder. The files of all ranks form one checkpoint.
        timer: Its spans since the last report are summarised across ranks and added.
        step: The training step, for a timer with ``total_steps`` in a loop that does not report each one.
        final: Wait for the GPU's unfinished spans. A timer does so by itself at its ``total_steps``.
        timeout: Seconds to wait for the other ranks before failing; 30 minutes unless set.
    """
    if timer is None and (step is not None or final):
        raise ValueError("step and final are for the timer; pass timer= too, or put the step in the metrics")
    own = plain(metrics)
    destination = destinations.current()
    checkpoint = checkpoints.as_checkpoint(checkpoint)
    reporter = None if timer is None else Reporter(timer, step)
    if reporter and reporter.wants_state and (state := checkpoints.resumed_estimator()):
        reporter.restore(state)

    timings = reporter.collect(final) if reporter else None
    parts = [_Part(own, timings, checkpoint is not None, bool(destinations.worker and destinations.worker.told_to_stop()))]
    ranks = None
    if destinations.worker:
        ranks = destinations.worker.connect(timeout)
    elif destination is None or destination.has_ranks:
        ranks = _ranks.current(timeout or _ranks.DEFAULT_TIMEOUT)
    if ranks:
        parts = ranks.exchange(parts[0])
    if destinations.worker:
        destinations.worker.check(parts)

    merged = combine([part.metrics for part in parts])
    timed = {rank: part.timings for rank, part in enumerate(parts) if part.timings}
    if timed:
        merged = (reporter or Reporter(Timer(device=False), None)).summary(timed) | merged
    savers = [rank for rank, part in enumerate(parts) if part.saves]
    if destination and reporter and savers[:1] == [ranks.rank if ranks else 0] and (state := reporter.state()):
        checkpoints.store_estimator(checkpoint, state)
    note_score(destination, merged)
    hand_over(destination, merged, checkpoint, bool(savers))
    if reporter:
        reporter.done()
    return merged
