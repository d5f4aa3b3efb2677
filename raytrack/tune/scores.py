"""Warn, once, when checkpoints cannot be ranked as the user meant. ``Tracker`` shows it each result and commit."""

from raytrack._log import Once
from raytrack.engine.rows import BEFORE_TRAINING, Row, step_of
from raytrack.metrics.lookup import MISSING, as_score, find
from raytrack.policy.objective import Objective


class ScoreAdvice:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._metric = objective.metric
        self._with_k: dict[str, Objective] = {}
        self._validated: set[str] = set()  # Trials whose last report has a score and, so far, no checkpoint.
        self._saved_scored: set[str] = set()  # Trials that have a checkpoint with a score.
        self._scored_unsaved = False
        self._saved_unscored = False
        self._once = Once()

    def result(self, trial_id: str, metrics: Row) -> None:
        if self._metric is None:
            return
        # A trainer leaves out the validations that would not be kept, but never its first.
        if trial_id in self._validated and trial_id not in self._saved_scored:
            self._scored_unsaved = True
        if find(self._metric, metrics) is MISSING or metrics.get(BEFORE_TRAINING):
            self._validated.discard(trial_id)
        else:
            self._validated.add(trial_id)
        self._compare()

    def checkpoint(self, trial_id: str, metrics: Row) -> None:
        if self._metric is None:
            return
        self._validated.discard(trial_id)
        value = find(self._metric, metrics)
        if value is MISSING:
            self._saved_unscored = True
        else:
            self._saved_scored.add(trial_id)
        try:
            self._with_k[trial_id] = self._with_k.get(trial_id, self._objective).seen_in(metrics)
        except ValueError as error:
            self._once.warn("k", f"In trial {trial_id}, {error}")
        if value is not MISSING and as_score(value) is None:
            self._once.warn(
                "not a number",
                f"{self._metric!r} is {value!r:.40} at step {step_of(metrics)} of trial {trial_id}. A checkpoint whose "
                "score is not a number is unscored, and ranks last.",
            )
        self._compare()

    def _compare(self) -> None:
        if self._scored_unsaved and self._saved_unscored:
            self._once.warn(
                "out of step",
                f"Steps that were validated on {self._metric!r} were not saved, and checkpoints saved between "
                "validations are unscored and rank last. Save at the steps that you validate.",
            )
