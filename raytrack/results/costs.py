"""What a sweep's trials cost."""

from typing import Any

import pyarrow as pa

from raytrack.engine.costs import Cost, cost_of
from raytrack.engine.trial import TrialState
from raytrack.metrics.lookup import score
from raytrack.results.stored_sweep import StoredSweep

PARTS = ("starting", "training", "validating", "saving", "redone", "other")
_SCHEMA = pa.schema(
    [("trial_id", pa.string())]
    + [(name, pa.float64()) for name in ("gpus", "held_seconds", *(f"{part}_seconds" for part in PARTS))]
    + [("estimated_seconds_saved", pa.float64())]
)


def costs(sweep: StoredSweep) -> pa.Table:
    found = sweep.folder.each(lambda trial: cost_of(trial.all_events()), sweep.trials)
    scheduler = sweep.session.scheduler
    time_attr = scheduler.get("time_attr", "training_iteration")
    reached = [score(time_attr, trial.state.last_row or {}) or 0.0 for trial in sweep.trials]
    full = scheduler.get("max_t") or max(reached, default=0.0)
    rows = [_row(trial.state, cost, t, full) for trial, cost, t in zip(sweep.trials, found, reached, strict=True)]
    return pa.Table.from_pylist(rows, _SCHEMA)


def _row(state: TrialState, cost: Cost, reached: float, full: float) -> dict[str, Any]:
    """A trial that was stopped early is taken to have gone on at its own pace, to ``full``."""
    early = state.stop is not None and state.stop.cause != "max_t" and 0 < reached < full
    work = cost.training + cost.validating + cost.saving
    return {
        "trial_id": state.trial_id,
        # A scheduler may change a trial's GPUs between attempts. The mean keeps gpus * held_seconds right.
        "gpus": round(cost.gpu_seconds / cost.held, 6) if cost.gpus is not None and cost.held else cost.gpus,
        "held_seconds": cost.held,
        **{f"{part}_seconds": getattr(cost, part) for part in PARTS},
        "estimated_seconds_saved": work * (full - reached) / reached if early else 0.0,
    }
