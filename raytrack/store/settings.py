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
    return {
        "metric": retention.objective.metric,
        "mode": retention.objective.mode,
        "per_trial": retention.per_trial,
        "overall": retention.overall,
    }


def retention_in(session: SessionBegan) -> Retention:
    fields = session.retention
    objective = Objective(fields.get("metric"), fields.get("mode") or "max")
    return Retention(objective, fields.get("per_trial"), fields.get("overall"))


def objectives_in(session: SessionBegan) -> Objectives:
    checkpoints = (session.retention.get("metric"), session.retention.get("mode"))
    scheduler = (session.scheduler.get("metric"), session.scheduler.get("mode"))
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
    """Store a round of ``revalidate`` under the next number, with its outcomes."""
    journal = finalists_journal(experiment)
    number = journal.read().last + 1
    (experiment / SWEEP).create()
    (experiment / SWEEP).write(outcomes.file_name(f"{REVALIDATE}-{number}"), outcomes.to_parquet(table))
    journal.append(replace(standing, round=number) for standing in standings)


def fresh_outcomes(experiment: Folder, finalist: Revalidated | None = None) -> tuple[pa.Table, int | None]:
    """Return the outcomes of a ``finalist``'s round of ``revalidate``, by default the newest, and that round's k."""
    if finalist is None:
        rounds = finalists(experiment)
        if rounds:
            finalist = rounds[-1][0]
    if finalist is None or finalist.k is None:
        return outcomes.join([]), None
    data = (experiment / SWEEP).read(outcomes.file_name(f"{REVALIDATE}-{finalist.round}"))
    return outcomes.read(data), finalist.k


def winners(rounds: list[list[Revalidated]], trials: Mapping[str, TrialState]) -> dict[Revalidated, Place]:
    """Find the checkpoint that won the newest round on each metric. ``trials`` are by their folders' names."""
    newest = {}
    for standings in rounds:
        winner = standings[0]
        newest[winner.metric, winner.mode] = winner

    places = {}
    for winner in newest.values():
        for folder_name, trial in trials.items():
            if trial.trial_id != winner.trial_id:
                continue
            for name, checkpoint in trial.checkpoints.items():
                if _is_checkpoint_of(winner, name, checkpoint.step):
                    places[winner] = (folder_name, name)
    return places


def _is_checkpoint_of(finalist: Revalidated, name: str, step: float) -> bool:
    if finalist.name:
        return name == finalist.name
    return step == finalist.step
