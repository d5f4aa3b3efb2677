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

_POLL_SECONDS = 0.25
_ASK_SECONDS = 1.0
_ANSWER_SECONDS = 60.0
_LINGER_SECONDS = 30.0  # After that an unused node is left alone, so that the autoscaler can give it back.


def check_source(source: Source) -> None:
    if not (source is None or callable(source) or (isinstance(source, str) and source in CLOUDS)):
        raise ValueError(
            f"notices must be 'aws', 'gcp', 'azure' or a function that gives the seconds left; got {source!r}"
        )


class _Watcher:
    """An actor on the node that it watches."""

    def __init__(self, ask: Callable[[], Any]) -> None:
        self._ask = ask

    def ask(self) -> float | None:
        left = self._ask()
        if left is None:
            return None
        if isinstance(left, bool) or not isinstance(left, Real) or not abs(float(left)) < 1e9:
            raise TypeError(f"the function must give the seconds left or None, and gave {left!r:.60}")
        return max(0.0, float(left))


def _ask_cloud(name: str, drivers_address: str | None) -> float | None:
    """Ask at the address that this node's environment names, else at the one that the driver's does."""
    cloud = CLOUDS[name]
    return cloud.ask(os.environ.get(cloud.address_variable) or drivers_address)


def _question_of(source: Source) -> Callable[[], float | None] | None:
    """Return the function that a watcher calls on its node."""
    if isinstance(source, str):
        return partial(_ask_cloud, source, os.environ.get(CLOUDS[source].address_variable))
    return source


@dataclass
class _Watch:
    actor: Any
    used_at: float
    asked_at: float = 0.0
    answer: Any = None
    silent_since: float | None = None  # When it was first asked after its last answer.


class Notices:
    def __init__(self, run: TuneRun, source: Source, signals: Signals) -> None:
        self._run = run
        self._signals = signals
        self._ask = _question_of(source)
        self._may_go_at_once = isinstance(source, str) and bool(CLOUDS[source].condition)
        if source is not None:
            _ray.require("notices of drained nodes")
        self._sees_drains = _ray.has("notices of drained nodes")
        self._own_node = ray.get_runtime_context().get_node_id()
        self._watches: dict[str, _Watch] = {}
        self._places: dict[Any, set[str]] = {}  # The nodes of each placement group.
        self._doomed: set[str] = set()  # The nodes whose watchers have seen a notice.
        self._polled_at = 0.0
        self.failure: str | None = None  # Why a node could not be asked, the first time that one could not.

    def step(self) -> None:
        """Look for nodes that are about to go, and move their trials. The driver's own node ends the sweep."""
        if self._signals.came:
            return  # Every trial has its notice. And Ray aborts if it is asked once the signal has ended its GCS.
        now = time.monotonic()
        if not self._sees_drains or now - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = now
        draining: dict[str, float] = {}
        if self._run.driver.attempts:
            draining = nodes.draining()
        if self._own_node in draining:
            self._signals.end_as_on_sigterm("a drain of its node", max(0.0, draining[self._own_node]))
            return
        if not (draining or self._ask):
            self._places = {}
            return
        groups = self._run.controller.holders()
        self._places = {group.id: self._places.get(group.id) or nodes.of_group(group) for group in groups.values()}
        if self._ask:
            used = {self._own_node}.union(*self._places.values())
            self._watch(used - self._doomed, now)
        going = draining.keys() | self._doomed
        for trial, group in groups.items():
            if self._places[group.id] & going:
                self._give_notice(trial.trial_id)

    def _give_notice(self, trial_id: str) -> None:
        driver = self._run.driver
        attempt = driver.attempts.get(trial_id)
        if attempt and not attempt.notice:
            logger.info(f"A node of trial {trial_id} is about to go. The trial moves at its next save.")
            driver.notice(driver.trials[trial_id], "its node was drained")

    def close(self) -> None:
        while self._watches:
            ray.kill(self._watches.popitem()[1].actor)

    def _watch(self, used: set[str], now: float) -> None:
        """Keep a watcher on each node in use, take the answers that have come, and ask again."""
        for node in used - self._watches.keys():
            place = NodeAffinitySchedulingStrategy(node, soft=False)
            actor = ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy=place)(_Watcher).remote(self._ask)
            self._watches[node] = _Watch(actor, now)
        for node, watch in list(self._watches.items()):
            if node in used:
                watch.used_at = now
            if node in self._doomed or now - watch.used_at > _LINGER_SECONDS:
                ray.kill(self._watches.pop(node).actor)
                continue
            if watch.answer is not None and ray.wait([watch.answer], timeout=0)[0]:
                self._take_answer(node, watch)
            if now - (watch.silent_since or now) > _ANSWER_SECONDS:
                self._warn(node, f"it has not answered for {_ANSWER_SECONDS:g} s")
            if watch.answer is None and now - watch.asked_at >= _ASK_SECONDS:
                watch.answer = watch.actor.ask.remote()
                watch.asked_at = now
                watch.silent_since = watch.silent_since or now

    def _take_answer(self, node: str, watch: _Watch) -> None:
        answer = watch.answer
        watch.answer = None
        try:
            seconds_left = ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            self._warn(node, f"{type(error.cause).__name__}: {error.cause}")
            return
        except ray.exceptions.RayError as error:  # Most often the node has gone, or Ray is starting the watcher again.
            if getattr(error, "actor_init_failed", False):
                self._warn(node, f"its watcher could not start: {str(error).strip().splitlines()[-1]}")
            return
        watch.silent_since = None
        if seconds_left is not None:
            self._give_up(node, seconds_left)

    def _give_up(self, node: str, seconds_left: float) -> None:
        """Drain a node that has a preemption notice. If it is the driver's, end the sweep."""
        self._doomed.add(node)
        if node == self._own_node:
            self._signals.end_as_on_sigterm("a preemption notice", seconds_left)
            return
        logger.info(f"Node {node[:8]} has a preemption notice, with up to {seconds_left:.0f} s left.")
        if self._may_go_at_once:
            seconds_left = 0.0  # Ray takes a node's death for a preemption only after the drain's deadline.
        try:
            nodes.drain(node, seconds_left)
        except Exception as error:  # Ray's errors have no base class in common.
            logger.warning(f"Node {node[:8]} could not be drained, so it may get new trials: {error}")

    def _warn(self, node: str, problem: str) -> None:
        if self.failure is None:
            self.failure = f"Node {node[:8]} could not be asked for a preemption notice ({problem})."
            logger.warning(f"{self.failure} It is retried.")
