"""Stop a trial on its own validations."""

import re
from collections import deque
from typing import Any

from raytrack._log import Once, logger
from raytrack.engine.attempt import Input
from raytrack.engine.driver import Driver
from raytrack.engine.events import Added, Event, Scored
from raytrack.engine.ports import Trial, is_over
from raytrack.engine.rows import BEFORE_TRAINING, LOGGED_STEP, Row, step_of
from raytrack.engine.trial import TrialState
from raytrack.metrics.checks import sign_of
from raytrack.metrics.lookup import MISSING, as_score, find, score, sibling
from raytrack.metrics.watch import Need
from raytrack.policy.objective import Objective
from raytrack.policy.plan import ValidationPlan
from raytrack.policy.stop_rule import Decision, Progress, StopRule

_DEEPEST_ROLLBACK = 256  # In validations.


class Judge:
    """What ``__init__`` sets is pickled with the sweep, under these names. What ``join`` sets is not."""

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
        self._rule = StopRule("max" if mode is None else mode, target, patience, confidence, collapse)
        if stop_experiment and target is None:
            raise ValueError("stop_experiment ends the sweep when a trial reaches the target; give a target too")
        if re.search(r"(^|/)pass(_k|@\d+)$", metric):
            if target is not None and not 0 <= target <= 1:
                raise ValueError(f"{metric!r} is from 0 to 1, so the target {target!r} cannot be met")
            if mode == "min":
                raise ValueError(f"a higher {metric!r} is better, so mode cannot be 'min'")
        # Not ``_metric``: Ray demands a scheduler's metric in every report.
        self._name, self._mode, self._time_attr = metric, mode, time_attr
        self._stop_experiment = stop_experiment

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._SETTINGS}

    def join(self, driver: Driver) -> None:
        """Begin a run of a sweep, knowing nothing of any earlier one."""
        self._driver = driver
        self._progress: dict[str, deque[tuple[int, Progress]]] = {}
        self._with_k: dict[str, Objective] = {}
        self._validated_first: set[str] = set()
        self._winners: list[str] = []  # A resume replays them in any order.
        self._once = Once()
        driver.subscribe(self._heard)

    @property
    def objective(self) -> Objective:
        return Objective(self._name, self._rule.mode)

    def describe(self) -> dict[str, Any]:
        """For the journal of a run that it has joined."""
        return self.shape()

    def shape(self) -> dict[str, Any]:
        return {"metric": self._name, "mode": self._rule.mode, "time_attr": self._time_attr}

    def plan(self) -> ValidationPlan:
        rule = self._rule
        confirm = None if rule.confidence is None or rule.target is None else (rule.target, sign_of(rule.mode))
        metric = None if self.metric_need is Need.OPTIONAL else self._name
        return ValidationPlan(metric=metric, time_attr=self._time_attr, confirm=confirm)

    def time_of(self, trial: Trial, metrics: Row) -> float | None:
        """Tell how far a report is into its trial. Ray counts a validation before training as an iteration."""
        if self._time_attr == "training_iteration" and LOGGED_STEP in metrics:
            return score(LOGGED_STEP, metrics)  # A script may log only some of its steps.
        t = score(self._time_attr, metrics)
        early = self._time_attr == "training_iteration" and trial.id in self._validated_first
        return None if t is None else t - early

    def place_of(self, trial: Trial, metrics: Row) -> float | None:
        """Tell how far a report is into its trial, in the units of the rungs. A fork begins there."""
        return self.time_of(trial, metrics)

    def added(self, trial: Trial) -> None:
        """Also called for each retry."""

    def admit(self, trial: Trial, added: Added) -> None:
        """A user added it. A fork counts its time as its parent does."""
        if added.source and added.t is not None and added.t != score(self._time_attr, added.source["metrics"]):
            self._validated_first.add(trial.id)

    def judge(self, trial: Trial, result: Row) -> Input | None:
        """``WAIT`` or ``PAUSE`` for a trial that is not to go on yet. The driver hears of a stop directly."""
        if result.get("iterations_since_restore") == 1:
            # A retry redoes the steps since its checkpoint, and their validations must not count twice.
            past = self._progress.get(trial.id, deque())
            while past and past[-1][0] >= step_of(result):
                past.pop()
        self._saw(trial, result)
        self._validated(trial, result)
        return None

    def left(self, trial: Trial, completed: bool) -> None:
        """It has ended, or failed. Tune keeps from a scheduler the result that meets the sweep's stop criteria."""
        past = self._progress.get(trial.id)
        if completed and not (past and past[-1][0] >= step_of(trial.last)):
            self._validated(trial, trial.last)
        if completed:
            self._progress.pop(trial.id, None)

    def review(self) -> None:
        """Called before Tune picks a trial to start."""
        for trial in list(self._driver.trials.values()) if self._winners else ():
            if not (is_over(trial) or trial.id in self._driver.stops or self._came_after_the_win(trial)):
                won = Decision("stop", "experiment", f"trial {self._winners[0]} reached the target")
                self._decide(trial, won, trial.last)

    def outgrows(self, state: TrialState) -> bool:
        """Whether the trial ended at a limit that this resume has raised."""
        return False

    def replay(self, trial: Trial, state: TrialState, rows: list[Row], reruns: bool) -> None:
        """Rebuild from the journal what was known of ``trial``, and decide nothing new."""
        if state.added:
            self.admit(trial, state.added)
        for row in rows:
            self._saw(trial, row)
            if (decision := self._observe(trial, row)) and trial.state == "finished":
                self._note_win(trial, decision.cause)
        if is_over(trial):
            self._progress.pop(trial.id, None)
        save_failed = state.done and state.state in ("failed", "queued")
        if state.stop is not None and not (save_failed or self.outgrows(state) or reruns):
            self._driver.will_stop(trial, state.stop.cause)
            self._note_win(trial, state.stop.cause)

    def _came_after_the_win(self, trial: Trial) -> bool:
        """Whoever added it knew of the winner, and may be trying its config again."""
        ledger = self._driver.ledger
        if not (ledger and (added := ledger[trial].added)):
            return False
        return any(added.time > ledger[self._driver.trials[winner]].last_seen for winner in self._winners)

    def _saw(self, trial: Trial, row: Row) -> None:
        if row.get(BEFORE_TRAINING) is True:
            self._validated_first.add(trial.id)

    def _heard(self, trial: Trial, event: Event, metrics: Row) -> None:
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
        value = find(self._name, metrics)
        if value is MISSING or value is None:
            return None
        if self._name.rpartition("/")[2] == "pass_k" and score(sibling(self._name, "k"), metrics) == 1:
            raise ValueError(
                f"{self._name!r} has k=1, so it is only accuracy. "
                f"Stop on {sibling(self._name, 'accuracy')!r}, or draw more rollouts for each prompt."
            )
        validation = as_score(value)
        error = score(f"{self._name}_se", metrics) if self._rule.confidence else 0.0
        if error is None and validation is not None:
            raise ValueError(f"confidence needs the standard error {self._name + '_se'!r}, as score_rollouts gives")
        past = self._progress.setdefault(trial.id, deque(maxlen=_DEEPEST_ROLLBACK))
        progress, decision = self._rule.observe(past[-1][1] if past else Progress(), validation, error or 0.0)
        past.append((step_of(metrics), progress))
        if decision is None:
            self._ranked(trial, metrics, validation)
        return decision

    def _ranked(self, trial: Trial, metrics: Row, validation: float | None) -> None:
        """A validation that the trial survived on its own."""

    def _decide(self, trial: Trial, decision: Decision, metrics: Row) -> None:
        t = self.time_of(trial, metrics)
        self._driver.decide(trial, decision, metrics, t)
        if decision.action == "stop":
            where = "" if t is None else f" at {self._time_attr} {t:g}"
            logger.info(f"Stopping trial {trial.id}{where}: {decision.reason}.")
            self._note_win(trial, decision.cause)

    def _note_win(self, trial: Trial, cause: str) -> None:
        if cause == "target" and self._stop_experiment and trial.id not in self._winners:
            self._winners.append(trial.id)
            self._driver.tune.end_search()
