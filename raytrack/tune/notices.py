"""Pass preemption notices to the driver: those that Ray has, and with ``notices=`` those of the nodes themselves."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrack import _ray
from raytrack._log import logger
from raytrack._ray import nodes
from raytrack.tune.metadata import CLOUDS
from raytrack.tune.run import TuneRun
from raytrack.tune.signals import Signals

Source = str | Callable[[], float | None] | None

_POLL_SECONDS, _ASK_SECONDS, _ANSWER_SECONDS = 0.25, 1.0, 60.0
_LINGER_SECONDS = 30.0  # After that an unused node is left alone, so that the autoscaler can give it back.


def check_source(source: Source) -> None:
    if not (source is None or callable(source) or (isinstance(source, str) and source in CLOUDS)):
        raise ValueError(f"notices must be 'aws', 'gcp' or a function that gives the seconds left; got {source!r}")


class _Watcher:
    """An actor on the node that it watches."""

    def __init__(self, ask: Callable[[], Any]) -> None:
        self._ask = ask

    def ask(self) -> float | None:
        left = self._ask()
        if left is not None and (isinstance(left, bool) or not isinstance(left, Real) or not abs(float(left)) < 1e9):
            raise TypeError(f"the function must give the seconds left or None, and gave {left!r:.60}")
        return None if left is None else max(0.0, float(left))


def _ask_cloud(cloud: str, drivers_address: str | None) -> float | None:
    ask, variable, _ = CLOUDS[cloud]
    return ask(os.environ.get(variable) or drivers_address)


@dataclass
class _Watch:
    actor: Any
    used_at: float
    asked_at: float = 0.0
    answer: Any = None
    silent_since: float | None = None  # When it was first asked after its last answer.


class Notices:
    def __init__(self, run: TuneRun, source: Source, signals: Signals) -> None:
        self._run, self._signals = run, signals
        self._ask = (
            partial(_ask_cloud, source, os.environ.get(CLOUDS[source][1])) if isinstance(source, str) else source
        )
        if source is not None:
            _ray.require("notices of drained nodes")
        self._sees_drains = _ray.has("notices of drained nodes")
        self._own_node = ray.get_runtime_context().get_node_id()
        self._watches: dict[str, _Watch] = {}
        self._places: dict[Any, set[str]] = {}  # The nodes of each placement group.
        self._doomed: set[str] = set()
        self._polled_at = 0.0
        self.failure: str | None = None  # The first, of a watcher's.

    def step(self) -> None:
        driver, now = self._run.driver, time.monotonic()
        if not self._sees_drains or now - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = now
        draining = nodes.draining() if driver.attempts else {}
        if self._own_node in draining:
            return self._signals.end_as_on_sigterm("a drain of its node", max(0.0, draining[self._own_node]))
        groups = self._run.controller.holders() if draining or self._ask else {}
        self._places = {one.id: self._places.get(one.id) or nodes.of_group(one) for one in groups.values()}
        if self._ask:
            self._watch({self._own_node}.union(*self._places.values()) - self._doomed, now)
        for trial, group in groups.items():
            attempt = driver.attempts.get(trial.trial_id)
            if attempt and not attempt.notice and self._places[group.id] & (draining.keys() | self._doomed):
                logger.info(f"A node of trial {trial.trial_id} is about to go. The trial moves at its next save.")
                driver.notice(driver.trials[trial.trial_id], "its node was drained")

    def close(self) -> None:
        while self._watches:
            ray.kill(self._watches.popitem()[1].actor)

    def _watch(self, used: set[str], now: float) -> None:
        for node in used - self._watches.keys():
            place = NodeAffinitySchedulingStrategy(node, soft=False)
            actor = ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy=place)(_Watcher).remote(self._ask)
            self._watches[node] = _Watch(actor, now)
        for node, watch in list(self._watches.items()):
            watch.used_at = now if node in used else watch.used_at
            if node in self._doomed or now - watch.used_at > _LINGER_SECONDS:
                ray.kill(self._watches.pop(node).actor)
                continue
            if watch.answer is not None and ray.wait([watch.answer], timeout=0)[0]:
                self._take_answer(node, watch)
            if now - (watch.silent_since or now) > _ANSWER_SECONDS:
                self._warn(node, f"it has not answered for {_ANSWER_SECONDS:g} s")
            if watch.answer is None and now - watch.asked_at >= _ASK_SECONDS:
                watch.answer, watch.asked_at = watch.actor.ask.remote(), now
                watch.silent_since = watch.silent_since or now

    def _take_answer(self, node: str, watch: _Watch) -> None:
        answer, watch.answer = watch.answer, None
        try:
            left = ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            return self._warn(node, f"{type(error.cause).__name__}: {error.cause}")
        except ray.exceptions.RayError as error:  # Most often the node has gone, or Ray is starting the watcher again.
            if getattr(error, "actor_init_failed", False):
                self._warn(node, f"its watcher could not start: {str(error).strip().splitlines()[-1]}")
            return None
        watch.silent_since = None
        if left is None:
            return None
        self._doomed.add(node)
        if node == self._own_node:
            return self._signals.end_as_on_sigterm("a preemption notice", left)
        logger.info(f"Node {node[:8]} has a preemption notice, with {left:.0f} s left.")
        try:
            return nodes.drain(node, left)
        except Exception as error:  # Ray's errors have no base class in common.
            return logger.warning(f"Node {node[:8]} could not be drained, so it may get new trials: {error}")

    def _warn(self, node: str, problem: str) -> None:
        if self.failure is None:
            self.failure = f"Node {node[:8]} could not be asked for a preemption notice ({problem})."
            logger.warning(f"{self.failure} It is retried.")
