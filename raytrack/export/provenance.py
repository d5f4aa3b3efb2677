"""Work out from a stored sweep how a checkpoint was trained: its command, its commit and its libraries."""

import json
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

import yaml

from raytrack import _masking as masking
from raytrack.command.process import spelling
from raytrack.command.process.words import Command
from raytrack.engine.events import Started
from raytrack.engine.pins import place_of
from raytrack.engine.rows import Row, global_step_of, step_of
from raytrack.export.choosing import Choice
from raytrack.integrations.wandb.program_run import ProgramRun
from raytrack.metrics.shape import flatten
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.results.versions import trial_versions
from raytrack.store import software
from raytrack.store.location import RECORD, SWEEP, without_key

_VARIABLE = re.compile(r"\$\{envvar:(\w+)\}")
_JSON_FILE = "trial_config.json"
_WANDB_FILE = "trial_wandb.yaml"
_NAMES_OF_A_BASE = ("model_name_or_path", "actor_rollout_ref.model.path", "base_model", "model_name", "model_id")


@dataclass(frozen=True)
class Stage:
    """A trial's part in a checkpoint's training. A fork has its parent's before it."""

    trial_id: str
    config: Row
    checkpoint: str
    step: Any


@dataclass
class Provenance:
    stages: list[Stage]  # The first trial first.
    software: Row  # The fields of ``Software``, or none of them for a sweep that recorded none.
    script: str | None = None  # The shell's lines that train the first stage. A Tuner's sweep has none.
    left_out: list[str] = field(default_factory=list)  # The swept values for which the command has no words.
    flags: dict[str, Any] = field(default_factory=dict)
    projects: list[str] = field(default_factory=list)  # The folders that the sweep was run in, this trial's first.
    named_base: str = ""
    has_changed: bool = False  # Whether the program changed while the trial ran.


def provenance_of(choice: Choice) -> Provenance:
    sweep = choice.sweep
    checkpoint = choice.checkpoint
    stages, first_trial = _stages(choice)
    if not sweep.by_command:
        run = _in_force(software.noted(sweep.folder) or [{}], checkpoint.time)
        return Provenance(stages, run, named_base=_named_base(checkpoint.config, []))

    record = _record(sweep)
    version = _in_force(record["versions"], checkpoint.time)
    run = _in_force(record.get("runs") or [{}], checkpoint.time)
    variables = version.get("variables", {})
    template = [_VARIABLE.sub(lambda macro: variables.get(macro[1], macro[0]), word) for word in version["command"]]
    trainer = version["trainer"]
    whole = {".".join(parameter["path"]) for parameter in record["search"]["parameters"]}
    spelt_as = trainer
    if trainer is None and spelling.parser_of(None, template) is spelling.Parser.HUGGING_FACE:
        spelt_as = "trl"
    speller = _Speller(whole, spelt_as, record.get("first_rules", False))

    config = without_secrets(stages[0].config)
    reads_wandb = trainer is None and ProgramRun.of(first_trial.folder) is not None
    folders = [version["folder"], *(other["folder"] for other in reversed(record["versions"]))]
    return Provenance(
        stages,
        run,
        script=speller.script(template, config, reads_wandb),
        left_out=speller.left_out(template, config),
        flags=run.get("flags") or record["flags"],
        projects=list(filter(None, dict.fromkeys(folders))),
        named_base=_named_base(checkpoint.config, template),
        has_changed=len(trial_versions(sweep).get(choice.trial.state.trial_id, [])) > 1,
    )


def without_secrets(value: Any, name: str = "") -> Any:
    """Mask the secrets in a config, and make plain data of it."""
    if isinstance(value, dict):
        return {str(key): without_secrets(item, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, name) for item in value]
    if hasattr(value, "tolist"):
        return without_secrets(value.tolist(), name)
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    key = name.rpartition(".")[2]
    is_secret = masking.is_secret_option(name, text) or masking.is_secret_option(key, text)
    if is_secret or (key.isupper() and masking.is_secret_variable(key, text)):
        return masking.MASK
    return public(text)


def public(text: str) -> str:
    return masking.masked(without_key(text))


def shell_word(word: str) -> str:
    """Quote a word for a shell. A secret's macro becomes the shell's own variable."""
    quoted = []
    for number, piece in enumerate(_VARIABLE.split(word)):
        if number % 2:
            quoted.append(f'"${{{piece}}}"')
        elif piece:
            quoted.append(shlex.quote(piece))
    return "".join(quoted) or "''"


@dataclass(frozen=True)
class _Speller:
    """Fills in a stored command as the sweep did, but without the sweep's environment."""

    whole: set[str]
    trainer: str | None
    as_wandb: bool

    def script(self, template: list[str], config: Row, reads_wandb: bool) -> str:
        words: list[str] = []
        for word in template:
            if word.startswith("${args"):
                words += map(shlex.quote, self._command(word).shown_words(config, _JSON_FILE))
            elif word == "${interpreter}":
                words.append("python")
            elif word == "${env}":
                words.append("/usr/bin/env")
            else:
                words.append(shell_word(public(word)))

        lines = []
        if "${args_json_file}" in template:
            lines.append(f"printf %s {shlex.quote(spelling.as_json(config))} > {_JSON_FILE}")
        if reads_wandb or not any(word.startswith("${args") for word in template):
            values = yaml.safe_dump({name: {"value": value} for name, value in config.items()}, default_flow_style=True)
            lines.append(f"printf %s {shlex.quote(values.strip())} > {_WANDB_FILE}")
            words.insert(0, f"WANDB_SWEEP_PARAM_PATH={_WANDB_FILE}")
        return "\n".join([*lines, " ".join(words)])

    def left_out(self, template: list[str], config: Row) -> list[str]:
        commands = [self._command(word) for word in template if word.startswith("${args")]
        return [name for name, value in config.items() if any(command.leaves_out(value) for command in commands)]

    def _command(self, macro: str) -> Command:
        return Command([macro], self.whole, self.trainer, self.as_wandb)


def _stages(choice: Choice) -> tuple[list[Stage], StoredTrial]:
    """Follow forks and clones back to the trial that began from scratch, and return that too."""
    trial = choice.trial
    checkpoint = choice.checkpoint
    stages = [Stage(trial.state.trial_id, checkpoint.config, checkpoint.name, _shown_step(checkpoint.metrics))]
    by_folder = {other.folder.name: other for other in choice.sweep.trials}
    before = checkpoint.time
    while True:
        starts = [start for start in _starts(trial, before) if start.source]
        if not starts:
            return stages, trial
        source = starts[-1].source
        assert source is not None
        folder_name, name = place_of(source)
        if folder_name not in by_folder:
            return stages, trial
        trial = by_folder[folder_name]
        before = starts[-1].time
        configs = [trial.state.config, *(start.config for start in _starts(trial, before))]
        stages.insert(0, Stage(trial.state.trial_id, configs[-1], name, _shown_step(source["metrics"])))


def _starts(trial: StoredTrial, before: float) -> list[Started]:
    return [event for event in trial.all_events() if isinstance(event, Started) and event.time < before]


def _shown_step(metrics: Row) -> Any:
    step = global_step_of(metrics)
    if step is None:
        return step_of(metrics)
    return step


def _record(sweep: StoredSweep) -> dict[str, Any]:
    """Read what the command remembers. The first format has one version, and no runs."""
    try:
        record = dict(json.loads((sweep.folder / SWEEP).read(RECORD)))
    except ValueError as error:
        raise ValueError(f"{sweep.folder.path}/{SWEEP}/{RECORD} is damaged ({error}). Put a copy back.") from None
    if "format" in record:
        return record
    version = {"folder": "", "command": masking.masked_words(record["command"]), "trainer": record["trainer"]}
    search = {"parameters": record["parameters"]}
    return {"versions": [version], "search": search, "flags": {"trainer": record["trainer"]}, "first_rules": True}


def _in_force(entries: list[Row], time: float) -> Row:
    """Find the version, or the run of the command, under which a checkpoint was saved."""
    earlier = [entry for entry in entries[1:] if entry["time"] <= time]
    return [entries[0], *earlier][-1]


def _named_base(config: Row, words: list[str]) -> str:
    """Find the model that a trial's config or command names. Checkpoints of earlier releases do not record it."""
    settings = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if equals:
            settings[name.lstrip("-+")] = value
        elif word.startswith("--"):
            settings[name.lstrip("-")] = following
    settings |= flatten(config)
    named = [settings[name] for name in _NAMES_OF_A_BASE if isinstance(settings.get(name), str)]
    return [*named, ""][0]
