"""Compares the evidence of a run with the truth. It reads no file and starts no process."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tests.referee import projects
from tests.referee.evidence import Ending, Evidence
from tests.referee.mixtures import DRIVER_FAULTS, RUNG_STEP, STEPS, TRIAL_FAULTS, Mixture
from tests.referee.truth import Truth, Validation
from tests.referee.weights import are_equal

Row = dict[str, Any]


def cause_of_refusal(mixture: Mixture) -> str | None:
    """The word that the sweep must fail with, if it can have no winner."""
    if mixture.loses_its_values:
        return "learning_rate"
    if mixture.fault == "all-fail":
        return projects.FAULT_MESSAGE
    return None


def problems(mixture: Mixture, truth: Truth, found: Evidence) -> list[str]:
    """All that is wrong with a run, the gravest first."""
    wrong = []
    cause = cause_of_refusal(mixture)
    if cause:
        wrong += _refusal_problems(found.sweep, cause)
    else:
        wrong += _result_problems(mixture, truth, found)
    if mixture.fault == "misspelt-metric":
        wrong += _refusal_problems(found.first_try, projects.misspelt_metric(mixture))
    if mixture.fault in (*TRIAL_FAULTS, *DRIVER_FAULTS, "silent-config") and not found.fault_struck:
        wrong.append("the fault never struck")
    for command in found.leftovers:
        # After a driver's SIGKILL, stock Ray's two agents try to reach its dead server for a minute, and then exit.
        is_rays_agent = command.strip() in ("ray::DashboardAgent", "ray::RuntimeEnvAgent")
        if not (is_rays_agent and mixture.fault == "driver-killed"):
            wrong.append(f"a process outlived the sweep: {command}")
    return wrong


def _refusal_problems(ending: Ending, cause: str) -> Iterator[str]:
    if ending.code == 0:
        yield f"it exited with 0, and should have failed because of {cause}"
        return
    # A leaderboard names parameters too, so only the command's closing error counts.
    if not re.search(rf"^Error: .*{re.escape(cause)}\b", ending.output, re.MULTILINE | re.DOTALL):
        yield f"its error does not name {cause}: {_last_line(ending)}"


def _result_problems(mixture: Mixture, truth: Truth, found: Evidence) -> Iterator[str]:
    if found.sweep.code:
        yield f"it exited with {found.sweep.code}: {_last_line(found.sweep)}"
        return
    lines = [line for line in found.sweep.output.splitlines() if line.startswith("Winner")]
    if len(lines) != 1:
        yield f"{len(lines)} lines begin with Winner"
        return
    [line] = lines
    best_rate, _ = truth.winner()
    named = re.search(r"learning_rate=(\d+(\.\d+)?(e-\d+)?)", line)
    if not named or float(named[1]) != best_rate:
        yield f"the true winner has learning_rate={best_rate}, but: {line}"
        return
    if found.status is None:
        yield "status --json failed"
        return

    trials = found.status["trials"]
    if sorted(map(_rate_of, trials)) != sorted(mixture.rates):
        yield f"status has trials of {[_rate_of(trial) for trial in trials]}"
        return
    leader = trials[0]
    if _rate_of(leader) != best_rate or leader["trial_id"] not in line or leader["best"] is None:
        yield f"status leads with {leader['trial_id']}, but: {line}"
        return
    yield from _point_problems(mixture, truth, leader["best"], line)
    yield from _checkpoint_problems(mixture, truth, found, leader)
    for trial in trials:
        yield from _trial_problems(mixture, truth, trial, found.histories.get(trial["trial_id"], []))
    yield from _final_model_problems(mixture, truth, found)


def _point_problems(mixture: Mixture, truth: Truth, point: Row, line: str) -> Iterator[str]:
    """Check the winner's score and step."""
    _, best = truth.winner()
    if abs(point["score"] - best.score) > truth.tolerance:
        yield f"the winner's score is {point['score']:.6g}, and the true best is {best.score:.6g}"
    if not _counts_optimizer_steps(mixture):
        return
    step = point["global_step"]
    validation = _winners_validation(truth, step)
    if validation is None or abs(validation.score - best.score) > truth.tolerance:
        yield f"the winner is at step {step}, and the true best at step {best.step}"
    elif abs(validation.score - point["score"]) > truth.tolerance:
        yield f"the winner's score is {point['score']:.6g}, and its weights score {validation.score:.6g}"
    said = re.search(r"at step (\d+)", line)
    if said and int(said[1]) != step:
        yield f"status has the winner at step {step}, but: {line}"


def _checkpoint_problems(mixture: Mixture, truth: Truth, found: Evidence, leader: Row) -> Iterator[str]:
    has_checkpoints = mixture.script != "wandb"
    best = found.best
    if best is None:
        if has_checkpoints:
            yield "best --json failed"
        return
    point = leader["best"]
    by_best = (best["trial_id"], best["global_step"], best["score"])
    by_status = (leader["trial_id"], point["global_step"], point["score"])
    if by_best != by_status:
        yield f"best has {by_best}, and status has {by_status}"
    if has_checkpoints:
        validation = _winners_validation(truth, point["global_step"])
        if validation is None or not are_equal(found.best_weights, validation.weights):
            yield f"the best checkpoint lacks the bare run's weights of step {point['global_step']}"


def _trial_problems(mixture: Mixture, truth: Truth, trial: Row, rows: list[Row]) -> Iterator[str]:
    """Check that a trial trained its own config as far as it should, and that its history has each step once."""
    rate = _rate_of(trial)
    name = f"learning_rate={rate}"
    if rate == mixture.silent_rate:
        if trial["state"] == "finished":
            yield f"{name} never reported, and is called finished"
        return

    scores = _scores_in(mixture, rows)
    true_scores = [validation.score for validation in truth.curves[rate]]
    if mixture.logs == "summary":
        if len(scores) != 1 or abs(scores[0] - min(true_scores)) > truth.tolerance:
            yield f"{name} has the scores {_short(scores)}, and its summary was {min(true_scores):.4g}"
        return

    steps = _steps_in(mixture, rows)
    repeated = [step for step, count in Counter(steps).items() if count > 1]
    last = max(steps, default=0)
    if repeated or sorted(steps) != list(range(1, last + 1)):
        yield f"the history of {name} does not have each step once: {steps}"
        return
    if last < _fewest_steps(mixture, truth, rate):
        yield f"{name} ended at step {last} of {STEPS}, as {trial['state']}"
        return
    if last == STEPS and trial["state"] == "failed":
        yield f"{name} took every step, and is called failed"
    expected = [validation.score for validation in truth.curves[rate] if validation.step <= last]
    if last < STEPS and len(scores) == len(expected) - 1:
        expected.pop()  # It was stopped between a step and its validation.
    if len(scores) != len(expected) or any(abs(a - b) > truth.tolerance for a, b in zip(scores, expected, strict=True)):
        yield f"{name} has the scores {_short(scores)}, and bare it has {_short(expected)}"


def _fewest_steps(mixture: Mixture, truth: Truth, rate: float) -> int:
    best_rate, best = truth.winner()
    if rate == best_rate and mixture.script == "grpo":
        return best.step  # Its pass@k collapses after that, which is a reason to stop it.
    if rate != best_rate and mixture.halving != "none":
        return RUNG_STEP
    return STEPS


def _final_model_problems(mixture: Mixture, truth: Truth, found: Evidence) -> Iterator[str]:
    """Check that no trial's ``save_model()`` overwrote another's."""
    if not mixture.saves_model or mixture.halving != "none":
        return
    for rate, curve in truth.curves.items():
        allowed = [curve[-1]]
        if mixture.saving == "load-best":
            allowed = curve
        is_there = any(are_equal(model, validation.weights) for model in found.final_models for validation in allowed)
        if rate != mixture.silent_rate and not is_there:
            yield f"the model that learning_rate={rate} saved at its end is nowhere"


def _counts_optimizer_steps(mixture: Mixture) -> bool:
    """Without ``step=``, W&B counts the calls of ``wandb.log``."""
    return mixture.script != "wandb" or mixture.logs == "step"


def _winners_validation(truth: Truth, step: int | None) -> Validation | None:
    best_rate, _ = truth.winner()
    for validation in truth.curves[best_rate]:
        if validation.step == step:
            return validation
    return None


def _steps_in(mixture: Mixture, rows: list[Row]) -> list[int]:
    column = "global_step"
    if mixture.script == "wandb":
        column = "batch"  # The script logs its own count.
    return [int(row[column]) for row in rows if row.get(column)]


def _scores_in(mixture: Mixture, rows: list[Row]) -> list[float]:
    """The metric's column may be spelt as the trainer or as W&B spells it."""
    metric = projects.metric(mixture)
    for column in (metric, metric.replace(".", "/"), metric.replace("/", "_")):
        scores = [row[column] for row in rows if row.get(column) is not None]
        if scores:
            return scores
    return []


def _rate_of(trial: Row) -> float:
    return trial["config"]["learning_rate"]


def _short(scores: list[float]) -> list[float]:
    return [round(score, 5) for score in scores]


def _last_line(ending: Ending) -> str:
    return ending.output.strip().rpartition("\n")[2][:300]
