"""Where each trial's time went."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from raytrack.results.stored_trial import StoredTrial

_MEAN = re.compile(r"(?:timing/|(?=wait/))(.+)/mean")


@dataclass
class PhaseTime:
    """Sums over a trial's reports of the mean, the least and the most seconds of any rank."""

    trial_id: str
    name: str
    seconds: float
    quickest: float
    slowest: float
    share: float | None  # Of the time that the trial's timer was running.
    slowest_ranks: dict[int, int]  # In how many reports each rank was named.
    reports: int

    @property
    def slow_rank(self) -> int | None:
        """A rank that was clearly slower than another in most reports."""
        named = max(self.slowest_ranks, key=lambda rank: self.slowest_ranks[rank], default=None)
        usual = named is not None and 2 * self.slowest_ranks[named] > self.reports
        return named if usual and self.slowest > self.quickest else None


def phases(trial: StoredTrial) -> list[PhaseTime]:
    table = trial.history(["timing", "wait"])
    columns = set(table.column_names)
    found, elapsed = [], np.zeros(len(table))
    for column in table.column_names:
        stem, match = column.removesuffix("/mean"), _MEAN.fullmatch(column)
        if match and {f"{stem}/{leaf}" for leaf in ("min", "max", "slowest_rank", "share")} <= columns:
            mean, least, most = (pc.sum(table[f"{stem}/{leaf}"]).as_py() or 0.0 for leaf in ("mean", "min", "max"))
            # The rank that waits longest is not the slow one.
            ranks = Counter(table[f"{stem}/slowest_rank"].drop_null().to_pylist() if stem.startswith("timing/") else ())
            reports = len(table) - table[column].null_count
            # The time that a report covers is not reported, but any span's mean and share give it.
            seconds, share = (table[f"{stem}/{leaf}"].fill_null(0).to_numpy() for leaf in ("mean", "share"))
            elapsed = np.maximum(elapsed, seconds / np.where(share > 0, share, 1))
            found.append(PhaseTime(trial.state.trial_id, match[1], mean, least, most, None, dict(ranks), reports))
    for phase in found:
        phase.share = phase.seconds / float(elapsed.sum()) if elapsed.any() else None
    return sorted(found, key=lambda phase: -phase.seconds)
