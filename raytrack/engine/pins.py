"""Why a checkpoint stays although its rank would not keep it. Retention, ``prune`` and ``checkpoints`` all ask here."""

from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass

from raytrack.engine.rows import Row
from raytrack.engine.trial import Checkpoint, TrialState

Place = tuple[str, str]  # The names of a trial's folder and of a checkpoint's.

CLONED = "a clone resumes from it"
FORKED = "a fork starts from it"
OFFERED = "PBT offers it for cloning"


@dataclass(frozen=True)
class Pins:
    """``in_use`` gives the pins that end without any event, so the engine keeps asking for them."""

    evaluators: Collection[str] = ()
    winners: Container[Place] = ()
    in_use: Callable[[], Mapping[Place, str]] = dict

    def awaited(self, checkpoint: Checkpoint) -> list[str]:
        """The evaluators that have yet to score it."""
        return [name for name in self.evaluators if checkpoint.usable and name not in checkpoint.evaluated]

    def reason(self, key: str, checkpoint: Checkpoint) -> str | None:
        if checkpoint.damage:
            return f"damaged: {checkpoint.damage}"
        if not checkpoint.resumable:
            return f"may be incomplete: {checkpoint.doubt or checkpoint.protected}"
        if checkpoint.protected:
            return checkpoint.protected
        if (key, checkpoint.name) in self.winners:
            return "winner of revalidate"
        if checkpoint.awaits_its_loop:
            return "its loop has yet to report its score"
        if awaited := self.awaited(checkpoint):
            return f"waiting for the evaluator {awaited[0]}"
        return self.in_use().get((key, checkpoint.name))


def protect_if_damaged(trial: TrialState) -> None:
    """The lost records may hold the scores that rank its checkpoints."""
    for checkpoint in trial.checkpoints.values() if trial.damage else ():
        checkpoint.protected = checkpoint.protected or "its journal is damaged"


def clone_sources(trials: Collection[TrialState]) -> dict[Place, str]:
    sources = [trial.source for trial in trials if trial.source and trial.state not in ("finished", "replaced")]
    origins = [trial.added.source for trial in trials if trial.added and trial.added.source and needs_origin(trial)]
    return dict.fromkeys(map(place_of, sources), CLONED) | dict.fromkeys(map(place_of, origins), FORKED)


def needs_origin(fork: TrialState) -> bool:
    return fork.latest_undoubted is None and fork.state not in ("finished", "replaced")


def place_of(source: Row) -> Place:
    return source["trial"], source["name"]
