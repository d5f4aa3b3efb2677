"""The YAML loader for sweep files, which ``entries.py`` uses. It limits size and depth, and reads numbers as meant."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

TAG = "tag:yaml.org,2002:"
MOST_BYTES = 2**20
TOO_LARGE = f"a sweep file can have at most {MOST_BYTES >> 20} MiB"
_MOST_LEVELS = 32
_TOO_DEEP = f"a sweep file can be nested at most {_MOST_LEVELS} levels deep"

_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+|[-+]\.\d+")
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0\d+|\d+(:[\d.]+)+)")
# Characters that come with text pasted from a page. YAML would take them for part of a word.
_PASTED = {
    r"^\xa0|\xa0$|[:-]\xa0": "it has a non-breaking space. Type a plain one.",
    r"^[\u201c\u2018].*[\u201d\u2019]$": "it has curly quotes. Type straight ones.",
}


class OverLimit(yaml.MarkedYAMLError):
    """The YAML is valid, but reading it would take too long, or never end."""


@dataclass(frozen=True)
class _Extent:
    """The size and depth of a node, with its aliases written out."""

    characters: int
    levels: int


class Loader(yaml.SafeLoader):
    """Loads YAML within the limits, and without the surprises of YAML 1.1.

    By that standard ``1e-5`` is text, ``010`` is 8, ``1:30`` is 90 and ``2025-01-31`` a date. Nobody means that.
    """

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._extents: dict[yaml.Node, _Extent] = {}  # Of the nodes that are complete.
        self._level = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        if self._level >= _MOST_LEVELS:
            raise OverLimit(problem=_TOO_DEEP, problem_mark=event.start_mark)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1

        if isinstance(event, yaml.AliasEvent):
            if node not in self._extents:
                problem = f"the alias *{event.anchor} is inside what it names, a cycle that a sweep file cannot have"
                raise OverLimit(problem=problem, problem_mark=event.start_mark)
            return node

        extent = self._extent_of(node)
        self._extents[node] = extent
        if extent.levels > _MOST_LEVELS:
            raise OverLimit(problem=_TOO_DEEP, problem_mark=event.start_mark)
        if extent.characters > MOST_BYTES:
            raise OverLimit(problem=f"{TOO_LARGE}, with its aliases written out", problem_mark=event.start_mark)
        return node

    def _extent_of(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1 + len(node.value), 1)
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        extents = [self._extents[child] for child in children]
        deepest = max((extent.levels for extent in extents), default=0)
        return _Extent(1 + sum(extent.characters for extent in extents), 1 + deepest)

    def scan_plain(self) -> yaml.ScalarToken:
        token = super().scan_plain()
        for pattern, problem in _PASTED.items():
            if re.search(pattern, token.value):
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        return token

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        is_unquoted_scalar = kind is yaml.ScalarNode and implicit[0]
        if not is_unquoted_scalar:
            return tag
        if _FLOAT.fullmatch(value):
            return f"{TAG}float"
        if tag in (f"{TAG}timestamp", f"{TAG}value") or _OCTAL_OR_BASE_60.fullmatch(value):
            return f"{TAG}str"
        return tag
