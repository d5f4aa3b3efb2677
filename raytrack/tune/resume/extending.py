"""What a resume may change about the scheduler."""

from dataclasses import asdict
from typing import Any

from raytrack._log import logger
from raytrack._ray import trials
from raytrack._ray.search import max_t_of, set_samples
from raytrack.engine.events import SessionBegan
from raytrack.engine.rows import Row
from raytrack.metrics.lookup import score
from raytrack.results.stored_sweep import is_by_command
from raytrack.results.stored_trial import StoredTrial
from raytrack.tune.resume.settings import Settings, refusal
from raytrack.tune.run import TuneRun
from raytrack.tune.schedulers.halving import PassKHalvingScheduler, PlannedScheduler
from raytrack.tune.schedulers.passk import PassKScheduler


def describe(scheduler: Any) -> Row:
    own = scheduler.describe() if isinstance(scheduler, PassKScheduler) else max_t_of(scheduler)
    return {"name": type(scheduler).__name__, **own}


def apply_changes(run: TuneRun, settings: Settings, sessions: list[SessionBegan]) -> None:
    """Refuse a change that the verdicts so far do not allow, before anything is stored."""
    since = max((at for at, session in enumerate(sessions) if not session.resumed), default=0)
    before = next((one.scheduler for one in reversed(sessions[since:]) if "max_t" in one.scheduler), None)
    if before is not None and "budget" in before and isinstance(run.scheduler, PlannedScheduler):
        samples = settings.given.get("num_samples", 1)
        settings.apply(samples=False)
        if 1 < samples < min(run.scheduler.trials, before["trials"]):
            raise refusal("num_samples", before["trials"], samples)
        run.scheduler.continue_from(before, None if samples == 1 else samples)
        set_samples(run.search.inner, settings.in_force, run.scheduler.trials)
        for trial in run.trials.values():
            trials.send_plan(trial, asdict(run.scheduler.plan()))
    else:
        settings.apply()
    if before is not None and "max_t" in describe(run.scheduler):
        _check_scheduler(run, before)


def _check_scheduler(run: TuneRun, before: Row) -> None:
    if not isinstance(scheduler := run.scheduler, PassKHalvingScheduler):
        now = describe(scheduler)
        ended = [trial.last_result for trial in run.trials.values() if trial.is_finished()]
        if now["max_t"] > before["max_t"] and any(
            (score(now["time_attr"], row) or 0) >= before["max_t"] for row in ended
        ):
            raise refusal(f"the max_t of {now['name']}", before["max_t"], now["max_t"])
        return
    now = describe(scheduler)
    changed = [name for name in now if name != "name" and now[name] != before.get(name, now[name])]
    if not changed:
        return
    max_t, rungs = "max_t", "the rungs, which grace_period and reduction_factor set,"
    if is_by_command(run.folder):
        max_t, rungs = "--max-steps", "the rungs, which --first-rung and --max-steps set,"
    folders = [trials.folder_of(trial) for trial in run.trials.values()]
    states = [trial.state for trial in run.folder.each(StoredTrial, folders)]
    if any(decision.cause == "rung" for state in states for decision in state.decisions):
        for name in {"metric", "mode", "time_attr"}.intersection(changed):
            raise refusal(f"the scheduler's {name}", before[name], now[name])
        if "validation_rungs" in changed:
            raise refusal("the rungs of early_terminate", before["validation_rungs"][:3], now["validation_rungs"][:3])
        old, new = (
            [t for t in one.get("rungs", ()) if t < min(before["max_t"], now["max_t"])] for one in (before, now)
        )
        if old != new:
            raise refusal(rungs, old, new)
    if now["max_t"] > before["max_t"]:
        leaders = list(filter(scheduler.outgrows, states))
        unfinished = run.search.total_samples > len(run.search.made) or any(
            state.state != "finished" for state in states
        )
        if not (unfinished or any(state.latest for state in leaders)):
            why = "the trials that reached it have no checkpoint" if leaders else "no trial was stopped by it"
            raise ValueError(
                f"a resume cannot raise {max_t} from {before['max_t']:g} to {now['max_t']:g}, as {why}. Resume with "
                "the old value, or start an experiment of another name. Nothing was changed."
            )
        for state in leaders:
            if state.latest is None:
                logger.warning(f"Trial {state.trial_id} has no checkpoint, so it cannot go on to the new {max_t}.")
    for name in changed:
        logger.info(f"This resume changes the scheduler's {name} from {before[name]!r} to {now[name]!r}.")
