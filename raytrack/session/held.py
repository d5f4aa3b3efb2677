"""One report, from the loop's call until it is handed over."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from raytrack._ranks import Ranks
from raytrack.engine.rows import BEFORE_TRAINING, GLOBAL_STEP
from raytrack.metrics.later import Later
from raytrack.metrics.plain import plain
from raytrack.reduce import combine
from raytrack.session import checkpoints
from raytrack.session.attempt import Save, attempt_of
from raytrack.session.validation import note_score
from raytrack.timing.reporting import Reporter
from raytrack.timing.timings import Timings, summarize


class Part(NamedTuple):
    """What one rank brings to a report."""

    metrics: dict[str, Any]
    timings: Timings | None
    saves: str | None  # "state" or "folder".
    step: int | None
    scored_later: bool


class HeldReport:
    """Making one copies the metrics, and never waits for the GPU."""

    def __init__(
        self,
        metrics: Mapping[str, Any],
        step: int | None,
        save: Save | None,
        reporter: Reporter | None,
        destination: Any,
    ) -> None:
        self._pending: list[Later] = []
        self._metrics = plain(metrics, self._pending)
        self._step = step
        self.save = save
        self.attempt = attempt_of(destination)
        self.attempt.prompts.count_report(step)
        self._validating = self.attempt.take_validating()
        self._reporter = reporter
        self._destination = destination
        self._late = False

    def ready(self) -> bool:
        ready = (self._reporter is None or self._reporter.ready()) and all(value.ready() for value in self._pending)
        self._late |= not ready
        return ready

    def part(self) -> Part:
        """Waits for the GPU unless it is ``ready``."""
        timings = self._reporter.timings() if self._reporter else None
        try:
            metrics = plain(self._metrics) if self._pending else self._metrics
        except ValueError as error:
            if not self._late:
                raise
            raise ValueError(f"in a report that wait=False held back: {error}") from error
        saves = None if self.save is None else "state" if self.save.is_state else "folder"
        return Part(metrics, timings, saves, self._step, bool(self.save and self.save.scored_later))

    def send(self, parts: list[Part], ranks: Ranks | None) -> dict[str, Any]:
        """Merge every rank's part, and hand the result over."""
        reporter = self._reporter
        merged = combine([part.metrics for part in parts])
        if timed := {at: part.timings for at, part in enumerate(parts) if part.timings}:
            merged = (reporter.summary(timed) if reporter else summarize(timed)) | merged
        step = next((part.step for part in parts if part.step is not None), None)
        if step is not None:
            merged = {GLOBAL_STEP: step} | ({} if step else {BEFORE_TRAINING: True}) | merged
        savers = [at for at, part in enumerate(parts) if part.saves]
        if len({part.saves == "state" for part in parts}) > 1:
            raise ValueError("every rank must pass state= in the same reports, as each stores a part of it")
        first = savers[:1] == [ranks.rank if ranks else 0]
        if self.save and first and self._destination and reporter and (state := reporter.state()):
            checkpoints.store_estimator(self.save, state)
        note_score(self._destination, merged)
        save = self.save or (Save() if savers else None)
        if save:
            save.scored_later = any(part.scored_later for part in parts)
        self.attempt.hand_over(self._destination, merged, step, save, ranks, self._validating)
        return merged
