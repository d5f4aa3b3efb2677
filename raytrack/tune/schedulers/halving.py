"""``PassKHalvingScheduler``, and the schedulers of ``early_terminate`` and ``plan_sweep``."""

from typing import Any

import numpy as np
from ray.tune.experiment import Trial

from raytrack import _ray
from raytrack._ray import trials
from raytrack._ray.search import spec_of
from raytrack.engine.driver import Driver
from raytrack.scheduling.counted import CountedHalving
from raytrack.scheduling.halving import Halving
from raytrack.scheduling.planned import Planned
from raytrack.tune.run import current_run
from raytrack.tune.schedulers.passk import PassKScheduler
from raytrack.tune.schedulers.space import Space


class PassKHalvingScheduler(Halving, PassKScheduler):
    """Successive halving that pauses trials at each rung until it is certain which of them go on.

    Rungs are at ``grace_period * reduction_factor ** j``, and the best ``1 / reduction_factor`` of a rung's
    trials go on, at least two. A trial's score at a rung is its first validation at or after it. A trial is
    paused only at a checkpoint, only if another needs its place, and only if a restart is cheaper than training on.

    NaN ranks last, equal scores go by trial id, and failed trials take no place. A trial that waits in its process is
    paused after ten minutes. Paused trials do not count towards ``max_concurrent_trials``. Ray's model-based searchers
    learn only from trials that have ended, so give those a smaller ``max_paused``.

    A resume with a larger ``max_t`` lets the trials that reached the old one go on, if their loop runs that long. Once
    a rung has been judged, a resume cannot move the rungs or change the metric, mode or ``time_attr``.

    Args:
        metric: The score that ranks the trials.
        max_t: Every trial stops at the first report where ``time_attr`` has reached it.
        grace_period: The first rung, in the units of ``time_attr``.
        reduction_factor: At least 1.1.
        validation_share: Roughly the part of a trial's cost that twenty validations would be. It sets the
            plan that ``session.validation_rollouts`` gives.
        max_paused: When this many trials wait at a rung, it is judged without those still to come.
        options: Those of ``PassKScheduler``.
    """

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        live = self.live()
        if not live:
            return None
        run = self._run
        promoted = self.promoted()
        limiter = run.search.limiter
        busy = sum(tracked.state in ("running", "queued") for tracked in live)
        is_full = limiter and busy >= limiter.max_concurrent
        if promoted and not is_full:
            return run.trials[min(tracked.id for tracked in promoted)]
        # Ray hands an idle actor to the trial chosen here, and ends the one that was starting for it.
        # So a trial for which none is starting comes first.
        starting = {}
        if run.controller.reuses_actors:
            starting = run.controller.holders()
        queued = (run.trials[tracked.id] for tracked in live if tracked.state == "queued")
        return min(queued, key=lambda trial: trial in starting, default=None)


class CountedScheduler(CountedHalving, PassKHalvingScheduler):
    """The scheduler of a sweep file's ``early_terminate``."""


class PlannedScheduler(Planned, PassKHalvingScheduler):
    """The scheduler of ``plan_sweep``."""

    def join(self, driver: Driver) -> None:
        super().join(driver)
        self._space: Space | None = None

    def space(self) -> Space:
        if self._space is None:
            _ray.require("plan_sweep")
            spec = spec_of(current_run().search.inner) or {}
            self._space = Space(dict(spec.get("config", {})))
        return self._space

    def points_of(self, trial_ids: list[str]) -> tuple[list[int], np.ndarray] | None:
        try:
            space = self.space()
        except ValueError:  # The scheduler was given another searcher, with a grid or a space of its own.
            return None
        configs = (trials.unresolved_config(current_run().trials[trial_id]) for trial_id in trial_ids)
        return space.levels, np.array(list(map(space.point_of, configs)))

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        if reason := self.reasons.pop(trial.trial_id, None):
            trials.set_reason(trial, reason)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        if self.live():
            self._run.controller.look_past_starting()
        return super().choose_trial_to_run(tune_controller)
