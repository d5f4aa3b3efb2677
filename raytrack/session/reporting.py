"""``session.report``."""

import threading
import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from raytrack._log import Once
from raytrack.metrics.checks import whole_number
from raytrack.metrics.later import waited_for
from raytrack.session import checkpoints, destinations
from raytrack.session.attempt import Save, attempt_of
from raytrack.session.backlog import backlog
from raytrack.session.held import HeldReport
from raytrack.timing.reporting import Reporter
from raytrack.timing.timer import Timer

_once = Once()


def report(
    metrics: Mapping[str, Any],
    checkpoint: Any = None,
    timer: Timer | None = None,
    *,
    state: dict[str, Any] | None = None,
    move: bool = False,
    step: int | None = None,
    scored_later: bool = False,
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
        state: A dict of tensors, objects with ``state_dict`` and plain values, given on every rank. It is copied to
            host memory now, and written in the background as this report's checkpoint. ``load_state`` restores it.
        move: Take the ``checkpoint``'s folder over, by a rename or else by an upload in the background.
        step: The training step, recorded as ``global_step``; 0 is before training. Metrics for a step whose
            checkpoint was already reported join that checkpoint and its row.
        scored_later: This checkpoint's score will come in such a report. It is not deleted until then.
        wait: False returns ``None`` without waiting for the GPU or for Tune. The report goes, in order, once its
            tensors and spans are ready. One with a checkpoint on any rank still goes before the call returns.
        final: Send this report and all before it now, even with ``wait=False``.
        timeout: Seconds to wait for the other ranks before failing; 30 minutes unless set.
    """
    if timer is None and final and wait:
        raise ValueError("final is for a timer or for wait=False; pass one of them too")
    step = None if step is None else whole_number("step", step, least=0)
    if scored_later and (step is None or (checkpoint is None and state is None)):
        raise ValueError("scored_later is for a report with a checkpoint and a step=, by which its score finds it")
    if not isinstance(wait, bool):
        raise TypeError(f"wait must be True or False, got {wait!r}")
    destination = destinations.current()
    checkpoints.check_arguments(checkpoint, state, move)
    checkpoint = checkpoints.as_checkpoint(checkpoint)
    reporter = None if timer is None else Reporter(timer, step)
    save = None if checkpoint is None and state is None else Save(checkpoint, move, state is not None, scored_later)
    if scored_later and destination and not getattr(destination, "brief", None):
        raise ValueError("scored_later needs TrackingCallback, and a Tune function or raytrack.as_trainable")
    held = HeldReport(metrics, step, save, reporter, destination)
    if save and destination and (move or state is not None):
        with timer.wait("save") if timer else nullcontext():
            _prepare(save, state, destination)
    urgent = wait or final or save is not None or not _can_hold_back(destination)
    if waited_for and not wait:
        _once.warn(
            "device", f"Reading a tensor on {min(waited_for)} waits for it; wait=False avoids that only on CUDA."
        )
    if reporter:
        if reporter.wants_state and (resumed := checkpoints.resumed_estimator()):
            reporter.restore(resumed)
        reporter.cut()
    with reporter.blocking() if reporter else nullcontext():
        sent = backlog.add(held, destinations.connect(destination, timeout), urgent)
        if urgent and hasattr(destination, "wait_for_tune"):
            destination.wait_for_tune()
    return sent if wait else None


def should_save(every: float | str | None = None) -> bool:
    """Whether this step's report should have a checkpoint. Every rank calls it, and gets the same answer.

    It is true after a preemption notice, and the attempt then ends at that save. It is also true when the scheduler
    needs a checkpoint to pause on.

    Args:
        every: It is true this many seconds after the last save, too. ``"auto"`` chooses the period from the measured
            cost of a save and the sweep's interruptions so far.
    """
    destination = destinations.current()
    return attempt_of(destination).prompts.ask(every, destinations.connect(destination))


def _prepare(save: Save, state: dict[str, Any] | None, destination: Any) -> None:
    began = time.monotonic()
    if save.move:
        checkpoints.check_movable(save.checkpoint, destination)
    if saves := attempt_of(destination).saves:
        saves.wait_for_room()
    if state is not None:
        save.staged = checkpoints.stage(state)
    save.seconds = time.monotonic() - began


def _can_hold_back(destination: Any) -> bool:
    """A report may be held back only where it is sure to go when the loop ends, or has nowhere to go."""
    can = destination is None or getattr(destination, "loop_thread", None) is threading.current_thread()
    if not can:
        _once.warn(
            "hold back",
            "session.report waits here in spite of wait=False, as its last reports would be lost when the loop ends. "
            "wait=False works on the thread of a Tune function, or of a loop under raytrack.as_trainable.",
        )
    return can
