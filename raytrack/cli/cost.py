"""The bill, in GPU hours."""

from typing import Any

from rich.console import RenderableType

from raytrack.cli import terminal
from raytrack.results.costs import PARTS, costs
from raytrack.results.stored_sweep import StoredSweep

_COLUMNS = {
    "held": "held_seconds",
    **{part: f"{part}_seconds" for part in PARTS},
    "estimated_saved": "estimated_seconds_saved",
}


def bill(sweep: StoredSweep, price: float | None) -> dict[str, Any]:
    """A sweep that held no GPU is counted in trial hours."""
    rows = costs(sweep).to_pylist()
    on_gpus = any(row["gpus"] for row in rows)
    trials = []
    for row in rows:
        factor = ((row["gpus"] or 0) if on_gpus else 1) / 3600
        trials.append(row | {f"{name}_hours": factor * row[column] for name, column in _COLUMNS.items()})
    total = {f"{name}_hours": sum(trial[f"{name}_hours"] for trial in trials) for name in _COLUMNS}
    if price is not None:
        for entry in (*trials, total):
            entry |= {
                "cost": price * entry["held_hours"],
                "estimated_cost_saved": price * entry["estimated_saved_hours"],
            }
    return {"unit": "GPU hours" if on_gpus else "trial hours", "price": price, "total": total, "trials": trials}


def shown(bill: dict[str, Any]) -> list[RenderableType]:
    total, unit, names = bill["total"], bill["unit"], ["held", *PARTS]
    priced = bill["price"] is not None
    rows = [
        [entry.get("trial_id", "all"), entry.get("gpus"), *(float(entry[f"{name}_hours"]) for name in names)]
        + ([f"{entry['cost']:,.2f}"] if priced else [])
        for entry in (*bill["trials"], total)
    ]
    lines = [f"In {unit}." + ("" if unit == "GPU hours" else " No trial is recorded to have held a GPU.")]
    if working := total["held_hours"] - total["starting_hours"]:
        kept = total["training_hours"] + total["validating_hours"]
        lines.append(f"{kept / working:.1%} of the time after start-ups went to work that was kept.")
    if saved := total["estimated_saved_hours"]:
        money = f", or {total['estimated_cost_saved']:,.2f}" if priced else ""
        lines.append(f"Early stopping saved about {saved:.4g} {unit}{money}. That is an estimate.")
    return [terminal.table(["trial", "GPUs", *names, *(["cost"] if priced else [])], rows), *lines]
