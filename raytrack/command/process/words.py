"""Turn a command with W&B's macros, and a trial's config, into the words of a process.

A sweep file or ``as_command`` makes a ``Command``, and ``program.py`` starts each trial with its words.
"""

import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from raytrack import _masking as masking
from raytrack.command.process import spelling
from raytrack.command.process.launchers import require_nodes
from raytrack.command.process.spelling import Parser, as_json

_WITH_HYPHENS = ("${args}", "${args_no_equals}", "${args_no_boolean_flags}")
_HYDRA_PREFIXES = {"${args_no_hyphens}": "", "${args_append_hydra}": "+", "${args_override_hydra}": "++"}
_FOR_THE_CONFIG = (*_WITH_HYPHENS, *_HYDRA_PREFIXES, "${args_json}", "${args_json_file}")
_MACROS = (*_FOR_THE_CONFIG, "${env}", "${interpreter}")
_VARIABLE = re.compile(r"\$\{envvar:(\w+)\}")
_SHORTEST_SECRET = 6  # A shorter one would be found in ordinary output.
VERL = "verl.trainer.main_ppo"
_NODES = re.compile(r"--(?:nnodes|num[-_]machines|num_nodes)[= ](?:(?P<least>\d+):)?(?P<most>\d+)")


class Command:
    """A command whose macros spell a config as the program's parser reads it.

    A dict in the config is a group of dotted names, unless its own name is among the ``whole``.
    With ``as_wandb``, every program but verl gets Python's spelling, whatever its parser.

    It holds the values of ``${envvar:NAME}``, and so carries them to the trials. Ray keeps a trainable in memory only.

    Attributes:
        template: The words with their macros, and with any secret that was typed out masked.
        variables: The values of the variables that it names, but for the secret ones.
    """

    def __init__(
        self,
        words: Sequence[Any],
        whole: Collection[str] = (),
        trainer: str | None = None,
        as_wandb: bool = False,
        nodes: int = 1,
    ) -> None:
        if not isinstance(words, list | tuple) or not words:
            raise TypeError(
                f"command must be a list of words, as in ['python', 'train.py', '${{args}}']; got {words!r}"
            )
        self._words = [checked(word) for word in words]
        self._whole = whole
        typed = [str(word) for word in words]
        self.template = masking.masked_words(typed)
        self.variables = _public_variables(typed)
        self._secrets = self._find_secrets(typed)

        self._option_parser = spelling.parser_of(trainer, self._words)
        self._override_parser = Parser.HYDRA
        if as_wandb and trainer != "verl":
            self._option_parser = Parser.PLAIN
            self._override_parser = Parser.PLAIN
        _refuse_options_for_verl(self._words)
        _refuse_other_node_count(self._words, nodes)

    @property
    def passes_config(self) -> bool:
        return any(word in _FOR_THE_CONFIG for word in self._words)

    def leaves_out(self, value: Any) -> bool:
        """Tell whether the program is given no option for this value, and so uses its default."""
        has_options = any(word in _WITH_HYPHENS for word in self._words)
        return has_options and spelling.is_left_out(value, self._option_parser)

    @property
    def public_words(self) -> list[str]:
        """The template, with the values of the variables that are no secrets."""
        return [_VARIABLE.sub(lambda macro: self.variables.get(macro[1], macro[0]), word) for word in self.template]

    def words(self, config: dict[str, Any], json_file: str) -> list[str]:
        """Make the words that a trial's process is started with."""
        return self._expand(self._words, config, json_file)

    def shown_words(self, config: dict[str, Any], json_file: str) -> list[str]:
        """Make the same words without their secrets, to be printed or stored."""
        return self._expand(self.public_words, config, json_file)

    def without_secrets(self, text: str) -> str:
        """Mask the command's secrets in a program's output."""
        for secret in self._secrets:
            text = text.replace(secret, masking.MASK)
        return text

    def _find_secrets(self, typed: list[str]) -> list[str]:
        """List the command's secrets. The longest comes first, as one may be a part of another."""
        secrets = masking.secrets_in(" ".join(self._words))
        for name in _VARIABLE.findall(" ".join(typed)):
            if name not in self.variables:
                secrets.add(os.environ[name])
        long_enough = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
        return sorted(long_enough, key=len, reverse=True)

    def _expand(self, template: list[str], config: dict[str, Any], json_file: str) -> list[str]:
        fixed = {
            "${args_json}": as_json(config),
            "${args_json_file}": json_file,
            "${env}": "/usr/bin/env",
            "${interpreter}": sys.executable,
        }
        words: list[str] = []
        for word in template:
            if word in _WITH_HYPHENS:
                words += self._options(word, config)
            elif word in _HYDRA_PREFIXES:
                words += self._overrides(_HYDRA_PREFIXES[word], config)
            else:
                words.append(fixed.get(word, word))
        return words

    def _options(self, macro: str, config: dict[str, Any]) -> Iterator[str]:
        """Spell a config as ``--name`` options."""
        for name, value in self._named(config, self._option_parser):
            if macro == "${args_no_boolean_flags}" and isinstance(value, bool):
                if value:
                    yield f"--{name}"
            else:
                yield from spelling.option(name, value, self._option_parser, equals=macro != "${args_no_equals}")

    def _overrides(self, prefix: str, config: dict[str, Any]) -> Iterator[str]:
        """Spell a config as Hydra's ``name=value`` overrides."""
        for name, value in self._named(config, self._override_parser):
            yield f"{prefix}{name}={spelling.text(value, self._override_parser)}"

    def _named(self, config: dict[str, Any], parser: Parser, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Give each value of a config with its dotted name."""
        for key, value in config.items():
            name = f"{prefix}{key}"
            is_whole = name in self._whole or spelling.takes_whole(name, parser)
            if isinstance(value, dict) and value and not is_whole:
                yield from self._named(value, parser, f"{name}.")
            else:
                yield name, value


def checked(word: object) -> str:
    """Check one word of a command, and fill in its variables from this process's environment.

    Hydra's ``a=${b}`` stays as it is.
    """
    if isinstance(word, bool) or not isinstance(word, str | int | float | os.PathLike):
        raise TypeError(f"each word of a command must be text or a number, got {word!r}")
    text = str(word)
    if text in _MACROS:
        return text
    for macro in _MACROS:
        if macro in text:
            raise ValueError(f"{macro} must be a word of its own, as no shell splits {masking.masked(text)!r}")
    if re.fullmatch(r"\$\{\w+\}", text):
        raise ValueError(f"{text} is not one of the macros: {', '.join(_MACROS)} and ${{envvar:NAME}}")
    return _VARIABLE.sub(_variable, text)


def _refuse_options_for_verl(words: list[str]) -> None:
    if VERL not in words:
        return
    for word in words:
        if word in _WITH_HYPHENS:
            raise ValueError(f"{word} gives --name, and verl takes name=value. Use ${{args_no_hyphens}}.")


def _refuse_other_node_count(words: list[str], nodes: int) -> None:
    """Refuse at once what the launcher's hook would refuse in the first trial."""
    for option in _NODES.finditer(" ".join(words)):
        most = int(option["most"])
        require_nodes(option[0], int(option["least"] or most), most, nodes)


def _variable(macro: re.Match[str]) -> str:
    if macro[1] not in os.environ:
        raise ValueError(f"the command has {macro[0]}, and {macro[1]} is not set")
    return os.environ[macro[1]]


def _public_variables(typed: list[str]) -> dict[str, str]:
    """Read the variables that the words name. One is secret by its own name, or by the option that it is given to."""
    public = " ".join(masking.masked_words([checked(word) for word in typed]))
    variables = {}
    for name in _VARIABLE.findall(" ".join(typed)):
        value = os.environ[name]
        if not masking.is_secret_variable(name, value) and masking.masked(value) in public:
            variables[name] = masking.masked(value)
    return variables
