"""Show the bill in a unit that suits its size, for ``raytrack cost`` and the report."""

from typing import Any

from rich.console import RenderableType

from raytrack.cli import phrases, terminal
from raytrack.results.costs import PARTS, Bill


class ShownBill:
    def __init__(self, bill: Bill) -> None:
        self.total = bill.total
        self.trials = bill.trials
        self.price = bill.price
        self.on_gpus = bill.unit == "GPU hours"
        unit, seconds = phrases.time_unit(3600 * self.total["held_hours"])
        self.unit = bill.unit.replace("hours", unit)
        self._per_hour = 3600 / seconds
        crashed = [trial for trial in self.trials if trial["crashes"]]
        self.crashed = sorted(crashed, key=lambda trial: -trial["crashes"])

    def amount(self, entry: dict[str, Any], part: str) -> str:
        """Write one part of a trial's time, or of the total, in the bill's unit."""
        amount = entry[f"{part}_hours"] * self._per_hour
        if amount < 0.1:
            decimals = 4
        elif amount < 10:
            decimals = 2
        else:
            decimals = 1
        return f"{amount:,.{decimals}f}".rstrip("0").rstrip(".")

    def notes(self) -> list[str]:
        total = self.total
        notes = []
        working = total["held_hours"] - total["starting_hours"]
        if working > 0:
            kept = total["training_hours"] + total["validating_hours"]
            notes.append(f"{kept / working:.1%} of the time after start-ups went to work that was kept.")
        if total["crashes"]:
            crashes = "1 crash"
            if total["crashes"] > 1:
                crashes = f"{total['crashes']} crashes"
            notes.append(
                f"{crashes} cost {self.amount(total, 'lost_to_crashes')} {self.unit}: "
                f"{self.amount(total, 'restarting')} in restarts, and the rest in work that was lost."
            )
        if total["estimated_saved_hours"]:
            saved = f"{self.amount(total, 'estimated_saved')} {self.unit}"
            if self.price is not None:
                saved += f", or {total['estimated_cost_saved']:,.2f} at your price"
            notes.append(f"Early stopping saved about {saved}. That is an estimate.")
        return notes

    def for_terminal(self) -> list[RenderableType]:
        rows = [self._cells(entry) for entry in (*self.trials, self.total)]
        unit = f"In {self.unit}."
        if not self.on_gpus:
            unit += " No trial is recorded to have held a GPU."
        return [terminal.table(list(rows[0]), [list(row.values()) for row in rows]), unit, *self.notes()]

    def _cells(self, entry: dict[str, Any]) -> dict[str, object]:
        """Make the row of a trial or of the total, by its headers."""
        cells = {"trial": entry.get("trial_id", "all"), "GPUs": entry.get("gpus")}
        for part in ("held", *PARTS):
            cells[part] = self.amount(entry, part)
        if self.crashed:
            cells["crashes"] = entry["crashes"]
            cells["lost to them"] = self.amount(entry, "lost_to_crashes")
        if self.price is not None:
            cells["cost"] = f"{entry['cost']:,.2f}"
        return cells
