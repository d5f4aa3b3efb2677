"""What "best" means in a sweep. Retention, the schedulers and every reader rank by it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from raytrack.metrics.checks import sign_of
from raytrack.metrics.lookup import score, sibling

TrialOrder = tuple[float, str]  # A trial's number in the sweep, and its folder's name.
Precedence = tuple[bool, float, float, TrialOrder, float]
MetricAndMode = tuple[str | None, str | None]


def rank(score: float | None, mode: str, saved_at: float = 0.0) -> tuple[bool, float, float]:
    """Make a sort key that puts a trial's best last. Ties go to the newer, and no finite score is worst of all."""
    if score is None or not math.isfinite(score):
        return False, 0.0, saved_at
    return True, sign_of(mode) * score, saved_at


def precedence(score: float | None, mode: str, trial: TrialOrder, saved_at: float, accuracy: float) -> Precedence:
    """Make a sort key that puts the best of a whole sweep first.

    Of equal scores, the trial with the higher ``accuracy`` wins, and then the one that was made first, however the
    trials were timed. Within a trial the newer checkpoint does.
    """
    scored, merit, _ = rank(score, mode)
    if not scored:
        return True, 0.0, 0.0, (0, ""), -saved_at
    return False, -merit, -accuracy, trial, -saved_at


@dataclass(frozen=True)
class Objective:
    """The metric to rank by. With none, the newest is the best. ``k`` is that of a pass@k, once a report shows it."""

    metric: str | None = None
    mode: str = "max"
    k: int | None = None

    def __post_init__(self) -> None:
        sign_of(self.mode)

    def score(self, metrics: Mapping[str, Any]) -> float | None:
        return score(self.metric, metrics)

    def rank(self, metrics: Mapping[str, Any], saved_at: float = 0.0) -> tuple[bool, float, float]:
        return rank(self.score(metrics), self.mode, saved_at)

    def accuracies(self, oldest_first: Iterable[Mapping[str, Any]]) -> dict[float | None, float]:
        """For each pass@k among a trial's checkpoints, give the accuracy of the newest with that score.

        It tells trials apart whose pass@k is equal, as on an easy task, where even a poor model passes in k tries.
        """
        if self.metric is None or self.metric.rpartition("/")[2] != "pass_k":
            return {}
        name = sibling(self.metric, "accuracy")
        return {self.score(metrics): score(name, metrics) or 0.0 for metrics in oldest_first}

    def seen_in(self, metrics: Mapping[str, Any]) -> "Objective":
        """Add the k of these metrics. Raise ``ValueError`` if it is not the k so far, as scores would not compare."""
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

    checkpoints: MetricAndMode = (None, None)
    sweep: MetricAndMode = (None, None)
    scheduler: MetricAndMode = (None, None)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(metric for metric, _ in self._named() if metric))

    def modes(self, metric: str) -> set[str]:
        return {mode for named, mode in self._named() if named == metric and mode}

    def choose(self, metric: str | None = None, mode: str | None = None) -> Objective:
        """Choose what was asked for, else the checkpoints' score, else the sweep's metric, else the scheduler's.

        Where two parts disagree on a metric's mode, "min" holds: "max" is what Ray fills in when none is given.
        """
        metric = metric or next(iter(self.metrics), None)
        if mode:
            return Objective(metric, mode)
        if metric and "min" in self.modes(metric):
            return Objective(metric, "min")
        return Objective(metric, "max")

    def resuming(self, earlier: "Objectives") -> "Objectives":
        """Fill in from the ``earlier`` run what a resume leaves out."""
        return Objectives(self._resumed_checkpoints(earlier), self._resumed_sweep(earlier), self.scheduler)

    def _resumed_checkpoints(self, earlier: "Objectives") -> MetricAndMode:
        metric, _ = self.checkpoints
        if not metric:
            return earlier.checkpoints
        # The "max" of checkpoints may be a default. So an earlier "min" stays, unless another part says "max" too.
        max_is_meant = (metric, "max") in (self.sweep, self.scheduler)
        if earlier.checkpoints == (metric, "min") and not max_is_meant:
            return earlier.checkpoints
        return self.checkpoints

    def _resumed_sweep(self, earlier: "Objectives") -> MetricAndMode:
        metric, mode = self.sweep
        earlier_metric, earlier_mode = earlier.sweep
        if metric in (None, earlier_metric):
            return earlier_metric, mode or earlier_mode
        return self.sweep

    def _named(self) -> Iterable[MetricAndMode]:
        return self.checkpoints, self.sweep, self.scheduler


class OneK:
    """Holds all of a sweep's trials to its first k, as scores at different k cannot be ranked together."""

    def __init__(self) -> None:
        self._first: dict[str, dict[str, int]] = {}  # By metric: each trial's first k.
        self._mixed: set[str] = set()  # The metrics whose k changed within a trial before this run.

    def see(self, trial: str, metrics: Mapping[str, Any], ranked: Iterable[str], stored: bool = False) -> None:
        """Raise ``ValueError`` for a report with another k, unless what was ``stored`` has such reports already."""
        for metric in ranked:
            first_ks = self._first.setdefault(metric, {})
            k = Objective(metric).seen_in(metrics).k
            if k is None or first_ks.get(trial) == k:
                continue
            if trial not in first_ks:
                if not stored:
                    _check_against_other_trials(metric, trial, k, first_ks)
                first_ks[trial] = k
            elif stored:
                self._mixed.add(metric)
            elif metric not in self._mixed:
                raise _changed_k(metric, first_ks[trial], k)


def _check_against_other_trials(metric: str, trial: str, k: int, first_ks: dict[str, int]) -> None:
    """Refuse a trial's first k, if all the trials before it agree on another."""
    other_ks = set(first_ks.values())
    if len(other_ks) != 1 or k in other_ks:
        return
    other_trial, other_k = next(iter(first_ks.items()))
    raise ValueError(
        f"{metric!r} has k={k} in trial {trial} and k={other_k} in trial {other_trial}, so their "
        f"scores cannot be ranked together. Give them all k={other_k}, and resume the sweep."
    )
