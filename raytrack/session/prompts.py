"""When a loop should save."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from raytrack._log import Once, logger
from raytrack._ranks import Ranks, RanksApart
from raytrack.engine.mailbox import Brief
from raytrack.engine.ports import Clock
from raytrack.engine.rows import GLOBAL_STEP
from raytrack.metrics.lookup import score
from raytrack.policy import period
from raytrack.session.links import SavedSteps

# Ranks agree in an exchange, at each call if steps are slow. Fast steps share one, for about this long.
_AGREE_SECONDS, _MOST_CALLS = 1.0, 64
_once = Once()


def check_period(name: str, every: Any) -> None:
    if every not in (None, "auto") and (isinstance(every, bool) or not (isinstance(every, Real) and float(every) >= 0)):
        raise ValueError(f"{name} must be a number of seconds, 'auto' or None, got {every!r}")


class Answer(NamedTuple):
    save: bool
    holds_for: int  # Calls.


class SavePrompts:
    """Rank 0 decides. ``news`` is ``None`` outside a trial."""

    def __init__(
        self, plan: dict[str, Any] | None, brief: Brief | None, news: Callable[[], Brief | None] | None, clock: Clock
    ) -> None:
        self._brief, self._news, self._clock = brief, news, clock
        self._asked = False
        self._requests_met = 0
        self._began = self._saved_at = self._agreed_at = clock.monotonic()
        self._said_yes_at: float | None = None
        self._every: Any = None
        self._costs: list[float] = []
        self._write_seconds = 0.0
        self._announced = 0.0
        self._calls, self._holds_for = 0, 1
        plan = plan or {}
        self._rungs, self._time_attr = plan.get("at", ()), plan.get("time_attr")
        self.t = self._brief.t if self._brief else None
        self._stride = 1.0
        self._steps = SavedSteps(brief)

    def ask(self, every: float | str | None, ranks: Ranks | None) -> bool:
        if every is not self._every:
            check_period("every", every)
            self._every = every
        if self._news and self._brief is None:
            _once.warn("untracked", "Without TrackingCallback, session.should_save hears of no preemption notice.")
        self._asked = True
        save = self._at_rung() or (self.due() if ranks is None else self._agree(ranks))
        self._said_yes_at = self._clock.monotonic() if save else None
        return save

    @property
    def was_asked(self) -> bool:
        return self._asked

    def due(self) -> bool:
        brief = self._brief = (self._asked and self._news and self._news()) or self._brief
        if brief and (brief.notice or brief.save_requests > self._requests_met):
            return True
        seconds = self._period() if self._every == "auto" else self._every
        return seconds is not None and self._clock.monotonic() - self._saved_at >= seconds

    def agree_next_time(self) -> None:
        """A report has shown every rank that rank 0 has news."""
        self._holds_for = 0

    def count_report(self, step: int | None, metrics: Mapping[str, Any], save: Any) -> None:
        """Call it as the report is made, which may be well before it is sent."""
        if self._steps.joins(step, metrics, save and "saved", bool(save and save.scored_later)) or step == 0:
            return  # A validation before training, or metrics for an earlier checkpoint.
        if self._time_attr == "training_iteration" and self.t is not None:
            self.t += 1
        elif self._time_attr == GLOBAL_STEP and step is not None:
            self._advance(step)

    def reported(self, metrics: dict[str, Any]) -> None:
        if self._rungs and self._time_attr != "training_iteration":
            self._advance(score(self._time_attr, metrics))

    def _advance(self, t: float | None) -> None:
        if t is not None and (self.t is None or t > self.t):
            self.t, self._stride = t, self._stride if self.t is None else t - self.t

    def saved(self, stalled: float, is_state: bool, write_seconds: float) -> None:
        """A loop that writes its own folder began to when it was told to."""
        now = self._saved_at = self._clock.monotonic()
        cost = stalled if is_state or self._said_yes_at is None else now - self._said_yes_at
        self._costs, self._said_yes_at, self._write_seconds = [*self._costs[-2:], cost], None, write_seconds
        self._requests_met = self._brief.save_requests if self._brief else 0

    def _at_rung(self) -> bool:
        """Whether the next report reaches a rung, where the scheduler may want to pause."""
        t = self.t
        return t is not None and any(t < rung <= t + self._stride for rung in self._rungs)

    def _agree(self, ranks: Ranks) -> bool:
        self._calls += 1
        if self._calls < self._holds_for:
            return False
        now = self._clock.monotonic()
        fit = _AGREE_SECONDS * self._calls / max(now - self._agreed_at, 1e-9)
        answers = ranks.exchange(Answer(ranks.rank == 0 and self.due(), int(min(fit, 2 * self._calls, _MOST_CALLS))))
        if not all(isinstance(answer, Answer) for answer in answers):
            raise RanksApart("every rank must call session.should_save, and at the same points in its loop")
        save, holds_for = answers[0]
        self._calls, self._holds_for, self._agreed_at = 0, 1 if save else holds_for, now
        return bool(save)

    def _period(self) -> float:
        """A trial's first save comes at once, to measure its cost. One may allocate buffers, so the least counts."""
        if (cost := min(self._costs, default=self._brief.save_seconds if self._brief else None)) is None:
            return 0.0
        held, interruptions = (self._brief.seconds_held, self._brief.interruptions) if self._brief else (0.0, 0)
        between = period.between_interruptions(held + self._saved_at - self._began, interruptions)
        seconds = max(period.save_period(cost, between), self._write_seconds)
        if not math.isclose(seconds, self._announced, rel_tol=0.3):
            self._announced = seconds
            seen = f"{interruptions} so far" if interruptions else "assumed, as there has been none"
            logger.info(
                f"Saving every {seconds:,.1f} s: a save stops the loop for {cost:.3g} s, and an interruption comes "
                f"every {between:,.0f} s ({seen})."
            )
        return seconds
