"""The time left for a whole sweep, from what its trials have stored."""

from statistics import fmean

from raytrack.metrics.lookup import score
from raytrack.policy.forecast import halving_work_left, seconds_left
from raytrack.store.experiment import Experiment
from raytrack.store.trial_log import Row
from raytrack.timing.estimator import UNITS

_ENDLESS = 10**6  # num_samples=-1


def time_left(experiment: Experiment) -> float | None:
    """Seconds, with as many trials at once as are running now; ``None`` while there is nothing to go on."""
    logs = [trial.log for trial in experiment._trials]
    unstarted = max(0, experiment._session.get("trials", 0) - len(logs))
    if not experiment._session or unstarted > _ENDLESS:
        return None
    alive = [log.last_row or {} for log in logs if log.state not in ("finished", "failed")] + [{}] * unstarted
    ended = [log.last_row for log in logs if log.state == "finished" and log.last_row]
    slots = sum(log.state == "running" for log in logs)
    if not alive:
        return 0.0

    scheduler = experiment._session["scheduler"]
    if "rungs" in scheduler:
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
