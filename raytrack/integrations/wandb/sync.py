"""Send W&B what it lacks of trials that are not running."""

import math
import os
from collections.abc import Callable
from typing import Any

from raytrack.integrations.wandb import client
from raytrack.integrations.wandb.program_run import ProgramRun
from raytrack.integrations.wandb.receipts import Receipt, stored_settings
from raytrack.integrations.wandb.rows import Shown, best_of, results_in, summary
from raytrack.integrations.wandb.runs import Runs, Subject
from raytrack.policy.objective import Objective
from raytrack.results.checkpoint import tracked
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.store.lease import Lease

_AT_ONCE = 8


def sync(sweep: StoredSweep, project: str | None, entity: str | None, timeout: float) -> int:
    """Returns how many runs were behind. An ``OSError`` if W&B did not take everything."""
    init, shown, uploads = stored_settings(sweep.folder) or ({}, Shown.of(), False)
    given = {name: value for name, value in (("project", project), ("entity", entity)) if value}
    options: dict[str, Any] = {"group": sweep.folder.name, **init, **given, "mode": "online"}
    options["settings"] = {**client.SETTINGS, **init.get("settings", {})}
    options["project"] = options.get("project") or os.environ.get("WANDB_PROJECT")
    if not options["project"]:
        raise ValueError(f"{sweep.folder.path} names no W&B project; give --project")
    runs = Runs(options, {}, {})
    with Lease(sweep.folder, "raytrack sync"):
        sweep, behind, patience = StoredSweep(sweep.folder), 0, timeout
        for trial in sweep.trials:
            if not runs.wait(lambda: runs.unfinished >= _AT_ONCE, lambda: timeout, lambda: math.inf):
                runs.failed, patience = True, 0
                break
            behind += send(runs, trial, shown, sweep.objectives.choose(), uploads)
        runs.join(lambda: patience, lambda: math.inf)
    if runs.failed:
        raise OSError("W&B has not taken everything. Run the command again when it answers; nothing is sent twice.")
    return behind


def send(
    runs: Runs,
    trial: StoredTrial,
    shown: Shown,
    objective: Objective,
    uploads: bool,
    hold: Callable[[str], Callable[[], object]] = lambda name: bool,
    may_have_a_run: bool = False,
) -> bool:
    """False if its receipt shows that W&B has it all. ``hold`` keeps a checkpoint until what it returns is called."""
    program_run = ProgramRun.of(trial.folder)
    if program_run and program_run.online and program_run.project == runs.options["project"]:
        return False
    state, results = trial.state, list(results_in(trial.all_events()))
    kept = [tracked(trial.folder, state.trial_id, one) for one in state.checkpoints.values() if one.usable]
    names = [one.path.rpartition("/")[2] for one in kept] if uploads else []
    receipt = Receipt.of(trial.folder, runs.options)
    if receipt.finished and receipt.rows >= len(results) and {*names} <= {*receipt.uploaded}:
        return False
    rows = [shown.columns(result) for result in results].copy
    subject = Subject(state.trial_id, state.name or trial.folder.name, trial.folder, rows, may_have_a_run)
    runs.open(subject, len(results))
    runs.log(state.trial_id, None, {}, shown.config_of(state.config, state.last_row or {}))
    for name, checkpoint in zip(names, kept, strict=False):
        runs.upload(state.trial_id, checkpoint, hold(name))
    reason = state.stop.reason if state.stop else state.state if state.state != "running" else "interrupted"
    found = summary(objective, best_of(objective, trial.rows), [(one.path, one.metrics) for one in kept], reason)
    runs.close(state.trial_id, len(results), found, failed=state.state == "failed")
    return True
