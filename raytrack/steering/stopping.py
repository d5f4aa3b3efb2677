"""Ask a sweep's driver to stop a trial, and see whether it has. This is ``raytrack stop``."""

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
    """Store the request, and say what became of it. A ``TimeoutError`` if a driver runs and does not take it."""
    require_tracked(sweep)
    trial_id, folder = locate_trial(sweep, wanted)
    state = StoredTrial(folder).state
    if state.state in ("finished", "replaced"):
        return f"Trial {trial_id} has already finished."
    Requests(sweep.folder).stop(trial_id)
    if sweep.finished or sweep.driver_is_gone:
        return f"No driver is running. The next resume stops trial {trial_id}."
    deadline = clock.monotonic() + ANSWER_SECONDS
    while not any(decision.cause == "user" for decision in state.decisions):
        if state.state in ("finished", "failed"):
            return f"Trial {trial_id} has {state.state}, and no resume will run it again."
        if clock.monotonic() >= deadline:
            raise not_taken()
        clock.sleep(0.5)
        state = StoredTrial(folder).state
    return f"The driver has taken the request. Trial {trial_id} ends within a minute."


def locate_trial(sweep: StoredSweep, wanted: str) -> tuple[str, Folder]:
    """Find a trial's id and folder, even if it has yet to start and is only in Ray's snapshot or in a request."""
    try:
        trial = find_trial(sweep, wanted)
    except ValueError:
        folder_names = _folder_names(sweep)
        matches = [trial_id for trial_id in folder_names if trial_id.endswith(wanted)]
        if len(matches) != 1:
            raise
        return matches[0], sweep.folder / folder_names[matches[0]]
    return trial.state.trial_id, trial.folder


def _folder_names(sweep: StoredSweep) -> dict[str, str]:
    """Map each trial's id to its folder. A journal counts before Ray's snapshot, and that before a request."""
    listed, _ = listed_trials(sweep.folder)
    names = {request.trial_id: request.trial_id for request in sweep.untaken}
    names |= {trial.trial_id: name for name, trial in listed.items()}
    names |= {trial.state.trial_id: trial.folder.name for trial in sweep.trials}
    return names
