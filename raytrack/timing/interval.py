"""A timer's figures between two cuts, while the device may still be working through them."""

from dataclasses import dataclass, replace

from raytrack.metrics.later import Later
from raytrack.timing.events import DeviceClock, Stretch
from raytrack.timing.timings import Timings, Total


@dataclass
class Interval:
    """One stretch of a timer's time.

    ``to_its_end`` also asks for the device to have reached the cut, which gives the interval's length there.
    """

    on_host: Timings
    added: Timings | None  # From ``Timer.add`` and ``Timer.record``.
    amounts: list[tuple[str, Later]]  # Counts that are still on the GPU.
    device: DeviceClock | None
    stretch: Stretch | None

    def ready(self, to_its_end: bool) -> bool:
        """Say whether ``timings`` would return without waiting."""
        device = self.device
        stretch = self.stretch
        if device and stretch and (stretch.runs or stretch.closing is not None) and device.on_its_thread():
            if device.stream() is None:  # A graph is being captured.
                return False
            if to_its_end and stretch.closing is not None and not stretch.closing.query():
                return False
            if not stretch.read(wait=False):
                return False
        return all(amount.ready() for _, amount in self.amounts)

    def timings(self, to_its_end: bool) -> Timings:
        """Return the figures, once only. Runs whose events cannot be read from here keep the host's time."""
        timings = self.on_host
        stretch = self.stretch
        if self.device and stretch and stretch.opening is not None:
            if self.device.stream() is not None:
                elapsed = stretch.elapsed(wait=to_its_end)
                if elapsed is not None:
                    timings = replace(timings, elapsed=elapsed)
                stretch.read(wait=True)
            for totals, is_wait, merge in ((timings.spans, False, _span), (timings.waits, True, _wait)):
                for name, total in totals.items():
                    if seconds := stretch.totals.get((name, is_wait)):
                        totals[name] = merge(total, *seconds)
        for name, amount in self.amounts:
            timings.counts[name] = timings.counts.get(name, 0.0) + amount.value()
        if self.added:
            return timings + self.added
        return timings


def _span(total: Total, host: float, device: float) -> Total:
    """Put the device's time in place of the host's, in the runs that it timed."""
    seconds = max(0.0, total.seconds - host) + device
    covered = None
    if total.covered is not None:
        # Runs that overlapped on the host are taken to overlap as much on the device.
        covered = seconds * min(1.0, total.covered / max(total.seconds, 1e-12))
    return Total(seconds, total.runs, None, covered, total.seconds, device)


def _wait(total: Total, host: float, device: float) -> Total:
    """Add the device's idle time. A wait launches nothing, so the device was idle between its two events."""
    return total._replace(host=total.seconds, device=min(device, host))
