"""How checkpoints rank, and which of them stay."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from raytrack.metrics.checks import sign_of


def rank(score: float | None, mode: str, saved_at: float = 0.0) -> tuple[bool, float, float]:
    """A sort key that puts the best last. Unscored is worst in either mode, and ties go to the newer."""
    return (False, 0.0, saved_at) if score is None else (True, sign_of(mode) * score, saved_at)


class Candidate(NamedTuple):
    trial_id: str
    name: str
    score: float | None
    saved_at: float
    latest: bool = False
    finished: bool = False
    pin: str | None = None


@dataclass(frozen=True)
class Retention:
    """Keep the best ``per_trial`` of each trial, or the best ``overall`` of the sweep in their place."""

    metric: str | None = None
    mode: str = "max"
    per_trial: int | None = None
    overall: int | None = None

    @property
    def limited(self) -> bool:
        return self.per_trial is not None or self.overall is not None

    def ranked(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Best first."""
        return sorted(candidates, key=lambda one: rank(one.score, self.mode, one.saved_at), reverse=True)

    def keep(self, candidates: Iterable[Candidate]) -> dict[Candidate, str]:
        """The candidates that stay, each with the reason."""
        kept = {}
        places: dict[str, int] = {}
        limit = self.overall or self.per_trial
        for one in self.ranked(candidates):
            scope = "" if self.overall else one.trial_id
            place = places[scope] = places.get(scope, 0) + 1
            if limit is None:
                kept[one] = "no limit is set"
            elif place <= limit:
                order = "newest" if one.score is None else "best"
                kept[one] = f"{order} of {'the sweep' if self.overall else 'its trial'} ({place} of {limit})"
            elif one.latest and not (self.overall and one.finished):
                kept[one] = "latest of its trial" if one.finished else "resume point"
            elif one.pin:
                kept[one] = one.pin
        return kept
