"""Find the checkpoint to export: the winner, or what ``--from`` names."""

import re
from dataclasses import dataclass

from raytrack.engine.rows import global_step_of
from raytrack.engine.trial import Checkpoint
from raytrack.policy.objective import Objective
from raytrack.results.leaderboard import leaderboard, ranking
from raytrack.results.pairs import find_trial
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.results.winner import best_checkpoint
from raytrack.store.folder import Folder

# A bare number after a trial is refused as a checkpoint. As the end of an id it could name another trial.
_CHECKPOINT = re.compile(r"(?:.*/)?([^/]+)/((?:checkpoint[_-])?[0-9]+)/?(?:\?.*)?", re.DOTALL)


@dataclass(frozen=True)
class Choice:
    sweep: StoredSweep
    trial: StoredTrial
    checkpoint: Checkpoint
    objective: Objective
    is_winner: bool = False

    @property
    def folder(self) -> Folder:
        return self.trial.folder / self.checkpoint.name

    @property
    def name(self) -> str:
        return f"{self.trial.state.trial_id}/{self.checkpoint.name}"

    def is_evicted(self) -> bool:
        """Read the journal again, to see whether a running sweep has let the checkpoint go."""
        return self.checkpoint.name not in StoredTrial(self.trial.folder).state.checkpoints


def choose(sweep: StoredSweep, wanted: str | None, metric: str | None, mode: str | None) -> Choice:
    """Choose the winner, a trial's best checkpoint, or one by its name. A trial without scores gives its newest."""
    if wanted is None:
        return _winner(sweep, metric, mode)
    objective = sweep.objectives.choose(metric, mode)
    named = _CHECKPOINT.fullmatch(wanted)
    if named:
        trial = _trial(sweep, named[1])
        return Choice(sweep, trial, _whole(trial, named[2]), objective)

    trial = _trial(sweep, wanted.rstrip("/").rpartition("/")[2])
    has_scores = any(objective.score(saved.metrics) is not None for saved in trial.state.usable)
    if has_scores or metric is not None:
        name = best_checkpoint(sweep, objective, trial.state.trial_id).path.rpartition("/")[2]
    elif trial.state.latest is not None:
        name = trial.state.latest.name
    else:
        raise ValueError(f"trial {trial.state.trial_id} has no checkpoint, so there is no model to export")
    return Choice(sweep, trial, _whole(trial, name), objective)


def _winner(sweep: StoredSweep, metric: str | None, mode: str | None) -> Choice:
    if sweep.by_command and not sweep.committed():
        raise ValueError(
            "this sweep has no checkpoints, so there is no model to export. A script that only logs to W&B saves its "
            "own files. To have them kept, sweep with --trainer, or give a folder to raytrack.session.report."
        )
    if sweep.by_command and not leaderboard(sweep, metric, mode).ranked:
        raise ValueError("the trials of this sweep are not ranked, so there is no winner. Give --metric or --from.")
    objective = ranking(sweep, metric, mode)
    best = best_checkpoint(sweep, objective)
    trial_path, _, name = best.path.rpartition("/")
    trial = next(trial for trial in sweep.trials if trial.folder.path == trial_path)
    return Choice(sweep, trial, trial.state.checkpoints[name], objective, is_winner=True)


def _trial(sweep: StoredSweep, wanted: str) -> StoredTrial:
    try:
        return find_trial(sweep, wanted)
    except ValueError as error:
        raise ValueError(f"--from takes TRIAL or TRIAL/CHECKPOINT, of this sweep: {error}") from None


def _whole(trial: StoredTrial, name: str) -> Checkpoint:
    state = trial.state
    checkpoint = state.checkpoints.get(name)
    if checkpoint is None:
        kept = ", ".join(map(_with_its_step, state.usable[-5:])) or "none"
        raise ValueError(f"trial {state.trial_id} has no {name}. It keeps: {kept}.")
    if trial.is_whole(checkpoint):
        return checkpoint
    problem = checkpoint.damage or checkpoint.diverged or checkpoint.doubt or checkpoint.protected
    raise ValueError(f"{name} of trial {state.trial_id} cannot be exported: {problem}")


def _with_its_step(checkpoint: Checkpoint) -> str:
    step = global_step_of(checkpoint.metrics)
    if step is None:
        return checkpoint.name
    return f"{checkpoint.name} (step {step})"
