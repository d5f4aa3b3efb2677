"""A bounded sample of what the model wrote."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

MOST_CHARACTERS = 2000
MOST_BYTES = 160_000  # Of one validation, compressed. A hundred trials of twenty then stay under 500 MB.
_MOST_TEXT = 16 * MOST_BYTES


def as_texts(completions: Any, total: int, sizes: np.ndarray | None) -> np.ndarray:
    """One for each of the ``total`` rewards, whose rows have these ``sizes``."""
    texts = completions.tolist() if hasattr(completions, "tolist") else completions
    if not isinstance(texts, list | tuple):
        raise ValueError(f"completions must be a list of texts, in the shape of the rewards; got {completions!r:.80}")
    if texts and all(isinstance(row, list | tuple | np.ndarray) for row in texts):
        if sizes is not None and list(map(len, texts)) != sizes.tolist():
            raise ValueError("the rows of completions are not as long as those of the rewards")
        texts = [text for row in texts for text in row]
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"completions must be strings; decode token ids and messages first. Got {text!r:.80}")
    if len(texts) != total:
        raise ValueError(f"completions has {len(texts)} entries for {total} rewards; give one for each reward")
    return np.fromiter(map(shortened, texts), object, total)


def sample(ids: Sequence[Any], prompt: np.ndarray, passed: np.ndarray, texts: np.ndarray) -> bytes:
    """The first passing and the first failing text of as many prompts as fit. ``prompt`` indexes ``ids``.

    Prompts are taken in the order of their ids' hashes, so that any two validations have kept much the same ones.
    """
    first = np.unique(2 * prompt + ~passed, return_index=True)[1]
    lines: dict[int, list[int]] = {}
    for at in first.tolist():
        lines.setdefault(int(prompt[at]), []).append(at)
    chosen, size = [], 0
    for place in sorted(lines, key=lambda place: hashlib.sha256(str(ids[place]).encode()).digest()):
        own = ([place, bool(passed[at]), texts[at].encode(errors="backslashreplace").decode()] for at in lines[place])
        chosen.append(b"\n".join(map(orjson.dumps, own)))
        if (size := size + len(chosen[-1])) > _MOST_TEXT:
            break
    # Far more than fits may have been chosen, so each try goes by how well the one before compressed.
    while len(packed := zlib.compress(b"\n".join(chosen), 4)) > MOST_BYTES:
        del chosen[int(0.97 * len(chosen) * MOST_BYTES / len(packed)) :]
    return packed


def unpack(packed: bytes) -> list[tuple[int, bool, str]]:
    """The place of each one's prompt among the ids, whether it passed, and its text."""
    return sorted(map(tuple, map(orjson.loads, zlib.decompress(packed).splitlines())))


def shortened(text: str) -> str:
    """The end is where the answer is."""
    half = MOST_CHARACTERS // 2
    return str(text) if len(text) <= MOST_CHARACTERS else f"{text[: half - 3]}[…]{text[-half:]}"
