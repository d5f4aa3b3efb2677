"""W&B for a sweep of commands, where a trial's program may have a run of its own."""

from typing import Any

from ray.tune.experiment import Trial

from raytrack._log import logger
from raytrack._ray import trials as ray_trials
from raytrack.engine import ports
from raytrack.engine.events import Event
from raytrack.engine.rows import Row
from raytrack.integrations.wandb.callback import WandbCallback
from raytrack.integrations.wandb.program_run import ProgramRun
from raytrack.integrations.wandb.rows import best_of, summary


class CommandCallback(WandbCallback):
    """Makes a run only for a trial whose program has none by its first report.

    A program's own run has its media, artifacts and console too. It gets the sweep's summary when its trial ends.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_programs", "_best")}

    def setup(self, **info: Any) -> None:
        super().setup(**info)
        self._programs: dict[str, ProgramRun] = {}
        self._best: dict[str, Row | None] = {}  # By trial: the best row of its present attempt.

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._best.pop(trial.trial_id, None)
        if trial.trial_id in self._open:
            super().on_trial_start(iteration, trials, trial, **info)

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: Row, **info: Any) -> None:
        if self._has_own_run(trial):
            rows = [self._best.get(trial.trial_id), result]
            self._best[trial.trial_id] = best_of(self._tune.objectives.choose(), rows)
        else:
            super().on_trial_result(iteration, trials, trial, result, **info)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        run = self._programs.get(trial.trial_id)
        if run is not None and run.online:
            kept = ray_trials.kept_checkpoints(trial, ray_trials.manager_of(trial))
            reason = self._stop_reason(trial)
            best = self._best.pop(trial.trial_id, None)
            self._runs.annotate(run.run_id, summary(self._tune.objectives.choose(), best, kept, reason))

    def _stop_reason(self, trial: Trial) -> str:
        ledger = self._tune.driver.ledger
        if ledger:
            stop = ledger.engine[ray_trials.key_of(trial)].stop
            if stop:
                return stop.reason
        return "finished"

    def _heard(self, driven_trial: ports.Trial, event: Event, metrics: Row) -> None:
        if driven_trial.id in self._open:
            super()._heard(driven_trial, event, metrics)

    def _has_own_run(self, trial: Trial) -> bool:
        if trial.trial_id not in self._programs and trial.trial_id not in self._open:
            try:
                run = ProgramRun.of(ray_trials.folder_of(trial))
            except OSError as error:
                logger.warning(f"Trial {trial.trial_id} may get a second run in W&B, as storage failed: {error}")
                return False
            if run is not None:
                self._programs[trial.trial_id] = run
        return trial.trial_id in self._programs
