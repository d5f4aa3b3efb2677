"""Bring a trial from Ray's stale snapshot up to its journal."""

from collections.abc import Container
from typing import Any

from ray.tune.experiment import Trial

from raytrack._log import logger
from raytrack._ray import trials
from raytrack._ray.run import TuneRun
from raytrack.engine.rows import Row, step_of
from raytrack.engine.trial import Checkpoint, TrialState
from raytrack.policy.retention import Retention
from raytrack.store import plain_ray


def catch_up(
    run: TuneRun, trial: Trial, state: TrialState, rows: list[Row], stock: Any, ran_without_us: bool, extended: bool
) -> str:
    """``stock`` is the manager from the snapshot. Returns the state that the journal should now have.

    An ``extended`` trial ended at a limit that has since been raised.
    """
    trials.catch_up(trial, rows)
    for row in rows or [checkpoint.metrics for checkpoint in state.checkpoints.values()]:
        run.names.observe(row)
        run.search.remember(trial.trial_id, {}, row)

    # A last report whose save was cut short no longer counts as the last.
    ended = state.state == "finished" or (state.done and state.state == "running")
    if extended and trial.status != Trial.ERROR:
        ended, trial.run_metadata.last_result["done"] = False, False
        run.requeue_terminated(trial)
    if ended and not trial.is_finished() and not run.reruns_finished:
        run.finish_restored(trial)
    halted = trial.status == Trial.TERMINATED and state.state == "halted" and not ran_without_us
    if trial.status == Trial.TERMINATED and not (halted and run.requeue_halted(trial)):
        trial.run_metadata.last_result["done"] = True
        return "finished" if ended or ran_without_us else state.state
    if not ran_without_us and state.config:
        trial.set_config(_as_journalled(trial.config, state.config))
    _clone_again(run, trial, state, stock if ran_without_us else None)
    if trial.is_finished():
        return state.state
    _say_where(trial, state, stock)
    return "queued" if extended or state.state in ("finished", "halted", "failed", "replaced") else state.state


def fill_results(trial: Trial, state: TrialState, rows: list[Row]) -> None:
    """Give ``result.json`` the rows that Ray had not stored."""
    folder = trials.folder_of(trial)
    if state.damage:  # Ray's file may have the rows that the journal has lost.
        by_step = {step_of(row): row for row in (*plain_ray.read_results(folder), *rows)}
        rows = [by_step[step] for step in sorted(by_step)]
    elif trial.status == Trial.TERMINATED and len(plain_ray.read_results(folder)) == len(rows):
        return
    trials.rewrite_results(trial, rows)


def say_what_goes(
    retention: Retention, kept: list[Checkpoint], evicted: list[Checkpoint], unreported: Container[object]
) -> None:
    limit = f"{'keep_overall' if retention.overall else 'num_to_keep'}={retention.limit}"
    if evicted:
        size = sum(sum((one.files or {}).values()) for one in evicted)
        logger.warning(
            f"With {limit}, this resume deletes {len(evicted)} of the {len(kept)} checkpoints ({size / 1e6:,.1f} MB)."
        )
    elif kept and retention.limit and (metric := retention.objective.metric) in unreported:
        logger.warning(
            f"None of the {len(kept)} checkpoints so far has a {metric!r}. Once that is reported they rank last, and "
            f"with {limit} all of them can be deleted."
        )


def _as_journalled(current: Any, journalled: Any) -> Any:
    """The config that goes with the checkpoint, which PBT may have changed. Objects stay the snapshot's."""
    if isinstance(current, dict) and isinstance(journalled, dict):
        return {key: _as_journalled(value, journalled.get(key, value)) for key, value in current.items()}
    if isinstance(current, list) and isinstance(journalled, list) and all(map(_is_simple, current + journalled)):
        return journalled
    return journalled if _is_simple(current) and _is_simple(journalled) else current


def _is_simple(value: Any) -> bool:
    return isinstance(value, int | float | str | None) and not str(value).startswith("<repr ")


def _clone_again(run: TuneRun, trial: Trial, state: TrialState, stock: Any) -> None:
    """A trial that PBT cloned, and that has not saved since, resumes from the other trial's checkpoint."""
    source = state.source
    if stock is not None and (latest := stock.latest_checkpoint_result):
        other, name = latest.checkpoint.path.split("/")[-2:]
        if other != trials.folder_of(trial).name:
            source = {"trial": other, "name": name, "metrics": latest.metrics}
    if source is not None and (run.folder / source["trial"]).has(source["name"]):
        trials.manager_of(trial).resume_from((run.folder / source["trial"] / source["name"]).path, source["metrics"])


def _say_where(trial: Trial, state: TrialState, stock: Any) -> None:
    latest, named = trials.manager_of(trial).latest_checkpoint_result, stock.latest_checkpoint_result
    if latest is None:
        if named is not None or state.checkpoints:
            logger.warning(f"Trial {trial.trial_id} has no whole checkpoint left, and starts again.")
        return
    name, own = latest.checkpoint.path.rpartition("/")[2], state.latest
    message = f"Trial {trial.trial_id} resumes from step {step_of(latest.metrics)} ({name})"
    if named is not None and named.checkpoint.path != latest.checkpoint.path:
        message += f", where Ray's snapshot names step {step_of(named.metrics)}"
    if own is not None and own.protected == plain_ray.UNKNOWN:
        message += "; Ray did not record this checkpoint, so its step is inferred and it is never deleted"
    logger.info(f"{message}.")
