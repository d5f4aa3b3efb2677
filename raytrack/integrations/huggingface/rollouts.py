"""See the reward of each rollout that a TRL trainer scores, and the prompt that it answers."""

import inspect
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrack.integrations.common.prompt_labels import prompt_label, text_of
from raytrack.integrations.common.rewards import reward_or_nan
from raytrack.integrations.common.wrapping import override, wrap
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
        self._dataset = dataset
        self._name = name
        self.repeats = 1

    def __len__(self) -> int:
        return len(self._dataset) * self.repeats

    def __getattr__(self, name: str) -> Any:
        """Pass on to the dataset, for a user's callback. Python and torch must find none of its special methods."""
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
        label = f"row {index}"
        if row.get("prompt"):  # Else an environment supplies it.
            label = prompt_label(row["prompt"])
        return {**row, PROMPT: Prompt(self._name, index, label)}


def completion_text(completion: str | list[dict[str, Any]]) -> str:
    """Return a completion as text. That of a conversation has its turns, with any reasoning and calls of tools."""
    if isinstance(completion, str):
        return completion
    parts = []
    for turn in completion:
        parts += [turn.get("reasoning_content"), text_of(turn.get("content")), turn.get("tool_calls")]
    return "\n".join(str(part) for part in parts if part)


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
        self._trainer = trainer
        self._batches: list[Batch] = []
        self._prompts: list[Prompt] | None = None
        wrap(undo, trainer, "prediction_step", self._predict)
        watched = [self._watched(index, function, undo) for index, function in enumerate(trainer.reward_funcs)]
        override(undo, trainer, "reward_funcs", watched)

    def take(self) -> list[Batch]:
        """Return the batches since the last call."""
        batches = self._batches
        self._batches = []
        return batches

    def _predict(self, predict: Any, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        self._prompts = [row[PROMPT] for row in inputs if PROMPT in row] or None
        rows = [_without_prompt_column(row) for row in inputs]
        try:
            return predict(model, rows, *arguments, **options)
        finally:
            self._prompts = None

    def _watched(self, index: int, function: Any, undo: ExitStack) -> Callable[..., Any]:
        """Return what takes the place of a reward function. A reward model stays, and gets a hook."""

        def watched(**arguments: Any) -> Any:
            batch = self._batch_for(index, arguments.get("completions"))
            return _note_rewards(batch, index, function(**arguments))

        async def watched_async(**arguments: Any) -> Any:
            batch = self._batch_for(index, arguments.get("completions"))
            return _note_rewards(batch, index, await function(**arguments))

        def hook(module: Any, inputs: Any, output: Any) -> None:
            _note_rewards(self._batch_for(index), index, output.logits[:, 0].tolist())

        if isinstance(function, torch.nn.Module):
            undo.callback(function.register_forward_hook(hook).remove)
            return function
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            return watched_async
        return watched

    def _batch_for(self, index: int, completions: Any = None) -> Batch:
        """Return the batch that a function is scoring. Each is called once a batch, so a second call begins another."""
        if not self._batches or index in self._batches[-1].rewards:
            now = time.perf_counter()
            self._batches.append(Batch(self._trainer.model.training, now, now, self._prompts))
        batch = self._batches[-1]
        if batch.prompts and batch.texts is None and completions is not None:
            batch.texts = [shortened(completion_text(completion)) for completion in completions]
        return batch


def _without_prompt_column(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name != PROMPT}


def _note_rewards(batch: Batch, index: int, rewards: Any) -> list[Any]:
    """Add one function's rewards to the batch, and return them for TRL."""
    listed = list(rewards)
    batch.rewards[index] = np.array([reward_or_nan(reward) for reward in listed])
    batch.ended = time.perf_counter()
    return listed
