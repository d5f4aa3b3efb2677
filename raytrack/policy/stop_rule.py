"""When a trial's own validations say that it should stop. ``scheduling/judge.py`` feeds the rule."""

import math
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from raytrack.metrics.checks import sign_of, whole_number

# The margins over the target that the sequential test is most sensitive to, and its bet on each.
_MARGINS = np.array([0.02, 0.08])
_BETS = np.log([0.8, 0.2])


@dataclass(frozen=True)
class Decision:
    """What is to become of a trial, and why.

    ``action`` is try, wait, continue, pause, promote or stop. ``cause`` is a word, and ``reason`` a sentence.
    """

    action: str
    cause: str
    reason: str
    score: float | None = None
    rung: float | None = None
    cutoff: float | None = None
    peers: dict[str, float | None] = field(default_factory=dict)
    allowance: float | None = None  # It was ranked as if ``score`` were better by so much.


@dataclass(frozen=True)
class Progress:
    """All that ``StopRule`` needs to remember of a trial's validations."""

    validations: int = 0
    best: float | None = None
    since_best: int = 0
    at_zero: int = 0
    log_evidence: tuple[float, ...] = (-math.inf,) * len(_MARGINS)


@dataclass(frozen=True)
class StopRule:
    """Stops at a target, after a collapse to 0, or out of patience. Ray pickles it with the sweep."""

    mode: str = "max"
    target: float | None = None
    patience: int | None = None
    confidence: float | None = None
    collapse: int | None = 2

    def __post_init__(self) -> None:
        sign_of(self.mode)
        for name in ("patience", "collapse"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        if self.target is not None and not (isinstance(self.target, Real) and math.isfinite(self.target)):
            raise ValueError(f"target must be a finite number, got {self.target!r}")
        if self.confidence is not None:
            if self.target is None:
                raise ValueError("confidence says how sure to be of reaching the target; give a target too")
            if not (isinstance(self.confidence, Real) and 0.5 <= self.confidence < 1):
                raise ValueError(f"confidence must be from 0.5 to below 1, such as 0.95; got {self.confidence!r}")

    def observe(self, before: Progress, score: float | None, error: float = 0.0) -> tuple[Progress, Decision | None]:
        """Take one validation, whose ``score`` is ``None`` if it was not a number."""
        if self._improves(before.best, score):
            best = score
            since_best = 0
        else:
            best = before.best
            since_best = before.since_best + 1
        now = Progress(
            validations=before.validations + 1,
            best=best,
            since_best=since_best,
            at_zero=self._count_zeros(before, score),
            log_evidence=self._weigh(before, score, error),
        )
        return now, self._at_target(now, score) or self._collapsed(now, score) or self._out_of_patience(now, score)

    def _improves(self, best: float | None, score: float | None) -> bool:
        if score is None:
            return False
        sign = sign_of(self.mode)
        return best is None or sign * score > sign * best

    def _count_zeros(self, before: Progress, score: float | None) -> int:
        """Count the zeros in a row that follow a score above 0. A validation with no score leaves the count alone."""
        if score is None:
            return before.at_zero
        if self.mode == "max" and score == 0 and (before.best or 0) > 0:
            return before.at_zero + 1
        return 0

    def _weigh(self, before: Progress, score: float | None, error: float) -> tuple[float, ...]:
        """Update the likelihood ratios for "above the target since some validation" against "never above it".

        Each validation opens a new bet, and all the stakes sum to one. By Ville's inequality the total
        then reaches 1 / alpha with probability at most alpha, however many validations there are.
        """
        if self.confidence is None or self.target is None or score is None:
            return before.log_evidence
        stake = 10 / ((before.validations + 10) * (before.validations + 11))
        error = max(error, 1e-9)
        z = sign_of(self.mode) * (score - self.target) / error
        # Past three standard errors a larger bet gains nothing, and would lose on a smaller true margin.
        bet = np.clip(_MARGINS / error, 0.25, 3.0)
        return tuple(np.logaddexp(before.log_evidence, math.log(stake) + _BETS) + bet * z - bet**2 / 2)

    def _at_target(self, now: Progress, score: float | None) -> Decision | None:
        if self.target is None or score is None:
            return None
        reached = sign_of(self.mode) * (score - self.target) >= 0
        if not reached:
            return None
        reason = f"{score:.4g} reached the target {self.target:g}"
        if self.confidence is not None:
            is_sure = np.logaddexp.reduce(now.log_evidence) >= -math.log1p(-self.confidence)
            if not is_sure:
                return None
            reason += f" with {self.confidence:.0%} confidence"
        return Decision("stop", "target", reason, score, cutoff=self.target)

    def _collapsed(self, now: Progress, score: float | None) -> Decision | None:
        if self.collapse is None or now.at_zero < self.collapse:
            return None
        reason = f"collapsed: 0 for {now.at_zero} validations after reaching {now.best:.4g}"
        return Decision("stop", "collapse", reason, score)

    def _out_of_patience(self, now: Progress, score: float | None) -> Decision | None:
        if self.patience is None or now.since_best < self.patience:
            return None
        lacking = "no score"
        if now.best is not None:
            lacking = f"no gain on {now.best:.4g}"
        reason = f"out of patience: {lacking} in {now.since_best} validations"
        return Decision("stop", "patience", reason, score, cutoff=now.best)
