"""Warn, once, when checkpoints cannot be ranked as the user meant."""

from raytrack._log import Once
from raytrack.engine.rows import Row, step_of
from raytrack.metrics.lookup import MISSING, as_score, find
from raytrack.policy.objective import Objective


class ScoreAdvice:
    def __init__(self, objective: Objective) -> None:
        self._objective, self._metric = objective, objective.metric
        self._with_k: dict[str, Objective] = {}
        self._validated: set[str] = set()  # Trials whose last report has a score and, so far, no checkpoint.
        self._scored_unsaved = self._saved_unscored = False
        self._samplings: dict[str, str] = {}  # A trial for each way in which validations were sampled.
        self._once = Once()

    def result(self, trial_id: str, metrics: Row) -> None:
        self._compare_sampling(trial_id, metrics)
        if self._metric is None:
            return
        self._scored_unsaved |= trial_id in self._validated
        (self._validated.discard if find(self._metric, metrics) is MISSING else self._validated.add)(trial_id)
        self._compare()

    def _compare_sampling(self, trial_id: str, metrics: Row) -> None:
        if isinstance(sampling := find("val/sampling", metrics), str):
            self._samplings.setdefault(sampling, trial_id)
        if len(self._samplings) > 1:
            told = "; ".join(f"{trial} has {sampling}" for sampling, trial in self._samplings.items())
            self._once.warn(
                "sampling",
                f"Trials validate with different sampling ({told}), so their scores do not compare their weights "
                'alone. Give fit one for all, as in validation_sampling={"temperature": 1.0}.',
            )

    def checkpoint(self, trial_id: str, metrics: Row) -> None:
        if self._metric is None:
            return
        self._validated.discard(trial_id)
        value = find(self._metric, metrics)
        self._saved_unscored |= value is MISSING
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
