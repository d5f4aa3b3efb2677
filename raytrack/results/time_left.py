"""The time left for a whole sweep, from what its trials have stored. The leaderboard shows it.

It assumes as many trials at once as are running. Under halving it counts only the trials that the rungs will let
through. Otherwise it uses each trial's own estimate, and for queued trials the mean length of finished ones.
"""

from statistics import fmean
from typing import Any

from raytrack.engine.rows import Row
from raytrack.metrics.lookup import score
from raytrack.results.stored_sweep import StoredSweep
from raytrack.scheduling.ladder import NO_END
from raytrack.scheduling.work_left import halving_work_left, seconds_left
from raytrack.timing.estimator import UNITS

_ENDLESS = 10**6  # num_samples=-1


def time_left(sweep: StoredSweep) -> float | None:
    """Estimate the seconds left. ``None`` while there is nothing to go on."""
    trials = [trial.state for trial in sweep.trials if trial.state.state != "replaced"]
    unstarted = sweep.unstarted
    if not sweep.tracked or unstarted > _ENDLESS:
        return None
    # Each trial counts by its last row, which is empty until it reports.
    alive = [trial.last_row or {} for trial in trials if trial.state not in ("finished", "failed")]
    alive += [{}] * unstarted
    ended = [trial.last_row for trial in trials if trial.state == "finished" and trial.last_row]
    slots = sum(trial.state == "running" for trial in trials)
    if not alive:
        return 0.0

    scheduler = sweep.session.scheduler
    if "rungs" in scheduler and "validation_rungs" not in scheduler and scheduler["max_t"] < NO_END:
        return _under_halving(scheduler, alive, ended, slots)
    return _by_estimates(alive, ended, slots)


def _under_halving(scheduler: dict[str, Any], alive: list[Row], ended: list[Row], slots: int) -> float | None:
    alive_at = [score(scheduler["time_attr"], row) or 0.0 for row in alive]
    ended_at = [score(scheduler["time_attr"], row) or 0.0 for row in ended]
    trained = sum(alive_at) + sum(ended_at)
    if not trained:
        return None
    pace = sum(map(_spent, alive + ended)) / trained
    max_t = scheduler["max_t"]
    work = halving_work_left(alive_at, ended_at, scheduler["rungs"], max_t, scheduler["reduction_factor"])
    return seconds_left(pace * work, pace * (max_t - max(alive_at)), slots)


def _by_estimates(alive: list[Row], ended: list[Row], slots: int) -> float | None:
    # What finished trials took includes the scheduler's early stops; a trial's own estimate does not.
    lengths = [_spent(row) for row in ended]
    if not lengths:
        for row in alive:
            estimate = reported_estimate(row)
            if estimate:
                lengths.append(_spent(row) + estimate)
    if not lengths:
        return None

    usual_length = fmean(lengths)
    remaining = []
    for row in alive:
        estimate = reported_estimate(row)
        if estimate is None:
            estimate = max(0.0, usual_length - _spent(row))
        remaining.append(estimate)
    return seconds_left(sum(remaining), max(remaining), slots)


def _spent(row: Row) -> float:
    return score("time_total_s", row) or 0.0


def reported_estimate(row: Row) -> float | None:
    """Read a trial's own estimate of its time left, in seconds."""
    estimate = score("time/remaining_estimate", row)
    if estimate is None:
        return None
    return estimate * UNITS.get(row.get("time/remaining_unit", "seconds"), 1)
