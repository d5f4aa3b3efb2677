"""Read a sweep file as entries that know their line, so that every error can name it.

``raytrack sweep`` calls ``read``, and the rest of this folder takes the entries apart.
"""

import math
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import yaml

from raytrack.command.sweep_file.yaml_loader import MOST_BYTES, TAG, TOO_LARGE, Loader, OverLimit

_LIKE_A_NUMBER = re.compile(r"[-+]?\.?\d[-+\d.eE]*")
_ADVICE_BY_CHARACTER = {"'\\t'": "Indent with spaces, not tabs.", "'`'": "Remove the lines with Markdown's ```."}


@dataclass(frozen=True)
class Entry:
    """A value in a sweep file, or the whole file. Each way to read it raises a ``ValueError`` if it is not that."""

    file: str
    name: str  # With dots, from the top of the file.
    line: int
    node: yaml.Node

    def error(self, problem: str) -> ValueError:
        """Make an error whose sentence has this entry as its subject."""
        return ValueError(f"{self.file}, line {self.line}: {self.name or 'the file'} {problem}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report an error within the block as this entry's."""
        try:
            yield
        except (ValueError, TypeError, yaml.YAMLError) as error:
            raise self.error(f"cannot be used: {error}") from None

    @property
    def value(self) -> Any:
        with self.blamed():
            return Loader("").construct_object(self.node, deep=True)

    def text(self) -> str:
        """Read it as it was typed, so ``no`` and ``3.10`` stay that."""
        if not isinstance(self.node, yaml.ScalarNode) or (self.node.value == "" and not self.node.style):
            raise self.error("must be one word or line of text")
        return str(self.node.value)

    def choice(self, *choices: str) -> str:
        text = self.text()
        if text in choices:
            return text
        allowed = choices[-1]
        if len(choices) > 1:
            allowed = f"{', '.join(choices[:-1])} or {allowed}"
        raise self.error(f"must be {allowed}, not {text}")

    def number(self, above: float = -math.inf) -> float:
        """Read an int or a float, which keeps its type. It may be in quotes, as text cannot be meant here."""
        value = self.value
        if isinstance(value, str) and _LIKE_A_NUMBER.fullmatch(value):
            value = yaml.load(value, Loader)
        if type(value) in (int, float) and above < value < sys.float_info.max:
            number: float = value
            return number
        if math.isfinite(above):
            raise self.error(f"must be a number above {above:g}, not {value!r}")
        raise self.error(f"must be a number, not {value!r}")

    def count(self) -> int:
        """Read a whole number above 0."""
        number = self.number(above=0)
        if number % 1:
            raise self.error(f"must be a whole number, not {number!r}")
        return int(number)

    def items(self) -> list["Entry"]:
        """Read a list that is not empty."""
        if not isinstance(self.node, yaml.SequenceNode) or not self.node.value:
            raise self.error("must be a list with something in it")
        return [Entry(self.file, self.name, node.start_mark.line + 1, node) for node in self.node.value]

    def keys(self, known: Collection[str] | None = None, needed: Collection[str] = ()) -> dict[str, "Entry"]:
        """Read a mapping, with what its ``<<`` keys merge in.

        Args:
            known: The keys that it may have. By default it may have any.
            needed: The keys that it must have.
        """
        if not isinstance(self.node, yaml.MappingNode):
            if known:
                raise self.error(f"must have keys, such as {' or '.join(list(known)[:2])}")
            raise self.error("must have keys")

        merged: dict[str, Entry] = {}
        written: dict[str, Entry] = {}
        for key, node in self.node.value:
            line = key.start_mark.line + 1
            if key.tag == f"{TAG}merge":
                for source in self._merge_sources(line, node):
                    merged = source.keys(known) | merged
                continue
            entry = Entry(self.file, f"{self.name}.{key.value}".lstrip("."), line, node)
            if not isinstance(key, yaml.ScalarNode):
                raise entry.error("is not a name")
            if key.value in written:
                raise entry.error("is given twice")
            if known is not None and key.value not in known:
                raise entry.error(f"is not a key that raytrack can honour here. {_hint(key.value, known)}")
            written[key.value] = entry

        entries = merged | written
        for name in needed:
            if name not in entries:
                raise self.error(f"needs {name}")
        return entries

    def _merge_sources(self, line: int, node: yaml.Node) -> list["Entry"]:
        """List the mappings that a ``<<`` key names, which may be one or a list."""
        source = Entry(self.file, self.name, line, node)
        if isinstance(node, yaml.SequenceNode):
            return source.items()
        return [source]


def read(path: str) -> Entry:
    """Parse a sweep file, and return the entry for the whole of it."""
    with open(path, "rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"{path} is too large: {TOO_LARGE}")
    try:
        return Entry(path, "", 1, yaml.compose(content, Loader))
    except yaml.MarkedYAMLError as error:
        line = 1
        if error.problem_mark:
            line += error.problem_mark.line
        raise ValueError(f"{path}, line {line}: {_explained(error)}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not text in UTF-8: {str(error).splitlines()[0]}") from None


def _explained(error: yaml.MarkedYAMLError) -> str:
    if isinstance(error, OverLimit):
        return str(error.problem)
    message = f"this is not valid YAML: {error.problem}"
    for character, advice in _ADVICE_BY_CHARACTER.items():
        if f"character {character}" in str(error.problem):
            message += f". {advice}"
    return message


def _hint(unknown: str, known: Collection[str]) -> str:
    closest = get_close_matches(unknown, known, 1)
    if closest:
        return f"Did you mean {closest[0]}?"
    return f"It takes {', '.join(known)}."
