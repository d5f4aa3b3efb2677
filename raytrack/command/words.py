"""Turn a command with W&B's macros, and a trial's config, into the words of a process."""

import json
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

_FORMS = {
    "${args}": lambda name, value: [f"--{name}={value}"],
    "${args_no_equals}": lambda name, value: [f"--{name}", str(value)],
    "${args_no_hyphens}": lambda name, value: [f"{name}={value}"],
    "${args_append_hydra}": lambda name, value: [f"+{name}={value}"],
    "${args_override_hydra}": lambda name, value: [f"++{name}={value}"],
    "${args_no_boolean_flags}": lambda name, value: (
        [f"--{name}"] * value if isinstance(value, bool) else [f"--{name}={value}"]
    ),
}
_FOR_THE_CONFIG = (*_FORMS, "${args_json}", "${args_json_file}")
_MACROS = (*_FOR_THE_CONFIG, "${env}", "${interpreter}")
_WITH_HYPHENS = ("${args}", "${args_no_equals}", "${args_no_boolean_flags}")
VERL = "verl.trainer.main_ppo"
_NODES = re.compile(r"--(nnodes|num[-_]machines|num_nodes)[= ](\d+:)?(?![01]\b)\d+")
ONE_NODE = "a program's trial runs on one node. For several, use raytrack.as_trainable"


class Command:
    """A dict in the config is a group of dotted names, unless its own name is among the ``whole``."""

    def __init__(self, words: Sequence[Any], whole: Collection[str] = (), for_hydra: bool = False) -> None:
        if not isinstance(words, list | tuple) or not words:
            raise TypeError(
                f"command must be a list of words, as in ['python', 'train.py', '${{args}}']; got {words!r}"
            )
        self._words, self._whole = [checked(word) for word in words], whole
        self._for_hydra = for_hydra
        if VERL in self._words and (macro := next((one for one in self._words if one in _WITH_HYPHENS), None)):
            raise ValueError(f"{macro} gives --name, and verl takes name=value. Use ${{args_no_hyphens}}.")
        if spans := _NODES.search(" ".join(self._words)):
            raise ValueError(f"the command has {spans[0]}, but {ONE_NODE}")

    @property
    def passes_config(self) -> bool:
        return any(word in _FOR_THE_CONFIG for word in self._words)

    def words(self, config: dict[str, Any], json_file: str) -> list[str]:
        named = [(name, _for_hydra(value) if self._for_hydra else value) for name, value in self._named(config, "")]
        macros = {macro: [word for pair in named for word in form(*pair)] for macro, form in _FORMS.items()} | {
            "${args_json}": [as_json(config)],
            "${args_json_file}": [json_file],
            "${env}": ["/usr/bin/env"],
            "${interpreter}": [sys.executable],
        }
        return [one for word in self._words for one in macros.get(word, [word])]

    def _named(self, config: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in config.items():
            if isinstance(value, dict) and value and f"{prefix}{key}" not in self._whole:
                yield from self._named(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value


def _for_hydra(value: Any, inner: bool = False) -> Any:
    """Hydra reads Python's ``None`` as text, and takes no quotes around a key. Text may be in its own grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_for_hydra(one, True)}" for key, one in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(str(_for_hydra(one, True)) for one in value) + "]"
    return "null" if value is None else repr(str(value)) if inner and isinstance(value, str) else value


def as_json(config: dict[str, Any]) -> str:
    return json.dumps(config, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))


def checked(word: Any) -> str:
    """The word with its environment variables, which are the driver's. Hydra's ``a=${b}`` stays as it is."""
    if isinstance(word, bool) or not isinstance(word, str | int | float | os.PathLike):
        raise TypeError(f"each word of a command must be text or a number, got {word!r}")
    text = str(word)
    if text not in _MACROS and (macro := next((one for one in _MACROS if one in text), None)):
        raise ValueError(f"{macro} must be a word of its own, as no shell splits {text!r}")
    if text not in _MACROS and re.fullmatch(r"\$\{\w+\}", text):
        raise ValueError(f"{text} is not one of the macros: {', '.join(_MACROS)} and ${{envvar:NAME}}")
    return re.sub(r"\$\{envvar:(\w+)\}", _variable, text)


def _variable(macro: re.Match[str]) -> str:
    if macro[1] not in os.environ:
        raise ValueError(f"the command has {macro[0]}, and {macro[1]} is not set")
    return os.environ[macro[1]]
