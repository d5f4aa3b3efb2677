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
    """Check the completions, and return one text for each of the ``total`` rewards, whose rows have these ``sizes``."""
    texts = completions
    if hasattr(completions, "tolist"):
        texts = completions.tolist()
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
    prompt_and_failure = 2 * prompt + ~passed
    _, firsts = np.unique(prompt_and_failure, return_index=True)
    rollouts_of: dict[int, list[int]] = {}
    for rollout in firsts.tolist():
        rollouts_of.setdefault(int(prompt[rollout]), []).append(rollout)

    chosen = []
    size = 0
    for place in sorted(rollouts_of, key=lambda place: hashlib.sha256(str(ids[place]).encode()).digest()):
        lines = []
        for rollout in rollouts_of[place]:
            text = texts[rollout].encode(errors="backslashreplace").decode()
            lines.append(orjson.dumps([place, bool(passed[rollout]), text]))
        chosen.append(b"\n".join(lines))
        size += len(chosen[-1])
        if size > _MOST_TEXT:
            break
    return _pack(chosen)


def _pack(entries: list[bytes]) -> bytes:
    """Compress as many of the first entries as fit."""
    while True:
        packed = zlib.compress(b"\n".join(entries), 4)
        if len(packed) <= MOST_BYTES:
            return packed
        # There may be far more than fit, so each try goes by how well the one before compressed.
        fitting = int(0.97 * len(entries) * MOST_BYTES / len(packed))
        entries = entries[:fitting]


def unpack(packed: bytes) -> list[tuple[int, bool, str]]:
    """The place of each one's prompt among the ids, whether it passed, and its text."""
    return sorted(map(tuple, map(orjson.loads, zlib.decompress(packed).splitlines())))


def shortened(text: str) -> str:
    """Cut the middle out of a long text. The end stays, as that is where the answer is."""
    if len(text) <= MOST_CHARACTERS:
        return str(text)
    half = MOST_CHARACTERS // 2
    return f"{text[: half - 3]}[…]{text[-half:]}"
