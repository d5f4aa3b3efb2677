"""Ask a sweep's driver to stop a trial, and see whether it has."""

import time

from raytrack.engine.ports import Clock
from raytrack.results.listed import listed_trials
from raytrack.results.pairs import find_trial
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.store.folder import Folder
from raytrack.store.requests import Requests

ANSWER_SECONDS = 30.0


def require_tracked(sweep: StoredSweep) -> None:
    if not sweep.tracked:
        raise ValueError(f"{sweep.folder.path} does not run with TrackingCallback, so nothing would take the request")


def not_taken() -> TimeoutError:
    return TimeoutError(
        f"the driver has not taken the request in {ANSWER_SECONDS:g} s. It stays in storage, for this driver or the "
        "next resume."
    )


def stop(sweep: StoredSweep, wanted: str, clock: Clock = time) -> str:
    """Returns what became of the request. A ``TimeoutError`` if a driver runs and has not taken it."""
    require_tracked(sweep)
    trial_id, folder = _find(sweep, wanted)
    state = StoredTrial(folder).state
    if state.state in ("finished", "replaced"):
        return f"Trial {trial_id} has already finished."
    Requests(sweep.folder).stop(trial_id)
    if sweep.finished or sweep.driver_is_gone:
        return f"No driver is running. The next resume stops trial {trial_id}."
    deadline = clock.monotonic() + ANSWER_SECONDS
    while not any(one.cause == "user" for one in state.decisions):
        if state.state in ("finished", "failed"):
            return f"Trial {trial_id} has {state.state}, and no resume will run it again."
        if clock.monotonic() >= deadline:
            raise not_taken()
        clock.sleep(0.5)
        state = StoredTrial(folder).state
    return f"The driver has taken the request. Trial {trial_id} stops once its saves have arrived."


def _find(sweep: StoredSweep, wanted: str) -> tuple[str, Folder]:
    """A trial that has yet to start has no journal, and is only in Ray's snapshot or in a request."""
    try:
        trial = find_trial(sweep, wanted)
    except ValueError:
        listed = listed_trials(sweep.folder)[0]
        known = {trial.state.trial_id: trial.folder.name for trial in sweep.trials}
        asked = {one.trial_id: one.trial_id for one in sweep.untaken}
        keys = asked | {one.trial_id: key for key, one in listed.items()} | known
        if len(found := [one for one in keys if one.endswith(wanted)]) != 1:
            raise
        return found[0], sweep.folder / keys[found[0]]
    return trial.state.trial_id, trial.folder
