"""Which checkpoints stay on account of their rank. The engine and ``prune`` ask, and they do the deleting."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raytrack.policy.objective import Objective, Precedence, precedence, rank


class Candidate(NamedTuple):
    """A checkpoint that competes for a place. It is a tuple, as each review makes and hashes many."""

    trial: str
    name: str
    score: float | None
    saved_at: float
    latest: bool = False  # Its trial would resume from it.
    finished: bool = False  # Its trial will not run again.
    doubted: bool = False  # It may lack files, so it takes no place from one that does not.
    trial_number: float = 0
    accuracy: float = 0.0  # See ``Objective.accuracies``.

    def precedence(self, mode: str) -> Precedence:
        return precedence(self.score, mode, (self.trial_number, self.trial), self.saved_at, self.accuracy)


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
        """Return the candidates that rank within the limit, each with its place."""
        places = {}
        # So far, in each trial or in the whole sweep: how many have been ranked, and how many of those are sound.
        ranked: dict[str, int] = defaultdict(int)
        sound: dict[str, int] = defaultdict(int)
        for candidate in sorted(candidates, key=lambda candidate: candidate.precedence(self.objective.mode)):
            scope = candidate.trial
            if self.overall:
                scope = ""
            ranked[scope] += 1
            if candidate.doubted:
                place = ranked[scope]
            else:
                sound[scope] += 1
                place = sound[scope]
            if self.limit is None or place <= self.limit:
                places[candidate] = place
        return places

    def keep(self, candidates: Iterable[Candidate]) -> dict[Candidate, str]:
        """Return the candidates that stay, each with the reason."""
        candidates = list(candidates)
        if self.limit is None:
            return dict.fromkeys(candidates, "no limit is set")
        kept = {}
        places = self.placed(candidates)
        for candidate in candidates:
            if candidate in places:
                kept[candidate] = self._describe_place(candidate, places[candidate])
            elif candidate.latest and not candidate.finished:
                kept[candidate] = "resume point"
            elif candidate.latest and not self.overall:
                kept[candidate] = "latest of its trial"
        return kept

    def _describe_place(self, candidate: Candidate, place: int) -> str:
        merit = "best"
        if candidate.score is None:
            merit = "newest"
        scope = "its trial"
        if self.overall:
            scope = "the sweep"
        return f"{merit} of {scope} ({place} of {self.limit})"


@dataclass(frozen=True)
class Keeping:
    """Tells a trainer, before it pays for a save, whether the sweep would keep that checkpoint for its score.

    ``scores`` are the best of the trial's checkpoints so far, and ``limit`` is how many of those stay.
    """

    objective: Objective = field(default_factory=Objective)
    limit: int | None = None
    scores: tuple[float, ...] = ()

    def would_keep(self, metrics: Mapping[str, Any]) -> bool:
        """Tell whether these metrics earn a place. A tie goes to the newer, and metrics with no score earn none."""
        score = self.objective.score(metrics)
        if score is None:
            return False
        better = [other for other in self.scores if self._merit(other) > self._merit(score)]
        return self.limit is None or len(better) < self.limit

    def after_saving(self, metrics: Mapping[str, Any]) -> "Keeping":
        """Count in a checkpoint with these metrics."""
        score = self.objective.score(metrics)
        if score is None or self.limit is None:
            return self
        best_first = sorted([*self.scores, score], key=self._merit, reverse=True)
        return replace(self, scores=tuple(best_first[: self.limit]))

    def _merit(self, score: float) -> tuple[bool, float, float]:
        return rank(score, self.objective.mode)
