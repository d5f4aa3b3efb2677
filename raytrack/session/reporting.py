"""``session.report``."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from raytrack import _ranks
from raytrack._log import Once
from raytrack.metrics.later import waited_for
from raytrack.session import checkpoints, destinations
from raytrack.session.backlog import backlog, send_held_reports
from raytrack.session.function_end import call_before_each_result
from raytrack.session.held import HeldReport
from raytrack.timing.reporting import Reporter
from raytrack.timing.timer import Timer

_once = Once()


def report(
    metrics: Mapping[str, Any],
    checkpoint: Any = None,
    timer: Timer | None = None,
    *,
    step: int | None = None,
    wait: bool = True,
    final: bool = False,
    timeout: float | None = None,
) -> dict[str, Any] | None:
    """Report one step, and return the metrics as they were sent. Every rank must call it equally often.

    Args:
        metrics: Nested as you like. Tensors and numpy values become numbers. ``raytrack.reduce`` marks
            those to combine across ranks.
        checkpoint: Ray's ``Checkpoint`` or a local folder. The files of all ranks form one checkpoint.
        timer: Its spans since the last report are summarised across ranks and added.
        step: The training step, for a timer with ``total_steps`` in a loop that does not report each one.
        wait: False returns ``None`` without waiting for the GPU. The report goes, in order, once its tensors and
            spans are ready. One with a checkpoint on any rank still goes before the call returns.
        final: Send this report and all before it now, even with ``wait=False``.
        timeout: Seconds to wait for the other ranks before failing; 30 minutes unless set.
    """
    if timer is None and (step is not None or (final and wait)):
        raise ValueError("step and final are for the timer; pass timer= too, or put the step in the metrics")
    if not isinstance(wait, bool):
        raise TypeError(f"wait must be True or False, got {wait!r}")
    destination = destinations.current()
    checkpoint = checkpoints.as_checkpoint(checkpoint)
    reporter = None if timer is None else Reporter(timer, step)
    held = HeldReport(metrics, checkpoint, reporter, destination)
    urgent = wait or final or checkpoint is not None or not _can_hold_back(destination)
    if waited_for and not wait:
        _once.warn(
            "device", f"Reading a tensor on {min(waited_for)} waits for it; wait=False avoids that only on CUDA."
        )
    if reporter:
        if reporter.wants_state and (state := checkpoints.resumed_estimator()):
            reporter.restore(state)
        reporter.cut()
    with reporter.blocking() if reporter else nullcontext():
        sent = backlog.add(held, _connect(destination, timeout), urgent)
    return sent if wait else None


def _connect(destination: destinations.Destination | None, timeout: float | None) -> _ranks.Ranks | None:
    if destinations.worker:
        return destinations.worker.connect(timeout)
    if destination is None or destination.has_ranks:
        return _ranks.current(timeout or _ranks.DEFAULT_TIMEOUT)
    return None


def _can_hold_back(destination: destinations.Destination | None) -> bool:
    """A report may be held back only where it is sure to go when the loop ends, or has nowhere to go."""
    if destination is None:
        return True
    if destinations.worker:
        can = destinations.worker.loop_thread is threading.current_thread()
    else:
        can = call_before_each_result(destination, send_held_reports)
    if not can:
        _once.warn(
            "hold back",
            "session.report waits here in spite of wait=False, as its last reports would be lost when the loop ends. "
            "wait=False works on the thread of a Tune function, or of a loop under raytrack.as_trainable.",
        )
    return can
