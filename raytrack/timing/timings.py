"""What a ``Timer`` measured, and the names under which a report has it, summarised over the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

EVALUATE = "evaluate"


class Total(NamedTuple):
    """One name's time. ``seconds`` is the sum of its runs: on the device, for a span that was timed there."""

    seconds: float
    runs: int
    ended: float | None = None  # Wall-clock time of the last exit, where the host's clock measured the span.
    covered: float | None = None  # The time with any run open, where runs overlapped.
    host: float | None = None  # These two are set where the device timed a run.
    device: float | None = None

    @property
    def covered_seconds(self) -> float:
        if self.covered is None:
            return self.seconds
        return self.covered

    @property
    def host_seconds(self) -> float:
        if self.host is None:
            return self.seconds
        return self.host

    def plus(self, later: "Total") -> "Total":
        covered = host = device = None
        if self.covered is not None or later.covered is not None:
            covered = self.covered_seconds + later.covered_seconds
        if self.device is not None or later.device is not None:
            host = self.host_seconds + later.host_seconds
            device = (self.device or 0.0) + (later.device or 0.0)
        return Total(self.seconds + later.seconds, self.runs + later.runs, later.ended, covered, host, device)


@dataclass(frozen=True)
class Timings:
    """Totals of one process since its last ``Timer.collect``. Picklable, and added with ``+``."""

    spans: dict[str, Total] = field(default_factory=dict)
    waits: dict[str, Total] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    elapsed: float = 0.0
    between_evals: float | None = None
    peak_gpu_bytes: int | None = None

    def __add__(self, other: "Timings") -> "Timings":
        between_evals = other.between_evals
        if between_evals is None:
            between_evals = self.between_evals
        return Timings(
            _added(self.spans, other.spans),
            _added(self.waits, other.waits),
            {name: self.counts.get(name, 0) + other.counts.get(name, 0) for name in self.counts | other.counts},
            self.elapsed + other.elapsed,
            between_evals,
            max(self.peak_gpu_bytes or 0, other.peak_gpu_bytes or 0) or None,
        )

    def under(self, prefix: str) -> "Timings":
        """These totals as ``<prefix>/<name>``, to add to those of a process that ran at the same time.

        Args:
            prefix: Such as the name of the model.
        """
        return Timings(
            _prefixed(prefix, self.spans),
            _prefixed(prefix, self.waits),
            _prefixed(prefix, self.counts),
            peak_gpu_bytes=self.peak_gpu_bytes,
        )

    def summary(self) -> dict[str, Any]:
        """The names that ``session.report`` would report for these totals."""
        return summarize({0: self})

    def __str__(self) -> str:
        totals = self.spans | {f"wait/{name}": total for name, total in self.waits.items()}
        return ", ".join(f"{name} {total.seconds:.3g}s" for name, total in totals.items())


def _prefixed(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


def _added(first: dict[str, Total], second: dict[str, Total]) -> dict[str, Total]:
    result = dict(first)
    for name, total in second.items():
        if name in first:
            result[name] = first[name].plus(total)
        else:
            result[name] = total
    return result


def summarize(ranks: Mapping[int, Timings]) -> dict[str, Any]:
    """Return the reported figures, from the timings of each rank. A span is summarised over the ranks that ran it."""
    summary: dict[str, Any] = {}
    elapsed = max(timings.elapsed for timings in ranks.values())
    for prefix, group in (("timing", "spans"), ("wait", "waits")):
        by_name: dict[str, dict[int, Total]] = {}
        for rank, timings in ranks.items():
            for name, total in getattr(timings, group).items():
                by_name.setdefault(name, {})[rank] = total
        for name, totals in by_name.items():
            summary |= _figures(f"{prefix}/{name}", totals, elapsed, group == "waits")
    for name in dict.fromkeys(name for timings in ranks.values() for name in timings.counts):
        amount = sum(timings.counts.get(name, 0) for timings in ranks.values())
        summary[f"throughput/{name}_per_second"] = amount / max(elapsed, 1e-12)
    if f"timing/{EVALUATE}/max" in summary:
        summary["eval/blocked_seconds"] = summary[f"timing/{EVALUATE}/max"]
    if gaps := [timings.between_evals for timings in ranks.values() if timings.between_evals is not None]:
        summary["eval/wait_time_between_evals"] = min(gaps)
    if peaks := [timings.peak_gpu_bytes for timings in ranks.values() if timings.peak_gpu_bytes]:
        summary["gpu/peak_memory_bytes"] = max(peaks)
    return summary


def _figures(stem: str, totals: dict[int, Total], elapsed: float, is_wait: bool) -> dict[str, Any]:
    """Return the figures of one span or wait, from its total on each rank."""
    ranks = totals.values()
    seconds = [total.seconds for total in ranks]
    covered = sum([total.covered_seconds for total in ranks]) / len(ranks)
    figures = {
        f"{stem}/mean": sum(seconds) / len(ranks),
        f"{stem}/min": min(seconds),
        f"{stem}/max": max(seconds),
        f"{stem}/slowest_rank": _slowest(totals),
        f"{stem}/count": sum([total.runs for total in ranks]),
        f"{stem}/share": covered / max(elapsed, covered, 1e-12),
    }
    if on_device := [total.device for total in ranks if total.device is not None]:
        device = sum(on_device) / len(on_device)
        if is_wait:
            figures[f"{stem}/gpu_idle_seconds"] = device
            figures[f"{stem}/gpu_idle_share"] = device / max(elapsed, device, 1e-12)
        else:
            figures[f"{stem}/host_seconds"] = sum([total.host_seconds for total in ranks]) / len(ranks)
            figures[f"{stem}/device_seconds"] = device
    return figures


def _slowest(totals: dict[int, Total]) -> int | None:
    """Return the rank that took longest, or ``None`` where a collective may have hidden the real one."""
    if len(totals) == 1:
        return next(iter(totals))
    slowest = max(totals, key=lambda rank: totals[rank].seconds)
    slow = totals[slowest]
    quick = min(totals.values(), key=lambda total: total.seconds)
    lead = slow.seconds - quick.seconds
    if lead <= max(0.2 * slow.seconds, 0.001):
        return None
    # Ranks that leave a span together met in a collective, and the longest total is then the longest wait.
    if slow.ended is not None and quick.ended is not None and abs(slow.ended - quick.ended) < lead / slow.runs / 2:
        return None
    return slowest
