"""Check W&B's sweep file, and lay the flags over it. ``raytrack sweep`` calls ``read`` before anything runs."""

import re
from dataclasses import dataclass, field
from typing import Any

from raytrack.command.process import takeover
from raytrack.command.process.words import VERL, Command, checked
from raytrack.command.sweep_file import first_release
from raytrack.command.sweep_file.early_terminate import Rungs, read_rungs
from raytrack.command.sweep_file.entries import Entry
from raytrack.command.sweep_file.flags import Flags, sweep_name
from raytrack.command.sweep_file.parameter_reading import read_parameters
from raytrack.command.sweep_file.parameters import Parameter
from raytrack.metrics.watch import Need
from raytrack.policy.objective import Objective

_KEYS = ["parameters", "method", "program", "command", "metric", "run_cap", "early_terminate"]
_KEYS += ["name", "description", "project", "entity", "raytrack"]
_MODES = {"minimize": "min", "maximize": "max"}
_USUAL_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_TRL_WITHOUT_ROLLOUTS = re.compile(r"(^|[ /])trl( |[./]scripts[./])(sft|dpo|kto|reward|distillation)\b")


@dataclass
class SweepFile:
    """What a sweep file and its flags ask for."""

    flags: Flags
    name: str
    method: str  # "grid", "random", "bayes", or with a budget "plan".
    parameters: list[Parameter]
    command: Command
    takeover: dict[str, Any] | None  # The settings for ``--trainer``.
    objective: Objective
    target: float | None
    run_cap: int | None
    max_steps: int | None
    halving: Rungs | None
    wandb: dict[str, str]  # The project and the entity, where the file has them.
    metric_need: Need = Need.NAMED
    needs_winner: bool = True  # False if the file names no metric, so that its trials may go unranked.
    remarks: list[str] = field(default_factory=list)


def read(top: Entry, flags: Flags, first_rules: bool = False) -> SweepFile:
    """Check the file and the flags. ``first_rules`` is for a stored sweep that the first release began."""
    keys = top.keys(_KEYS, ["parameters", "method"])
    remarks: list[str] = []
    trainer_settings = takeover.settings(flags.trainer, k=flags.k, reward=flags.reward, threshold=flags.threshold)
    method = keys["method"].choice("grid", "random", "bayes")
    run_cap = None
    if "run_cap" in keys:
        run_cap = keys["run_cap"].count()
    halving, max_steps = read_rungs(keys.get("early_terminate"), flags, first_rules, remarks)
    if flags.budget is not None:
        if max_steps is None:
            raise ValueError("--budget counts whole trainings, so it needs --max-steps: the steps of one")
        remarks.append(_what_a_plan_replaces(method, halving, flags))
        method = "plan"
        halving = None

    parameters = read_parameters(keys["parameters"], method, run_cap, first_rules)
    if _has_nothing_to_search(parameters, method):
        raise keys["parameters"].error("has nothing to search")

    typed = _typed_command(top, keys, flags.trainer)
    names = {parameter.name for parameter in parameters}
    with keys.get("command", top).blamed():
        command = Command(typed, whole=names, trainer=flags.trainer, as_wandb=first_rules, nodes=flags.nodes)
    if not command.passes_config:
        remarks.append("The command has no ${args}, so the program can get its parameters only from wandb.config.")
    if flags.trainer is None:
        _refuse_values_left_out(keys["parameters"], parameters, command)

    objective = Objective("val/pass_k", "max")
    target = None
    if "metric" in keys:
        objective, target = _metric(keys["metric"], flags.trainer, first_rules)
        need = Need.NAMED
    elif first_rules:
        need = Need.ASSUMED
    else:
        need = _without_metric(top, _what_ranks(method, halving), flags.trainer, typed, remarks)
    if flags.k == 1 and objective.metric == "val/pass_k":
        raise ValueError("with --k 1, val/pass_k is only accuracy. Raise --k, or name val/accuracy as the metric.")
    return SweepFile(
        flags=flags,
        name=sweep_name(top, flags),
        method=method,
        parameters=parameters,
        command=command,
        takeover=trainer_settings,
        objective=objective,
        target=target,
        run_cap=run_cap,
        max_steps=max_steps,
        halving=halving,
        wandb={name: keys[name].text() for name in ("project", "entity") if name in keys},
        metric_need=need,
        needs_winner=need is not Need.OPTIONAL,
        remarks=remarks,
    )


def _what_a_plan_replaces(method: str, halving: Rungs | None, flags: Flags) -> str:
    replaced = [f"method: {method}"]
    if halving:
        replaced.append("early_terminate")
    if flags.first_rung:
        replaced.append("--first-rung")
    return f"With a budget, the plan chooses the configs and the rungs, in place of {' and '.join(replaced)}."


def _has_nothing_to_search(parameters: list[Parameter], method: str) -> bool:
    if method in ("bayes", "plan"):  # These never repeat a config.
        return all(parameter.is_constant for parameter in parameters)
    return not parameters


def _refuse_values_left_out(entry: Entry, parameters: list[Parameter], command: Command) -> None:
    for parameter in parameters:
        if any(map(command.leaves_out, parameter.values)):
            raise entry.error(f"has null or [] for {parameter.name}, which trl can be given only with --trainer trl")


def _typed_command(top: Entry, keys: dict[str, Entry], trainer: str | None) -> list[str]:
    """Return the file's command, or else the usual one, with its ``${program}`` filled in."""
    entries = []
    if "command" in keys:
        entries = keys["command"].items()
        words = [entry.text() for entry in entries]
    elif trainer != "verl":
        words = _USUAL_COMMAND
    elif "program" in keys:
        words = ["${interpreter}", "${program}", "${args_no_hyphens}"]
    else:
        words = ["${interpreter}", "-m", VERL, "${args_no_hyphens}"]

    if any("${program}" in word for word in words):
        program = top.keys(needed=["program"])["program"].text()
        words = [word.replace("${program}", program) for word in words]
    for entry, word in zip(entries, words, strict=False):  # ``Command`` checks them too, but knows no lines.
        with entry.blamed():
            checked(word)
    return words


def _metric(entry: Entry, trainer: str | None, first_rules: bool) -> tuple[Objective, float | None]:
    """Read the file's ``metric``, and return its objective and its target, if it has one."""
    keys = entry.keys(known=["name", "goal", "target"], needed=["name"])
    name = keys["name"].text()
    if first_rules:
        name = first_release.metric_name(name, trainer)
    if "goal" in keys:
        mode = _MODES[keys["goal"].choice(*_MODES)]
    elif re.search("loss|error", name, re.IGNORECASE):
        mode = "min"
    elif re.search(r"pass(_k|@\d+)$", name):
        mode = "max"
    else:  # W&B would minimize. Here a wrong guess deletes the best checkpoints.
        raise entry.error("needs a goal: maximize or minimize")
    objective = Objective(name, mode)
    if "target" in keys:
        return objective, keys["target"].number()
    return objective, None


def _what_ranks(method: str, halving: Rungs | None) -> str | None:
    """Name the setting that cannot work without scores, if there is one."""
    if method == "plan":
        return "--budget"
    if halving and halving.validations:
        return "early_terminate"
    if halving:
        return "--first-rung"
    if method == "bayes":
        return "method: bayes"
    return None


def _without_metric(top: Entry, ranker: str | None, trainer: str | None, typed: list[str], remarks: list[str]) -> Need:
    """Decide how much a file with no metric needs the default, ``val/pass_k``, which any script may report."""
    has_no_rollouts = bool(_TRL_WITHOUT_ROLLOUTS.search(" ".join(typed)))
    if trainer in ("trl", "verl") and not has_no_rollouts:
        return Need.ASSUMED
    if ranker is None:
        return Need.OPTIONAL
    if has_no_rollouts:
        raise top.error(f"needs a metric for {ranker} to rank by, such as {{name: eval/loss, goal: minimize}}")
    remarks.append(f"The file has no metric, so {ranker} ranks by val/pass_k. The sweep ends if no trial reports that.")
    return Need.ASSUMED
