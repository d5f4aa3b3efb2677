"""``raytrack.rehearse``."""

import copy
import secrets
import shutil
import time
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path

from ray import tune
from rich.filesize import decimal

from raytrack import _ray
from raytrack._log import printable
from raytrack._ray.controller import tuner_parts, tuner_sweep
from raytrack._ray.search import base_of
from raytrack.engine.failures import last_failure
from raytrack.engine.rows import step_of
from raytrack.metrics.lookup import MISSING, find, names, suggest
from raytrack.metrics.watch import Need
from raytrack.rehearsal import findings
from raytrack.rehearsal.director import COMPARED, SAVE_AFTER, Deadline, Director, Record
from raytrack.rehearsal.forecast import forecast, rounded
from raytrack.scheduling.judge import Judge
from raytrack.store.location import locate
from raytrack.tune.callback import TrackingCallback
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
        lines += [f"Problem: {problem}" for problem in self.problems] or ["The rehearsal found no problem."]
        return "\n".join(map(printable, lines))


def rehearse(tuner: tune.Tuner, *, timeout: float = 900) -> Rehearsal:
    """Try the sweep's first config for a few steps, on its real resources and storage, and print what that shows.

    The trial is asked to save, goes on, and is resumed twice. It works in a folder of its own, which is removed.

    Missing state shows as a reported number that both resumes get wrong alike, so report one that follows from the
    weights, such as the loss. While a checkpoint or a metric is missing, the first attempt goes on for up to 100 steps
    or three minutes. A metric that is validated less often than that is listed as a problem. The forecast counts steps
    and halving's rungs, but no validation, restart or other stop.

    Args:
        tuner: It is left as it was, ready to fit. Of its callbacks, only ``TrackingCallback`` runs.
        timeout: The seconds to wait for resources and for each report, after which that is the problem.
    """
    if isinstance(timeout, bool) or not (isinstance(timeout, Real) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
    _ray.require("fit_or_resume")
    run_config, (trainable, space, config) = tuner_parts(tuner)[0], tuner_sweep(tuner)
    scheduler = base_of(config.scheduler)
    judge = scheduler if isinstance(scheduler, Judge) else None
    callback = next(
        (one for one in run_config.callbacks or () if isinstance(one, TrackingCallback)), TrackingCallback()
    )
    keep_overall, evaluators, grace_seconds, notices = callback.options()
    notice = CLOUDS[notices][2] if isinstance(notices, str) else grace_seconds
    named = [config.metric, run_config.checkpoint_config.checkpoint_score_attribute, getattr(scheduler, "metric", None)]
    metrics = [name for name in dict.fromkeys([*named, judge and judge.objective.metric]) if isinstance(name, str)]
    if judge and judge.metric_need is Need.OPTIONAL:
        metrics.remove(str(judge.objective.metric))
    director = Director(metrics, judge and judge.plan())

    own = copy.copy(run_config)
    own.name, own.verbose, own.stop = f"rehearsal-{secrets.token_hex(4)}", 0, None
    own.callbacks = [
        TrackingCallback(evaluators=evaluators, grace_seconds=grace_seconds, notices=notices),
        Deadline(director.record, timeout),
    ]
    own.failure_config = tune.FailureConfig()
    own.checkpoint_config = tune.CheckpointConfig()
    search = None if isinstance(config.search_alg, RungSearcher) else copy.deepcopy(config.search_alg)
    objective = {"metric": config.metric, "mode": config.mode} if search else {}
    tune_config = tune.TuneConfig(**objective, search_alg=search, scheduler=director)
    found = Rehearsal()
    try:
        results = tune.Tuner(trainable, param_space=copy.copy(space), tune_config=tune_config, run_config=own).fit()
        found.problems += [f"The trial failed: {_cause(error)}" for error in results.errors]
    except Exception as error:  # Whatever ends this would end the sweep.
        found.problems.append(f"The sweep failed: {_cause(error)}")
    finally:
        left = _remove(own, director.record)

    _judge(found, director.record, metrics, timeout)
    found.problems += [problem for problem in (director.record.unwatched, left) if problem]
    _measure(found, director.record, notice)
    found.figures |= forecast(director.record, run_config, config, space, keep_overall)
    print(found)
    return found


def _remove(own: tune.RunConfig, record: Record) -> str | None:
    """Returns the problem, if there is one."""
    for folder in Path(record.scratch).parents:
        if folder.name == own.name:
            shutil.rmtree(folder, ignore_errors=True)
    try:
        locate(own.storage_path, own.storage_filesystem).delete_folder(own.name)
    except FileNotFoundError:
        pass
    except Exception as error:  # A user's own filesystem can raise anything.
        return f"The folder {own.name} could not be removed from storage: {_cause(error)}"
    return None


def _cause(error: BaseException) -> str:
    return last_failure(str(error) or repr(error), time.time()).error


def _judge(found: Rehearsal, record: Record, metrics: list[str], timeout: float) -> None:
    rows, saved = record.takes[0].rows if record.takes else [], record.checkpoint
    if record.stuck and not record.placed:
        found.problems = [f"The trial did not get its resources and start in {timeout:g} s."]
    elif record.stuck:
        found.problems = [
            f"The trial made no report for {timeout:g} s. It may be stuck in a step or a save, wait for resources to "
            "resume on, or have ranks that cannot reach each other."
        ]
    if found.problems:
        return
    for name in metrics:
        if all(find(name, row) is MISSING for row in (*rows, *record.scores)):
            known = {one for row in (*rows, *record.scores) for one in names(row)}
            found.problems.append(f"{name!r} is in none of the first {len(rows)} reports. {suggest(name, known)}")
    if not record.saves:
        found.problems.append(
            f"The loop never saves: none of its {len(rows)} reports had a checkpoint, though it was asked for one. "
            "Save when session.should_save() is true."
        )
    elif saved is None and max(record.saves) >= SAVE_AFTER:
        found.problems.append("Its checkpoints could not be stored. The log above has storage's error.")
    elif saved is None or len(resumes := [take.rows for take in record.takes[1:]]) < 2 or not all(resumes):
        found.figures["Resume"] = "not checked, as the loop ended too soon after its checkpoint"
    else:
        went_on = [row for row in rows if step_of(row) > step_of(saved.metrics)][:COMPARED]
        problem, found.figures["Resume"] = findings.compare(rows, went_on, resumes, record.takes[1].looked)
        found.problems += [problem] if problem else []
        found.figures["Resume"] = found.figures["Resume"] or "wrong"


def _measure(found: Rehearsal, record: Record, notice: float) -> None:
    if (step := record.step_seconds) is None:
        return
    found.figures["A step"] = f"{rounded(step)} s"
    if record.checkpoint is None:
        return
    # A notice may come just after the loop has asked for one, and is then obeyed a step later.
    late = next(at for at in record.saves if at >= SAVE_AFTER) - SAVE_AFTER
    needed = record.save_seconds + step * max(1, late)
    found.figures["A checkpoint"] = f"{decimal(record.size)}, stored in {rounded(max(0, record.save_seconds - step))} s"
    fits = "fits" if needed <= notice else "does NOT fit"
    found.figures["A notice"] = f"a step and a save take {rounded(needed)} s, which {fits} in {notice:g} s"
    if restarts := [take.times[0] - take.began - step for take in record.takes[1:] if take.times]:
        found.figures["A restart"] = f"{rounded(min(restarts))} s"
