"""The seconds that steps take, in constant memory, and where they are heading. ``RuntimeEstimator`` keeps one."""

import math
from typing import NamedTuple

_MOST_BUCKETS = 32


class _Line(NamedTuple):
    """A straight line through the steps' seconds."""

    centre: float  # The mean step number.
    level: float  # The seconds of a step there.
    slope: float
    slope_error: float


class Trend:
    """Sums steps in buckets of equal size, which pair up when there are too many.

    A bucket is the list ``[steps, sum of step numbers, sum of seconds]``, as checkpoints store it.
    """

    def __init__(self, buckets: list[list[float]] | None = None) -> None:
        self.buckets = [list(bucket) for bucket in buckets or []]

    def add(self, step: float, seconds: float) -> None:
        buckets = self.buckets
        if len(buckets) == _MOST_BUCKETS and buckets[-1][0] >= buckets[0][0]:
            pairs = zip(buckets[::2], buckets[1::2], strict=True)
            buckets[:] = [[a + b for a, b in zip(*pair, strict=True)] for pair in pairs]
        if len(buckets) < 2 or buckets[-1][0] >= buckets[0][0]:
            buckets.append([0, 0.0, 0.0])
        count, numbers, total = buckets[-1]
        buckets[-1] = [count + 1, numbers + step, total + seconds]

    def step_count(self) -> float:
        return sum(count for count, _, _ in self.buckets)

    def forget_from(self, step: int) -> None:
        """Drop the buckets whose middle is at this step or after it."""
        self.buckets = [[count, numbers, total] for count, numbers, total in self.buckets if numbers / count < step]

    def mean_ahead(self, step: int, steps_left: int) -> float:
        """Return the expected seconds a step over the ``steps_left`` after ``step``."""
        whole = _fit(self.buckets)
        recent = _fit(self.buckets[len(self.buckets) // 2 :])
        # Growth that has stopped, or one jump in level, bends the line: then only the recent half is a guide.
        line = whole
        if abs(recent.slope - whole.slope) > 3 * recent.slope_error:
            line = recent
        # Noise is not extrapolated: a slope counts only as far as it stands out from its own error.
        trust = 0.0
        if line.slope:
            trust = max(0.0, 1 - (3.5 * line.slope_error / line.slope) ** 2)
        now = line.level + trust * line.slope * (step - line.centre)
        if line.slope < 0:  # Steps that speed up are settling, and will not go on to take no time.
            return max(now, recent.level)
        # Most growth levels off, so a slope is followed for only a little longer than it has been watched.
        watched = 2 * (step - line.centre)
        followed = min(steps_left, 1.5 * watched)
        return now + trust * line.slope * followed * (1 - followed / (2 * steps_left))


def _fit(buckets: list[list[float]]) -> _Line:
    """Fit a line by weighted least squares. This runs twice in every report, so it makes few passes."""
    steps, numbers, total = map(sum, zip(*buckets, strict=True))
    centre = numbers / steps
    level = total / steps
    if len(buckets) < 8:
        return _Line(centre, level, 0.0, math.inf)
    spread = rise = 0.0
    for count, step_sum, seconds in buckets:
        offset = step_sum / count - centre
        spread += count * offset * offset
        rise += offset * (seconds - count * level)
    slope = rise / spread
    squares = neighbours = previous = 0.0
    for count, step_sum, seconds in buckets:
        miss = math.sqrt(count) * (seconds / count - level - slope * (step_sum / count - centre))
        squares += miss * miss
        neighbours += miss * previous
        previous = miss
    # On a shared machine slow steps come in spells, and a spell is fewer independent points than it seems.
    correlation = 0.0
    if squares:
        correlation = min(0.9, max(0.0, neighbours / squares))
    variance = squares / (len(buckets) - 2) / spread * (1 + correlation) / (1 - correlation)
    return _Line(centre, level, slope, math.sqrt(variance))
