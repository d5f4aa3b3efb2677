"""Tell from a trial's reports that its training has stopped being finite. ``engine/ledger.py`` feeds the rule.

A ``Streak`` is a run of reports with a sign of that, and one sound report ends it. The signs are, surest first:

- The weights are not finite. A trainer's integration or a save has looked at them.
- The training loss is not finite. No other metric counts, as many are rightly NaN at times.
- The gradient's norm is NaN, and the loss is 0 or stands still. That is how transformers logs a NaN loss.

fp16 skips each step whose gradient overflows, and so lowers its scale. The norm is then infinite or NaN, but the loss
and the weights are sound.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from raytrack.metrics.lookup import as_score
from raytrack.policy.stop_rule import Decision

WEIGHTS_FINITE = "weights_finite"  # In a report: what a look at the weights has found.
DIVERGED = "diverged"  # The cause of the stop.

# The reports in a row that end a trial.
PATIENCE = 5
LONG_PATIENCE = 25  # For signs that a healthy start can show too, as while a buffer fills or fp16 finds its scale.

_GROUP = r"(?:(?:train|training|actor|policy|ppo|losses|loss|metrics|charts|optim)[/_.])*"
# Of the names in one report, the one that fits the earliest of these is its training loss.
_LOSSES = [
    re.compile(_GROUP + names, re.IGNORECASE)
    for names in (
        r"(?:total_|batch_|step_)?loss(?:[/_](?:step|total|train|training))?",
        r"(?:pg|policy|actor)_loss(?:_step)?|loss/(?:policy|policy_avg|actor)",
        r"(?:avg_|mean_|epoch_)?loss(?:_epoch|_avg|_mean)?",
    )
]
_NORM = re.compile(_GROUP + r"(?:grad|gradient)_(?:norm|2\.0_norm_total)", re.IGNORECASE)
_NESTING = re.compile(r"train|training|actor|policy|loss|losses", re.IGNORECASE)


@dataclass(frozen=True)
class Streak:
    """What the rule remembers of an attempt's reports."""

    problem: str | None = None  # A clause, such as "loss was nan".
    since: float | None = None  # The step of its first report.
    reports: int = 0
    is_certain: bool = False
    spoils_saves: bool = False  # A checkpoint that is saved now may hold weights that are not finite.
    loss: float | None = None  # The last finite one from before the streak.

    @property
    def verdict(self) -> Decision | None:
        """The stop, once the streak is long enough."""
        if not self.is_certain:
            return None
        reason = f"diverged: {self.problem}"
        if self.reports > 1:
            reason += f" in {self.reports} reports in a row"
        if self.since is not None and self.reports > 1:
            reason += f", from step {self.since:g}"
        elif self.since is not None:
            reason += f" at step {self.since:g}"
        return Decision("stop", DIVERGED, reason)


@dataclass(frozen=True)
class _Readings:
    loss_name: str | None = None
    loss: float | None = None
    norm_name: str | None = None
    norm: float | None = None

    @property
    def has_bad_loss(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)

    @property
    def has_nan_norm(self) -> bool:
        return self.norm is not None and math.isnan(self.norm)


def observe(before: Streak, metrics: Mapping[Any, Any], step: float | None = None) -> Streak:
    """Take the report of ``step``. One that has neither a loss nor a norm, such as a validation, changes nothing."""
    if before.is_certain:
        return before
    weights_finite = metrics.get(WEIGHTS_FINITE)
    if weights_finite is False:
        return of_weights("the weights were not finite", step)

    readings = _read(metrics)
    if readings.has_bad_loss:
        may_be_a_start = before.loss is None and not readings.has_nan_norm
        patience = PATIENCE
        if may_be_a_start or weights_finite is True:
            patience = LONG_PATIENCE
        longer = _lengthen(before, f"{readings.loss_name} was {readings.loss}", step, patience)
        return replace(longer, spoils_saves=weights_finite is not True)
    if weights_finite is not True and readings.has_nan_norm and readings.loss in (None, 0, before.loss):
        return _with_hidden_loss(before, readings, step)
    if readings.loss is not None:
        return Streak(loss=readings.loss)
    if readings.norm is not None and math.isfinite(readings.norm):
        return Streak(loss=before.loss)
    return before


def resumed(metrics: Mapping[Any, Any]) -> Streak:
    """Make the streak that an attempt begins with, from the report of its checkpoint."""
    return Streak(loss=observe(Streak(), metrics).loss)


def of_weights(problem: str, step: float | None) -> Streak:
    """Make the streak for weights that are not finite. No optimizer brings those back, so it is certain at once."""
    return Streak(problem, step, reports=1, is_certain=True, spoils_saves=True)


def is_suspicious(metrics: Mapping[Any, Any]) -> bool:
    """Tell whether a report's loss or norm is a reason to look at the weights."""
    readings = _read(metrics)
    return readings.has_bad_loss or readings.has_nan_norm


def voids_score(metrics: Mapping[Any, Any], score: float) -> bool:
    """Tell whether a report shows by itself that its score is no result. A NaN loss that is logged as 0 would lead."""
    weights_finite = metrics.get(WEIGHTS_FINITE)
    if weights_finite is not None:
        return weights_finite is False
    readings = _read(metrics)
    return readings.has_nan_norm and readings.loss == score == 0


def _with_hidden_loss(before: Streak, readings: _Readings, step: float | None) -> Streak:
    problem = f"{readings.norm_name} was nan"
    if readings.loss is not None:
        problem += f" and {readings.loss_name} stood at {readings.loss:g}"
    patience = LONG_PATIENCE
    if readings.loss == 0 and before.loss:  # GRPO's loss may be 0 from the start, but none falls to exactly that.
        patience = PATIENCE
    return _lengthen(before, problem, step, patience)


def _lengthen(before: Streak, problem: str, step: float | None, patience: int) -> Streak:
    since = step
    if before.reports:
        since = before.since
    reports = before.reports + 1
    return Streak(problem, since, reports, is_certain=reports >= patience, spoils_saves=True, loss=before.loss)


def _read(metrics: Mapping[Any, Any]) -> _Readings:
    """Find a report's training loss and its gradient's norm."""
    losses = []
    norm_name = None
    norm = None
    for name, value in _candidates(metrics):
        number = _as_number(value)
        if number is None:
            continue
        rank = _rank_as_loss(name)
        if rank is not None:
            losses.append((rank, name, number))
        elif norm is None:
            norm_name = name
            norm = number
    if not losses:
        return _Readings(norm_name=norm_name, norm=norm)
    _, loss_name, loss = min(losses)
    return _Readings(loss_name, loss, norm_name, norm)


def _candidates(metrics: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Give the values that are named as a loss or a norm is, at the top or in a group such as ``train``."""
    for key, value in metrics.items():
        if not isinstance(key, str):
            continue
        if isinstance(value, dict):
            if not prefix and _NESTING.fullmatch(key):
                yield from _candidates(value, f"{key}/")
        elif _is_watched(prefix + key):
            yield prefix + key, value


@lru_cache(maxsize=4096)
def _is_watched(name: str) -> bool:
    return _rank_as_loss(name) is not None or _NORM.fullmatch(name) is not None


@lru_cache(maxsize=256)
def _rank_as_loss(name: str) -> int | None:
    for rank, names in enumerate(_LOSSES):
        if names.fullmatch(name):
            return rank
    return None


def _as_number(value: Any) -> float | None:
    """Read one number, finite or not. Plain ``tune.report`` passes on tensors and arrays as they are."""
    if getattr(value, "shape", None) in ((), (1,)):
        value = value.item()
    elif isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, float | np.floating):
        return float(value)
    return as_score(value)
