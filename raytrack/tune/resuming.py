"""Bring a trial from Ray's stale snapshot up to its journal."""

from typing import Any

from ray.tune.experiment import Trial

from raytrack._log import logger
from raytrack._ray import trials
from raytrack._ray.link import Link
from raytrack.store import plain_ray
from raytrack.store.ledger import Ledger
from raytrack.store.trial_log import Row, TrialLog, step_of


def resume(link: Link, trial: Trial, ledger: Ledger, stock: Any, ran_without_us: bool) -> TrialLog:
    """``stock`` is the manager from the snapshot. Returns the trial's whole log."""
    in_snapshot = {path.rpartition("/")[2]: metrics for path, metrics in trials.kept_checkpoints(trial, stock)}
    log = ledger.reconcile(in_snapshot, ran_without_us)
    trials.set_checkpoint_index(trial, ledger.log.last_index)
    trials.catch_up(trial, log.rows)
    for row in log.rows or [saved.metrics for saved in log.saved.values()]:
        link.names.observe(row)
        link.search.remember(trial.trial_id, {}, row)
    if link.writes_result_json and log.rows and not ledger.pending:
        _fill_results(trial, ledger, log.rows)

    # A last report is stored with its checkpoint, unless the save failed, which changes the state.
    ended = log.state == "finished" or (log.done and log.state == "running")
    if ended and not trial.is_finished() and not link.reruns_finished:
        link.finish_restored(trial)
    if trial.status == Trial.TERMINATED and (ended or ran_without_us):
        ledger.set_state("finished")
    if trial.status == Trial.TERMINATED:
        trial.run_metadata.last_result["done"] = True
        return log
    if not ran_without_us and log.config:
        trial.set_config(_as_journalled(trial.config, log.config))
    _borrow_again(link, trial, ledger, stock if ran_without_us else None)
    if not trial.is_finished():
        _say_where(trial, ledger, stock)
    return log


def _fill_results(trial: Trial, ledger: Ledger, rows: list[Row]) -> None:
    if ledger.damaged:  # Ray's file may have the rows that the journal has lost.
        by_step = {step_of(row): row for row in (*plain_ray.read_results(ledger.folder), *rows)}
        rows = [by_step[step] for step in sorted(by_step)]
    elif trial.status == Trial.TERMINATED and len(plain_ray.read_results(ledger.folder)) == len(rows):
        return
    ledger.attempt("fill the gaps in result.json", lambda: trials.rewrite_results(trial, rows))


def _as_journalled(current: Any, journalled: Any) -> Any:
    """The config that goes with the checkpoint, which PBT may have changed. Objects stay the snapshot's."""
    if isinstance(current, dict) and isinstance(journalled, dict):
        return {key: _as_journalled(value, journalled.get(key, value)) for key, value in current.items()}
    if isinstance(current, list) and isinstance(journalled, list) and all(map(_is_simple, current + journalled)):
        return journalled
    return journalled if _is_simple(current) and _is_simple(journalled) else current


def _is_simple(value: Any) -> bool:
    return isinstance(value, int | float | str | None) and not str(value).startswith("<repr ")


def _borrow_again(link: Link, trial: Trial, ledger: Ledger, stock: Any) -> None:
    """A trial that PBT cloned, and that has not saved since, resumes from the other trial's checkpoint."""
    source = ledger.log.source
    if stock is not None and (latest := stock.latest_checkpoint_result):
        lender, name = latest.checkpoint.path.split("/")[-2:]
        if lender != ledger.folder.name:
            source = {"trial": lender, "name": name, "metrics": latest.metrics}
    if source is not None and (link.folder / source["trial"]).has(source["name"]):
        trials.manager_of(trial).borrow((link.folder / source["trial"] / source["name"]).path, source["metrics"])


def _say_where(trial: Trial, ledger: Ledger, stock: Any) -> None:
    latest, named = trials.manager_of(trial).latest_checkpoint_result, stock.latest_checkpoint_result
    if latest is None:
        if named is not None:
            logger.warning(f"Trial {trial.trial_id} has no whole checkpoint left, and starts again.")
        return
    name, own = latest.checkpoint.path.rpartition("/")[2], ledger.log.latest
    message = f"Trial {trial.trial_id} resumes from step {step_of(latest.metrics)} ({name})"
    if named is not None and named.checkpoint.path != latest.checkpoint.path:
        message += f", where Ray's snapshot names step {step_of(named.metrics)}"
    if own is not None and own.protected == plain_ray.UNKNOWN:
        message += "; Ray did not record this checkpoint, so its step is inferred and it is never deleted"
    logger.info(f"{message}.")
