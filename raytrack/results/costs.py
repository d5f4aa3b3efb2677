"""What a sweep's trials cost."""

from typing import Any

import pyarrow as pa

from raytrack.engine.costs import Cost, cost_of
from raytrack.engine.trial import TrialState
from raytrack.metrics.lookup import score
from raytrack.results.stored_sweep import StoredSweep
from raytrack.scheduling.ladder import NO_END

PARTS = ("starting", "training", "validating", "saving", "redone", "other")
_SECONDS = {
    "held": "held_seconds",
    **{part: f"{part}_seconds" for part in PARTS},
    "estimated_saved": "estimated_seconds_saved",
    "lost_to_crashes": "seconds_lost_to_crashes",
    "restarting": "seconds_restarting",
}
_SCHEMA = pa.schema(
    [("trial_id", pa.string()), *((name, pa.float64()) for name in ("gpus", *_SECONDS.values())), ("crashes", "int64")]
)


def costs(sweep: StoredSweep) -> pa.Table:
    found = sweep.folder.each(lambda trial: cost_of(trial.attempts), sweep.trials)
    scheduler = sweep.session.scheduler
    time_attr = scheduler.get("time_attr", "training_iteration")
    reached = [score(time_attr, trial.state.last_row or {}) or 0.0 for trial in sweep.trials]
    full = scheduler["max_t"] if 0 < scheduler.get("max_t", 0) < NO_END else max(reached, default=0.0)
    rows = [_row(trial.state, cost, t, full) for trial, cost, t in zip(sweep.trials, found, reached, strict=True)]
    return pa.Table.from_pylist(rows, _SCHEMA)


def bill(sweep: StoredSweep, price: float | None) -> dict[str, Any]:
    """In GPU hours. A sweep that held no GPU is counted in trial hours."""
    rows = costs(sweep).to_pylist()
    on_gpus = any(row["gpus"] for row in rows)
    trials = []
    for row in rows:
        factor = ((row["gpus"] or 0) if on_gpus else 1) / 3600
        trials.append(row | {f"{name}_hours": factor * row[column] for name, column in _SECONDS.items()})
    total = {key: sum(trial[key] for trial in trials) for key in (*(f"{name}_hours" for name in _SECONDS), "crashes")}
    if price is not None:
        for entry in (*trials, total):
            entry |= {
                "cost": price * entry["held_hours"],
                "estimated_cost_saved": price * entry["estimated_saved_hours"],
            }
    return {"unit": "GPU hours" if on_gpus else "trial hours", "price": price, "total": total, "trials": trials}


def _row(state: TrialState, cost: Cost, reached: float, full: float) -> dict[str, Any]:
    """A trial that was stopped early is taken to have gone on at its own pace, to ``full``."""
    early = state.stop is not None and state.stop.cause != "max_t" and 0 < reached < full
    work = cost.training + cost.validating + cost.saving
    return {
        "trial_id": state.trial_id,
        # A scheduler may change a trial's GPUs between attempts. The mean keeps gpus * held_seconds right.
        "gpus": round(cost.gpu_seconds / cost.held, 6) if cost.gpus is not None and cost.held else cost.gpus,
        "estimated_seconds_saved": work * (full - reached) / reached if early else 0.0,
        "crashes": cost.crashes,
        **{column: getattr(cost, name) for name, column in _SECONDS.items() if name != "estimated_saved"},
    }
