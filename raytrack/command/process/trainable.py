"""A program as a Tune trainable."""

import logging
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.tune import PlacementGroupFactory
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raytrack._log import logger
from raytrack._ray import workers
from raytrack.command import room
from raytrack.command.process import takeover
from raytrack.command.process.node import Unfit
from raytrack.command.process.other_nodes import Follower, OtherNodes
from raytrack.command.process.program import Program
from raytrack.command.process.words import Command
from raytrack.metrics.checks import whole_number
from raytrack.session import loop
from raytrack.session.links import when_killed
from raytrack.session.trial_loop import TrialLoop

_SHUTDOWN_SECONDS = 30.0
_checked: set[str] = set()  # The trainables whose room in the cluster has been checked. Nodes may come and go later.


def as_command(
    command: Sequence[Any],
    trainer: str | None = None,
    k: int | Sequence[int] | None = None,
    *,
    reward: str | None = None,
    threshold: float | None = None,
    nodes: int = 1,
) -> Any:
    """Run a program for each trial, in the present folder. ``session`` and each ``fit`` work in it, on every rank.

    Give a trial CPUs and GPUs with ``tune.with_resources``. It gets them on each of its nodes.

    Args:
        command: A list of words, with W&B's macros for the config, as in ``["python", "train.py", "${args}"]``.
        trainer: ``"trl"``, ``"transformers"`` or ``"lightning"``. The program's own ``trainer.train()`` or
            ``trainer.fit()`` then becomes that integration's ``fit``. Or ``"verl"``, for ``verl.trainer.main_ppo``.
        k: With TRL or verl: the k of pass@k, or several.
        reward: For the same: the name of the reward that decides a pass.
        threshold: For the same: the least reward that passes.
        nodes: How many nodes a trial holds. The command runs on each, and its launcher joins them in one group.
    """
    nodes = whole_number("nodes", nodes)
    trainer_settings = takeover.settings(trainer, k=k, reward=reward, threshold=threshold)
    program = Program(Command(command, trainer=trainer, nodes=nodes), os.getcwd(), trainer_settings)
    return trainable_of(program, nodes)


def trainable_of(program_to_run: Program, node_count: int = 1, checks_room: bool = True) -> Any:
    class Trainable(_ProgramTrial):
        program = program_to_run
        nodes = node_count
        identity = secrets.token_hex(8)

    if not checks_room:
        _checked.add(Trainable.identity)
    Trainable.__name__ = Trainable._name = "command"
    return Trainable


@dataclass
class _Signs:
    """What Tune's thread and the attempt's thread tell each other."""

    over: threading.Event = field(default_factory=threading.Event)  # Tune has ended the attempt.
    ended: threading.Event = field(default_factory=threading.Event)  # No process of the program is left.


class _ProgramTrial(workers.WorkersTrainable):
    program: Program
    nodes = 1
    identity = ""  # Tune unpickles the class anew for each trial.
    keeps_its_output = True  # So ``tune/outputs.py`` leaves its actor alone.
    _signs: _Signs | None = None

    def __init_subclass__(cls) -> None:
        """``tune.with_resources`` makes a subclass that asks for one node's resources. Have it ask for all nodes'."""
        asks = vars(cls).get("default_resource_request")
        if asks is not None:

            def for_all_nodes(kind: Any, config: dict[str, Any]) -> Any:
                return kind.on_each_node(asks.__func__(kind, config))

            cls.default_resource_request = classmethod(for_all_nodes)  # type: ignore[assignment]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        return cls.on_each_node(None)

    @classmethod
    def on_each_node(cls, resources: Any) -> Any:
        """Turn one bundle into a group with that bundle on each of the trial's nodes."""
        if cls.nodes == 1:
            return resources
        bundles = [{"CPU": 1.0}]
        if resources is not None:
            bundles = resources.bundles
        if len(bundles) == 1:
            bundles = bundles * cls.nodes
        if ray.is_initialized() and cls.identity not in _checked:
            warning = room.check(room.look(), bundles[-1], cls.nodes)
            _checked.add(cls.identity)
            if warning:
                logger.warning(warning)
        return PlacementGroupFactory(bundles, "STRICT_SPREAD")

    def setup(self, config: dict[str, Any]) -> None:
        logging.getLogger("ray.tune").setLevel(logging.WARNING)  # Ray would announce each restore to the terminal.
        super().setup(config)

    def run(self, config: dict[str, Any]) -> None:
        trial_loop = loop.current()
        assert isinstance(trial_loop, TrialLoop)
        signs = self._signs = _Signs()
        when_killed(trial_loop.link, signs.over.set)
        bundles = self.trial_resources.bundles
        try:
            if len(bundles) != self.nodes:
                raise Unfit(
                    f"Its resources have {len(bundles)} bundles, and a program's trial has one for each of its nodes. "
                    "Give as_command the nodes, and tune.with_resources what each needs."
                )
            with _other_nodes(bundles) as others:
                self.program.run(self.trial_id, config, trial_loop.link, ray.get_gpu_ids(), signs.over, others)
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


@contextmanager
def _other_nodes(bundles: list[dict[str, float]]) -> Iterator[OtherNodes]:
    """Put a follower in each bundle but the first, which has the trial's own actor."""
    if len(bundles) == 1:
        yield OtherNodes()
        return
    lines = [_ActorLine(index, bundle) for index, bundle in enumerate(bundles) if index > 0]
    try:
        yield OtherNodes(ray.util.get_node_ip_address(), lines)
    finally:
        for line in lines:
            line.close()


class _RayFollower(Follower):
    def __init__(self) -> None:
        super().__init__(ray.util.get_node_ip_address(), ray.get_gpu_ids())


class _ActorLine:
    """A ``Line`` to a follower that is an actor in one bundle of the trial's placement group."""

    def __init__(self, index: int, bundle: dict[str, float]) -> None:
        place = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), index)
        # A call is repeated until Ray knows whether a silent node is dead, so that its loss counts as no failure.
        options = {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0), "max_task_retries": -1}
        self._actor = ray.remote(scheduling_strategy=place, **options)(_RayFollower).remote()

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(getattr(self._actor, method).remote(*arguments), timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(f"it has not answered for {seconds:g} s") from None
        except ray.exceptions.RayTaskError as error:
            raise OSError(f"{type(error.cause).__name__}: {error.cause}") from error
        except ray.exceptions.RayError as error:
            raise ConnectionError("it has died, or raytrack's process on it has") from error

    def close(self) -> None:
        ray.kill(self._actor)
