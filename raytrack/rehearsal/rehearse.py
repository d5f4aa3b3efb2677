"""``raytrack.rehearse``: run one trial under ``Director``, and turn its record into problems and figures."""

import copy
import secrets
import shutil
import time
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path

from ray import tune
from ray.tune.schedulers import TrialScheduler
from rich.filesize import decimal

from raytrack import _ray
from raytrack._log import printable
from raytrack._ray.search import base_of
from raytrack._ray.tuners import TunerParts
from raytrack.engine.failures import last_failure
from raytrack.engine.rows import step_of
from raytrack.metrics.lookup import names, suggest
from raytrack.metrics.watch import Need
from raytrack.rehearsal import findings
from raytrack.rehearsal.director import COMPARED, SAVE_AFTER, Deadline, Director, Record
from raytrack.rehearsal.forecast import forecast, rounded
from raytrack.scheduling.judge import Judge
from raytrack.store.location import locate
from raytrack.tune.callback import TrackingCallback, tracking_callback_in
from raytrack.tune.metadata import CLOUDS
from raytrack.tune.schedulers.searcher import RungSearcher


@dataclass
class Rehearsal:
    """What ``rehearse`` found. Printed, it shows both.

    Attributes:
        problems: What would spoil the sweep, a sentence or two each. It is empty if all is well.
        figures: What was measured and what follows from it, as text by name.
    """

    problems: list[str] = field(default_factory=list)
    figures: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"{name + ':':<18}{text}" for name, text in self.figures.items()]
        lines += [f"Problem: {problem}" for problem in self.problems]
        if not self.problems:
            lines.append("The rehearsal found no problem.")
        return "\n".join(map(printable, lines))


def rehearse(tuner: tune.Tuner, *, timeout: float = 900) -> Rehearsal:
    """Try the sweep's first config for a few steps, on its real resources and storage, and print what that shows.

    The trial is asked to save, goes on, and is resumed twice. It works in a folder of its own, which is removed.

    Missing state shows as a reported number that both resumes get wrong alike, so report one that follows from the
    weights, such as the loss. With verl, or TRL and vLLM, a resume draws other rollouts, so only the step and the
    learning rate are compared.

    While a checkpoint or a metric is missing, the first attempt goes on for up to 100 steps or three minutes.
    A metric that is validated less often than that is listed as a problem. The forecast counts steps
    and halving's rungs, but no validation, restart or other stop.

    Args:
        tuner: It is left as it was, ready to fit. Of its callbacks, only ``TrackingCallback`` runs.
        timeout: The seconds to wait for resources and for each report, after which that is the problem.
    """
    if isinstance(timeout, bool) or not (isinstance(timeout, Real) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
    _ray.require("fit_or_resume")
    sweep = TunerParts(tuner)
    callback = tracking_callback_in(sweep.run_config.callbacks or ()) or TrackingCallback()
    keep_overall, evaluators, grace_seconds, notices = callback.options()
    notice_seconds = grace_seconds
    condition = ""  # On which a cloud gives that long.
    if isinstance(notices, str):
        notice_seconds = CLOUDS[notices].notice_seconds
        condition = CLOUDS[notices].condition
    scheduler = base_of(sweep.tune_config.scheduler)
    metrics = _needed_metrics(sweep, scheduler)
    plan = None
    if isinstance(scheduler, Judge):
        plan = scheduler.plan()
    director = Director(metrics, plan)
    record = director.record

    tracking = TrackingCallback(
        evaluators=evaluators, grace_seconds=grace_seconds, notices=notices, stall_seconds=callback.stall_seconds
    )
    run_config = _run_config(sweep.run_config, [tracking, Deadline(record, timeout)])
    tune_config = _tune_config(sweep.tune_config, director)
    rehearsal = Rehearsal()
    try:
        space = copy.copy(sweep.param_space)
        results = tune.Tuner(sweep.trainable, param_space=space, tune_config=tune_config, run_config=run_config).fit()
        rehearsal.problems += [f"The trial failed: {_cause(error)}" for error in results.errors]
    except Exception as error:  # Whatever ends this would end the sweep.
        rehearsal.problems.append(f"The sweep failed: {_cause(error)}")
    finally:
        not_removed = _remove(run_config, record)

    if record.stuck:
        rehearsal.problems = [_why_stuck(record, timeout)]
    if not rehearsal.problems:
        _check_metrics(rehearsal, record, metrics)
        _check_resumes(rehearsal, record)
    rehearsal.problems += [problem for problem in (record.unwatched, not_removed) if problem]
    _measure(rehearsal, record, notice_seconds)
    if condition and "A notice" in rehearsal.figures:
        rehearsal.figures["A notice"] += f". {condition}"
    rehearsal.figures |= forecast(record, sweep, keep_overall)
    print(rehearsal)
    return rehearsal


def _needed_metrics(sweep: TunerParts, scheduler: TrialScheduler | None) -> list[str]:
    """List the metrics that the sweep, its checkpoints and its scheduler go by."""
    named = [
        sweep.tune_config.metric,
        sweep.run_config.checkpoint_config.checkpoint_score_attribute,
        getattr(scheduler, "metric", None),
    ]
    if isinstance(scheduler, Judge):
        named.append(scheduler.objective.metric)
    metrics = [name for name in dict.fromkeys(named) if isinstance(name, str)]
    if isinstance(scheduler, Judge) and scheduler.metric_need is Need.OPTIONAL:
        metrics.remove(str(scheduler.objective.metric))
    return metrics


def _run_config(sweeps: tune.RunConfig, callbacks: list[tune.Callback]) -> tune.RunConfig:
    """Copy the sweep's for the rehearsal: the same storage, but a folder of its own, and no limits or retries."""
    config = copy.copy(sweeps)
    config.name = f"rehearsal-{secrets.token_hex(4)}"
    config.verbose = 0
    config.stop = None
    config.callbacks = callbacks
    config.failure_config = tune.FailureConfig()
    config.checkpoint_config = tune.CheckpointConfig()
    return config


def _tune_config(sweeps: tune.TuneConfig, director: Director) -> tune.TuneConfig:
    """Have a copy of the sweep's searcher choose the config. The plan's works only with the plan's scheduler."""
    if not sweeps.search_alg or isinstance(sweeps.search_alg, RungSearcher):
        return tune.TuneConfig(scheduler=director)
    searcher = copy.deepcopy(sweeps.search_alg)
    return tune.TuneConfig(metric=sweeps.metric, mode=sweeps.mode, search_alg=searcher, scheduler=director)


def _remove(run_config: tune.RunConfig, record: Record) -> str | None:
    """Remove the rehearsal's folders, here and in storage. Returns the problem, if there is one."""
    for folder in Path(record.scratch).parents:
        if folder.name == run_config.name:
            shutil.rmtree(folder, ignore_errors=True)
    try:
        locate(run_config.storage_path, run_config.storage_filesystem).delete_folder(run_config.name)
    except FileNotFoundError:
        pass
    except Exception as error:  # A user's own filesystem can raise anything.
        return f"The folder {run_config.name} could not be removed from storage: {_cause(error)}"
    return None


def _cause(error: BaseException) -> str:
    return last_failure(str(error) or repr(error), time.time()).error


def _why_stuck(record: Record, timeout: float) -> str:
    if not record.placed:
        return f"The trial did not get its resources and start in {timeout:g} s."
    return (
        f"The trial made no report for {timeout:g} s. It may be stuck in a step or a save, wait for resources to "
        "resume on, or have ranks that cannot reach each other."
    )


def _check_metrics(rehearsal: Rehearsal, record: Record, metrics: list[str]) -> None:
    rows = record.first_rows
    for metric in metrics:
        if not record.has_metric(metric):
            known = {name for row in (*rows, *record.scores) for name in names(row)}
            rehearsal.problems.append(
                f"{metric!r} is in none of the first {len(rows)} reports. {suggest(metric, known)}"
            )


def _check_resumes(rehearsal: Rehearsal, record: Record) -> None:
    """Check that the loop saved, and that it went on after each resume as it did without one."""
    rows = record.first_rows
    saved = record.checkpoint
    resumes = [take.rows for take in record.takes[1:]]
    if not record.saves and record.only_logs:
        rehearsal.figures["Resume"] = (
            "none, as the program only calls wandb.log. An interrupted trial starts again, and raytrack keeps no "
            "checkpoint. If it trains with TRL, verl, transformers or Lightning, give --trainer."
        )
    elif not record.saves:
        rehearsal.problems.append(
            f"The loop never saves: none of its {len(rows)} reports had a checkpoint, though it was asked for one. "
            "Save when session.should_save() is true."
        )
    elif saved is None and max(record.saves) >= SAVE_AFTER:
        rehearsal.problems.append("Its checkpoints could not be stored. The log above has storage's error.")
    elif saved is None or len(resumes) < 2 or not all(resumes):
        rehearsal.figures["Resume"] = "not checked, as the loop ended too soon after its checkpoint"
    else:
        went_on = [row for row in rows if step_of(row) > step_of(saved.metrics)][:COMPARED]
        finding = findings.compare(rows, went_on, resumes, record.takes[1].looked)
        rehearsal.figures["Resume"] = finding.figure
        if finding.problem:
            rehearsal.problems.append(finding.problem)


def _measure(rehearsal: Rehearsal, record: Record, notice_seconds: float) -> None:
    """Add the figures for a step, a checkpoint, a notice and a restart, as far as the rehearsal got."""
    figures = rehearsal.figures
    step_seconds = record.step_seconds
    if step_seconds is None:
        return
    figures["A step"] = f"{rounded(step_seconds)} s"
    if record.checkpoint is None:
        return
    storing = max(0, record.save_seconds - step_seconds)
    figures["A checkpoint"] = f"{decimal(record.size)}, stored in {rounded(storing)} s"

    # A notice may come just after the loop has asked for one, and is then obeyed a step later.
    steps_late = next(step for step in record.saves if step >= SAVE_AFTER) - SAVE_AFTER
    needed = record.save_seconds + step_seconds * max(1, steps_late)
    fits = "does NOT fit"
    if needed <= notice_seconds:
        fits = "fits"
    figures["A notice"] = f"a step and a save take {rounded(needed)} s, which {fits} in {notice_seconds:g} s"

    restarts = [take.times[0] - take.began - step_seconds for take in record.takes[1:] if take.times]
    if restarts:
        figures["A restart"] = f"{rounded(min(restarts))} s"
