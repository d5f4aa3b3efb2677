"""Have Tune retry a failed trial as the driver decides, and keep its trials off bad nodes. ``Tracker`` has one.

``engine/retrying.py`` has the rules. This file adds what only Ray knows of a failure: whether its node is gone.
"""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray.exceptions import ActorUnavailableError
from ray.tune.experiment import Trial

from raytrack import _masking
from raytrack._log import logger
from raytrack._ray import nodes, placing, trials
from raytrack.engine import retrying
from raytrack.engine.events import LOST, Failed
from raytrack.engine.failures import last_failure
from raytrack.engine.ledger import Ledger
from raytrack.tune.run import TuneRun

_REVIEW_SECONDS = 2.0
_COUNT_PREEMPTIONS = "RAY_TRAIN_COUNT_PREEMPTION_AS_FAILURE"  # Ray's own switch.


class Failing:
    def __init__(self, run: TuneRun, ledger: Ledger) -> None:
        self._run = run
        self._ledger = ledger
        self._placing = placing.Placing(run.controller.tune)
        self._nodes: dict[Trial, list[str]] = {}  # Of the trials that hold resources, and have yet to start.
        self._avoided: set[str] = set()
        self._review_at = 0.0

    def watch(self, trial: Trial) -> None:
        """Decide from now on whether Tune retries this trial."""
        trials.decide_retries(trial, self._failed)

    def started(self, trial: Trial) -> list[str]:
        """Return the nodes on which the trial's attempt begins."""
        self._nodes.pop(trial, None)
        return sorted(nodes.of_group(self._run.controller.holders()[trial]))

    def step(self, starting: Mapping[Trial, Any]) -> None:
        """Note where the ``starting`` trials' groups are, as an actor may fail in its setup. At times, review nodes."""
        for trial, group in starting.items():
            if trial not in self._nodes:
                self._nodes[trial] = sorted(nodes.of_group(group))
        if time.monotonic() >= self._review_at:
            self.review_nodes()

    def review_nodes(self) -> None:
        """Avoid the nodes that are suspect now, and use the others again."""
        began = time.monotonic()
        states = self._ledger.engine.states
        if any(state.failures for state in states):
            cluster = nodes.alive()
            suspects = retrying.suspects(states, cluster)
            resting = {node: why for node, why in suspects.items() if why.until > time.time()}
            self._avoid(resting, cluster)
        self._review_at = time.monotonic() + max(_REVIEW_SECONDS, 100 * (time.monotonic() - began))

    def _avoid(self, resting: dict[str, retrying.Suspicion], cluster: dict[str, dict[str, float]]) -> None:
        for node in resting.keys() - self._avoided:
            why = resting[node]
            accusation = f"Trials {', '.join(why.trial_ids)} failed on {nodes.name_of(node)}, while others got further."
            if placing.is_supported():
                minutes = (why.until - time.time()) / 60
                logger.warning(
                    f"{accusation} For {minutes:.0f} minutes, no trial starts there if another node fits it."
                )
                self._run.controller.release(())  # An idle actor may be there.
            else:
                logger.warning(f"{accusation} This Ray cannot avoid a node, so remove it, or upgrade Ray.")
        self._avoided = set(resting)
        if placing.is_supported():
            self._placing.avoid(self._avoided, cluster)

    def _failed(self, trial: Trial, error: BaseException | None, counts: bool) -> bool:
        """Journal a failure, and return whether the trial is tried again. Ray ``counts`` all but a preemption."""
        if trial.status not in (Trial.RUNNING, Trial.PENDING):  # Tune ignores the late error of an ended attempt.
            return False
        tracked = self._run.driver.trials[trial.trial_id]
        state = self._ledger[tracked]
        alive = nodes.alive()
        held = self._nodes.pop(trial, [])
        if state.state == "running":
            held = state.stays[-1].nodes
        if isinstance(error, ActorUnavailableError):  # Its connection broke, and Ray does not know yet why.
            for node in nodes.unreachable(held):
                alive.pop(node, None)

        failure = replace(_described(error), nodes=held)
        lost_a_node = any(node not in alive for node in held) and os.environ.get(_COUNT_PREEMPTIONS, "0") == "0"
        if lost_a_node or not counts:
            failure = replace(failure, kind=LOST)
        if self._run.controller.fails_fast:
            failure = replace(failure, final="fail_fast is set")
        elif trial.status != Trial.RUNNING:
            failure = replace(failure, final="Ray could not start it")
        failure = self._run.driver.failed(tracked, failure, trial.max_failures, alive)

        self._place_next_attempt(trial, retrying.nodes_to_leave(state.failures))
        self.review_nodes()  # Before Tune frees the trial's place for the next.
        return failure.final is None

    def _place_next_attempt(self, trial: Trial, nodes_to_leave: list[str]) -> None:
        if trial.status != Trial.RUNNING:  # Tune lists a waiting trial under its resources.
            return
        resources = trial.placement_group_factory
        if isinstance(resources, placing.Elsewhere):
            resources = resources.stock
        if nodes_to_leave and placing.is_supported():
            resources = placing.Elsewhere(resources, nodes_to_leave)
        trial.placement_group_factory = resources


def _described(error: BaseException | None) -> Failed:
    """Describe an error, without any secret of the environment's that it quotes."""
    text = _masking.without(_masking.secrets_among(os.environ), str(error))
    return last_failure(_masking.masked_lines(text), time.time())
