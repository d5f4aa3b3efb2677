"""``raytrack why``: what was decided about one trial, and how it failed."""

from collections import defaultdict
from typing import Any

import click

from raytrack.cli import phrases, terminal
from raytrack.cli.commands.options import experiment_argument, json_option
from raytrack.cli.terminal import show, show_json
from raytrack.engine.costs import cost_of
from raytrack.engine.events import STALL, Decided, Failed
from raytrack.results import pairs
from raytrack.results.experiment import open_sweep
from raytrack.results.failures import failures_of, kind_of, log_of
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.results.verdicts import Verdicts
from raytrack.steering import adding
from raytrack.steering.adding import UnmadeTrial
from raytrack.store import format


@click.command()
@experiment_argument
@click.argument("trial")
@json_option
def why(path: str, trial: str, as_json: bool) -> None:
    """Show why TRIAL (an id, or the end of one) was tried, paused and stopped, and its errors and stalls."""
    sweep = open_sweep(path)
    unmade = adding.unmade(sweep, trial)
    if unmade and as_json:
        show_json(_request_as_json(trial, unmade))
    elif unmade:
        _show_request(sweep, trial, unmade)
    elif as_json:
        show_json(_trial_as_json(sweep, pairs.find_trial(sweep, trial)))
    else:
        _show_trial(sweep, pairs.find_trial(sweep, trial))


def _request_as_json(trial_id: str, unmade: UnmadeTrial) -> dict[str, Any]:
    state = "requested"
    if unmade.refusal:
        state = "refused"
    return {
        "trial_id": trial_id,
        "state": state,
        "added": format.as_dict(unmade.request),
        "decisions": [],
        "failures": [],
        "refusal": unmade.refusal,
    }


def _show_request(sweep: StoredSweep, trial_id: str, unmade: UnmadeTrial) -> None:
    fate = "waits for a driver to take its request"
    if unmade.refusal:
        fate = f"cannot be added: {unmade.refusal}"
    show(f"Trial {trial_id} {fate}.", f"Asked for by `raytrack add`: {adding.origin(sweep, unmade.request)}.")


def _trial_as_json(sweep: StoredSweep, trial: StoredTrial) -> dict[str, Any]:
    state = trial.state
    added = None
    if state.added:
        added = format.as_dict(state.added)
    cost = cost_of(trial.attempts)
    return {
        "trial_id": state.trial_id,
        "state": state.state,
        "added": added,
        "decisions": [format.as_dict(decision) for decision in Verdicts(sweep).of(state)],
        "failures": [format.as_dict(failure) for failure in failures_of(trial)],
        "stalls": cost.stalls,
        "seconds_lost_to_stalls": cost.lost_to_stalls,
    }


def _show_trial(sweep: StoredSweep, trial: StoredTrial) -> None:
    state = trial.state
    verdicts = Verdicts(sweep)
    decisions = verdicts.of(state)
    failures = failures_of(trial)

    opening = f"Trial {state.trial_id} is {state.state}."
    if verdicts.stopped_early(state):
        opening = f"Trial {state.trial_id} is stopped."
    if not (decisions or failures or state.added):
        opening += " No decision on it is recorded."
    if failures and state.state != "failed":
        opening += f" It was retried {phrases.counted(len(failures), 'time', 'times')}."
    show(opening)
    if state.added:
        show(f"Added by `raytrack add`: {adding.origin(sweep, state.added)}.")

    for decision in decisions:
        show(_decision_line(decision))
    if decisions and decisions[-1].peers:
        show(terminal.table(["peer", "score at the rung"], decisions[-1].peers.items()))

    if failures:
        _show_failures(trial, failures)


def _show_failures(trial: StoredTrial, failures: list[Failed]) -> None:
    """Show a line for each kind of failure, what the stalls cost, and the last traceback."""
    by_kind = defaultdict(list)
    for failure in failures:
        by_kind[kind_of(failure)].append(failure)
    for alike in by_kind.values():
        show(_failure_line(trial, alike))
    last = failures[-1]
    if last.final and trial.state.state == "failed":
        show(f"It is not retried: {last.final}.")

    cost = cost_of(trial.attempts)
    if cost.stalls:
        lost = phrases.duration(cost.lost_to_stalls)
        if cost.gpus:
            lost += f" of {cost.gpus:g} GPU"
            if cost.gpus > 1:
                lost += "s"
        stalls = phrases.counted(cost.stalls, "stall", "stalls")
        show(f"{stalls} cost {lost}, of which {phrases.duration(cost.stalled)} was silence.")
    errors = [failure for failure in failures if failure.kind != STALL and failure.trace]
    if errors:
        show("", "The last failure:", *_users_part(errors[-1].trace).expandtabs(2).splitlines())


def _users_part(trace: str) -> str:
    """Leave out the frames of Ray and raytrack that come before a program's output."""
    _, marker, output = trace.partition("ProgramFailed: ")
    if marker:
        return output
    return trace


def _failure_line(trial: StoredTrial, alike: list[Failed]) -> str:
    newest = alike[-1]
    verb = "failed"
    if newest.kind == STALL:
        verb = "stalled"
    attempts = phrases.counted(len(alike), "attempt", "attempts")
    where = phrases.after_steps(failure.shown_step for failure in alike)
    return f"{attempts} {verb}{where}: {phrases.cause(newest.error, log_of(trial, newest))}"


def _decision_line(decision: Decided) -> str:
    text = decision.action.capitalize()
    if decision.global_step is not None:
        text += f" at global step {decision.global_step}"
    elif decision.t is not None:
        text += f" at {decision.t:g}"
    text += f": {decision.reason}."
    if decision.cutoff is not None and not decision.allowance:
        text += f" Cutoff: {decision.cutoff:.4g}."
    return text
