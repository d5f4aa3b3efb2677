"""Tell a misspelt metric from one that is reported only now and then."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from enum import Enum
from typing import Any

from raytrack._log import Once
from raytrack.metrics.lookup import MISSING, ambiguity, find, names, sibling, suggest

_SUMMARIES = ("min", "max", "best", "last", "first", "mean")  # W&B's, as in ``val_loss.min``.
# Ray adds these to every report, so no program meant one of them.
_RAYS_NAMES = {"checkpoint_dir_name", "date", "done", "experiment_tag", "hostname", "node_ip", "pid", "timestamp"}
_RAYS_NAMES |= {"iterations_since_restore", "should_checkpoint", "training_iteration", "trial_id"}
_RAYS_NAMES |= {"time_since_restore", "time_this_iter_s", "time_total_s"}


class Need(Enum):
    """What it means when no report has a scheduler's metric."""

    USUAL = "an error if a name much like it is reported, else a warning"
    NAMED = "an error, as the sweep file names it"
    ASSUMED = "an error, as the sweep file has no metric and its trials must be ranked"
    OPTIONAL = "nothing, as the sweep file has no metric and its trials may go unranked"


@dataclass(frozen=True)
class _Expected:
    role: str
    fatal: bool


def _resembles(name: str, other: str) -> bool:
    """Tell whether ``name`` may be ``other`` with a slip of a letter or two, a group left out, or its end cut off.

    ``train/loss`` is no slip for ``val/loss``.
    """
    if other.endswith(f"/{name}"):
        return True
    in_one_group = "/" in name and sibling(name, "") == sibling(other, "")
    if in_one_group and (other.startswith(name) or name.startswith(other)):
        return True
    if abs(len(name) - len(other)) > 2:
        return False
    shared = sum(block.size for block in SequenceMatcher(None, name.lower(), other.lower()).get_matching_blocks())
    return max(len(name), len(other)) - shared <= min(2, len(name) // 4)


def _is_respelt(name: str, other: str) -> bool:
    """Tell whether two names differ only in case, in separators, or by one slip in one word."""
    if (name, other) == ("train_loss", "train/loss"):  # transformers logs both, and the former only at the end.
        return False
    words = _words(name)
    other_words = _words(other)
    if "".join(words) == "".join(other_words):
        return re.findall(r"\d+", name) == re.findall(r"\d+", other)
    if len(words) != len(other_words):
        return False
    differing = [pair for pair in zip(words, other_words, strict=True) if pair[0] != pair[1]]
    if len(differing) != 1:
        return False
    short, long = sorted(differing[0], key=len)
    return _lacks_a_letter(short, long)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+|[^\w\s/.:-]", name.lower())


def _lacks_a_letter(short: str, long: str) -> bool:
    """Tell whether ``short`` is ``long`` less a doubled letter, or less one inside a long word.

    A letter at a word's end, or in a short word, often makes another metric: mse and rmse, mae and mape.
    """
    if not long.isalpha() or len(long) < 4:
        return False
    for index in range(1, len(long)):
        is_doubled = long[index] == long[index - 1]
        is_inside = len(long) >= 6 and index < len(long) - 1
        if (is_doubled or is_inside) and long[:index] + long[index + 1 :] == short:
            return True
    return False


class NameWatch:
    """Watches reports until each expected name has been in one.

    ``metric`` is the scheduler's, and ``need`` says how its absence is taken, whoever else expects it.
    """

    def __init__(self, metric: str | None = None, need: Need = Need.USUAL) -> None:
        self.missing: dict[str, _Expected] = {}
        self.more_may_come = False  # Evaluators bring names of their own, possibly after a trial's end.
        self._metric = metric
        self._need = need
        self._found: set[str] = set()
        self._reported: set[str] = set()
        self._once = Once()

    def expect(self, name: str | None, role: str, fatal: bool = False) -> None:
        """Watch for a name. ``role`` says in messages what it is for. With ``fatal``, a likely slip ends the sweep."""
        if name == self._metric and self._need is Need.OPTIONAL:
            return
        if name and name not in self._found and (fatal or name not in self.missing):
            self.missing[name] = _Expected(role, fatal)

    def observe(self, metrics: Mapping[str, Any]) -> str | None:
        """Take a report. Returns the reason to end the sweep, if it shows that the sweep file's metric is wrong."""
        for name in [name for name in self.missing if find(name, metrics) is not MISSING]:
            del self.missing[name]
            self._found.add(name)
            doubt = ambiguity(name, metrics)
            if doubt:
                self._once.warn(("ambiguous", name), doubt)
        if not self.missing or len(self._reported) > 20_000:
            return None
        without_config = {key: value for key, value in metrics.items() if key != "config"}
        new = set(names(without_config)) - self._reported
        self._reported |= new
        for name, expected in self.missing.items():
            close = sorted(other for other in new if _resembles(name, other))[:3]
            if close and not self._is_required(name):
                guesses = " or ".join(map(repr, close))
                message = f"{name!r}, {expected.role}, has not been reported yet. Did you mean {guesses}?"
                self._once.warn(("lookalike", name), message)
        if self._need is Need.NAMED and self._metric in self.missing:
            return _sure_mistake(self._metric, new - _RAYS_NAMES)
        return None

    def trial_ended(self, whole: bool = True) -> None:
        """Raise if a name must be wrong, now that a trial has ended without it. One cut short is not ``whole``."""
        for name, expected in self.missing.items():
            if self._is_required(name):
                if whole:
                    raise ValueError(self._never_reported(name))
                continue
            message = f"{name!r}, {expected.role}, is in no report of a finished trial. {suggest(name, self._reported)}"
            if not expected.fatal:
                message += " No checkpoint is deleted until it is."
            elif any(_resembles(name, other) for other in self._reported):
                raise ValueError(message)
            self._once.warn(("absent", name), message)

    def _is_required(self, name: str) -> bool:
        return name == self._metric and self._need in (Need.NAMED, Need.ASSUMED)

    def _never_reported(self, name: str) -> str:
        nearest = suggest(name, self._reported - _RAYS_NAMES)
        if self._need is Need.ASSUMED:
            return (
                f"The sweep file has no metric to rank its trials by, and a trial has ended without {name!r}, the "
                f"default. {nearest} Give the file a metric, and run the same command again."
            )
        return (
            f"The sweep file's metric is {name!r}, and a trial has ended without any having reported it. {nearest} "
            "Correct metric.name, and run the same command again."
        )


def _sure_mistake(name: str, reported: set[str]) -> str | None:
    base, _, suffix = name.rpartition(".")
    if suffix in _SUMMARIES and base in reported:
        return (
            f"The sweep file's metric {name!r} is W&B's summary of {base!r}, and raytrack ranks by the values that are "
            f"logged. Set metric.name to {base!r}: a trial then counts with its best one."
        )
    respelt = sorted(other for other in reported if _is_respelt(name, other))
    if respelt:
        return (
            f"The sweep file's metric is {name!r}, and the program reports {respelt[0]!r}. Correct metric.name, and "
            f"run the same command again. If the program does report {name!r} later, leave the file as it is."
        )
    return None
