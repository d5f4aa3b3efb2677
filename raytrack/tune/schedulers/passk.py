"""``PassKScheduler``: a judge behind Tune's hooks."""

from dataclasses import asdict, replace
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from raytrack._ray import trials
from raytrack.engine.attempt import Input
from raytrack.engine.rows import Row
from raytrack.scheduling.judge import Judge
from raytrack.tune.run import current_run


class PassKScheduler(Judge, FIFOScheduler):
    """Stops a trial at a target, when it has stopped improving, or when it has collapsed.

    A report without ``metric`` is not a validation, and is let through. With ``TrackingCallback``, every
    decision is journalled and holds after a restore.

    With ``confidence=0.95``, a model that never passes the target on these prompts is stopped with a chance of at most
    5% (in the normal approximation), however often it is validated. The test adds up the evidence of successive
    validations, so a stop means that the trial has been above the target lately, and that its newest score is too.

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

    supports_buffered_results = False

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        if metric == self._name and mode:
            if self._mode not in (None, mode):
                raise ValueError(f"the sweep has mode={mode!r} for {metric!r}, and the scheduler {self._mode!r}")
            self._rule = replace(self._rule, mode=mode)
        return True

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._run = current_run()
        self.added(self._driver.trials[trial.trial_id])
        trials.send_plan(trial, asdict(self.plan()))

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Row) -> str:
        verdict = self.judge(self._driver.trials[trial.trial_id], self._run.result)
        if trial.trial_id in self._driver.stops:
            return str(self.STOP)
        return str({Input.WAIT: self.NOOP, Input.PAUSE: self.PAUSE, None: self.CONTINUE}[verdict])

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Row) -> None:
        self.left(self._driver.trials[trial.trial_id], completed=True)

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        self.left(self._driver.trials[trial.trial_id], completed=False)

    on_trial_remove = on_trial_error

    def debug_string(self) -> str:
        return f"{type(self).__name__} on {self._name}"
