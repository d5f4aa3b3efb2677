"""Where each trial's time went, for ``raytrack timing`` and the report."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrack.results.stored_trial import StoredTrial

_MEAN = re.compile(r"(?:timing/|(?=wait/))(.+)/mean")


@dataclass
class PhaseTime:
    """The time that a trial spent in one span or wait.

    ``seconds``, ``quickest`` and ``slowest`` are the mean, the least and the most of any rank, summed over the reports.
    """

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
        if not self.slowest_ranks:
            return None
        rank = max(self.slowest_ranks, key=lambda rank: self.slowest_ranks[rank])
        in_most_reports = 2 * self.slowest_ranks[rank] > self.reports
        if in_most_reports and self.slowest > self.quickest:
            return rank
        return None


def phases(trial: StoredTrial) -> list[PhaseTime]:
    """List the phases that a trial's timer reported, longest first."""
    table = trial.history(["timing", "wait"])
    columns = set(table.column_names)
    times = []
    elapsed = np.zeros(len(table))
    for column in table.column_names:
        match = _MEAN.fullmatch(column)
        stem = column.removesuffix("/mean")
        needed = {f"{stem}/{leaf}" for leaf in ("min", "max", "slowest_rank", "share")}
        if match and needed <= columns:
            times.append(_phase_time(trial.state.trial_id, match[1], table, stem))
            elapsed = np.maximum(elapsed, _seconds_covered(table, stem))
    if elapsed.any():
        for phase in times:
            phase.share = phase.seconds / float(elapsed.sum())
    return sorted(times, key=lambda phase: -phase.seconds)


def _phase_time(trial_id: str, name: str, table: pa.Table, stem: str) -> PhaseTime:
    def total(leaf: str) -> float:
        return pc.sum(table[f"{stem}/{leaf}"]).as_py() or 0.0

    slowest_ranks = {}
    if stem.startswith("timing/"):  # The rank that waits longest is not the slow one.
        slowest_ranks = dict(Counter(table[f"{stem}/slowest_rank"].drop_null().to_pylist()))
    reports = len(table) - table[f"{stem}/mean"].null_count
    return PhaseTime(trial_id, name, total("mean"), total("min"), total("max"), None, slowest_ranks, reports)


def _seconds_covered(table: pa.Table, stem: str) -> np.ndarray:
    """Work out the time that each report covers. It is not reported, but any span's mean and share give it."""
    seconds = table[f"{stem}/mean"].fill_null(0).to_numpy()
    share = table[f"{stem}/share"].fill_null(0).to_numpy()
    return seconds / np.where(share > 0, share, 1)
