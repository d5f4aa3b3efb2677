"""Report from a training loop, wherever it runs: a Tune function, a Train worker, or no Ray at all."""

import os
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from raytrack import _ranks
from raytrack._log import Once
from raytrack.metrics.checks import whole_number
from raytrack.metrics.lookup import score
from raytrack.metrics.plain import plain
from raytrack.policy.plan import ValidationPlan
from raytrack.reduce import combine
from raytrack.timing.reporting import Reporter
from raytrack.timing.timer import Timer
from raytrack.timing.timings import Timings

__all__ = ["get_checkpoint", "report", "validation_rollouts"]

_ESTIMATOR = "raytrack_estimator"


class _Destination(Protocol):
    @property
    def has_ranks(self) -> bool: ...

    @property
    def plan(self) -> dict[str, Any] | None: ...

    def checkpoint(self) -> Any: ...

    def send(self, metrics: dict[str, Any], checkpoint: Any, any_saves: bool) -> None: ...


class _Part(NamedTuple):
    """What one rank brings to a report."""

    metrics: dict[str, Any]
    timings: Timings | None
    saves: bool
    stopping: bool


class _Run(threading.local):
    """Ray runs each attempt at a trial on a new thread, even in a reused actor."""

    close_to_target = False


_run = _Run()
_once = Once()
_worker: Any = None  # The destination in a worker of ``as_trainable``.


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
    destination = _destination()
    checkpoint = _as_checkpoint(checkpoint)
    reporter = None if timer is None else Reporter(timer, step)
    if reporter and reporter.wants_state:
        resumed = get_checkpoint()
        if state := resumed and resumed.get_metadata().get(_ESTIMATOR):
            reporter.restore(state)

    timings = reporter.collect(final) if reporter else None
    parts = [_Part(own, timings, checkpoint is not None, bool(_worker and _worker.told_to_stop()))]
    ranks = None
    if _worker:
        ranks = _worker.connect(timeout)
    elif destination is None or destination.has_ranks:
        ranks = _ranks.current(timeout or _ranks.DEFAULT_TIMEOUT)
    if ranks:
        parts = ranks.exchange(parts[0])
    if _worker:
        _worker.check(parts)

    merged = combine([part.metrics for part in parts])
    timed = {rank: part.timings for rank, part in enumerate(parts) if part.timings}
    if timed:
        merged = (reporter or Reporter(Timer(device=False), None)).summary(timed) | merged
    savers = [rank for rank, part in enumerate(parts) if part.saves]
    if destination is None:
        if savers:
            _once.warn("no ray", "Outside Ray, session.report leaves a checkpoint where it is and tracks nothing.")
    else:
        if reporter and savers[:1] == [ranks.rank if ranks else 0] and (state := reporter.state()):
            _stow(checkpoint, state)
        if destination.plan and destination.plan["confirm"]:
            _note_score(ValidationPlan(**destination.plan), merged)
        destination.send(merged, checkpoint, bool(savers))
    if reporter:
        reporter.done()
    return merged


def get_checkpoint() -> Any:
    """Ray's ``Checkpoint`` to resume from; ``None`` on a fresh start and outside Ray."""
    destination = _destination()
    return None if destination is None else destination.checkpoint()


def validation_rollouts(step: int, usual: int, *, k: int = 1, every: int | None = None) -> int:
    """How many rollouts of each prompt the scheduler wants at ``step``; 0 if it wants no validation.

    Args:
        step: In the units of the scheduler's ``time_attr``.
        usual: The rollouts a prompt that you would draw without a plan.
        k: The answer is never below it.
        every: Your own period, in place of the plan's. With neither, every step validates.
    """
    whole_number("step", step, least=0)
    if whole_number("usual", usual) < whole_number("k", k):
        raise ValueError(f"usual={usual} rollouts are too few for k={k}")
    if every is not None:
        whole_number("every", every)
    destination = _destination()
    plan = ValidationPlan(**(destination and destination.plan) or {})
    return plan.rollouts(step, usual, k, every, _run.close_to_target)


def _destination() -> _Destination | None:
    if _worker is not None or "ray.train" not in sys.modules:
        return _worker
    from raytrack._ray.context import destination

    return destination()


def _as_checkpoint(checkpoint: Any) -> Any:
    if checkpoint is None or hasattr(checkpoint, "as_directory"):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike) or not os.path.isdir(checkpoint):
        raise ValueError(f"checkpoint must be Ray's Checkpoint or a folder that exists, got {checkpoint!r:.120}")
    if _destination() is None:
        return checkpoint
    from raytrack._ray.context import local_checkpoint

    return local_checkpoint(os.path.abspath(checkpoint))


def _stow(checkpoint: Any, state: dict[str, Any]) -> None:
    """The estimator's state travels in the checkpoint's metadata, so every kind of restore finds it."""
    try:
        checkpoint.update_metadata({_ESTIMATOR: state})
    except OSError as error:
        _once.warn("stow", f"The remaining-time estimate will start afresh after a restore: {error}")


def _note_score(plan: ValidationPlan, metrics: dict[str, Any]) -> None:
    if (value := score(plan.metric, metrics)) is not None:
        _run.close_to_target = plan.is_close(value, score(f"{plan.metric}_se", metrics))
