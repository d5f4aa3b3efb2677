"""What a sweep's own journals say of how it was set up, and of its finalists."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from raytrack.engine.events import Revalidated, SessionBegan
from raytrack.engine.pins import Place
from raytrack.engine.rows import Row
from raytrack.engine.trial import TrialState
from raytrack.policy.objective import Objective, Objectives
from raytrack.policy.retention import Retention
from raytrack.store import outcomes
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal
from raytrack.store.location import FINALISTS, SWEEP

REVALIDATE = "revalidate"  # The metric under which its outcomes are read.


def retention_fields(retention: Retention) -> Row:
    metric, mode = retention.objective.metric, retention.objective.mode
    return {"metric": metric, "mode": mode, "per_trial": retention.per_trial, "overall": retention.overall}


def retention_in(session: SessionBegan) -> Retention:
    fields = session.retention
    objective = Objective(fields.get("metric"), fields.get("mode") or "max")
    return Retention(objective, fields.get("per_trial"), fields.get("overall"))


def objectives_in(session: SessionBegan) -> Objectives:
    checkpoints, scheduler = ((part.get("metric"), part.get("mode")) for part in (session.retention, session.scheduler))
    return Objectives(checkpoints, (session.metric, session.mode), scheduler)


def finalists_journal(experiment: Folder) -> Journal:
    return Journal(experiment / SWEEP / FINALISTS)


def finalists(experiment: Folder) -> list[list[Revalidated]]:
    """Each round of ``revalidate``, oldest first, with its winner first."""
    rounds: dict[int, list[Revalidated]] = {}
    for event in finalists_journal(experiment).read().events:
        if isinstance(event, Revalidated):
            rounds.setdefault(event.round, []).append(event)
    return list(rounds.values())


def store_round(experiment: Folder, standings: list[Revalidated], table: pa.Table) -> None:
    """Under the next round's number, with its outcomes."""
    journal = finalists_journal(experiment)
    number = journal.read().last + 1
    (experiment / SWEEP).create()
    (experiment / SWEEP).write(outcomes.file_name(f"{REVALIDATE}-{number}"), outcomes.to_parquet(table))
    journal.append(replace(one, round=number) for one in standings)


def fresh_outcomes(experiment: Folder, finalist: Revalidated | None = None) -> tuple[pa.Table, int | None]:
    """Those of a ``finalist``'s round of ``revalidate``, by default the newest, and its k."""
    finalist = finalist or next((standings[0] for standings in reversed(finalists(experiment))), None)
    if finalist is None or finalist.k is None:
        return outcomes.join([]), None
    return outcomes.read((experiment / SWEEP).read(outcomes.file_name(f"{REVALIDATE}-{finalist.round}"))), finalist.k


def winners(rounds: list[list[Revalidated]], trials: Mapping[str, TrialState]) -> dict[Revalidated, Place]:
    """The winner of the newest round on each metric."""
    return {
        winner: (key, name)
        for winner in {(one.metric, one.mode): one for one, *_ in rounds}.values()
        for key, trial in trials.items()
        if trial.trial_id == winner.trial_id
        for name, checkpoint in trial.checkpoints.items()
        if (name == winner.name if winner.name else checkpoint.step == winner.step)
    }
