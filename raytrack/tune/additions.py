"""Make the trials that ``raytrack add`` asks for, as Ray's. ``Tracker`` calls it for each request."""

import copy
from typing import Any

from ray.tune.experiment import Trial

from raytrack import _ray
from raytrack._ray import search, trials
from raytrack.engine import ports
from raytrack.engine.events import Added
from raytrack.engine.rows import Row
from raytrack.metrics.shape import is_plain
from raytrack.tune.run import TuneRun


class Additions:
    """Ray leaves ``max_concurrent_trials`` to the searcher. So an added trial is paused here until there is room."""

    def __init__(self, run: TuneRun, spec: Row) -> None:
        self._run = run
        self._spec = spec

    def make(self, request: Added) -> ports.Trial | str:
        """Give Tune the requested trial. Returns it, or the reason why it cannot be made."""
        run = self._run
        name = _ray.lacking("raytrack add")
        if name:
            return str(_ray.unsupported("raytrack add", name)).rstrip(".")
        if request.like not in run.trials:
            return f"trial {request.like}, whose config it takes, is not one of this run's"
        base = run.trials[request.like]
        config = copy.deepcopy(_laid_over(trials.unresolved_config(base), request.config))
        spec = {**self._spec, "config": config, "stop": base.stopping_criterion, "storage": run.controller.storage}
        # The tag stays when Ray restarts a trial under a new id.
        trial = search.make_trial(spec, request.trial_id, request.trial_id)
        trials.rename_folder(trial, request.trial_id)
        try:
            run.controller.tune.add_trial(trial)
        except Exception as error:  # The user's own code works out a trial's resources from its config.
            if trial.trial_id in run.trials:
                raise
            return f"its config gives {type(error).__name__}: {error}"
        return run.driver.trials[trial.trial_id]

    def prepare(self, trial: Trial, request: Added, begun: bool = False) -> None:
        """Set the requested values, and have the trial wait for room if it has not begun.

        Ray draws each ``sample_from`` again whenever it is given a trial.
        """
        trial.set_config(_laid_over(trial.config, request.config))
        if trial.status == Trial.PENDING and self._run.search.limiter and not begun:
            self._run.controller.set_status(trial, Trial.PAUSED)
            self._run.search.waiting.append(trial)


def _laid_over(base: Any, requested: Any) -> Any:
    """Lay a request's values over a config, but for objects and Ray's placeholders, which no request holds."""
    if isinstance(base, dict) and isinstance(requested, dict):
        return {name: _laid_over(value, requested.get(name, value)) for name, value in base.items()}
    if is_plain(requested) and not _has_placeholder(base):
        return requested
    return base


def _has_placeholder(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_placeholder, value.values()))
    if isinstance(value, tuple) and value and isinstance(value[0], str) and value[0] in trials.PLACEHOLDERS:
        return True
    return isinstance(value, list | tuple) and any(map(_has_placeholder, value))
