"""Metrics that a loop reports for a step whose checkpoint it has already handed over."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ray.tune.experiment import Trial

from raytrack._log import logger
from raytrack._ray import channel, trials
from raytrack.engine.events import OWN_LOOP, Scored
from raytrack.engine.rows import GLOBAL_STEP, Row
from raytrack.engine.sweep import Engine
from raytrack.engine.trial import Checkpoint
from raytrack.metrics.shape import merged
from raytrack.passk.outcomes import take_outcomes
from raytrack.store.outcomes import record_outcomes

_POLL_SECONDS = 0.25
_TIMERS = ("timing/", "wait/", "throughput/")


@dataclass
class _Inbox:
    saves: dict[int, tuple[str, int]] = field(default_factory=dict)  # By global step: the folder and Ray's step.
    taken: int = 0
    waiting: list[tuple[int, Row]] = field(default_factory=list)


class LateReports:
    """They are not Tune results, each of which would count as a step. ``on_score`` gets the step's whole metrics."""

    def __init__(self, engine: Engine, on_score: Callable[[Trial, Scored, Row], None]) -> None:
        self._engine, self._on_score = engine, on_score
        self._inboxes: dict[Trial, _Inbox] = {}
        self._polled_at = 0.0

    def expect(self, trial: Trial, step: int | None, checkpoint: Checkpoint) -> None:
        if step is not None:
            self._inboxes.setdefault(trial, _Inbox()).saves[step] = checkpoint.name, checkpoint.step

    def poll(self) -> None:
        if time.monotonic() - self._polled_at >= _POLL_SECONDS:
            self._polled_at = time.monotonic()
            for trial in self._inboxes:
                self.collect(trial)

    def collect(self, trial: Trial) -> None:
        if (inbox := self._inboxes.get(trial)) is None:
            return
        while report := channel.take(channel.late_report(trials.folder_of(trial), inbox.taken)):
            inbox.taken += 1
            inbox.waiting.append(report)
        saving = self._engine[trials.key_of(trial)].saving
        reports, inbox.waiting = inbox.waiting, []
        for step, metrics in reports:
            if step not in inbox.saves or inbox.saves[step][0] in saving:
                inbox.waiting.append((step, metrics))
            else:
                self._join(trial, *inbox.saves[step], metrics)

    def attempt_ended(self, trial: Trial) -> None:
        self.collect(trial)
        self._inboxes.pop(trial, None)
        state = self._engine[trials.key_of(trial)]
        if state.state == "finished" and (owed := [one for one in state.checkpoints.values() if one.awaits_its_loop]):
            logger.warning(
                f"Trial {trial.trial_id} ended without the later score of step {owed[0].metrics.get(GLOBAL_STEP)}. "
                f"The {len(owed)} checkpoints that lack theirs are kept."
            )

    def _join(self, trial: Trial, name: str, step: int, metrics: Row) -> None:
        key = trials.key_of(trial)
        checkpoint = self._engine[key].checkpoints.get(name)
        if checkpoint is None and name not in self._engine[key].abandoned:
            logger.warning(
                f"Metrics for step {metrics.get(GLOBAL_STEP)} of trial {trial.trial_id} came after its checkpoint was "
                "deleted. Report the checkpoint with scored_later=True, and it waits for them."
            )
        own = checkpoint.metrics if checkpoint else {"training_iteration": step}
        metrics = {name: value for name, value in metrics.items() if not (name in own and name.startswith(_TIMERS))}
        record_outcomes(self._engine, key, take_outcomes(metrics), name)
        scored = Scored(name, OWN_LOOP, metrics)
        self._engine.record(key, scored)
        self._on_score(trial, scored, merged(own, metrics))
