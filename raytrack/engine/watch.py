"""The silence of one attempt or evaluation, as ``watchdog.py`` keeps count of it."""

import math
from dataclasses import dataclass

from raytrack.engine.mailbox import Sign
from raytrack.inside.signs import END, EXIT, SAVE, START, STEP
from raytrack.policy.silence import Wait

# A longer gap between two looks means that the driver was held up, and the attempt may only have waited for it.
_LONGEST_GAP, _SHORT_GAP = 120.0, 0.5


@dataclass
class Watch:
    """Its processes post their signs under ``stamp``."""

    stamp: str
    counted_at: float  # Up to when ``silent`` has been counted.
    since: float  # The last progress, by the wall clock.
    silent: float = 0.0
    allowed: float = math.inf
    fetched_at: float = -math.inf
    sign: Sign | None = None  # The newest.
    stall: str | None = None  # The error, once it has stalled.
    stalled_at: float = math.inf

    # Only for an attempt.
    is_resumed: bool = False
    first_allowed: float = math.inf  # What it would be allowed if its trial had not stalled here before.
    reports: int = 0
    is_after_last: bool = False  # Its loop has said that no step follows.
    has_unscored_report: bool = False
    step_seconds: float = 0.0  # From its first report to its newest.
    since_report: float = 0.0
    unsaved: float = 0.0

    @property
    def doing(self) -> str:
        """The activity that this silence teaches the length of."""
        if self.sign and self.sign.doing != STEP:
            return self.sign.doing
        if not self.reports:
            return START
        if self.is_after_last:
            return END
        return STEP

    def count(self, now: float) -> None:
        longest_gap = min(_LONGEST_GAP, max(_SHORT_GAP, self.allowed / 10))
        self.silent += min(now - self.counted_at, longest_gap)
        self.counted_at = now

    def wait(self, is_saving: bool) -> Wait:
        activities = {self.doing}
        if not self.reports:
            activities.add(START)
        if self.is_after_last and self.doing != EXIT:
            activities.add(END)
        if is_saving:
            activities.add(SAVE)
        mean_step = self.step_seconds / max(1, self.reports - 1)
        return Wait(activities, mean_step, self.unsaved)
