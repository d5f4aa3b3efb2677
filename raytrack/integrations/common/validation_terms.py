"""Make all trials of a sweep validate alike. The first to begin sets the terms, and the others take them.

So a sweep that varies the sampling, under any name, is scored at one of its values, and any other keeps the user's own.
The trials meet in the sweep's storage. Until one has reported a validation, the terms hold only for this run of the
sweep, so that a first try which failed can be mended.
"""

import hashlib
import json
import random
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from raytrack._log import logger
from raytrack.store.folder import Folder
from raytrack.store.location import SWEEP

_SETTLED = "terms.json"
_CLAIM = ".claim"
_CLAIM_SECONDS = 30.0  # A claim that stands for longer belongs to a trial that died.


@dataclass(frozen=True)
class Terms:
    """How a trial validates. ``weights`` are those of the rewards whose sum decides a pass."""

    sampling: dict[str, Any] = field(default_factory=dict)
    k: int = 1
    prompts: int | None = None
    threshold: float | None = None
    weights: list[float] = field(default_factory=list)


class Agreement:
    """One trial's part in agreeing on the terms. Only rank 0 has one.

    ``run`` is any text that tells this run of the sweep from earlier ones.
    Terms that a trainer learns at different moments have a ``topic`` each.
    """

    def __init__(self, trial: Folder, run: str, topic: str) -> None:
        self._folder = trial.parent / SWEEP / "validation" / topic
        self._run = _digest(run)
        self._claim = f"{self._run}.{_digest(trial.name)}{_CLAIM}"

    def join(self, proposed: Terms) -> Terms:
        """Return the sweep's terms, which are ``proposed`` if this trial is the first."""
        chosen = f"{self._run}.json"
        deadline = time.monotonic() + _CLAIM_SECONDS
        while True:
            terms = self._read(_SETTLED) or self._read(chosen)
            if terms is not None:
                return terms
            # Each writes its claim before it looks, so of two at once at least one sees the other.
            self._folder.create()
            self._folder.write(self._claim, b"claim")
            rivals = [name for name in self._claims() if name != self._claim]
            if not rivals and self._read(chosen) is None:
                self._write(chosen, proposed)
            self._folder.discard([self._claim])
            if not rivals:
                return self._read(chosen) or proposed
            if time.monotonic() > deadline:
                self._remove_claims(rivals)
            time.sleep(random.SystemRandom().uniform(0.01, 0.3))  # Not from the generator that training draws from.

    def settle(self, terms: Terms) -> None:
        """Keep the terms for later runs of the sweep. Call it before a validation is reported."""
        if self._read(_SETTLED) is not None:
            return
        try:
            self._write(_SETTLED, terms)
        except FileNotFoundError:  # Another trial wrote the same file at the same moment.
            if self._read(_SETTLED) is None:
                raise

    def _claims(self) -> list[str]:
        return [name for name in self._folder.files() if name.startswith(self._run) and name.endswith(_CLAIM)]

    def _remove_claims(self, names: list[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._folder.delete_file(name)

    def _read(self, name: str) -> Terms | None:
        if not self._folder.has(name):
            return None
        text = self._folder.read(name)
        if not text:  # On Azure a file is empty while it is being written.
            return None
        return Terms(**json.loads(text))

    def _write(self, name: str, terms: Terms) -> None:
        self._folder.write(name, json.dumps(asdict(terms)).encode())


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def described(sampling: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value:g}" for name, value in sampling.items() if value is not None)


def announce_sampling(configured: dict[str, Any], agreed: dict[str, Any]) -> None:
    changed = {name: value for name, value in agreed.items() if configured.get(name) != value}
    if changed:
        settings = ", ".join(f"{name}={value}" for name, value in changed.items())
        logger.info(f"This trial validates with {settings}, as the sweep's first did, so that their scores compare.")


def conflict(proposed: Terms, agreed: Terms) -> str | None:
    """Say why a trial's pass@k cannot be ranked with the others', whatever sampling it takes."""
    if proposed.prompts != agreed.prompts:
        return (
            f"this trial validates on {proposed.prompts} prompts and the sweep's first on {agreed.prompts}, so their "
            "scores cannot be ranked together. Give all trials the same validation data, or the sweep another name."
        )
    if proposed.threshold != agreed.threshold:
        return (
            f"this trial's threshold is {proposed.threshold} and that of the sweep's first was {agreed.threshold}, so "
            "their scores cannot be ranked together. Give all trials the same threshold, or the sweep another name."
        )
    return None
