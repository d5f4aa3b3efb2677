"""How each kind of argument parser wants a value spelt. ``words.py`` builds a trial's command from these."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from enum import Enum
from typing import Any

# TRL's command with one of its subcommands, or one of the scripts behind it.
_RUNS_TRL = re.compile(r"(^|[ /])trl (dpo|grpo|kto|reward|rloo|sft|distillation)\b|(^|[ /])trl[./](scripts|cli)\b")


class Parser(Enum):
    PLAIN = "plain"  # Unknown, so it gets what W&B gives: Python's own spelling.
    HUGGING_FACE = "HfArgumentParser"
    JSON = "jsonargparse"
    HYDRA = "Hydra"


def parser_of(trainer: str | None, words: Sequence[str]) -> Parser:
    """Tell which parser reads the program's ``--name`` options."""
    if trainer == "verl":
        return Parser.HYDRA
    if trainer == "lightning":
        return Parser.JSON
    if trainer in ("trl", "transformers") or words[0] == "trl" or _RUNS_TRL.search(" ".join(words)):
        return Parser.HUGGING_FACE
    return Parser.PLAIN


def option(name: str, value: Any, parser: Parser, equals: bool) -> list[str]:
    """Spell ``--name=value``, or without ``equals`` as ``--name value``."""
    if is_left_out(value, parser):
        return []
    if parser is Parser.HUGGING_FACE and isinstance(value, list | tuple):
        return [f"--{name}", *(_item(item) for item in value)]
    if equals:
        return [f"--{name}={text(value, parser)}"]
    return [f"--{name}", text(value, parser)]


def is_left_out(value: Any, parser: Parser) -> bool:
    """Tell whether the parser has no word for the value. HfArgumentParser would take ``None`` for text."""
    if parser is not Parser.HUGGING_FACE:
        return False
    return value is None or (isinstance(value, list | tuple) and not value)


def takes_whole(name: str, parser: Parser) -> bool:
    """Tell whether a group of parameters is one option. HfArgumentParser has no dotted names for its dicts."""
    return parser is Parser.HUGGING_FACE and name.endswith(("_kwargs", "_config", "deepspeed"))


def text(value: Any, parser: Parser) -> str:
    """Spell a value as one word."""
    if parser is Parser.HYDRA:
        return _for_hydra(value)
    if parser is not Parser.PLAIN and (value is None or isinstance(value, dict | list | tuple)):
        return as_json(value)
    return str(value)


def as_json(value: Any) -> str:
    return json.dumps(value, default=_plain)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value)


def _item(value: Any) -> str:
    if isinstance(value, float) and value < 0:
        return format(Decimal(str(value)), "f")  # argparse takes -1e-05 for an option.
    return text(value, Parser.HUGGING_FACE)


def _for_hydra(value: Any, inner: bool = False) -> str:
    """Spell a value in Hydra's grammar, which has no quotes around a key. Bare text may already be in that grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_for_hydra(item, inner=True)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_for_hydra(item, inner=True) for item in value) + "]"
    if value is None:
        return "null"
    if inner and isinstance(value, str):
        return repr(str(value))
    return str(value)
