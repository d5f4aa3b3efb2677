"""The base of every scheduler's decisions: stop a trial on its own validations.

``PassKScheduler`` calls a judge from Tune's hooks, and so does the simulation. ``policy/stop_rule.py`` has the rule.
``Halving`` adds the comparison of trials with each other.
"""

import re
from collections import deque
from dataclasses import dataclass
from typing import Any

from raytrack._log import Once, logger
from raytrack.engine.attempt import Input
from raytrack.engine.driver import Driver
from raytrack.engine.events import Added, Event, Scored
from raytrack.engine.ports import Trial, is_over
from raytrack.engine.rows import BEFORE_TRAINING, Row, step_of
from raytrack.engine.trial import TrialState
from raytrack.inside.notes import LOGGED_STEP
from raytrack.metrics.checks import sign_of
from raytrack.metrics.lookup import MISSING, as_score, find, score, sibling
from raytrack.metrics.watch import Need
from raytrack.policy.divergence import voids_score
from raytrack.policy.objective import Objective
from raytrack.policy.plan import ValidationPlan
from raytrack.policy.stop_rule import Decision, Progress, StopRule

_DEEPEST_ROLLBACK = 256  # In validations.


@dataclass(frozen=True)
class _Validation:
    """What the stop rule knew of a trial after the validation at Ray's ``step``."""

    step: float
    progress: Progress


class Judge:
    """Stops a trial at a target, out of patience, or after a collapse.

    What ``__init__`` sets is pickled with the sweep, under the names in ``_SETTINGS``. What ``join`` sets is not.
    """

    _SETTINGS: tuple[str, ...] = ("_rule", "_name", "_mode", "_time_attr", "_stop_experiment", "metric_need")
    metric_need = Need.USUAL  # ``raytrack sweep`` sets another.

    def __init__(
        self,
        metric: str = "val/pass_k",
        *,
        target: float | None = None,
        patience: int | None = None,
        confidence: float | None = None,
        stop_experiment: bool = False,
        collapse: int | None = 2,
        mode: str | None = None,
        time_attr: str = "training_iteration",
    ) -> None:
        for name, value in (("metric", metric), ("time_attr", time_attr)):
            if not isinstance(value, str) or not value:
                raise ValueError(f"{name} must be a reported name, got {value!r}")
        rule_mode = "max"  # Until the sweep gives its own.
        if mode is not None:
            rule_mode = mode
        self._rule = StopRule(rule_mode, target, patience, confidence, collapse)
        if stop_experiment and target is None:
            raise ValueError("stop_experiment ends the sweep when a trial reaches the target; give a target too")
        if re.search(r"(^|/)pass(_k|@\d+)$", metric):
            if target is not None and not 0 <= target <= 1:
                raise ValueError(f"{metric!r} is from 0 to 1, so the target {target!r} cannot be met")
            if mode == "min":
                raise ValueError(f"a higher {metric!r} is better, so mode cannot be 'min'")
        # Not ``_metric``: Ray demands a scheduler's metric in every report.
        self._name = metric
        self._mode = mode
        self._time_attr = time_attr
        self._stop_experiment = stop_experiment

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._SETTINGS}

    def join(self, driver: Driver) -> None:
        """Begin a run of a sweep, knowing nothing of any earlier one."""
        self._driver = driver
        self._progress: dict[str, deque[_Validation]] = {}  # By trial, the oldest first.
        self._with_k: dict[str, Objective] = {}  # By trial: the objective, with the k that its reports have shown.
        self._validated_first: set[str] = set()  # The trials that validated before training.
        self._winners: list[str] = []  # A resume replays them in any order.
        self._once = Once()
        driver.subscribe(self._heard)

    @property
    def objective(self) -> Objective:
        return Objective(self._name, self._rule.mode)

    def describe(self) -> dict[str, Any]:
        """Return what the journal stores of a run that this judge has joined."""
        return self.shape()

    def shape(self) -> dict[str, Any]:
        """Return the settings that shape the sweep. They are known before it has joined one."""
        return {"metric": self._name, "mode": self._rule.mode, "time_attr": self._time_attr}

    def plan(self) -> ValidationPlan:
        """Make the plan that tells each trial's loop when to validate."""
        rule = self._rule
        confirm = None
        if rule.confidence is not None and rule.target is not None:
            confirm = (rule.target, sign_of(rule.mode))
        metric = None
        if self.metric_need is not Need.OPTIONAL:
            metric = self._name
        return ValidationPlan(metric=metric, time_attr=self._time_attr, confirm=confirm)

    def time_of(self, trial: Trial, metrics: Row) -> float | None:
        """Tell how far a report is into its trial. Ray counts a validation before training as an iteration."""
        if self._time_attr == "training_iteration" and LOGGED_STEP in metrics:
            return score(LOGGED_STEP, metrics)  # A script may log only some of its steps.
        t = score(self._time_attr, metrics)
        if t is not None and self._time_attr == "training_iteration" and trial.id in self._validated_first:
            return t - 1
        return t

    def place_of(self, trial: Trial, metrics: Row) -> float | None:
        """Tell how far a report is into its trial, in the units of the rungs. A fork begins there."""
        return self.time_of(trial, metrics)

    def added(self, trial: Trial) -> None:
        """Hear that Tune has queued a trial. It does so again for each retry."""

    def admit(self, trial: Trial, added: Added) -> None:
        """Take in a trial that a user added. A fork counts its time as its parent does."""
        if not added.source or added.t is None:
            return
        if added.t != score(self._time_attr, added.source["metrics"]):
            self._validated_first.add(trial.id)

    def judge(self, trial: Trial, result: Row) -> Input | None:
        """Judge a result, and return ``WAIT`` or ``PAUSE`` if the trial is not to go on yet.

        The driver hears of a stop directly.
        """
        if result.get("iterations_since_restore") == 1:
            # A retry redoes the steps since its checkpoint, and their validations must not count twice.
            while self._has_validation_since(trial, result):
                self._progress[trial.id].pop()
        self._note_report(trial, result)
        self._validated(trial, result)
        return None

    def left(self, trial: Trial, completed: bool) -> None:
        """Hear that a trial has ended, or failed."""
        if not completed:
            return
        # Tune keeps from a scheduler the result that meets the sweep's stop criteria.
        if not self._has_validation_since(trial, trial.last):
            self._validated(trial, trial.last)
        self._progress.pop(trial.id, None)

    def review(self) -> None:
        """Make the decisions that no report prompts. It is called before Tune picks a trial to start."""
        if not self._winners:
            return
        for trial in list(self._driver.trials.values()):
            if is_over(trial) or trial.id in self._driver.stops or self._came_after_the_win(trial):
                continue
            stop = Decision("stop", "experiment", f"trial {self._winners[0]} reached the target")
            self._decide(trial, stop, trial.last)

    def outgrows(self, state: TrialState) -> bool:
        """Tell whether the trial ended at a limit that this resume has raised."""
        return False

    def replay(self, trial: Trial, state: TrialState, rows: list[Row], reruns: bool) -> None:
        """Rebuild from the journal what was known of ``trial``, and decide nothing new."""
        if state.added:
            self.admit(trial, state.added)
        for row in rows:
            self._note_report(trial, row)
            decision = self._observe(trial, row)
            if decision and trial.state == "finished":
                self._note_win(trial, decision.cause)
        if is_over(trial):
            self._progress.pop(trial.id, None)
        save_failed = state.done and state.state in ("failed", "queued")
        if state.stop is not None and not (save_failed or self.outgrows(state) or reruns):
            self._driver.will_stop(trial, state.stop.cause)
            self._note_win(trial, state.stop.cause)

    def _came_after_the_win(self, trial: Trial) -> bool:
        """Tell whether a user added the trial after a winner had ended, perhaps to try its config again."""
        ledger = self._driver.ledger
        if ledger is None:
            return False
        added = ledger[trial].added
        if added is None:
            return False
        return any(added.time > ledger[self._driver.trials[winner]].last_seen for winner in self._winners)

    def _has_validation_since(self, trial: Trial, result: Row) -> bool:
        """Tell whether the stop rule has seen a validation at this result's step, or a later one."""
        past = self._progress.get(trial.id)
        if not past:
            return False
        return past[-1].step >= step_of(result)

    def _note_report(self, trial: Trial, row: Row) -> None:
        """Note any report, live or replayed, whether or not it is a validation."""
        if row.get(BEFORE_TRAINING) is True:
            self._validated_first.add(trial.id)

    def _heard(self, trial: Trial, event: Event, metrics: Row) -> None:
        """Take a late score of the metric. The driver calls this with every event that it publishes."""
        if isinstance(event, Scored) and find(self._name, event.metrics) is not MISSING:
            self._validated(trial, metrics)

    def _validated(self, trial: Trial, metrics: Row) -> None:
        """Take a report or a late score, if it is a validation."""
        if trial.id in self._driver.stops:
            return
        self._with_k[trial.id] = self._with_k.get(trial.id, self.objective).seen_in(metrics)
        decision = self._observe(trial, metrics)
        if decision and is_over(trial):
            self._note_win(trial, decision.cause)
        elif decision:
            self._decide(trial, decision, metrics)

    def _observe(self, trial: Trial, metrics: Row) -> Decision | None:
        """Give a validation to the stop rule. Return its stop, or else have the score ranked."""
        value = find(self._name, metrics)
        if value is MISSING or value is None:
            return None
        if self._name.rpartition("/")[2] == "pass_k" and score(sibling(self._name, "k"), metrics) == 1:
            raise ValueError(
                f"{self._name!r} has k=1, so it is only accuracy. "
                f"Stop on {sibling(self._name, 'accuracy')!r}, or draw more rollouts for each prompt."
            )
        validation = as_score(value)
        if validation is not None and voids_score(metrics, validation):
            validation = None
        error = self._standard_error(metrics, validation)

        past = self._progress.setdefault(trial.id, deque(maxlen=_DEEPEST_ROLLBACK))
        before = Progress()
        if past:
            before = past[-1].progress
        progress, decision = self._rule.observe(before, validation, error)
        past.append(_Validation(step_of(metrics), progress))
        if decision is None:
            self._rank(trial, metrics, validation)
        return decision

    def _standard_error(self, metrics: Row, validation: float | None) -> float:
        """Return the score's standard error, which only a rule with ``confidence`` needs."""
        if not self._rule.confidence:
            return 0.0
        error = score(f"{self._name}_se", metrics)
        if error is None and validation is not None:
            raise ValueError(f"confidence needs the standard error {self._name + '_se'!r}, as score_rollouts gives")
        return error or 0.0

    def _rank(self, trial: Trial, metrics: Row, validation: float | None) -> None:
        """Compare with other trials a validation that the stop rule let pass. Only subclasses do."""

    def _decide(self, trial: Trial, decision: Decision, metrics: Row) -> None:
        t = self.time_of(trial, metrics)
        self._driver.decide(trial, decision, metrics, t)
        if decision.action == "stop":
            where = ""
            if t is not None:
                where = f" at {self._time_attr} {t:g}"
            logger.info(f"Stopping trial {trial.id}{where}: {decision.reason}.")
            self._note_win(trial, decision.cause)

    def _note_win(self, trial: Trial, cause: str) -> None:
        if cause == "target" and self._stop_experiment and trial.id not in self._winners:
            self._winners.append(trial.id)
            self._driver.tune.end_search()
