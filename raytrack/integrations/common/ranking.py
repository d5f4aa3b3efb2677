"""What a trainer knows of its sweep's score: its name, whether a row earns a checkpoint, and whether it ever came."""

from collections.abc import Mapping
from typing import Any

from raytrack.metrics.lookup import MISSING, find, names, suggest
from raytrack.policy.retention import Keeping
from raytrack.session.base_loop import Loop

DEFAULT_METRIC = "val/pass_k"
# How the names of a validation's metrics begin. The last two are verl's.
_VALIDATION = (
    "eval_",
    "eval/",
    "val_",
    "val/",
    "valid_",
    "valid/",
    "validation_",
    "validation/",
    "val-core/",
    "val-aux/",
)
# These come from raytrack or Ray, or only once training has ended.
_NOT_LOGGED = ("timing/", "time/", "time_", "global_step", "training_iteration", "test", "total_flos")
_TOTALS = ("train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second")


class Ranking:
    """Follows a trainer's rows for ``Steps``, to tell which would be kept and which metrics are missing.

    Attributes:
        metrics: The names that the scheduler and the checkpoints go by. There are none in an unranked sweep.
        unseen: Those that no row has had yet.
    """

    def __init__(self, loop: Loop, has_rollouts: bool) -> None:
        self._keeping = Keeping()
        if loop.brief is not None:
            self._keeping = loop.brief.keeping
        scheduled = (loop.plan or {}).get("metric")
        if scheduled is None and self._keeping.objective.metric == DEFAULT_METRIC and not has_rollouts:
            self._keeping = Keeping()  # The user named no metric, and this trainer cannot give the default.
        named = [scheduled, self._keeping.objective.metric]
        self.metrics: list[str] = [metric for metric in dict.fromkeys(named) if metric]
        self.unseen = list(self.metrics)
        self._seen_names: set[str] = set()

    def goes_by(self, prefixes: tuple[str, ...]) -> str | None:
        """Return the first of the metrics that begins in one of these ways."""
        return next((metric for metric in self.metrics if metric.startswith(prefixes)), None)

    def may_go_by_rollouts(self) -> bool:
        """Whether the sweep ranks by raytrack's scores of a validation's rollouts, or names no metric at all."""
        return not self.metrics or self.goes_by(("val/",)) is not None

    def has_score(self, row: Mapping[str, Any]) -> bool:
        return any(find(metric, row) is not MISSING for metric in self.metrics)

    def would_keep(self, row: Mapping[str, Any], validated: bool) -> bool:
        """Whether the sweep would keep a checkpoint of this row. With no metric to go by, any validation counts."""
        if self._keeping.objective.metric is None:
            return validated
        return self._keeping.would_keep(row)

    def reported(self, row: Mapping[str, Any], saved: bool) -> None:
        """Take note of a row that is being reported."""
        if saved:
            self._keeping = self._keeping.after_saving(row)
        self.unseen = [metric for metric in self.unseen if find(metric, row) is MISSING]
        if self.unseen:
            self._seen_names.update(names(row))

    def overdue(self, validation_logged: bool, training_logged: bool) -> str | None:
        """Say which metric the trainer should have logged by now, and has not.

        Args:
            validation_logged: The trainer has logged all that it does for a validation.
            training_logged: It has logged all that it does for training.
        """
        for metric in self.unseen:
            if metric.startswith(_NOT_LOGGED) or metric in _TOTALS:
                continue
            if metric.startswith(_VALIDATION):
                is_overdue = validation_logged
            elif metric.startswith("train/"):
                is_overdue = training_logged
            else:
                is_overdue = validation_logged and training_logged
            if is_overdue:
                nearest = suggest(metric, self._seen_names)
                return f"the sweep ranks by {metric!r}, which the trainer does not log. {nearest}"
        return None
