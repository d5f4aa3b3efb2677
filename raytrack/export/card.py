"""Write an export's ``README.md``: a model card in the Hub's format. It is a pure function of what it is told.

Whatever a user named goes into code spans and blocks, where it stays text, and has its secrets masked first.
"""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

import yaml

from raytrack._log import printable
from raytrack.command.sweep_file.flags import spelt
from raytrack.engine.rows import Row
from raytrack.export.assembling import Made
from raytrack.export.provenance import Provenance, Stage, public, without_secrets
from raytrack.metrics.shape import flatten
from raytrack.results.curves import Point

_SHAPING_FLAGS = ("trainer", "nodes", "gpus", "max_steps", "k", "reward", "threshold")


@dataclass(frozen=True)
class Result:
    """What the sweep found of the checkpoint."""

    experiment: str  # Its folder or URI.
    sweep_name: str
    metric: str | None
    point: Point | None
    trials: int
    is_winner: bool
    is_finished: bool
    expected: str | None  # A sentence on what fresh rollouts should score.
    diverged_later: bool


def card(made: Made, result: Result, provenance: Provenance, exported_with: dict[str, str]) -> str:
    sections = [
        _front_matter(made),
        f"# {_code(result.sweep_name)}",
        _summary(made, result, provenance.stages[-1]),
        "## Score",
        *_score(result),
        "## Config",
        _block("yaml", yaml.safe_dump(without_secrets(provenance.stages[-1].config), sort_keys=False).strip()),
        "## Train it again",
        *_training(result, provenance),
        "## Versions",
        *_versions(provenance.software, exported_with),
    ]
    return "\n\n".join(sections) + "\n"


def _front_matter(made: Made) -> str:
    fields: dict[str, Any] = {}
    if made.base is not None and made.base.is_on_hub:  # The Hub refuses a card that has a path here.
        fields["base_model"] = made.base.name
    if made.library:
        fields["library_name"] = made.library
    if (made.architecture or "").endswith(("ForCausalLM", "LMHeadModel")):
        fields["pipeline_tag"] = "text-generation"
    fields["tags"] = ["raytrack"]
    return f"---\n{yaml.safe_dump(fields, sort_keys=False)}---"


def _summary(made: Made, result: Result, stage: Stage) -> str:
    sentences = [f"This folder has {made.what}, from step {stage.step} of trial {_code(stage.trial_id)}."]
    if result.is_winner and result.is_finished:
        sentences.append(f"That checkpoint, {_code(stage.checkpoint)}, won a sweep of {_trials(result)}.")
    elif result.is_winner:
        sentences.append(f"That checkpoint, {_code(stage.checkpoint)}, led an unfinished sweep of {_trials(result)}.")
    else:
        sentences.append(f"That checkpoint, {_code(stage.checkpoint)}, was chosen from a sweep of {_trials(result)}.")
    if result.diverged_later:
        sentences.append("The trial diverged later, so its config is not safe to train for longer.")
    if made.base is not None:
        sentences.append(f"The base model is {_code(str(made.base))}.")
    return " ".join(sentences)


def _trials(result: Result) -> str:
    if result.trials == 1:
        return "one trial"
    return f"{result.trials} trials"


def _score(result: Result) -> list[str]:
    point = result.point
    if point is None or result.metric is None:
        return ["This checkpoint has no score."]
    sentence = f"Its {_code(result.metric)} was {point.score:.6g}"
    if point.low is not None and point.high is not None:
        sentence += f", with a 95% interval of {point.low:.3f} to {point.high:.3f}"
    return [f"{sentence}. {result.expected or ''}".strip()]


def _training(result: Result, provenance: Provenance) -> list[str]:
    first, *forks = provenance.stages
    if provenance.script is None:
        parts = ["The sweep was run from Python, so it has no command. Call its trainable with the config above."]
        if forks:
            parts = [
                "The sweep was run from Python, so it has no command. Training began with this config, as trial "
                f"{_code(first.trial_id)}, up to step {first.step}:",
                _block("yaml", yaml.safe_dump(without_secrets(first.config), sort_keys=False).strip()),
            ]
    else:
        where = "In the project's folder"
        if provenance.projects:
            where += f", {_code(provenance.projects[0])}"
        parts = [f"{where}, run this and take step {first.step}:", _block("sh", provenance.script)]
        parts += _about_the_command(provenance)
    for parent, fork in zip(provenance.stages, forks, strict=False):
        parts.append(
            f"Trial {_code(fork.trial_id)} went on from step {parent.step} of trial {_code(parent.trial_id)}, up to "
            f"step {fork.step}. While the sweep keeps that checkpoint, this forks it again at the sweep's next run:"
        )
        parts.append(_block("sh", _fork_command(result.experiment, parent, fork)))
    return parts


def _about_the_command(provenance: Provenance) -> list[str]:
    sentences = []
    flags = [spelt(name, provenance.flags[name]) for name in _SHAPING_FLAGS if provenance.flags.get(name) is not None]
    if flags:
        sentences.append(f"The sweep ran it with {_code(' '.join(flags))}.")
    if (provenance.flags.get("nodes") or 1) > 1:
        sentences.append("It ran on each node, in one group of ranks. On one node alone, its batch is smaller.")
    if "***" in (provenance.script or ""):
        sentences.append("`***` stands for a secret.")
    if provenance.left_out:
        names = ", ".join(map(_code, provenance.left_out))
        sentences.append(f"The command has no words for the empty value of {names}, so set that in the script.")
    if provenance.has_changed:
        sentences.append("The program changed while this trial ran, and this is the version that saved the checkpoint.")
    if not sentences:
        return []
    return [" ".join(sentences)]


def _fork_command(experiment: str, parent: Stage, fork: Stage) -> str:
    before = flatten(without_secrets(parent.config))
    words = ["raytrack", "add", public(experiment), "--from", f"{parent.trial_id}/{parent.checkpoint}"]
    for name, value in flatten(without_secrets(fork.config)).items():
        if name not in before or before[name] != value:
            words.append(f"{name}={_as_typed(value)}")
    return shlex.join(words)


def _as_typed(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value)


def _versions(software: Row, exported_with: dict[str, str]) -> list[str]:
    commit = software.get("git_commit")
    sentence = "The sweep recorded no git commit."
    if commit and software.get("git_dirty"):
        sentence = f"The project was at git commit {_code(commit)}, with edits that were not committed."
    elif commit:
        sentence = f"The project was at git commit {_code(commit)}."
    if software.get("libraries"):
        return [f"{sentence} The model was trained with:", _libraries(software["libraries"])]
    return [f"{sentence} Nor did it record its libraries. The export was made with:", _libraries(exported_with)]


def _libraries(versions: dict[str, str]) -> str:
    return _block("text", "\n".join(f"{name}=={version}" for name, version in versions.items()))


def _code(text: str) -> str:
    text = printable(public(text))
    fence = _fence(text, 1)
    if "`" in text:
        text = f" {text} "
    return f"{fence}{text}{fence}"


def _block(language: str, text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    """Return more backticks than the text has in a row."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest + 1)
