"""Decide when a loop should save, for ``session.should_save``.

A save is due at a scheduler's rung, after a preemption notice, when the driver asks for one, and once the period has
passed. Rank 0 decides, and tells the other ranks.
"""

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
from raytrack.session.checkpoints import Save
from raytrack.session.saved_steps import SavedSteps

ASK_TOGETHER = "every rank must call session.should_save, and at the same points in its loop"

# Ranks agree in an exchange, at each call if steps are slow. Fast steps share one, for about this long.
_AGREE_SECONDS = 1.0
_MOST_CALLS = 64
_UNTRACKED = Brief(stamp="")  # It knows of no earlier save and no interruption.
_once = Once()


def check_period(name: str, every: Any) -> None:
    if every in (None, "auto"):
        return
    is_number = isinstance(every, Real) and not isinstance(every, bool)
    if not (is_number and float(every) >= 0):
        raise ValueError(f"{name} must be a number of seconds, 'auto' or None, got {every!r}")


class Answer(NamedTuple):
    """What a rank says in an exchange of ``should_save``. Only rank 0's counts."""

    save: bool
    calls_to_next_exchange: int


class SavePrompts:
    """Follows one loop's reports and saves, to say when it should save. ``news`` is ``None`` outside a trial."""

    def __init__(
        self, plan: dict[str, Any] | None, brief: Brief | None, news: Callable[[], Brief | None] | None, clock: Clock
    ) -> None:
        self._brief = brief
        self._news = news
        self._clock = clock
        self._began = clock.monotonic()
        self.was_asked = False
        self._requests_met = 0  # How many of the driver's requests for a save have been met.

        # The period.
        self._every: Any = None
        self._saved_at = self._began
        self._said_yes_at: float | None = None
        self._costs: list[float] = []  # The seconds that the loop stood still for each of its last three saves.
        self._write_seconds = 0.0
        self._announced_period = 0.0

        # The ranks' exchanges.
        self._agreed_at = self._began
        self._calls_since_exchange = 0
        self._calls_to_next_exchange = 1

        # The rungs.
        plan = plan or {}
        self._rungs = plan.get("at", ())
        self._time_attr = plan.get("time_attr")
        self.t: float | None = None  # Where the loop is, as its scheduler counts.
        if brief:
            self.t = brief.t
        self._stride = 1.0  # How far the last report moved ``t``.
        self._steps = SavedSteps(brief)

    def ask(self, every: float | str | None, ranks: Ranks | None) -> bool:
        """Say whether the next report should have a checkpoint. Every rank calls it, and gets the same answer."""
        if every is not self._every:
            check_period("every", every)
            self._every = every
        if self._news and self._brief is None:
            _once.warn("untracked", "Without TrackingCallback, session.should_save hears of no preemption notice.")
        self.was_asked = True
        if self._next_report_reaches_rung():
            save = True
        elif ranks is None:
            save = self.due()
        else:
            save = self._agree(ranks)
        self._said_yes_at = None
        if save:
            self._said_yes_at = self._clock.monotonic()
        return save

    def due(self) -> bool:
        """Say whether a notice, the driver or the period calls for a save. It talks to no other rank."""
        if self.was_asked and self._news:
            self._brief = self._news() or self._brief
        brief = self._brief
        if brief and (brief.notice or brief.save_requests > self._requests_met):
            return True
        seconds = self._every
        if seconds == "auto":
            seconds = self._auto_period()
        return seconds is not None and self._clock.monotonic() - self._saved_at >= seconds

    def agree_next_time(self) -> None:
        """Make the next ``ask`` an exchange, because a report has shown every rank that rank 0 has news."""
        self._calls_to_next_exchange = 0

    def count_report(self, step: int | None, metrics: Mapping[str, Any], save: Save | None) -> None:
        """Move ``t`` on for a report. Call it as the report is made, which may be well before it is sent."""
        if save:  # Its folder has no name yet, and any name serves here.
            joined = self._steps.joins(step, metrics, "saved", bool(save.scored_later))
        else:
            joined = self._steps.joins(step, metrics, None, False)
        if joined or step == 0:
            return  # Metrics for an earlier checkpoint, or a validation before training.
        if self._time_attr == "training_iteration" and self.t is not None:
            self.t += 1
        elif self._time_attr == GLOBAL_STEP and step is not None:
            self._advance(step)

    def reported(self, metrics: dict[str, Any]) -> None:
        """Move ``t`` on from the ranks' merged metrics, where the scheduler counts by one of them."""
        if self._rungs and self._time_attr != "training_iteration":
            self._advance(score(self._time_attr, metrics))

    def saved(self, stalled: float, is_state: bool, write_seconds: float) -> None:
        """Note a save, for which ``session.report`` stopped the loop for ``stalled`` seconds."""
        self._saved_at = self._clock.monotonic()
        cost = stalled
        if not is_state and self._said_yes_at is not None:
            # A loop that writes its own folder has stood still since it was told to save.
            cost = self._saved_at - self._said_yes_at
        self._costs = [*self._costs[-2:], cost]
        self._said_yes_at = None
        self._write_seconds = write_seconds
        if self._brief:
            self._requests_met = self._brief.save_requests

    def _advance(self, t: float | None) -> None:
        if t is None:
            return
        if self.t is None:
            self.t = t
        elif t > self.t:
            self._stride = t - self.t
            self.t = t

    def _next_report_reaches_rung(self) -> bool:
        """At a rung the scheduler may want to pause, for which it needs a checkpoint."""
        t = self.t
        return t is not None and any(t < rung <= t + self._stride for rung in self._rungs)

    def _agree(self, ranks: Ranks) -> bool:
        """Return rank 0's answer if it is time for an exchange, and otherwise False."""
        self._calls_since_exchange += 1
        calls = self._calls_since_exchange
        if calls < self._calls_to_next_exchange:
            return False
        now = self._clock.monotonic()
        calls_that_fit = _AGREE_SECONDS * calls / max(now - self._agreed_at, 1e-9)
        is_due = ranks.rank == 0 and self.due()
        answers = ranks.exchange(Answer(is_due, int(min(calls_that_fit, 2 * calls, _MOST_CALLS))))
        if not all(isinstance(answer, Answer) for answer in answers):
            raise RanksApart(ASK_TOGETHER)
        save, self._calls_to_next_exchange = answers[0]
        if save:
            self._calls_to_next_exchange = 1
        self._calls_since_exchange = 0
        self._agreed_at = now
        return bool(save)

    def _auto_period(self) -> float:
        """Return the seconds between saves for ``every="auto"``."""
        brief = self._brief or _UNTRACKED
        # A save that allocates buffers is slower than the rest, so the least cost counts.
        cost = min(self._costs, default=brief.save_seconds)
        if cost is None:
            return 0.0  # A trial's first save comes at once, to measure its cost.
        seconds_held = brief.seconds_held + self._saved_at - self._began
        between = period.between_interruptions(seconds_held, brief.interruptions)
        seconds = max(period.save_period(cost, between), self._write_seconds)
        if not math.isclose(seconds, self._announced_period, rel_tol=0.3):
            self._announced_period = seconds
            _announce(seconds, cost, between, brief.interruptions)
        return seconds


def _announce(seconds: float, cost: float, between: float, interruptions: int) -> None:
    seen = "assumed, as there has been none"
    if interruptions:
        seen = f"{interruptions} so far"
    logger.info(
        f"Saving every {seconds:,.1f} s: a save stops the loop for {cost:.3g} s, and an interruption comes "
        f"every {between:,.0f} s ({seen})."
    )
