"""Send W&B what it lacks of trials that are not running: for ``raytrack sync``, and for a sweep that is resumed."""

import math
import os
from collections.abc import Callable
from typing import Any

from raytrack.engine.trial import TrialState
from raytrack.integrations.wandb import client
from raytrack.integrations.wandb.open_run import Subject
from raytrack.integrations.wandb.program_run import ProgramRun
from raytrack.integrations.wandb.records import RunRecord, SweepSettings, stored_settings
from raytrack.integrations.wandb.rows import Shown, best_of, results_in, summary
from raytrack.integrations.wandb.runs import Runs
from raytrack.integrations.wandb.uploads import Release, name_of, nothing_to_release
from raytrack.policy.objective import Objective
from raytrack.results.checkpoint import tracked
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.store.folder import Folder
from raytrack.store.lease import Lease

_AT_ONCE = 8


def sync(sweep: StoredSweep, project: str | None, entity: str | None, timeout: float) -> int:
    """Send a stored sweep, and return how many runs were behind. Raises ``OSError`` if W&B did not take everything."""
    settings = stored_settings(sweep.folder) or SweepSettings({}, Shown.of(), uploads=False)
    runs = Runs(_init_options(sweep.folder, settings.init, project, entity), {}, {})
    behind = 0
    patience = timeout
    with Lease(sweep.folder, "raytrack sync"):
        sweep = StoredSweep(sweep.folder)  # Read again, now that nothing else writes to it.
        for trial in sweep.trials:
            if not runs.wait(lambda: runs.unfinished >= _AT_ONCE, lambda: timeout, lambda: math.inf):
                runs.failed = True
                patience = 0
                break
            if send(runs, trial, settings.shown, sweep.objectives.choose(), settings.uploads):
                behind += 1
        runs.join(lambda: patience, lambda: math.inf)
    if runs.failed:
        raise OSError("W&B has not taken everything. Run the command again when it answers; nothing is sent twice.")
    return behind


def _init_options(sweep: Folder, stored: dict[str, Any], project: str | None, entity: str | None) -> dict[str, Any]:
    options: dict[str, Any] = {"group": sweep.name, **stored, "mode": "online"}
    options["settings"] = {**client.SETTINGS, **stored.get("settings", {})}
    options["project"] = project or stored.get("project") or os.environ.get("WANDB_PROJECT")
    if not options["project"]:
        raise ValueError(f"{sweep.path} names no W&B project; give --project")
    if entity:
        options["entity"] = entity
    return options


def send(
    runs: Runs,
    trial: StoredTrial,
    shown: Shown,
    objective: Objective,
    uploads: bool,
    hold: Callable[[str], Release] = lambda name: nothing_to_release,
    may_have_a_run: bool = False,
) -> bool:
    """Queue what the trial's run lacks. Returns False if W&B is known to have it all.

    ``hold`` keeps a checkpoint from deletion until what it returns is called.
    """
    program_run = ProgramRun.of(trial.folder)
    if program_run and program_run.online and program_run.project == runs.options["project"]:
        return False
    state = trial.state
    results = list(results_in(trial.all_events()))
    usable = [checkpoint for checkpoint in state.checkpoints.values() if checkpoint.usable]
    kept = [tracked(trial.folder, state.trial_id, checkpoint) for checkpoint in usable]
    to_upload = {}
    if uploads:
        to_upload = {name_of(checkpoint): checkpoint for checkpoint in kept}
    if RunRecord.of(trial.folder, runs.options).has_all(len(results), to_upload):
        return False

    rows = [shown.columns(result) for result in results]
    subject = Subject(state.trial_id, state.name or trial.folder.name, trial.folder, rows.copy, may_have_a_run)
    runs.open(subject, len(results))
    runs.log(state.trial_id, None, {}, shown.config_of(state.config, state.last_row or {}))
    for name, checkpoint in to_upload.items():
        runs.upload(state.trial_id, checkpoint, hold(name))
    paths_and_metrics = [(checkpoint.path, checkpoint.metrics) for checkpoint in kept]
    run_summary = summary(objective, best_of(objective, trial.rows), paths_and_metrics, _stop_reason(state))
    runs.close(state.trial_id, len(results), run_summary, failed=state.state == "failed")
    return True


def _stop_reason(state: TrialState) -> str:
    if state.stop:
        return state.stop.reason
    if state.state == "running":
        return "interrupted"
    return state.state
