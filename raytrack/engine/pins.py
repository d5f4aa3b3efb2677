"""Why a checkpoint stays although its rank would not keep it. Retention, ``prune`` and ``checkpoints`` all ask here."""

from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass

from raytrack.engine.rows import Row
from raytrack.engine.trial import NEVER_RESUMED, Checkpoint, TrialState

Place = tuple[str, str]  # The names of a trial's folder and of a checkpoint's.

CLONED = "a clone resumes from it"
FORKED = "a fork starts from it"
OFFERED = "PBT offers it for cloning"


@dataclass(frozen=True)
class Pins:
    """A sweep's reasons to keep checkpoints.

    ``in_use`` gives the pins that end without any event, so the engine keeps asking for them.
    """

    evaluators: Collection[str] = ()
    winners: Container[Place] = ()
    in_use: Callable[[], Mapping[Place, str]] = dict

    def awaited(self, checkpoint: Checkpoint) -> list[str]:
        """List the evaluators that have yet to score the checkpoint."""
        if not checkpoint.usable:
            return []
        return [name for name in self.evaluators if name not in checkpoint.evaluated]

    def reason(self, trial_key: str, checkpoint: Checkpoint) -> str | None:
        """Say why the checkpoint must stay, or return ``None`` if only its rank decides."""
        if checkpoint.damage:
            return f"damaged: {checkpoint.damage}"
        if not checkpoint.resumable:
            return f"may be incomplete: {checkpoint.doubt or checkpoint.protected}"
        if checkpoint.diverged:
            return f"diverged: {checkpoint.diverged}"
        if checkpoint.protected:
            return checkpoint.protected
        if (trial_key, checkpoint.name) in self.winners:
            return "winner of revalidate"
        if checkpoint.awaits_its_loop:
            return "its loop has yet to report its score"
        awaited = self.awaited(checkpoint)
        if awaited:
            return f"waiting for the evaluator {awaited[0]}"
        return self.in_use().get((trial_key, checkpoint.name))


def protect_if_damaged(trial: TrialState) -> None:
    """Protect every checkpoint of a trial whose journal is damaged, as the lost records may hold their scores."""
    if not trial.damage:
        return
    for checkpoint in trial.checkpoints.values():
        checkpoint.protected = checkpoint.protected or "its journal is damaged"


def clone_sources(trials: Collection[TrialState]) -> dict[Place, str]:
    """Find the checkpoints that these trials would start from in other trials, each with the reason."""
    cloned = {}
    forked = {}
    for trial in trials:
        if trial.source and trial.state not in NEVER_RESUMED:
            cloned[place_of(trial.source)] = CLONED
        if trial.added and trial.added.source and needs_origin(trial):
            forked[place_of(trial.added.source)] = FORKED
    return cloned | forked


def needs_origin(fork: TrialState) -> bool:
    """Tell whether a fork may yet have to start from its parent's checkpoint."""
    return fork.latest_undoubted is None and fork.state not in NEVER_RESUMED


def place_of(source: Row) -> Place:
    return source["trial"], source["name"]
