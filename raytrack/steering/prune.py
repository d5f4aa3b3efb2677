"""Why each checkpoint is kept, and what a smaller budget would delete."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from raytrack.engine.events import Evicted
from raytrack.metrics.lookup import score
from raytrack.policy.retention import Retention
from raytrack.results import overview
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store import plain_ray, settings
from raytrack.store.folder import Folder, is_full
from raytrack.store.journal import Journal
from raytrack.store.lease import Lease, is_held
from raytrack.store.location import JOURNAL, SWEEP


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


def delete(experiment: Folder, judge: Callable[[StoredSweep], list[Holding]]) -> list[Holding]:
    """Delete what ``judge`` has no place for, and return all that it judged.

    A full disk takes neither the lease nor the journal's record, so there one checkpoint goes before both. No driver
    can start meanwhile, as it too would have to write the lease.
    """
    judged: dict[str, Holding] = {}
    freed: set[str] = set()

    def doomed(sweep: StoredSweep) -> set[str]:
        found = judge(sweep)
        for trial in sweep.trials:  # What stays must outlast a power cut before anything goes.
            trial.folder.sync([JOURNAL, *trial.state.checkpoints])
        judged.update({one.path: one for one in found})
        return {one.path for one in found if one.why is None}

    while True:
        try:
            with Lease(experiment, "raytrack prune") as lease:
                sweep = StoredSweep(lease.folder)
                paths = doomed(sweep) | freed
                # The overview names checkpoints, and must not outlive them.
                outdated = bool(paths) and (sweep.folder / SWEEP).has(overview.OVERVIEW)
                if outdated:
                    (sweep.folder / SWEEP).delete_file(overview.OVERVIEW)
                _evict(sweep, paths)
                if outdated:
                    with suppress(OSError):  # It is only a copy.
                        (sweep.folder / SWEEP).write(overview.OVERVIEW, overview.build(sweep.folder, sweep.objectives))
                return list(judged.values())
        except OSError as error:
            if not is_full(error) or is_held(experiment) or not (left := doomed(StoredSweep(experiment)) - freed):
                raise
            freed.add(path := max(left, key=lambda path: judged[path].bytes))
            experiment.delete_folder(path.removeprefix(f"{experiment.path}/"))


def _evict(sweep: StoredSweep, paths: set[str]) -> None:
    for trial in sweep.trials:
        names = [name for name in trial.state.checkpoints if (trial.folder / name).path in paths]
        if names:
            Journal(trial.folder / JOURNAL, trial.contents.last).append(map(Evicted, names))
        if trial.state.discarded:  # An earlier prune may have stored an eviction, and failed to delete.
            names += trial.state.discarded.keys() & plain_ray.checkpoint_folders(trial.folder)
        if names:
            trial.folder.sync([JOURNAL])
        for name in names:
            trial.folder.delete_folder(name)
