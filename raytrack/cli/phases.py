"""Where each trial's time went."""

import re
from collections import Counter
from dataclasses import dataclass

import pyarrow.compute as pc

from raytrack.store.stored_trial import StoredTrial

_MEAN = re.compile(r"(?:timing/|(?=wait/))(.+)/mean")


@dataclass
class Phase:
    """Sums over a trial's reports of the mean, the least and the most seconds of any rank."""

    trial_id: str
    name: str
    seconds: float
    quickest: float
    slowest: float
    share: float | None  # Of the trial's time.
    slowest_ranks: dict[int, int]  # In how many reports each rank was named.
    reports: int

    @property
    def slow_rank(self) -> int | None:
        """A rank that was clearly slower than another in most reports."""
        named = max(self.slowest_ranks, key=lambda rank: self.slowest_ranks[rank], default=None)
        usual = named is not None and 2 * self.slowest_ranks[named] > self.reports
        return named if usual and self.slowest > self.quickest else None


def phases(trial: StoredTrial) -> list[Phase]:
    table = trial.history(["timing", "wait", "time_this_iter_s"])
    columns = set(table.column_names)
    total = pc.sum(table["time_this_iter_s"]).as_py() if "time_this_iter_s" in columns else None
    found = []
    for column in table.column_names:
        stem, match = column.removesuffix("/mean"), _MEAN.fullmatch(column)
        if match and {f"{stem}/{leaf}" for leaf in ("min", "max", "slowest_rank")} <= columns:
            mean, least, most = (pc.sum(table[f"{stem}/{leaf}"]).as_py() or 0.0 for leaf in ("mean", "min", "max"))
            # The rank that waits longest is not the slow one.
            ranks = Counter(table[f"{stem}/slowest_rank"].drop_null().to_pylist() if stem.startswith("timing/") else ())
            reports = len(table) - table[column].null_count
            share = min(1.0, mean / total) if total else None
            found.append(Phase(trial.log.trial_id, match[1], mean, least, most, share, dict(ranks), reports))
    return sorted(found, key=lambda phase: -phase.seconds)
