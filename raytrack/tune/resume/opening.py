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
from raytrack.store import snapshots, software
from raytrack.store.journal import Journal
from raytrack.store.lease import Lease
from raytrack.store.location import JOURNAL, SWEEP
from raytrack.store.settings import objectives_in, retention_fields
from raytrack.tune.resume.comparing import describe_scheduler
from raytrack.tune.resume.modes import settle_score_order
from raytrack.tune.resume.rebuild import rebuild
from raytrack.tune.resume.settings import Settings
from raytrack.tune.resume.snapshot import Snapshot
from raytrack.tune.run import Restart, TuneRun


@dataclass
class Opening:
    """What ``open_session`` has settled, for ``Tracker``."""

    journal: Journal
    snapshot: Snapshot
    settings: Settings
    objectives: Objectives
    retention: Retention
    replaced: list[str]  # The folders of the trials that were restarted under a new id.
    resume: Resume


def open_session(run: TuneRun, lease: Lease, keep_overall: int | None, evaluators: list[str]) -> Opening:
    """Settle the trials and the settings, and journal the session.

    The session is stored before any trial's record, so an older raytrack refuses the sweep from then on.
    """
    if run.resume_config:
        _ray.require("a resume")
    journal = Journal(lease.folder / SWEEP / JOURNAL)
    sessions = [event for event in journal.read().events if isinstance(event, SessionBegan)]
    previous = None
    if sessions and run.resume_config:
        previous = sessions[-1]
    settings = Settings(run, previous)
    snapshot = Snapshot(run, lease.folder)
    snapshot.resume_despite_tear()
    snapshot.take_over()
    ran_without_us = bool(run.trials) and snapshots.ran_without_raytrack(run.folder)
    if previous and not _has_snapshot_of(run, previous):
        rebuild(run, snapshot, settings, sessions)
    replaced = []
    if run.resumed:
        settings.apply(sessions)
        replaced = _replaced(run, snapshot, previous)

    settle_score_order(run, previous)
    objectives = _objectives(run, previous)
    retention = _retention(run, objectives, keep_overall)
    metric, mode = objectives.sweep
    session = SessionBegan(
        time=time.time(),
        retention=retention_fields(retention),
        scheduler=describe_scheduler(run.scheduler),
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
    software.note(lease.folder)
    return Opening(journal, snapshot, settings, objectives, retention, replaced, _resume_of(run, ran_without_us))


def _has_snapshot_of(run: TuneRun, session: SessionBegan) -> bool:
    """Whether Ray has resumed from that session's snapshot, or from a later one."""
    return run.resumed and session.snapshot <= snapshots.sessions(run.folder)[-1]


def _replaced(run: TuneRun, snapshot: Snapshot, previous: SessionBegan | None) -> list[str]:
    """List the folders of the trials that this resume or an earlier one has restarted under a new id."""
    known = set(snapshot.listed)
    if previous:
        known.update(previous.replaced)
    current = {trial.relative_logdir for trial in run.trials.values()}
    return sorted(known - current)


def _resume_of(run: TuneRun, ran_without_us: bool) -> Resume:
    config = run.resume_config
    if config is None:
        return Resume(False, False, ran_without_us)
    reruns = config.finished != ResumeConfig.ResumeType.SKIP
    # Ray calls a trial terminated when the whole sweep stops. It goes on if the sweep would not stop now.
    goes_on = config.unfinished == ResumeConfig.ResumeType.RESUME and not run.halts
    reruns_failed = config.errored != ResumeConfig.ResumeType.SKIP
    return Resume(reruns, goes_on, ran_without_us, reruns_failed=reruns_failed)


def _objectives(run: TuneRun, previous: SessionBegan | None) -> Objectives:
    if previous is None or isinstance(run.resume_config, Restart):
        return run.objectives
    objectives = run.objectives.resuming(objectives_in(previous))
    metric, _ = run.objectives.checkpoints
    if metric and objectives.checkpoints != run.objectives.checkpoints:
        logger.warning(f"The lowest {metric!r} stays the best. To change that, give metric={metric!r}, mode='max'.")
    return objectives


def _retention(run: TuneRun, objectives: Objectives, keep_overall: int | None) -> Retention:
    metric = objectives.checkpoints[0]
    limit = run.controller.checkpoint_config.num_to_keep
    if keep_overall is not None:
        if metric is None and None in objectives.sweep:
            raise ValueError("keep_overall needs a checkpoint_score_attribute, or the sweep's metric and mode")
        if limit is not None:
            logger.warning(f"keep_overall={keep_overall} replaces the limit of num_to_keep for each trial.")
        metric = objectives.choose().metric
        limit = None
    if metric is None:
        return Retention(Objective(), limit)
    run.names.expect(metric, "the checkpoints' score")
    return Retention(objectives.choose(metric), limit, keep_overall)
