"""Apply a resume's changes to the scheduler, or refuse them. ``open_session`` calls it before it stores anything."""

from dataclasses import asdict

from ray.tune.schedulers import TrialScheduler

from raytrack._log import logger
from raytrack._ray import trials
from raytrack._ray.search import max_t_of, set_samples
from raytrack.engine.events import SessionBegan
from raytrack.engine.rows import Row
from raytrack.engine.trial import TrialState
from raytrack.metrics.lookup import score
from raytrack.results.stored_sweep import is_by_command
from raytrack.results.stored_trial import StoredTrial
from raytrack.tune.resume.settings import Settings, refusal
from raytrack.tune.run import TuneRun
from raytrack.tune.schedulers.halving import PassKHalvingScheduler, PlannedScheduler
from raytrack.tune.schedulers.passk import PassKScheduler


def describe(scheduler: TrialScheduler) -> Row:
    """Return a scheduler's settings, as a session stores them."""
    name = type(scheduler).__name__
    if isinstance(scheduler, PassKScheduler):
        return {"name": name, **scheduler.describe()}
    return {"name": name, **max_t_of(scheduler)}


def apply_changes(run: TuneRun, settings: Settings, sessions: list[SessionBegan]) -> None:
    """Apply the resume's settings, and refuse a change that the verdicts so far do not allow."""
    before = _last_scheduler(sessions)
    if before is not None and "budget" in before and isinstance(run.scheduler, PlannedScheduler):
        _extend_plan(run, run.scheduler, settings, before)
    else:
        settings.apply()
    if before is None or "max_t" not in describe(run.scheduler):
        return
    if isinstance(run.scheduler, PassKHalvingScheduler):
        _check_halving(run, run.scheduler, before)
    else:
        _check_rays_max_t(run, before)


def _last_scheduler(sessions: list[SessionBegan]) -> Row | None:
    """Find the newest scheduler with a ``max_t``, since the sweep's last fresh start."""
    for session in reversed(sessions):
        if "max_t" in session.scheduler:
            return session.scheduler
        if not session.resumed:
            break
    return None


def _extend_plan(run: TuneRun, scheduler: PlannedScheduler, settings: Settings, before: Row) -> None:
    """Have ``plan_sweep``'s scheduler go on from the stored plan. It then says how many trials there are."""
    samples = settings.given.get("num_samples", 1)
    settings.apply(samples=False)
    if 1 < samples < min(scheduler.trials, before["trials"]):
        raise refusal("num_samples", before["trials"], samples)
    if samples == 1:  # Ray's default, so none was given.
        samples = None
    scheduler.continue_from(before, samples)
    set_samples(run.search.inner, settings.in_force, scheduler.trials)
    for trial in run.trials.values():
        trials.send_plan(trial, asdict(scheduler.plan()))


def _check_rays_max_t(run: TuneRun, before: Row) -> None:
    """Refuse a larger ``max_t`` for ASHA or HyperBand, once a trial has ended at the old one."""
    now = describe(run.scheduler)
    if not now["max_t"] > before["max_t"]:
        return
    last_results = [trial.last_result for trial in run.trials.values() if trial.is_finished()]
    for result in last_results:
        if (score(now["time_attr"], result) or 0) >= before["max_t"]:
            raise refusal(f"the max_t of {now['name']}", before["max_t"], now["max_t"])


def _check_halving(run: TuneRun, scheduler: PassKHalvingScheduler, before: Row) -> None:
    now = describe(scheduler)
    changed = [name for name in now if name != "name" and now[name] != before.get(name, now[name])]
    if not changed:
        return
    max_t_words = "max_t"
    rungs_words = "the rungs, which grace_period and reduction_factor set,"
    if is_by_command(run.folder):
        max_t_words = "--max-steps"
        rungs_words = "the rungs, which --first-rung and --max-steps set,"
    folders = [trials.folder_of(trial) for trial in run.trials.values()]
    states = [stored.state for stored in run.folder.each(StoredTrial, folders)]

    if any(decision.cause == "rung" for state in states for decision in state.decisions):
        _check_same_rungs(before, now, changed, rungs_words)
    if now["max_t"] > before["max_t"]:
        leaders = [state for state in states if scheduler.outgrows(state)]
        if _is_over(run, states):
            _check_some_go_on(leaders, f"{max_t_words} from {before['max_t']:g} to {now['max_t']:g}")
        for state in leaders:
            if state.latest is None:
                logger.warning(
                    f"Trial {state.trial_id} has no checkpoint, so it cannot go on to the new {max_t_words}."
                )
    for name in changed:
        logger.info(f"This resume changes the scheduler's {name} from {before[name]!r} to {now[name]!r}.")


def _check_same_rungs(before: Row, now: Row, changed: list[str], rungs_words: str) -> None:
    """Refuse a change to where the rungs are, or to what they go by. Call it once a rung has been judged."""
    for name in ("metric", "mode", "time_attr"):
        if name in changed:
            raise refusal(f"the scheduler's {name}", before[name], now[name])
    if "validation_rungs" in changed:
        raise refusal("the rungs of early_terminate", before["validation_rungs"][:3], now["validation_rungs"][:3])
    end = min(before["max_t"], now["max_t"])
    old_rungs = [rung for rung in before.get("rungs", ()) if rung < end]
    new_rungs = [rung for rung in now.get("rungs", ()) if rung < end]
    if old_rungs != new_rungs:
        raise refusal(rungs_words, old_rungs, new_rungs)


def _is_over(run: TuneRun, states: list[TrialState]) -> bool:
    """Whether every trial has been made, and has finished."""
    if run.search.total_samples > len(run.search.made):
        return False
    return all(state.state == "finished" for state in states)


def _check_some_go_on(leaders: list[TrialState], change: str) -> None:
    """Refuse a larger ``max_t`` that would train nothing. The ``leaders`` are the trials that the old one stopped."""
    if any(state.latest for state in leaders):
        return
    why = "no trial was stopped by it"
    if leaders:
        why = "the trials that reached it have no checkpoint"
    raise ValueError(
        f"a resume cannot raise {change}, as {why}. Resume with the old value, or start an experiment of another "
        "name. Nothing was changed."
    )
