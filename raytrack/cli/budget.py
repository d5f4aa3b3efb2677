"""Why each checkpoint is kept, and what a smaller budget would delete."""

from dataclasses import dataclass

from raytrack.metrics.lookup import score
from raytrack.policy.retention import Retention
from raytrack.store.experiment import Experiment
from raytrack.store.ledger import DAMAGED, Ledger
from raytrack.store.stored_trial import StoredTrial


@dataclass
class Holding:
    trial_id: str
    step: int
    score: float | None
    bytes: int
    why: str | None  # None if the budget has no place for it.
    path: str


def holdings(experiment: Experiment, retention: Retention, metric: str | None = None) -> list[Holding]:
    """Every checkpoint that exists, judged by ``retention`` and shown with its ``metric``."""
    candidates = []
    for trial in experiment._trials:
        present = {saved.name for saved in trial.existing}
        candidates += [(trial, one) for one in trial.log.candidates(retention) if one.name in present]
    kept = retention.keep(one for _, one in candidates)
    found = []
    for trial, one in candidates:
        saved, folder = trial.log.saved[one.name], trial.folder / one.name
        why = kept.get(one) or (DAMAGED if trial.damaged else None) if trial.tracked else "saved by plain Ray"
        shown = score(metric or retention.metric, saved.metrics)
        found.append(Holding(one.trial_id, saved.step, shown, sum(folder.sizes().values()), why, folder.path))
    return found


def delete(experiment: Experiment, doomed: list[Holding]) -> None:
    for trial in experiment._trials:
        names = [path[2] for one in doomed if (path := one.path.rpartition("/"))[0] == trial.folder.path]
        if names and not _evict(trial, names):
            raise OSError(f"could not prune {trial.folder.path}; run the command again")


def _evict(trial: StoredTrial, names: list[str]) -> bool:
    ledger = Ledger(trial.folder, trial.log.trial_id, trial.log.name)
    ledger.reconcile({})
    if ledger.damaged:
        return False
    ledger.evict(names)
    return ledger.commit()
