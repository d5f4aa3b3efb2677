"""What "best" means in a sweep."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from raytrack.metrics.checks import sign_of
from raytrack.metrics.lookup import score, sibling

TrialOrder = tuple[float, str]  # A trial's number in the sweep, and its folder's name.
Precedence = tuple[bool, float, TrialOrder, float]


def rank(score: float | None, mode: str, saved_at: float = 0.0) -> tuple[bool, float, float]:
    """Make a sort key that puts a trial's best last. Ties go to the newer, and no finite score is worst of all."""
    if score is None or not math.isfinite(score):
        return False, 0.0, saved_at
    return True, sign_of(mode) * score, saved_at


def precedence(score: float | None, mode: str, trial: TrialOrder, saved_at: float = 0.0) -> Precedence:
    """Make a sort key that puts the best of a whole sweep first.

    Of equal scores, the trial that was made first wins, however the trials were timed. Within a trial the newer does.
    """
    scored, merit, _ = rank(score, mode)
    if not scored:
        return True, 0.0, (0, ""), -saved_at
    return False, -merit, trial, -saved_at


@dataclass(frozen=True)
class Objective:
    """``k`` is that of a pass@k, once a report has shown it. With no ``metric``, the newest is the best."""

    metric: str | None = None
    mode: str = "max"
    k: int | None = None

    def __post_init__(self) -> None:
        sign_of(self.mode)

    def score(self, metrics: Mapping[str, Any]) -> float | None:
        return score(self.metric, metrics)

    def rank(self, metrics: Mapping[str, Any], saved_at: float = 0.0) -> tuple[bool, float, float]:
        return rank(self.score(metrics), self.mode, saved_at)

    def seen_in(self, metrics: Mapping[str, Any]) -> "Objective":
        """With the k of these metrics. A ``ValueError`` if that is not the k so far, as the scores do not compare."""
        if self.metric is None or self.metric.rpartition("/")[2] != "pass_k":
            return self
        k = score(sibling(self.metric, "k"), metrics)
        if k is None or k == self.k:
            return self
        if self.k is not None:
            raise _changed_k(self.metric, self.k, k)
        return replace(self, k=int(k))


def _changed_k(metric: str, first: int, now: float) -> ValueError:
    return ValueError(
        f"{metric!r} had k={first} and now has k={now:g}, so its scores cannot be compared. Without k=, "
        f"score_rollouts takes the number of rollouts for k; pass k={first} to it."
    )


@dataclass(frozen=True)
class Objectives:
    """The metric and mode of each part of a sweep that can name them. Either may be ``None``."""

    checkpoints: tuple[str | None, str | None] = (None, None)
    sweep: tuple[str | None, str | None] = (None, None)
    scheduler: tuple[str | None, str | None] = (None, None)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(metric for metric, _ in self._named() if metric))

    def modes(self, metric: str) -> set[str]:
        return {mode for named, mode in self._named() if named == metric and mode}

    def choose(self, metric: str | None = None, mode: str | None = None) -> Objective:
        """What was asked for, else the checkpoints' score, else the sweep's metric, else the scheduler's.

        Where two parts disagree on a metric's mode, "min" holds: "max" is what Ray fills in when none is given.
        """
        metric = metric or next(iter(self.metrics), None)
        return Objective(metric, mode or ("min" if metric and "min" in self.modes(metric) else "max"))

    def resuming(self, earlier: "Objectives") -> "Objectives":
        """What a resume leaves out stays as it was. So does "min", as the "max" of checkpoints may be a default."""
        checkpoints = self.checkpoints if self.checkpoints[0] else earlier.checkpoints
        told = (checkpoints[0], "max") in (self.sweep, self.scheduler)
        if earlier.checkpoints == (checkpoints[0], "min") and not told:
            checkpoints = earlier.checkpoints
        same_metric = self.sweep[0] in (None, earlier.sweep[0])
        sweep = (earlier.sweep[0], self.sweep[1] or earlier.sweep[1]) if same_metric else self.sweep
        return Objectives(checkpoints, sweep, self.scheduler)

    def _named(self) -> Iterable[tuple[str | None, str | None]]:
        return self.checkpoints, self.sweep, self.scheduler


class OneK:
    """Scores at different k cannot be ranked together, so a sweep's first k is that of all its trials."""

    def __init__(self) -> None:
        self._first: dict[str, dict[str, int]] = {}  # By metric: each trial's first k.
        self._mixed: set[str] = set()  # The metrics whose k changed within a trial before this run.

    def see(self, trial: str, metrics: Mapping[str, Any], ranked: Iterable[str], stored: bool = False) -> None:
        """A ``ValueError`` for a report with another k, unless what was ``stored`` has such reports already."""
        for metric in ranked:
            firsts = self._first.setdefault(metric, {})
            k = Objective(metric).seen_in(metrics).k
            if k is None or firsts.get(trial) == k:
                continue
            if trial in firsts:
                if stored:
                    self._mixed.add(metric)
                if metric not in self._mixed:
                    raise _changed_k(metric, firsts[trial], k)
                continue
            if not stored and len(others := set(firsts.values())) == 1 and k not in others:
                other = others.pop()
                raise ValueError(
                    f"{metric!r} has k={k} in trial {trial} and k={other} in trial {next(iter(firsts))}, so their "
                    f"scores cannot be ranked together. Give them all k={other}, and resume the sweep."
                )
            firsts[trial] = k
