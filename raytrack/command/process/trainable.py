"""A program as a Tune trainable."""

import os
import threading
from collections.abc import Sequence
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
    own = takeover.settings(trainer, k=k, reward=reward, threshold=threshold)
    return trainable_of(Program(Command(command, trainer=trainer), os.getcwd(), own))


def trainable_of(given: Program) -> Any:
    class Trainable(_ProgramTrial):
        program = given

    Trainable.__name__ = Trainable._name = "command"
    return Trainable


class _ProgramTrial(workers.WorkersTrainable):
    program: Program
    _attempt: tuple[threading.Event, threading.Event] | None = None

    def run(self, config: dict[str, Any]) -> None:
        own = loop.current()
        assert isinstance(own, TrialLoop)
        over, ended = self._attempt = threading.Event(), threading.Event()
        try:
            if len(self.trial_resources.bundles) > 1:
                raise Unfit(f"Its resources have several bundles, but {ONE_NODE}.")
            self.program.run(self.trial_id, config, own.link, ray.get_gpu_ids(), over)
        except Unfit as unfit:
            own.refuse(str(unfit))
        finally:
            ended.set()
        if over.is_set():
            own.end()

    @property
    def has_workers(self) -> bool:
        return self._attempt is not None and not self._attempt[1].is_set()

    def end_workers(self) -> None:
        """Tune gives the GPUs to the next trial once this returns."""
        if self._attempt is not None:
            over, ended = self._attempt
            over.set()
            ended.wait(_SHUTDOWN_SECONDS)
