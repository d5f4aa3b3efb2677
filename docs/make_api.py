"""Write docs/api.md from the docstrings and the commands' help. `make docs` runs it, and a test checks its result."""

import inspect
import re
from pathlib import Path

import click

import raytrack
from raytrack import reduce, session
from raytrack.cli import main
from raytrack.integrations import lightning, transformers, trl
from raytrack.rehearsal.rehearse import Rehearsal
from raytrack.results.comparison import Comparison
from raytrack.results.experiment import Problem
from raytrack.session.handles import Handle
from raytrack.tune.finalists import Finalist, Winner
from raytrack.tune.schedulers.planning import SweepPlan

PAGE = Path(__file__).with_name("api.md")
OPENING = """# API

These names, the commands and the reported names are public, and keep working in later releases. Other modules below
the package are not. raytrack logs to the `raytrack` logger, which prints to standard error unless the root logger has
a handler.

<!-- `make docs` writes this page from the docstrings. -->
"""
SECTIONS = {
    "Tracking a sweep": "TrackingCallback fit_or_resume rehearse restore recover Evaluator WandbCallback",
    "Trainers": "integrations.trl.fit integrations.transformers.fit integrations.lightning.fit as_trainable as_command",
    "In a training loop": " ".join(f"{one.__name__[9:]}.{name}" for one in (session, reduce) for name in one.__all__),
    "Scoring": "score_rollouts pass_at_k pass_all_k unflattened_lookup",
    "Scheduling": "plan_sweep PassKScheduler PassKHalvingScheduler revalidate",
    "Timing": "Timer Timings RuntimeEstimator evaluation_period",
    "Results": "load Experiment TrackedCheckpoint compare",
}
# What a function returns, which has no name of its own in the package.
RETURNED = {
    "plan_sweep": [SweepPlan],
    "rehearse": [Rehearsal],
    "revalidate": [Finalist, Winner],
    "compare": [Comparison],
    "Experiment": [Problem],
}
METHODS = {
    "Experiment": "best checkpoints history configs outcomes completions costs verify",
    "TrackedCheckpoint": "global_step checkpoint as_directory score",
    "Timer": "__call__ wait record count add collect",
    "Timings": "under summary",
    "RuntimeEstimator": "update remaining state_dict load_state_dict",
    "Comparison": "tied",
    "Handle": "own",
}
RETURNED["session.handle"] = [Handle]
MADE_BY_RAYTRACK = {
    "Experiment",
    "TrackedCheckpoint",
    "Timings",
    *(one.__name__ for many in RETURNED.values() for one in many),
}


def resolved(name):
    owners = {"integrations.trl": trl, "integrations.transformers": transformers, "integrations.lightning": lightning}
    owners |= {"session": session, "reduce": reduce, "": raytrack}
    owner, _, leaf = name.rpartition(".")
    return getattr(owners[owner], leaf)


def parsed(thing):
    """The prose of a docstring, and its described arguments and attributes."""
    text = (inspect.getdoc(thing) or "").replace("``", "`")
    prose, described = re.split(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", text, flags=re.MULTILINE), {}
    for block in prose[1::2]:
        for name, meaning in re.findall(r"^    (\w+): (.*(?:\n        .*)*)", block, re.MULTILINE):
            described[name] = " ".join(meaning.split())
    prose = re.sub(r"((?:^>>> .*\n?(?:[^>\n].*\n?)*)+)", r"```pycon\n\1\n```", "".join(prose[::2]).strip(), flags=re.M)
    return prose, described


def parameters(thing):
    found = inspect.signature(thing).parameters.values()
    return [one.replace(annotation=inspect.Parameter.empty) for one in found if one.name != "self"]


def entry(name, thing, level):
    prose, described = parsed(thing)
    called = callable(thing) and name not in MADE_BY_RAYTRACK
    wanted = [one.name for one in parameters(thing)] if called else []
    if missing := [one for one in wanted if one not in described] or ([] if prose else ["itself"]):
        raise ValueError(f"the docstring of {name} does not describe {', '.join(missing)}")
    call = f"```text\n{name}{inspect.Signature(parameters(thing))}\n```" if called else ""
    call = re.sub(r"<(?:built-in )?function (\w+).*?>", r"\1", re.sub(r"<(?:object|factory).*?>", "...", call))
    rows = [f"| `{key}` | {meaning.replace('|', '&#124;')} |" for key, meaning in described.items()]
    table = "\n".join([f"| {'Argument' if called else 'Attribute'} | Meaning |", "| --- | --- |", *rows]) * bool(rows)
    yield from filter(None, [f"{'#' * level} `{name}`", call.replace("Timer.__call__", "with timer"), prose, table])
    for method in METHODS.get(name, "").split():
        yield from entry(f"{name}.{method}", inspect.getattr_static(thing, method), 4)
    for kind in RETURNED.get(name, ()):
        yield from entry(kind.__name__, kind, 4)


def commands():
    for name, command in main.commands.items():
        context = click.Context(command, info_name=f"raytrack {name}", terminal_width=116, max_content_width=116)
        context.help_option_names = []
        yield f"### `raytrack {name}`\n\n```text\n{command.get_help(context)}\n```"


def page():
    parts = [OPENING.strip()]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(part for name in names.split() for part in entry(name, resolved(name), 3))]
    parts += ["## Commands", "EXPERIMENT is a sweep's folder or URI: `<storage_path>/<name>`.", *commands()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
