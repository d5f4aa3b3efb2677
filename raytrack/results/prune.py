"""Why each checkpoint is kept, and what a smaller budget would delete."""

from dataclasses import dataclass

from raytrack.engine.events import Evicted, Named
from raytrack.engine.sweep import Engine
from raytrack.metrics.lookup import score
from raytrack.policy.retention import Retention
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store import plain_ray, settings
from raytrack.store.lease import Lease
from raytrack.store.writer import Writer


@dataclass
class Holding:
    trial_id: str
    step: int
    score: float | None
    bytes: int
    why: str | None  # None if the budget has no place for it.
    path: str


def holdings(sweep: StoredSweep, retention: Retention, metric: str | None = None) -> list[Holding]:
    """Every checkpoint that has files, judged by ``retention`` and shown with its ``metric``."""
    everything = sweep.checked()
    tracked = [trial for trial in sweep.trials if trial.tracked]
    candidates = [one for trial in tracked for one in trial.state.candidates(trial.folder.name, retention.objective)]
    kept = {(one.trial, one.name): why for one, why in retention.keep(candidates).items()}
    found = []
    for trial, one in everything:
        key = trial.folder.name
        why = sweep.pins.reason(key, one) or kept.get((key, one.name)) if trial.tracked else "saved by plain Ray"
        if files := trial.files(one):
            shown, path = score(metric or retention.objective.metric, one.metrics), (trial.folder / one.name).path
            found.append(Holding(trial.state.trial_id, one.step, shown, sum(files.values()), why, path))
    return found


def refuse_if_unsure(sweep: StoredSweep) -> None:
    if damage := settings.finalists_journal(sweep.folder).read().damage:
        raise ValueError(f"{damage[0]}, so the winner of revalidate is unknown. Nothing was deleted.")
    # A copy of a trial would take places from other trials, and a link would lose what its twin keeps.
    seen: dict[str, str] = {}
    for trial in sweep.trials:
        if (twin := seen.setdefault(trial.state.trial_id, trial.folder.name)) != trial.folder.name:
            raise ValueError(
                f"{twin} and {trial.folder.name} are both trial {trial.state.trial_id}, so one is a copy or a link. "
                f"Move it out of {sweep.folder.path} first. Nothing was deleted."
            )


def delete(sweep: StoredSweep, doomed: list[Holding], lease: Lease) -> None:
    """``sweep`` must have been read under the ``lease``."""
    paths = {one.path for one in doomed}
    writer = Writer(sweep.folder, Engine(), lease)
    for trial in sweep.trials:
        key, state = trial.folder.name, trial.state
        names = [name for name in state.checkpoints if (trial.folder / name).path in paths]
        if not (trial.tracked and (names or state.discarded)):
            continue
        writer.journal(key).last = trial.contents.last
        writer.engine.add(key, state, Retention(), Named(state.trial_id, state.name, state.tag), compacted=True)
        # An earlier prune may have stored an eviction, and failed to delete.
        writer.engine.forget_missing(key, {*plain_ray.checkpoint_folders(trial.folder), *state.checkpoints})
        for name in names:
            writer.engine.record(key, Evicted(name))
        if not writer.flush(key):
            raise OSError(f"could not prune {trial.folder.path}; run the command again")
