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
        self.all_failed = bill.all_failed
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
        if self.all_failed:
            return [f"Every trial failed, so all the time was lost: {self._priced('held')}.", *self._stall_notes()]
        notes = []
        working = total["held_hours"] - total["starting_hours"]
        if working > 0:
            kept = total["training_hours"] + total["validating_hours"]
            notes.append(f"{kept / working:.1%} of the time after start-ups went to work that was kept.")
        if total["crashes"]:
            crashes = phrases.counted(total["crashes"], "crash", "crashes")
            notes.append(
                f"{crashes} cost {self.amount(total, 'lost_to_crashes')} {self.unit}: "
                f"{self.amount(total, 'restarting')} in restarts, and the rest in work that was lost."
            )
        notes += self._stall_notes()
        if total["estimated_saved_hours"]:
            notes.append(f"Early stopping saved about {self._priced('estimated_saved')}. That is an estimate.")
        return notes

    def _stall_notes(self) -> list[str]:
        if not self.total["stalls"]:
            return []
        stalls = phrases.counted(self.total["stalls"], "stall", "stalls")
        return [
            f"{stalls} cost {self._priced('lost_to_stalls')}: {self.amount(self.total, 'stalled')} in silence, and the "
            "rest in restarts and in work that was lost."
        ]

    def _priced(self, part: str) -> str:
        """Write one part of the total with its unit, and with its price if there is one."""
        text = f"{self.amount(self.total, part)} {self.unit}"
        if self.price is not None:
            text += f", or {self.price * self.total[f'{part}_hours']:,.2f} at your price"
        return text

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
            if part != "stalled" or self.total["stalls"]:
                cells[part] = self.amount(entry, part)
        if self.crashed:
            cells["crashes"] = entry["crashes"]
            cells["lost to them"] = self.amount(entry, "lost_to_crashes")
        if self.total["stalls"]:
            cells["stalls"] = entry["stalls"]
            cells["lost to stalls"] = self.amount(entry, "lost_to_stalls")
        if self.price is not None:
            cells["cost"] = f"{entry['cost']:,.2f}"
        return cells
