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
    by_id = {trial.state.trial_id: trial for trial in sweep.trials}
    near = [key for key, one in by_id.items() if key.endswith(wanted) or wanted in (one.state.name, one.folder.name)]
    found = [wanted] if wanted in by_id else near
    if len(found) != 1:
        raise ValueError(f"{wanted!r} names {len(found) or 'no'} trials. {suggest(wanted, found or by_id)}")
    return by_id[found[0]]


def chosen(paths: Sequence[str], metric: str) -> list[TrackedCheckpoint]:
    """The two checkpoints for ``raytrack compare``."""
    if len(paths) == 2:
        return [_at(locate(path), metric) for path in paths]
    if len(paths) > 3:
        raise ValueError("give one experiment, two paths, or an experiment and two of its trials")
    sweep = StoredSweep(locate(paths[0]))
    if len(paths) == 3:
        return [_best(sweep, metric, find_trial(sweep, wanted).state.trial_id) for wanted in paths[1:]]
    winner = _best(sweep, metric)
    if (second := runner_up(sweep, _objective(sweep, metric), winner.trial_id)) is None:
        raise ValueError(f"only trial {winner.trial_id} has a scored checkpoint; name a second path to compare it with")
    return [winner, second.checkpoint]


def _at(folder: Folder, metric: str) -> TrackedCheckpoint:
    def above(one: Folder) -> Folder:
        return Folder(one.filesystem, one.path.rpartition("/")[0])

    if CHECKPOINT_NAME.fullmatch(folder.name):
        sweep = StoredSweep(above(above(folder)), [above(folder).name])
        if found := [one for one in sweep.whole() if one.path == folder.path]:
            return found[0]
        raise ValueError(f"{folder.path} is not one of its trial's whole checkpoints")
    if folder.has(JOURNAL):
        sweep = StoredSweep(above(folder), [folder.name])
        return _best(sweep, metric, sweep.trials[0].state.trial_id)
    return _best(StoredSweep(folder), metric)


def _objective(sweep: StoredSweep, metric: str) -> Objective:
    """The sweep's own, if that is one of the scores reported under ``metric``."""
    own = sweep.objectives.choose()
    if metric == REVALIDATE and sweep.finalists:
        return sweep.objectives.choose(sweep.finalists[-1][0].metric)
    if own.metric and (own.metric == metric or own.metric.rpartition("/")[0] == metric):
        return own
    return Objective(metric if metric.rpartition("/")[2].startswith("pass") else f"{metric}/pass_k".lstrip("/"))


def _best(sweep: StoredSweep, metric: str, trial_id: str | None = None) -> TrackedCheckpoint:
    return best_checkpoint(sweep, _objective(sweep, metric), trial_id)
