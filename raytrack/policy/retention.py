"""Which checkpoints stay on account of their rank."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raytrack.policy.objective import Objective, Precedence, precedence, rank


class Candidate(NamedTuple):
    trial: str
    name: str
    score: float | None
    saved_at: float
    latest: bool = False
    finished: bool = False
    doubted: bool = False  # It may lack files, so it takes no place from one that does not.
    trial_number: float = 0

    def precedence(self, mode: str) -> Precedence:
        return precedence(self.score, mode, (self.trial_number, self.trial), self.saved_at)


@dataclass(frozen=True)
class Retention:
    """Keep the best ``per_trial`` of each trial, or the best ``overall`` of the sweep in their place."""

    objective: Objective = field(default_factory=Objective)
    per_trial: int | None = None
    overall: int | None = None

    @property
    def limit(self) -> int | None:
        return self.overall or self.per_trial

    def placed(self, candidates: Iterable[Candidate]) -> dict[Candidate, int]:
        """Those that rank within the limit, each with its place."""
        places = {}
        ahead: dict[str, tuple[int, int]] = {}  # In each scope: how many rank higher, and how many of them are sound.
        for one in sorted(candidates, key=lambda candidate: candidate.precedence(self.objective.mode)):
            scope = "" if self.overall else one.trial
            everything, sound = ahead.get(scope, (0, 0))
            ahead[scope] = everything + 1, sound + (not one.doubted)
            place = 1 + (everything if one.doubted else sound)
            if self.limit is None or place <= self.limit:
                places[one] = place
        return places

    def keep(self, candidates: Iterable[Candidate]) -> dict[Candidate, str]:
        """The candidates that stay, each with the reason."""
        candidates = list(candidates)
        if self.limit is None:
            return dict.fromkeys(candidates, "no limit is set")
        kept = {}
        places = self.placed(candidates)
        for one in candidates:
            if one in places:
                order = "newest" if one.score is None else "best"
                kept[one] = f"{order} of {'the sweep' if self.overall else 'its trial'} ({places[one]} of {self.limit})"
            elif one.latest and not (self.overall and one.finished):
                kept[one] = "latest of its trial" if one.finished else "resume point"
        return kept


@dataclass(frozen=True)
class Keeping:
    """Tells a trainer, before it pays for a save, whether the sweep would keep that checkpoint for its score.

    ``scores`` are the best of the trial's checkpoints so far, and ``limit`` is how many of those stay.
    """

    objective: Objective = field(default_factory=Objective)
    limit: int | None = None
    scores: tuple[float, ...] = ()

    def would_keep(self, metrics: Mapping[str, Any]) -> bool:
        """A tie goes to the newer checkpoint. Metrics without the score earn no place."""
        score = self.objective.score(metrics)
        if score is None:
            return False
        better = [other for other in self.scores if self._merit(other) > self._merit(score)]
        return self.limit is None or len(better) < self.limit

    def after_saving(self, metrics: Mapping[str, Any]) -> "Keeping":
        score = self.objective.score(metrics)
        if score is None or self.limit is None:
            return self
        best_first = sorted([*self.scores, score], key=self._merit, reverse=True)
        return replace(self, scores=tuple(best_first[: self.limit]))

    def _merit(self, score: float) -> tuple[bool, float, float]:
        return rank(score, self.objective.mode)
