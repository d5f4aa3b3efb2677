"""Get the stacks of attempts and evaluations that hang, and kill them. It is the driver's ``ports.Processes``.

Tune ends an actor by a call, which waits behind a step that hangs. So a task on each of the attempt's nodes signals its
processes from outside. Threads wait for those tasks, as the driver's loop must go on.
"""

import time
from collections.abc import Callable, Collection
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.tune import Trainable, TuneError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrack._log import logger
from raytrack._ray import nodes
from raytrack._ray.workers import WorkersTrainable
from raytrack._threads import in_background
from raytrack.engine import ports
from raytrack.store import logs
from raytrack.store.folder import Folder
from raytrack.tune import watching
from raytrack.tune.run import TuneRun

_ANSWER_SECONDS = 2.0  # An actor that answers within this is not in a long step, and Tune can end it.
_GRACE_SECONDS = 10.0  # For a command's program or Train's workers to be ended in good order.
_TASK_SECONDS = 10.0  # For Ray to start a task. After that the actor is killed without it.
_STACKS_SECONDS = 30.0


class Stalled(TuneError):
    """The attempt made no progress for too long, and was killed."""


@dataclass
class _Target:
    """What it takes to reach an attempt's processes, once Tune has forgotten its actor."""

    actor: Any
    stamp: str = ""
    nodes: Collection[str] = ()
    stacks: "Future[None] | None" = None  # Their writing, once it has begun.


class Killer:
    def __init__(self, run: TuneRun) -> None:
        self._run = run
        self._targets: dict[str, _Target] = {}  # By trial id.
        self._kills: list[Future[None]] = []

    def watch(self, trial: ports.Trial, stamp: str) -> None:
        rays_trial = self._run.trials[trial.id]
        controller = self._run.controller
        actor = controller.actor_of(rays_trial)
        self._targets[trial.id] = _Target(actor, stamp, nodes.of_group(controller.holders()[rays_trial]))
        actor.__ray_call__.remote(_join, stamp)  # The actor gets to this before it trains.

    def write_stacks(self, trial: ports.Trial) -> None:
        if getattr(self._class_of(trial), "ends_when_stalled", False):
            return
        target = self._targets[trial.id]
        target.stacks = in_background(_write_stacks, self._run.folder / trial.key, "trial", target.stamp, target.nodes)

    def has_stacks(self, trial: ports.Trial) -> bool:
        stacks = self._targets[trial.id].stacks
        return stacks is not None and stacks.done()

    def fail(self, trial: ports.Trial, error: str) -> None:
        self._run.controller.fail(self._run.trials[trial.id], Stalled(error))

    def kill(self, trial: ports.Trial) -> bool:
        target = self._targets.get(trial.id) or _Target(self._run.controller.actor_of(self._run.trials[trial.id]))
        if target.actor is None:
            return False
        grace_seconds = _GRACE_SECONDS
        if target.stacks and not issubclass(self._class_of(trial), WorkersTrainable):
            grace_seconds = 0.0
        self._begin(_kill, target, grace_seconds)
        return True

    def forget(self, trial: ports.Trial) -> None:
        self._targets.pop(trial.id, None)

    def kill_evaluation(self, trial_key: str, stamp: str, node: str, cancel: Callable[[], None]) -> None:
        self._begin(_kill_evaluation, self._run.folder / trial_key, stamp, node, cancel)

    def close(self) -> None:
        """Wait for the kills under way, so that no process outlasts the sweep."""
        futures.wait(self._kills, _ANSWER_SECONDS + _GRACE_SECONDS + _TASK_SECONDS)

    def _begin(self, work: Callable[..., None], *arguments: Any) -> None:
        self._kills = [kill for kill in self._kills if not kill.done()]
        self._kills.append(in_background(work, *arguments))

    def _class_of(self, trial: ports.Trial) -> type:
        return self._run.trials[trial.id].get_trainable_cls()


def _join(trainable: Trainable, stamp: str) -> None:
    watching.join(stamp)
    if isinstance(trainable, WorkersTrainable):
        trainable.stamp = stamp


def _write_stacks(folder: Folder, who: str, stamp: str, node_ids: Collection[str]) -> None:
    texts = _on_each(node_ids, _STACKS_SECONDS, watching.stacks_here, stamp)
    text = "\n".join(filter(None, texts)) or "None could be had: its processes are gone, or its node does not answer.\n"
    try:
        logs.write(
            folder, "stacks", f"raytrack: The stacks of the {who}, which has stalled and is now ended:\n\n{text}"
        )
    except OSError as error:
        logger.warning(f"The stacks could not be stored in {folder.path}: {error}")


def _answers(actor: Any) -> bool:
    answer = actor.get_current_ip_pid.remote()  # Any call would do.
    answered, _ = ray.wait([answer], timeout=_ANSWER_SECONDS)
    return bool(answered)


def _kill(target: _Target, grace_seconds: float) -> None:
    if target.stacks is None and _answers(target.actor):
        return
    if target.nodes:
        _on_each(target.nodes, grace_seconds + _TASK_SECONDS, watching.kill_here, target.stamp, grace_seconds)
    else:  # It is still being made.
        time.sleep(grace_seconds)
    if ray.is_initialized():  # Otherwise the call would start a Ray.
        ray.kill(target.actor)


def _kill_evaluation(folder: Folder, stamp: str, node: str, cancel: Callable[[], None]) -> None:
    try:
        _write_stacks(folder, "evaluator", stamp, [node])
        _on_each([node], _TASK_SECONDS, watching.kill_here, stamp, 0.0)
    finally:
        if ray.is_initialized():
            cancel()  # Ray would run it again, as it does any task whose worker has died.


def _on_each(node_ids: Collection[str], seconds: float, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Call a function on each node, and return the answers that come in time."""
    if not ray.is_initialized():
        return []
    tasks = []
    for node in sorted(node_ids):
        place = NodeAffinitySchedulingStrategy(node, soft=False)
        tasks.append(_call.options(scheduling_strategy=place).remote(function, *arguments))
    answers = []
    for task in ray.wait(tasks, num_returns=len(tasks), timeout=seconds)[0]:
        with suppress(ray.exceptions.RayError):  # Its node has gone.
            answers.append(ray.get(task))
    return answers


@ray.remote(num_cpus=0)
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
