"""A program as a Tune trainable."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from raytrack._ray import workers
from raytrack.command.process import takeover
from raytrack.command.process.program import Program, Unfit
from raytrack.command.process.words import ONE_NODE, Command
from raytrack.session import loop
from raytrack.session.trial_loop import TrialLoop

_SHUTDOWN_SECONDS = 30.0


def as_command(
    command: Sequence[Any],
    trainer: str | None = None,
    k: int | Sequence[int] | None = None,
    *,
    reward: str | None = None,
    threshold: float | None = None,
) -> Any:
    """Run a program for each trial, in the present folder. ``session`` and each ``fit`` work in it, on every rank.

    A trial has one node. Give it CPUs and GPUs with ``tune.with_resources``.

    Args:
        command: A list of words, with W&B's macros for the config, as in ``["python", "train.py", "${args}"]``.
        trainer: ``"trl"``, ``"transformers"`` or ``"lightning"``. The program's own ``trainer.train()`` or
            ``trainer.fit()`` then becomes that integration's ``fit``. Or ``"verl"``, for ``verl.trainer.main_ppo``.
        k: With TRL or verl: the k of pass@k, or several.
        reward: For the same: the name of the reward that decides a pass.
        threshold: For the same: the least reward that passes.
    """
    trainer_settings = takeover.settings(trainer, k=k, reward=reward, threshold=threshold)
    return trainable_of(Program(Command(command, trainer=trainer), os.getcwd(), trainer_settings))


def trainable_of(program_to_run: Program) -> Any:
    class Trainable(_ProgramTrial):
        program = program_to_run

    Trainable.__name__ = Trainable._name = "command"
    return Trainable


@dataclass
class _Signs:
    """What Tune's thread and the attempt's thread tell each other."""

    over: threading.Event = field(default_factory=threading.Event)  # Tune has ended the attempt.
    ended: threading.Event = field(default_factory=threading.Event)  # No process of the program is left.


class _ProgramTrial(workers.WorkersTrainable):
    program: Program
    _signs: _Signs | None = None

    def run(self, config: dict[str, Any]) -> None:
        trial_loop = loop.current()
        assert isinstance(trial_loop, TrialLoop)
        signs = self._signs = _Signs()
        try:
            if len(self.trial_resources.bundles) > 1:
                raise Unfit(f"Its resources have several bundles, but {ONE_NODE}.")
            self.program.run(self.trial_id, config, trial_loop.link, ray.get_gpu_ids(), signs.over)
        except Unfit as unfit:
            trial_loop.refuse(str(unfit))
        finally:
            signs.ended.set()
        if signs.over.is_set():
            trial_loop.end()

    @property
    def has_workers(self) -> bool:
        return self._signs is not None and not self._signs.ended.is_set()

    def end_workers(self) -> None:
        """End the program. Tune gives the GPUs to the next trial once this returns."""
        if self._signs is not None:
            self._signs.over.set()
            self._signs.ended.wait(_SHUTDOWN_SECONDS)
