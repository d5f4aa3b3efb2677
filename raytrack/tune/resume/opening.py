"""Begin a session of a sweep: settle which trials there are, and under which settings."""

import time
from dataclasses import dataclass

from ray.tune import ResumeConfig

from raytrack import _ray
from raytrack._log import logger
from raytrack.engine.events import SessionBegan
from raytrack.policy.objective import Objective, Objectives
from raytrack.policy.retention import Retention
from raytrack.scheduling.restoring import Resume
from raytrack.store import snapshots
from raytrack.store.journal import Journal
from raytrack.store.lease import Lease
from raytrack.store.location import JOURNAL, SWEEP
from raytrack.store.settings import objectives_in, retention_fields
from raytrack.tune.resume.extending import apply_changes, describe
from raytrack.tune.resume.modes import settle_score_order
from raytrack.tune.resume.rebuild import rebuild
from raytrack.tune.resume.settings import Settings
from raytrack.tune.resume.snapshot import Snapshot
from raytrack.tune.run import Restart, TuneRun


@dataclass
class Opening:
    journal: Journal
    snapshot: Snapshot
    settings: Settings
    objectives: Objectives
    retention: Retention
    replaced: list[str]
    resume: Resume


def open_session(run: TuneRun, lease: Lease, keep_overall: int | None, evaluators: list[str]) -> Opening:
    """The session is stored before any trial's record, so an older raytrack refuses the sweep from then on."""
    if config := run.resume_config:
        _ray.require("a resume")
    journal = Journal(lease.folder / SWEEP / JOURNAL)
    sessions = [event for event in journal.read().events if isinstance(event, SessionBegan)]
    previous = sessions[-1] if sessions and run.resume_config else None
    settings, snapshot = Settings(run, previous), Snapshot(run, lease.folder)
    snapshot.resume_despite_tear()
    snapshot.take_over()
    ran_without_us = bool(run.trials) and snapshots.ran_without_raytrack(run.folder)
    if previous and not (run.resumed and previous.snapshot <= snapshots.sessions(run.folder)[-1]):
        rebuild(run, snapshot, settings, sessions)
    replaced = []
    if run.resumed:
        apply_changes(run, settings, sessions)
        current = {trial.relative_logdir for trial in run.trials.values()}
        replaced = sorted({*snapshot.listed, *(previous.replaced if previous else ())} - current)

    settle_score_order(run, previous)
    objectives = _objectives(run, previous)
    retention = _retention(run, objectives, keep_overall)
    metric, mode = objectives.sweep
    session = SessionBegan(
        time=time.time(),
        retention=retention_fields(retention),
        scheduler=describe(run.scheduler),
        metric=metric,
        mode=mode,
        trials=run.search.total_samples,
        evaluators=evaluators,
        stopper=settings.stopper,
        samples=settings.in_force.get("num_samples"),
        space=settings.space,
        resumed=run.resumed,
        snapshot=run.controller.session,
        replaced=replaced,
    )
    journal.append([session])
    reruns = config is not None and config.finished != ResumeConfig.ResumeType.SKIP
    # Ray calls a trial terminated when the whole sweep stops. It goes on if the sweep would not stop now.
    goes_on = config is not None and config.unfinished == ResumeConfig.ResumeType.RESUME and not run.halts
    return Opening(
        journal, snapshot, settings, objectives, retention, replaced, Resume(reruns, goes_on, ran_without_us)
    )


def _objectives(run: TuneRun, previous: SessionBegan | None) -> Objectives:
    if previous is None or isinstance(run.resume_config, Restart):
        return run.objectives
    objectives = run.objectives.resuming(objectives_in(previous))
    if (metric := run.objectives.checkpoints[0]) and objectives.checkpoints != run.objectives.checkpoints:
        logger.warning(f"The lowest {metric!r} stays the best. To change that, give metric={metric!r}, mode='max'.")
    return objectives


def _retention(run: TuneRun, objectives: Objectives, keep_overall: int | None) -> Retention:
    metric, limit = objectives.checkpoints[0], run.controller.checkpoint_config.num_to_keep
    if keep_overall is not None:
        if metric is None and None in objectives.sweep:
            raise ValueError("keep_overall needs a checkpoint_score_attribute, or the sweep's metric and mode")
        if limit is not None:
            logger.warning(f"keep_overall={keep_overall} replaces the limit of num_to_keep for each trial.")
        metric, limit = objectives.choose().metric, None
    if metric is None:
        return Retention(Objective(), limit)
    run.names.expect(metric, "the checkpoints' score")
    return Retention(objectives.choose(metric), limit, keep_overall)
