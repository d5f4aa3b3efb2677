"""See the reward of each rollout that a TRL trainer scores, and the prompt that it answers."""

import hashlib
import inspect
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrack.integrations.common.wrapping import wrap
from raytrack.passk.completions import shortened

PROMPT = "raytrack_prompt"  # A column of the evaluation's data, which is taken off before TRL sees a batch.


class Prompt(NamedTuple):
    dataset: str | None
    row: int
    label: str


class Numbered(torch.utils.data.Dataset):
    """A dataset whose rows say which they are. Each comes ``repeats`` times."""

    def __init__(self, dataset: Any, name: str | None) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
            dataset = list(iter(dataset))  # A stream is read once, so that each validation has the same prompts.
        self._dataset, self._name, self.repeats = dataset, name, 1

    def __len__(self) -> int:
        return len(self._dataset) * self.repeats

    def __getattr__(self, name: str) -> Any:
        """A user's callback may use the trainer's dataset. Python and torch must find none of its special methods."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int):
            return self._dataset[index]
        if index >= len(self):
            raise IndexError(index)
        index %= len(self._dataset)
        row = self._dataset[index]
        # An environment may supply the prompt.
        label = prompt_label(row["prompt"]) if row.get("prompt") else f"row {index}"
        return {**row, PROMPT: Prompt(self._name, index, label)}


def prompt_label(prompt: Any) -> str:
    """The start of what the user asks, and a digest of all the text. It is the same in any sweep and in any order."""
    turns = [prompt] if isinstance(prompt, str) else [_text(turn.get("content")) for turn in prompt]
    asked = [
        text for text, turn in zip(turns, prompt, strict=False) if isinstance(turn, dict) and turn["role"] == "user"
    ]
    digest = hashlib.sha256(ascii(turns).encode()).hexdigest()[:8]
    return f"{' '.join((asked or turns)[-1].split())[:48]} #{digest}"


def _text(content: Any) -> str:
    return content if isinstance(content, str) else " ".join(part.get("text") or "" for part in content or ())


def _written(completion: Any) -> str:
    """A conversation's turns, with any reasoning and calls of tools."""
    if isinstance(completion, str):
        return completion
    turns = ((one.get("reasoning_content"), _text(one.get("content")), one.get("tool_calls")) for one in completion)
    return "\n".join(str(part) for turn in turns for part in turn if part)


@dataclass
class Batch:
    """One rank's share of one batch of generations."""

    training: bool
    began: float
    ended: float
    prompts: list[Prompt] | None = None
    rewards: dict[int, np.ndarray] = field(default_factory=dict)  # By reward function. NaN where it gave None.
    texts: list[str] | None = None  # Of an evaluation. A reward model is shown only tokens.


class Recorder:
    """Wraps the trainer's reward functions until ``undo`` closes. Their names and weights stay as they are."""

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self._trainer, self._batches = trainer, list[Batch]()
        self._prompts: list[Prompt] | None = None
        wrap(undo, trainer, "prediction_step", self._predict)
        undo.callback(setattr, trainer, "reward_funcs", trainer.reward_funcs)
        trainer.reward_funcs = [self._watched(at, one, undo) for at, one in enumerate(trainer.reward_funcs)]

    def take(self) -> list[Batch]:
        batches, self._batches = self._batches, []
        return batches

    def _predict(self, predict: Any, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        self._prompts = [row[PROMPT] for row in inputs if PROMPT in row] or None
        rows = [{name: value for name, value in row.items() if name != PROMPT} for row in inputs]
        try:
            return predict(model, rows, *arguments, **options)
        finally:
            self._prompts = None

    def _watched(self, at: int, function: Any, undo: ExitStack) -> Callable[..., Any]:
        def watched(**arguments: Any) -> Any:
            batch = self._batch(at, arguments.get("completions"))
            return self._note(batch, at, function(**arguments))

        async def watched_async(**arguments: Any) -> Any:
            batch = self._batch(at, arguments.get("completions"))
            return self._note(batch, at, await function(**arguments))

        def hook(module: Any, inputs: Any, output: Any) -> None:
            self._note(self._batch(at), at, output.logits[:, 0].tolist())

        if isinstance(function, torch.nn.Module):
            undo.callback(function.register_forward_hook(hook).remove)
            return function
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        return watched_async if is_async else watched

    def _batch(self, at: int, completions: Any = None) -> Batch:
        """Every function is called once for each batch."""
        if not self._batches or at in self._batches[-1].rewards:
            now = time.perf_counter()
            self._batches.append(Batch(self._trainer.model.training, now, now, self._prompts))
        batch = self._batches[-1]
        if batch.prompts and batch.texts is None and completions is not None:
            batch.texts = [shortened(_written(one)) for one in completions]
        return batch

    def _note(self, batch: Batch, at: int, rewards: Any) -> list[Any]:
        given = list(rewards)
        batch.rewards[at] = np.array([np.nan if one is None else float(one) for one in given])
        batch.ended = time.perf_counter()
        return given
