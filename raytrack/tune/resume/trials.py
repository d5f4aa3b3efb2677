"""Bring a trial from Ray's stale snapshot up to its journal. ``Tracker._resume`` calls these steps in turn."""

from collections.abc import Container
from typing import Any, Protocol, runtime_checkable

from ray.tune.experiment import Trial
from ray.tune.logger import JsonLoggerCallback

from raytrack._log import logger
from raytrack._ray import trials
from raytrack.engine.rows import Row, step_of
from raytrack.engine.trial import Checkpoint, TrialState
from raytrack.policy.retention import Retention
from raytrack.store import plain_ray
from raytrack.store.folder import Folder
from raytrack.tune.run import TuneRun


@runtime_checkable
class Holder(Protocol):
    """A callback that reads checkpoints in the background."""

    def held_checkpoints(self, trial: Folder, names: list[str]) -> dict[str, str]:
        """Those that a resume must not evict, each with the reason. It is asked before the callback's ``setup``."""

    def release_checkpoints(self) -> None:
        """The sweep is about to close."""


def holders_among(callbacks: list[Any]) -> list[Holder]:
    return [callback for callback in callbacks if isinstance(callback, Holder)]


def catch_up(run: TuneRun, trial: Trial, state: TrialState, rows: list[Row]) -> None:
    """Show the journal's reports to the trial's statistics, to the watch on names and to the searcher's wrapper."""
    trials.catch_up(trial, rows)
    for row in rows or [checkpoint.metrics for checkpoint in state.checkpoints.values()]:
        run.observe(trial.trial_id, row, stored=True)
        run.search.remember(trial.trial_id, {}, row)


def go_on(run: TuneRun, trial: Trial, state: TrialState, stock: Any, ran_without_us: bool) -> None:
    """Set the config and the checkpoint that a trial goes on with, once it is settled whether it has ended.

    ``stock`` is the manager from the snapshot.
    """
    if trial.status == Trial.TERMINATED or trial.run_metadata.last_result.get("done"):
        trial.run_metadata.last_result["done"] = trial.status == Trial.TERMINATED
    if trial.status == Trial.TERMINATED:
        return
    if not ran_without_us and state.config:
        trial.set_config(_as_journalled(trial.config, state.config))
    _clone_again(run, trial, state, stock, ran_without_us)
    if not trial.is_finished():
        _say_where(trial, state, stock)


def writes_result_json(run: TuneRun) -> bool:
    return any(isinstance(callback, JsonLoggerCallback) for callback in run.controller.callbacks)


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
    """Warn of the checkpoints that this resume deletes, or may come to."""
    limit = f"num_to_keep={retention.limit}"
    if retention.overall:
        limit = f"keep_overall={retention.limit}"
    metric = retention.objective.metric
    if evicted:
        size = sum(sum((checkpoint.files or {}).values()) for checkpoint in evicted)
        logger.warning(
            f"With {limit}, this resume deletes {len(evicted)} of the {len(kept)} checkpoints ({size / 1e6:,.1f} MB)."
        )
    elif kept and retention.limit and metric in unreported:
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
    if _is_simple(current) and _is_simple(journalled):
        return journalled
    return current


def _is_simple(value: Any) -> bool:
    return isinstance(value, int | float | str | None) and not str(value).startswith("<repr ")


def _clone_again(run: TuneRun, trial: Trial, state: TrialState, stock: Any, ran_without_us: bool) -> None:
    """Point a trial that PBT cloned, and that has not saved since, at the other trial's checkpoint."""
    source = state.source
    if ran_without_us and stock is not None:  # Then only Ray's snapshot can know of the clone.
        latest = stock.latest_checkpoint_result
        if latest:
            other, name = latest.checkpoint.path.split("/")[-2:]
            if other != trials.folder_of(trial).name:
                source = {"trial": other, "name": name, "metrics": latest.metrics}
    if source is None:
        return
    folder = run.folder / source["trial"]
    if folder.has(source["name"]):
        trials.manager_of(trial).resume_from((folder / source["name"]).path, source["metrics"])


def _say_where(trial: Trial, state: TrialState, stock: Any) -> None:
    latest = trials.manager_of(trial).latest_checkpoint_result
    named = stock.latest_checkpoint_result
    if latest is None:
        if named is not None or state.checkpoints:
            logger.warning(f"Trial {trial.trial_id} has no whole checkpoint left, and starts again.")
        return
    name = latest.checkpoint.path.rpartition("/")[2]
    newest = state.latest
    message = f"Trial {trial.trial_id} resumes from step {step_of(latest.metrics)} ({name})"
    if named is not None and named.checkpoint.path != latest.checkpoint.path:
        message += f", where Ray's snapshot names step {step_of(named.metrics)}"
    if newest is not None and newest.protected == plain_ray.UNKNOWN:
        message += "; Ray did not record this checkpoint, so its step is inferred and it is never deleted"
    logger.info(f"{message}.")
