"""The ids of validation prompts, for TRL and verl. A prompt has the same one in any sweep and in any order."""

import hashlib
from collections import Counter
from typing import Any


def prompt_label(prompt: str | list[dict[str, Any]]) -> str:
    """Label a text or a conversation with the start of what the user last asks, and a digest of all the text."""
    if isinstance(prompt, str):
        texts = [prompt]
        asked = []
    else:
        texts = [text_of(turn.get("content")) for turn in prompt]
        asked = [text for text, turn in zip(texts, prompt, strict=True) if _is_from_user(turn)]
    shown = (asked or texts)[-1]
    start = " ".join(shown.split())[:48]
    digest = hashlib.sha256(ascii(texts).encode()).hexdigest()[:8]
    return f"{start} #{digest}"


def _is_from_user(turn: object) -> bool:
    return isinstance(turn, dict) and turn["role"] == "user"


def text_of(content: str | list[dict[str, Any]] | None) -> str:
    """Return the text in a turn's content, which may be a list of parts such as texts and images."""
    if isinstance(content, str):
        return content
    return " ".join(part.get("text") or "" for part in content or ())


class UniqueLabels:
    """Numbers the repeats of a label within a dataset, so that each counts as a prompt of its own."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str | None, str]] = Counter()

    def add(self, dataset: str | None, label: str) -> str:
        self._counts[dataset, label] += 1
        count = self._counts[dataset, label]
        if count == 1:
            return label
        return f"{label} ({count})"
