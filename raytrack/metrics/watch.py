"""Tell a misspelt metric from one that is reported only now and then."""

from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any

from raytrack._log import Once
from raytrack.metrics.lookup import MISSING, ambiguity, find, names, sibling, suggest


def _resembles(name: str, other: str) -> bool:
    """A slip of a letter or two, a group left out, or a name cut short. ``train/loss`` is no slip for ``val/loss``."""
    if other.endswith(f"/{name}"):
        return True
    if sibling(name, "") == sibling(other, "") != "" and (other.startswith(name) or name.startswith(other)):
        return True
    if abs(len(name) - len(other)) > 2:
        return False
    shared = sum(block.size for block in SequenceMatcher(None, name.lower(), other.lower()).get_matching_blocks())
    return max(len(name), len(other)) - shared <= min(2, len(name) // 4)


class NameWatch:
    """Watches reports until each expected name has been in one."""

    def __init__(self) -> None:
        self.missing: dict[str, tuple[str, bool]] = {}
        self.more_may_come = False  # Evaluators bring names of their own, possibly after a trial's end.
        self._found: set[str] = set()
        self._reported: set[str] = set()
        self._once = Once()

    def expect(self, name: str | None, role: str, fatal: bool = False) -> None:
        if name and name not in self._found and (fatal or name not in self.missing):
            self.missing[name] = role, fatal

    def observe(self, metrics: Mapping[str, Any]) -> None:
        for name in [name for name in self.missing if find(name, metrics) is not MISSING]:
            del self.missing[name]
            self._found.add(name)
            if doubt := ambiguity(name, metrics):
                self._once.warn(("ambiguous", name), doubt)
        if not self.missing or len(self._reported) > 20_000:
            return
        new = set(names({key: value for key, value in metrics.items() if key != "config"})) - self._reported
        self._reported |= new
        for name, (role, _) in self.missing.items():
            if close := sorted(other for other in new if _resembles(name, other))[:3]:
                message = f"{name!r}, {role}, has not been reported yet. Did you mean {' or '.join(map(repr, close))}?"
                self._once.warn(("lookalike", name), message)

    def trial_ended(self) -> None:
        """A whole trial without a name, but with one much like it, is a misspelling."""
        for name, (role, fatal) in self.missing.items():
            message = f"{name!r}, {role}, is in no report of a finished trial. {suggest(name, self._reported)}"
            if fatal and any(_resembles(name, other) for other in self._reported):
                raise ValueError(message)
            self._once.warn(("absent", name), message + ("" if fatal else " No checkpoint is deleted until it is."))
