"""The bill, in a unit that suits its size."""

from typing import Any

from rich.console import RenderableType

from raytrack.cli import terminal
from raytrack.results.costs import PARTS


class ShownBill:
    def __init__(self, bill: dict[str, Any]) -> None:
        self.total, self.trials, self.price = bill["total"], bill["trials"], bill["price"]
        self.on_gpus = bill["unit"] == "GPU hours"
        unit, seconds = terminal.time_unit(3600 * self.total["held_hours"])
        self.unit, self._per_hour = bill["unit"].replace("hours", unit), 3600 / seconds
        self.crashed = sorted((one for one in self.trials if one["crashes"]), key=lambda one: -one["crashes"])

    def amount(self, entry: dict[str, Any], part: str) -> str:
        amount = entry[f"{part}_hours"] * self._per_hour
        return f"{amount:,.{4 if amount < 0.1 else 2 if amount < 10 else 1}f}".rstrip("0").rstrip(".")

    def notes(self) -> list[str]:
        total, notes = self.total, []
        if (working := total["held_hours"] - total["starting_hours"]) > 0:
            kept = total["training_hours"] + total["validating_hours"]
            notes.append(f"{kept / working:.1%} of the time after start-ups went to work that was kept.")
        if crashes := total["crashes"]:
            notes.append(
                f"{crashes} crash{'es' * (crashes > 1)} cost {self.amount(total, 'lost_to_crashes')} {self.unit}: "
                f"{self.amount(total, 'restarting')} in restarts, and the rest in work that was lost."
            )
        if total["estimated_saved_hours"]:
            money = "" if self.price is None else f", or {total['estimated_cost_saved']:,.2f} at your price"
            saved = self.amount(total, "estimated_saved")
            notes.append(f"Early stopping saved about {saved} {self.unit}{money}. That is an estimate.")
        return notes

    def for_terminal(self) -> list[RenderableType]:
        names, priced, crashed = ["held", *PARTS], self.price is not None, bool(self.crashed)
        rows = [
            [entry.get("trial_id", "all"), entry.get("gpus"), *(self.amount(entry, name) for name in names)]
            + [entry["crashes"], self.amount(entry, "lost_to_crashes")] * crashed
            + ([f"{entry['cost']:,.2f}"] if priced else [])
            for entry in (*self.trials, self.total)
        ]
        headers = ["trial", "GPUs", *names, *["crashes", "lost to them"] * crashed, *["cost"] * priced]
        unit = f"In {self.unit}." + ("" if self.on_gpus else " No trial is recorded to have held a GPU.")
        return [terminal.table(headers, rows), unit, *self.notes()]
