"""The time left for a whole sweep, from what its trials have stored.

It assumes as many trials at once as are running. Under halving it counts only the trials that the rungs will let
through. Otherwise it uses each trial's own estimate, and for queued trials the mean length of finished ones.
"""

from statistics import fmean

from raytrack.engine.rows import Row
from raytrack.metrics.lookup import score
from raytrack.results.stored_sweep import StoredSweep
from raytrack.scheduling.ladder import NO_END
from raytrack.scheduling.work_left import halving_work_left, seconds_left
from raytrack.timing.estimator import UNITS

_ENDLESS = 10**6  # num_samples=-1


def time_left(sweep: StoredSweep) -> float | None:
    """Seconds, with as many trials at once as are running now; ``None`` while there is nothing to go on."""
    trials = [trial.state for trial in sweep.trials if trial.state.state != "replaced"]
    unstarted = sweep.unstarted
    if not sweep.tracked or unstarted > _ENDLESS:
        return None
    alive = [trial.last_row or {} for trial in trials if trial.state not in ("finished", "failed")] + [{}] * unstarted
    ended = [trial.last_row for trial in trials if trial.state == "finished" and trial.last_row]
    slots = sum(trial.state == "running" for trial in trials)
    if not alive:
        return 0.0

    scheduler = sweep.session.scheduler
    if "rungs" in scheduler and "validation_rungs" not in scheduler and scheduler["max_t"] < NO_END:
        alive_at, ended_at = ([score(scheduler["time_attr"], row) or 0.0 for row in rows] for rows in (alive, ended))
        if not (trained := sum(alive_at) + sum(ended_at)):
            return None
        pace = sum(map(_spent, alive + ended)) / trained
        max_t = scheduler["max_t"]
        work = halving_work_left(alive_at, ended_at, scheduler["rungs"], max_t, scheduler["reduction_factor"])
        return seconds_left(pace * work, pace * (max_t - max(alive_at)), slots)

    # What finished trials took includes the scheduler's early stops; a trial's own estimate does not.
    lengths = [_spent(row) for row in ended] or [_spent(row) + left for row in alive if (left := _own(row))]
    if not lengths:
        return None
    each = [max(0.0, fmean(lengths) - _spent(row)) if (own := _own(row)) is None else own for row in alive]
    return seconds_left(sum(each), max(each), slots)


def _spent(row: Row) -> float:
    return score("time_total_s", row) or 0.0


def _own(row: Row) -> float | None:
    estimate = score("time/remaining_estimate", row)
    return None if estimate is None else estimate * UNITS.get(row.get("time/remaining_unit", "seconds"), 1)
