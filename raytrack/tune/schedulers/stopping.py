"""Stop a trial on its own validations."""

import re
import time
from collections import deque
from dataclasses import asdict, replace
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from raytrack._log import Once, logger
from raytrack._ray import trials
from raytrack._ray.run import TuneRun, current_run
from raytrack.engine.events import Decided, Event, Scored
from raytrack.engine.rows import BEFORE_TRAINING, Row, step_of
from raytrack.engine.trial import TrialState
from raytrack.metrics.checks import sign_of
from raytrack.metrics.lookup import MISSING, as_score, find, score, sibling
from raytrack.policy.objective import Objective
from raytrack.policy.plan import ValidationPlan
from raytrack.policy.stopping import Decision, Progress, StopRule

_DEEPEST_ROLLBACK = 256  # In validations.
_OWN_CAUSES = ("target", "patience", "collapse", "max_t")


class PassKScheduler(FIFOScheduler):
    """Stops a trial at a target, when it has stopped improving, or when it has collapsed.

    A report without ``metric`` is not a validation, and is let through. With ``TrackingCallback``, every
    decision is journalled and holds after a restore.

    Args:
        metric: Any reported number.
        target: Stop once a validation is at least this good.
        patience: Stop after this many validations without a new best.
        confidence: Stop at the target only on this much evidence, such as 0.95. Needs ``<metric>_se``,
            which ``score_rollouts`` gives.
        stop_experiment: End the whole sweep when a trial reaches the target.
        collapse: Stop after this many validations at 0 that follow one above it; ``None`` never does.
        mode: By default the sweep's if the metric is the sweep's too, else ``"max"``.
        time_attr: The reported name that measures a trial's progress, such as ``global_step``.
    """

    _supports_buffered_results = False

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
        super().__init__()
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
        self._reset()

    def _reset(self) -> None:
        self._run: TuneRun | None = None
        self._progress: dict[str, deque[tuple[int, Progress]]] = {}
        self._with_k: dict[str, Objective] = {}
        self._stopping: dict[str, str] = {}  # With the cause.
        self._validated_first: set[str] = set()
        self._last_unscored: dict[str, int | None] = {}  # Trials at max_t, with the step whose score is still to come.
        self._winner: str | None = None
        self._once = Once()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_run": None}

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        if metric == self._name and mode:
            if self._mode not in (None, mode):
                raise ValueError(f"the sweep has mode={mode!r} for {metric!r}, and the scheduler {self._mode!r}")
            self._rule = replace(self._rule, mode=mode)
        self._reset()
        return True

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        if self._run is None and (run := current_run()):
            self._run = run
            run.subscribe(self._heard)
            run.names.expect(self._name, f"the metric of {type(self).__name__}", fatal=True)
            run.names.expect(self._time_attr, f"the time_attr of {type(self).__name__}", fatal=True)
        if self._run is not None:
            trials.send_plan(trial, asdict(self._plan()))

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Row) -> str:
        if self._run is not None:
            result = self._run.result
            if self._run.controller.resumed and self._run.tracker is None:
                self._once.warn("untracked", "Without TrackingCallback, the scheduler starts afresh after a restore.")
        if result.get("iterations_since_restore") == 1:
            # A retry redoes the steps since its checkpoint, and their validations must not count twice.
            past = self._progress.get(trial.trial_id, deque())
            while past and past[-1][0] >= step_of(result):
                past.pop()
        self._validated(trial, result)
        return self._action(trial, result)

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Row) -> None:
        # Ray keeps from the scheduler a result that meets the sweep's own stop criteria.
        past = self._progress.get(trial.trial_id)
        if self._run is not None and not (past and past[-1][0] >= step_of(trial.last_result)):
            self._validated(trial, trial.last_result)
        self._progress.pop(trial.trial_id, None)

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        # The save of the report that stopped it has failed. A retry gets to make that checkpoint again.
        if self._stopping.get(trial.trial_id) in _OWN_CAUSES and trial.run_metadata.last_result.get("done"):
            del self._stopping[trial.trial_id]

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        self._stop_idle(tune_controller)
        return super().choose_trial_to_run(tune_controller)

    def debug_string(self) -> str:
        return f"{type(self).__name__} on {self._name}"

    @property
    def objective(self) -> Objective:
        return Objective(self._name, self._rule.mode)

    def describe(self) -> dict[str, Any]:
        return {"metric": self._name, "mode": self._rule.mode, "time_attr": self._time_attr}

    def time_of(self, trial: Trial, metrics: Row) -> float | None:
        """Ray counts a validation before training as an iteration."""
        t = score(self._time_attr, metrics)
        early = self._time_attr == "training_iteration" and trial.trial_id in self._validated_first
        return None if t is None else t - early

    def _plan(self) -> ValidationPlan:
        rule = self._rule
        confirm = None if rule.confidence is None or rule.target is None else (rule.target, sign_of(rule.mode))
        return ValidationPlan(metric=self._name, time_attr=self._time_attr, confirm=confirm)

    def _action(self, trial: Trial, result: Row) -> str:
        key, note = trial.trial_id, self._run and self._run.note
        if key not in self._stopping:
            return str(self.CONTINUE)
        # The last checkpoint gets until the next save for its score.
        if key not in self._last_unscored and note and note.scored_later and self._stopping[key] == "max_t":
            self._last_unscored[key] = step_of(result)
        elif self._last_unscored.get(key) is None or (note and note.name):
            return str(self.STOP)
        return str(self.CONTINUE)

    def _heard(self, trial: Trial, event: Event, metrics: Row) -> None:
        if isinstance(event, Scored) and find(self._name, event.metrics) is not MISSING:
            self._validated(trial, metrics)
        if isinstance(event, Scored) and self._last_unscored.get(trial.trial_id) == step_of(metrics):
            self._last_unscored[trial.trial_id] = None

    def _validated(self, trial: Trial, metrics: Row) -> None:
        """Take a report or a late score, if it is a validation."""
        if trial.trial_id in self._stopping:
            return
        self._with_k[trial.trial_id] = self._with_k.get(trial.trial_id, self.objective).seen_in(metrics)
        decision = self._observe(trial, metrics)
        if decision and trial.is_finished():
            self._note_win(trial, decision.cause)
        elif decision:
            self._decide(trial, decision, metrics)

    def _observe(self, trial: Trial, metrics: Row) -> Decision | None:
        if metrics.get(BEFORE_TRAINING) is True:
            self._validated_first.add(trial.trial_id)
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
        past = self._progress.setdefault(trial.trial_id, deque(maxlen=_DEEPEST_ROLLBACK))
        progress, decision = self._rule.observe(past[-1][1] if past else Progress(), validation, error or 0.0)
        past.append((step_of(metrics), progress))
        if decision is None:
            self._ranked(trial, metrics, validation)
        return decision

    def _ranked(self, trial: Trial, metrics: Row, validation: float | None) -> None:
        """A validation that the trial survived on its own."""

    def _decide(self, trial: Trial, decision: Decision, metrics: Row) -> None:
        t = self.time_of(trial, metrics)
        if self._run is not None:
            self._run.publish(trial, Decided(**asdict(decision), t=t, time=time.time()), metrics)
        if decision.action != "stop":
            return
        where = "" if t is None else f" at {self._time_attr} {t:g}"
        logger.info(f"Stopping trial {trial.trial_id}{where}: {decision.reason}.")
        self._will_stop(trial, decision.cause)

    def _will_stop(self, trial: Trial, cause: str) -> None:
        self._stopping[trial.trial_id] = cause
        self._note_win(trial, cause)

    def _note_win(self, trial: Trial, cause: str) -> None:
        if cause == "target" and self._stop_experiment and self._winner is None:
            self._winner = trial.trial_id
            if self._run is not None:
                self._run.search.set_finished()

    def _stop_idle(self, tune_controller: Any) -> None:
        """Stop what will not report again. A running trial stops at its next report, unless the sweep is won."""
        if not self._stopping and self._winner is None:
            return
        for trial in list(tune_controller.get_live_trials()):
            if trial.is_finished():
                continue
            if self._winner not in (None, trial.trial_id) and trial.trial_id not in self._stopping:
                won = Decision("stop", "experiment", f"trial {self._winner} reached the target")
                self._decide(trial, won, trial.run_metadata.last_result)
            if trial.is_saving or (self._run and self._run.saves_in_flight(trial)):
                continue
            if trial.trial_id in self._stopping and (self._winner is not None or trial.status != Trial.RUNNING):
                tune_controller.stop_trial(trial)

    def outgrows(self, state: TrialState) -> bool:
        """Whether the trial ended at a limit that this resume has raised."""
        return False

    def replay(self, trial: Trial, state: TrialState, rows: list[Row]) -> None:
        """Rebuild from the journal what was known of ``trial``, and decide nothing new."""
        for row in rows:
            if (decision := self._observe(trial, row)) and trial.status == Trial.TERMINATED:
                self._note_win(trial, decision.cause)
        if trial.is_finished():
            self._progress.pop(trial.trial_id, None)
        save_failed = state.done and state.state in ("failed", "queued")
        if state.stop is not None and not (
            save_failed or self.outgrows(state) or (self._run and self._run.reruns_finished)
        ):
            self._will_stop(trial, state.stop.cause)
