"""Find the trials and checkpoints that a command's arguments name."""

from collections.abc import Sequence

from raytrack.engine.rows import CHECKPOINT_NAME
from raytrack.metrics.lookup import suggest
from raytrack.policy.objective import Objective
from raytrack.results.checkpoint import TrackedCheckpoint
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.results.winner import best_checkpoint, runner_up
from raytrack.store.folder import Folder
from raytrack.store.location import JOURNAL, locate
from raytrack.store.settings import REVALIDATE


def find_trial(sweep: StoredSweep, wanted: str) -> StoredTrial:
    """Find a trial by its id, the end of that, its name or its folder. A ``ValueError`` unless just one fits."""
    by_id = {trial.state.trial_id: trial for trial in sweep.trials}
    if wanted in by_id:
        return by_id[wanted]
    matches = []
    for trial_id, trial in by_id.items():
        if trial_id.endswith(wanted) or wanted in (trial.state.name, trial.folder.name):
            matches.append(trial_id)
    if len(matches) != 1:
        raise ValueError(f"{wanted!r} names {len(matches) or 'no'} trials. {suggest(wanted, matches or by_id)}")
    return by_id[matches[0]]


def chosen(paths: Sequence[str], metric: str) -> list[TrackedCheckpoint]:
    """Find the two checkpoints that the arguments of ``raytrack compare`` name."""
    if len(paths) == 2:
        return [_checkpoint_in(locate(path), metric) for path in paths]
    if len(paths) > 3:
        raise ValueError("give one experiment, two paths, or an experiment and two of its trials")
    sweep = StoredSweep(locate(paths[0]))
    if len(paths) == 3:
        return [_best(sweep, metric, find_trial(sweep, wanted).state.trial_id) for wanted in paths[1:]]
    winner = _best(sweep, metric)
    second = runner_up(sweep, objective_of(sweep, metric), winner.trial_id)
    if second is None:
        raise ValueError(f"only trial {winner.trial_id} has a scored checkpoint; name a second path to compare it with")
    return [winner, second.checkpoint]


def _checkpoint_in(folder: Folder, metric: str) -> TrackedCheckpoint:
    """Find the checkpoint that a folder is, or the best one of a trial's or a sweep's folder."""
    if CHECKPOINT_NAME.fullmatch(folder.name):
        for checkpoint in _sweep_of_one(folder.parent).whole():
            if checkpoint.path == folder.path:
                return checkpoint
        raise ValueError(f"{folder.path} is not one of its trial's whole checkpoints")
    if folder.has(JOURNAL):
        sweep = _sweep_of_one(folder)
        return _best(sweep, metric, sweep.trials[0].state.trial_id)
    return _best(StoredSweep(folder), metric)


def _sweep_of_one(trial_folder: Folder) -> StoredSweep:
    """Open a trial's sweep, without reading its other trials."""
    return StoredSweep(trial_folder.parent, [trial_folder.name])


def objective_of(sweep: StoredSweep, metric: str) -> Objective:
    """Choose what to rank by: the sweep's own score if it was reported under ``metric``, else a pass@k."""
    objective = sweep.objectives.choose()
    if metric == REVALIDATE and sweep.finalists:
        return sweep.objectives.choose(sweep.finalists[-1][0].metric)
    if objective.metric and (objective.metric == metric or objective.metric.rpartition("/")[0] == metric):
        return objective
    if metric.rpartition("/")[2].startswith("pass"):
        return Objective(metric)
    return Objective(f"{metric}/pass_k".lstrip("/"))


def _best(sweep: StoredSweep, metric: str, trial_id: str | None = None) -> TrackedCheckpoint:
    return best_checkpoint(sweep, objective_of(sweep, metric), trial_id)
