"""Read YAML so that each value knows its line."""

import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from math import isfinite
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
_MOST_BYTES, _MOST_LEVELS = 2**20, 32
_TOO_LARGE = f"a sweep file can have at most {_MOST_BYTES >> 20} MiB"
_NO_TOKEN = {"'\\t'": "Indent with spaces, not tabs.", "'`'": "Remove the lines with Markdown's ```."}
# Pasted from a page. YAML would take them for part of a word.
_PASTED = {
    r"^\xa0|\xa0$|[:-]\xa0": "it has a non-breaking space. Type a plain one.",
    r"^[\u201c\u2018].*[\u201d\u2019]$": "it has curly quotes. Type straight ones.",
}


class _OverLimit(yaml.MarkedYAMLError):
    """The YAML is valid, but reading it would take too long, or never end."""


@dataclass(frozen=True)
class _Extent:
    """Of a node, with its aliases written out."""

    characters: int
    levels: int


class _Loader(yaml.SafeLoader):
    """By YAML 1.1, ``1e-5`` is text, ``010`` is 8, ``1:30`` is 90 and ``2025-01-31`` a date. Nobody means that."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._extents: dict[yaml.Node, _Extent] = {}  # Of the nodes that are complete.
        self._level = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        too_deep = f"a sweep file can be nested at most {_MOST_LEVELS} levels deep"
        if self._level >= _MOST_LEVELS:
            raise _OverLimit(problem=too_deep, problem_mark=event.start_mark)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1

        if isinstance(event, yaml.AliasEvent):
            if node not in self._extents:
                problem = f"the alias *{event.anchor} is inside what it names, a cycle that a sweep file cannot have"
                raise _OverLimit(problem=problem, problem_mark=event.start_mark)
            return node
        extent = self._extents[node] = self._extent_of(node)
        if extent.levels > _MOST_LEVELS:
            raise _OverLimit(problem=too_deep, problem_mark=event.start_mark)
        if extent.characters > _MOST_BYTES:
            raise _OverLimit(problem=f"{_TOO_LARGE}, with its aliases written out", problem_mark=event.start_mark)
        return node

    def _extent_of(self, node: Any) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1 + len(node.value), 1)
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        extents = [self._extents[child] for child in children]
        deepest = max((extent.levels for extent in extents), default=0)
        return _Extent(1 + sum(extent.characters for extent in extents), 1 + deepest)

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        for pattern, problem in _PASTED.items():
            if re.search(pattern, token.value):
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        return token

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+|[-+]\.\d+", value):
            return f"{_TAG}float"
        is_text = tag in (f"{_TAG}timestamp", f"{_TAG}value") or re.fullmatch(r"[-+]?(0\d+|\d+(:[\d.]+)+)", value)
        return f"{_TAG}str" if is_text else tag


@dataclass(frozen=True)
class Entry:
    file: str
    name: str  # With dots, from the top of the file.
    line: int
    node: Any

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.file}, line {self.line}: {self.name or 'the file'} {problem}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, yaml.YAMLError) as error:
            raise self.error(f"cannot be used: {error}") from None

    @property
    def value(self) -> Any:
        with self.blamed():
            return _Loader("").construct_object(self.node, deep=True)

    def text(self) -> str:
        """As it was typed, so ``no`` and ``3.10`` stay that."""
        if not isinstance(self.node, yaml.ScalarNode) or (self.node.value == "" and not self.node.style):
            raise self.error("must be one word or line of text")
        return str(self.node.value)

    def choice(self, *choices: str) -> str:
        if (text := self.text()) not in choices:
            raise self.error(f"must be {', '.join(choices[:-1])}{' or ' * (len(choices) > 1)}{choices[-1]}, not {text}")
        return text

    def number(self, above: float = float("-inf")) -> Any:
        """In quotes too, as nothing else can stand here."""
        if isinstance(value := self.value, str) and re.fullmatch(r"[-+]?\.?\d[-+\d.eE]*", value):
            value = yaml.load(value, _Loader)
        if type(value) not in (int, float) or not (above < value < sys.float_info.max):
            raise self.error(f"must be a number{f' above {above:g}' * isfinite(above)}, not {value!r}")
        return value

    def count(self) -> int:
        if (value := self.number(above=0)) % 1:
            raise self.error(f"must be a whole number, not {value!r}")
        return int(value)

    def items(self) -> list["Entry"]:
        if not isinstance(self.node, yaml.SequenceNode) or not self.node.value:
            raise self.error("must be a list with something in it")
        return [Entry(self.file, self.name, node.start_mark.line + 1, node) for node in self.node.value]

    def keys(self, known: Collection[str] | None = None, needed: Collection[str] = ()) -> dict[str, "Entry"]:
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error("must have keys" + (f", such as {' or '.join([*known][:2])}" if known else ""))
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, node in self.node.value:
            entry = Entry(self.file, f"{self.name}.{key.value}".lstrip("."), key.start_mark.line + 1, node)
            if key.tag == f"{_TAG}merge":
                entry = Entry(self.file, self.name, entry.line, node)
                for source in entry.items() if isinstance(node, yaml.SequenceNode) else [entry]:
                    merged = source.keys(known) | merged
            elif not isinstance(key, yaml.ScalarNode) or key.value in own:
                raise entry.error("is given twice" if isinstance(key, yaml.ScalarNode) else "is not a name")
            elif known is not None and key.value not in known:
                close = get_close_matches(key.value, known, 1)
                hint = f"Did you mean {close[0]}?" if close else f"It takes {', '.join(known)}."
                raise entry.error(f"is not a key that raytrack can honour here. {hint}")
            else:
                own[key.value] = entry
        if missing := [name for name in needed if name not in merged | own]:
            raise self.error(f"needs {missing[0]}")
        return merged | own


def read(path: str) -> Entry:
    with open(path, "rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise ValueError(f"{path} is too large: {_TOO_LARGE}")
    try:
        return Entry(path, "", 1, yaml.compose(content, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if isinstance(error, _OverLimit):
            raise ValueError(f"{path}, line {line}: {error.problem}") from None
        advice = "".join(f". {fix}" for found, fix in _NO_TOKEN.items() if f"character {found}" in str(error.problem))
        raise ValueError(f"{path}, line {line}: this is not valid YAML: {error.problem}{advice}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not text in UTF-8: {str(error).splitlines()[0]}") from None
