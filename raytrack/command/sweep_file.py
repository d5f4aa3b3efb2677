"""W&B's sweep file, checked, with the flags laid over it."""

import re
from dataclasses import dataclass, field
from typing import Any

from raytrack.command import takeover
from raytrack.command.entries import Entry
from raytrack.command.flags import Flags, sweep_name
from raytrack.command.parameters import Parameter, read_parameters
from raytrack.command.words import VERL, Command, checked
from raytrack.policy.objective import Objective

_KEYS = ["parameters", "method", "program", "command", "metric", "run_cap", "early_terminate"]
_KEYS += ["name", "description", "project", "entity", "raytrack"]
_USUAL_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]


@dataclass
class SweepFile:
    flags: Flags
    name: str
    method: str  # "grid", "random", "bayes", or with a budget "plan".
    parameters: list[Parameter]
    typed_command: list[str]
    command: Command
    takeover: dict[str, Any] | None
    objective: Objective
    target: float | None
    run_cap: int | None
    max_steps: int | None
    halving: tuple[float, float] | None  # The first rung, and the factor between rungs.
    wandb: dict[str, str]
    needs_winner: bool = True  # False if the file names no metric, so that its trials may go unranked.
    remarks: list[str] = field(default_factory=list)


def read(top: Entry, flags: Flags, first_rules: bool = False) -> SweepFile:
    """``first_rules`` is for a stored sweep that began when ``early_terminate`` counted in steps."""
    keys = top.keys(_KEYS, ["parameters", "method"])
    remarks: list[str] = []
    own = takeover.settings(flags.trainer, k=flags.k, reward=flags.reward, threshold=flags.threshold)
    method = keys["method"].choice("grid", "random", "bayes")
    halving, max_iter = _halving(keys["early_terminate"], remarks) if "early_terminate" in keys else (None, None)
    max_steps = flags.max_steps or max_iter
    if flags.budget is not None:
        if max_steps is None:
            raise ValueError("--budget counts whole trainings, so it needs --max-steps: the steps of one")
        replaced = f"method: {method}" + " and early_terminate" * bool(halving)
        remarks.append(f"With a budget, the plan chooses the configs and the rungs, in place of {replaced}.")
        method, halving = "plan", None
    if halving and max_steps and halving[0] > max_steps:
        raise keys["early_terminate"].error(f"begins at step {halving[0]:g}, and trials end at step {max_steps}")
    parameters = list(read_parameters(keys["parameters"], method))
    if not parameters or (method in ("bayes", "plan") and all(len(one.values) == 1 for one in parameters)):
        raise keys["parameters"].error("has nothing to search")
    typed = _command(top, keys, flags.trainer)
    with keys.get("command", top).blamed():
        command = Command(typed, {".".join(one.path) for one in parameters}, flags.trainer, as_wandb=first_rules)
    if not command.passes_config:
        remarks.append("The command has no ${args}, so the program can get its parameters only from wandb.config.")
    objective, target = _metric(keys["metric"], flags) if "metric" in keys else (Objective("val/pass_k", "max"), None)
    return SweepFile(
        flags=flags,
        name=sweep_name(top, flags),
        method=method,
        parameters=parameters,
        typed_command=typed,
        command=command,
        takeover=own,
        objective=objective,
        target=target,
        run_cap=keys["run_cap"].count() if "run_cap" in keys else None,
        max_steps=max_steps,
        halving=halving,
        wandb={name: keys[name].text() for name in ("project", "entity") if name in keys},
        remarks=remarks,
    )


def _command(top: Entry, keys: dict[str, Entry], trainer: str | None) -> list[str]:
    words = keys["command"].items() if "command" in keys else []
    for_verl = ["${interpreter}", *(["${program}"] if "program" in keys else ["-m", VERL]), "${args_no_hyphens}"]
    typed = [word.text() for word in words] or (for_verl if trainer == "verl" else _USUAL_COMMAND)
    if any("${program}" in word for word in typed):
        program = top.keys(needed=["program"])["program"].text()
        typed = [word.replace("${program}", program) for word in typed]
    for entry, word in zip(words, typed, strict=False):
        with entry.blamed():
            checked(word)
    return typed


def _metric(entry: Entry, flags: Flags) -> tuple[Objective, float | None]:
    keys = entry.keys(["name", "goal", "target"], ["name"])
    name = keys["name"].text()
    if flags.trainer in ("trl", "transformers"):  # Their W&B callback renames what they log.
        name = re.sub("^eval/", "eval_", "loss" if name == "train/loss" else name)
    if "goal" in keys:
        mode = keys["goal"].choice("minimize", "maximize")[:3]
    elif re.search("loss|error", name, re.IGNORECASE):
        mode = "min"
    elif re.search(r"pass(_k|@\d+)$", name):
        mode = "max"
    else:  # W&B would minimize. Here a wrong guess deletes the best checkpoints.
        raise entry.error("needs a goal: maximize or minimize")
    return Objective(name, mode), keys["target"].number() if "target" in keys else None


def _halving(entry: Entry, remarks: list[str]) -> tuple[tuple[float, float], int | None]:
    keys = entry.keys(["type", "min_iter", "max_iter", "s", "eta", "strict"], ["type"])
    keys["type"].choice("hyperband")
    if "strict" in keys and not isinstance(keys["strict"].value, bool):
        raise keys["strict"].error("must be true or false")
    if "strict" in keys and keys["strict"].value:
        remarks.append("strict changes nothing here, as each trial is ranked among all that reach its rung.")
    eta = keys["eta"].number(above=1.1) if "eta" in keys else 3
    max_iter = keys["max_iter"].count() if "max_iter" in keys else None
    if "min_iter" in keys and "s" in keys:
        raise keys["s"].error("and min_iter both say where the first rung is. Give one of them.")
    if "min_iter" in keys:
        return (keys["min_iter"].count(), eta), max_iter
    if max_iter is None or "s" not in keys:
        raise entry.error("needs min_iter, or max_iter and s")
    return (max(1, max_iter / eta ** keys["s"].count()), eta), max_iter
