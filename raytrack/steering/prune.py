"""Why each checkpoint is kept, and what a smaller budget would delete: ``raytrack checkpoints`` and ``prune``."""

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
    """A checkpoint in storage, and why it is kept."""

    trial_id: str
    step: int
    score: float | None
    bytes: int
    why: str | None  # None if the budget has no place for it.
    path: str


def holdings(sweep: StoredSweep, retention: Retention, metric: str | None = None) -> list[Holding]:
    """List each checkpoint that has files, judged by ``retention`` and shown with its ``metric``."""
    committed = sweep.checked()
    candidates = []
    for trial in sweep.trials:
        if trial.tracked:
            candidates += trial.state.candidates(trial.folder.name, retention.objective)
    reasons = {(candidate.trial, candidate.name): why for candidate, why in retention.keep(candidates).items()}

    result = []
    for trial, checkpoint in committed:
        why: str | None = "saved by plain Ray"
        if trial.tracked:
            why = sweep.pins.reason(trial.folder.name, checkpoint) or reasons.get((trial.folder.name, checkpoint.name))
        files = trial.files(checkpoint)
        if files:
            shown_score = score(metric or retention.objective.metric, checkpoint.metrics)
            path = (trial.folder / checkpoint.name).path
            result.append(Holding(trial.state.trial_id, checkpoint.step, shown_score, sum(files.values()), why, path))
    return result


def refuse_if_unsure(sweep: StoredSweep) -> None:
    """Raise a ``ValueError`` if what is stored leaves a doubt as to which checkpoints must stay."""
    damage = settings.finalists_journal(sweep.folder).read().damage
    if damage:
        raise ValueError(f"{damage[0]}, so the winner of revalidate is unknown. Nothing was deleted.")
    # A copy of a trial would take places from other trials, and a link would lose what its twin keeps.
    seen: dict[str, str] = {}
    for trial in sweep.trials:
        twin = seen.setdefault(trial.state.trial_id, trial.folder.name)
        if twin != trial.folder.name:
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
    freed: set[str] = set()  # Deleted to make room, and not yet in a journal.

    def doomed(sweep: StoredSweep) -> set[str]:
        verdicts = judge(sweep)
        for trial in sweep.trials:  # What stays must outlast a power cut before anything goes.
            trial.folder.sync([JOURNAL, *trial.state.checkpoints])
        judged.update({holding.path: holding for holding in verdicts})
        return {holding.path for holding in verdicts if holding.why is None}

    while True:
        try:
            with Lease(experiment, "raytrack prune") as lease:
                sweep = StoredSweep(lease.folder)
                _evict_and_renew_overview(sweep, doomed(sweep) | freed)
                return list(judged.values())
        except OSError as error:
            if not is_full(error) or is_held(experiment):
                raise
            left = doomed(StoredSweep(experiment)) - freed
            if not left:
                raise
            largest = max(left, key=lambda path: judged[path].bytes)
            freed.add(largest)
            experiment.delete_folder(largest.removeprefix(f"{experiment.path}/"))


def _evict_and_renew_overview(sweep: StoredSweep, paths: set[str]) -> None:
    # The overview names checkpoints, and must not outlive them.
    folder = sweep.folder / SWEEP
    outdated = bool(paths) and folder.has(overview.OVERVIEW)
    if outdated:
        folder.delete_file(overview.OVERVIEW)
    _evict(sweep, paths)
    if outdated:
        with suppress(OSError):  # It is only a copy.
            folder.write(overview.OVERVIEW, overview.build(sweep.folder, sweep.objectives))


def _evict(sweep: StoredSweep, paths: set[str]) -> None:
    """Store each trial's evictions, and only then delete their folders."""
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
