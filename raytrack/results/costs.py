"""What a sweep's trials cost, for ``Experiment.costs``, ``raytrack cost`` and the report."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raytrack.engine.costs import Cost, cost_of
from raytrack.engine.trial import TrialState
from raytrack.metrics.lookup import score
from raytrack.results.stored_sweep import StoredSweep
from raytrack.scheduling.ladder import NO_END

PARTS = ("starting", "training", "validating", "saving", "redone", "stalled", "other")
# The column of each amount of time.
_SECONDS = {
    "held": "held_seconds",
    **{part: f"{part}_seconds" for part in PARTS},
    "estimated_saved": "estimated_seconds_saved",
    "lost_to_crashes": "seconds_lost_to_crashes",
    "restarting": "seconds_restarting",
    "lost_to_stalls": "seconds_lost_to_stalls",
}
_SCHEMA = pa.schema(
    [
        ("trial_id", pa.string()),
        *((name, pa.float64()) for name in ("gpus", *_SECONDS.values())),
        ("crashes", pa.int64()),
        ("stalls", pa.int64()),
    ]
)


@dataclass
class Bill:
    """What ``raytrack cost --json`` prints. The total and each trial have a ``<name>_hours`` for each amount."""

    unit: str
    price: float | None
    total: dict[str, Any]
    trials: list[dict[str, Any]]
    all_failed: bool = False  # Every trial that began has failed.


def costs(sweep: StoredSweep) -> pa.Table:
    """Make a table with a row for each trial, in seconds. ``Experiment.costs`` describes its columns."""
    trial_costs = sweep.folder.each(lambda trial: cost_of(trial.attempts), sweep.trials)
    scheduler = sweep.session.scheduler
    time_attr = scheduler.get("time_attr", "training_iteration")
    reached = [score(time_attr, trial.state.last_row or {}) or 0.0 for trial in sweep.trials]
    full_length = max(reached, default=0.0)
    if 0 < scheduler.get("max_t", 0) < NO_END:
        full_length = scheduler["max_t"]
    rows = []
    for trial, cost, length in zip(sweep.trials, trial_costs, reached, strict=True):
        rows.append(_row(trial.state, cost, length, full_length))
    return pa.Table.from_pylist(rows, _SCHEMA)


def bill(sweep: StoredSweep, price: float | None) -> Bill:
    """Add up the costs in GPU hours. A sweep that held no GPU is counted in trial hours."""
    trials = costs(sweep).to_pylist()
    on_gpus = any(trial["gpus"] for trial in trials)
    for trial in trials:
        hours_a_second = 1 / 3600
        if on_gpus:
            hours_a_second = (trial["gpus"] or 0) / 3600
        for name, column in _SECONDS.items():
            trial[f"{name}_hours"] = hours_a_second * trial[column]

    total = {}
    for name in _SECONDS:
        total[f"{name}_hours"] = sum(trial[f"{name}_hours"] for trial in trials)
    total["crashes"] = sum(trial["crashes"] for trial in trials)
    total["stalls"] = sum(trial["stalls"] for trial in trials)
    if price is not None:
        for entry in (*trials, total):
            entry["cost"] = price * entry["held_hours"]
            entry["estimated_cost_saved"] = price * entry["estimated_saved_hours"]
    begun = [trial.state for trial in sweep.trials if trial.state.started_at and trial.state.state != "replaced"]
    all_failed = {state.state for state in begun} == {"failed"}
    if on_gpus:
        return Bill("GPU hours", price, total, trials, all_failed)
    return Bill("trial hours", price, total, trials, all_failed)


def _row(state: TrialState, cost: Cost, reached: float, full_length: float) -> dict[str, Any]:
    row: dict[str, Any] = {
        "trial_id": state.trial_id,
        "gpus": cost.gpus,
        "crashes": cost.crashes,
        "stalls": cost.stalls,
    }
    if cost.gpus is not None and cost.held:
        # A scheduler may change a trial's GPUs between attempts. The mean keeps gpus * held_seconds right.
        row["gpus"] = round(cost.gpu_seconds / cost.held, 6)
    for name, column in _SECONDS.items():
        if name == "estimated_saved":
            row[column] = _seconds_saved(state, cost, reached, full_length)
        else:
            row[column] = getattr(cost, name)
    return row


def _seconds_saved(state: TrialState, cost: Cost, reached: float, full_length: float) -> float:
    """Estimate how much longer a trial that was stopped early would have run, at its own pace."""
    if state.stop is None or state.stop.cause == "max_t" or not 0 < reached < full_length:
        return 0.0
    work = cost.training + cost.validating + cost.saving
    return work * (full_length - reached) / reached
