"""The trials that ``raytrack add`` asks for, as Ray's."""

import copy
from collections.abc import Iterator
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
        self._run, self._spec = run, spec

    def make(self, request: Added) -> ports.Trial | str:
        run = self._run
        if name := _ray.lacking("raytrack add"):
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
        """Ray draws each ``sample_from`` again whenever it is given a trial."""
        trial.set_config(_laid_over(trial.config, request.config))
        if trial.status == Trial.PENDING and self._run.search.limiter and not begun:
            self._run.controller.set_status(trial, Trial.PAUSED)
            self._run.search.waiting.append(trial)


def _laid_over(own: Any, stored: Any) -> Any:
    """The request's values, but for objects and Ray's placeholders, which no request holds."""
    if isinstance(own, dict) and isinstance(stored, dict):
        return {key: _laid_over(value, stored.get(key, value)) for key, value in own.items()}
    return stored if is_plain(stored) and not any(_placeholders(own)) else own


def _placeholders(value: Any) -> Iterator[bool]:
    if isinstance(value, list | tuple | dict):
        yield isinstance(value, tuple) and bool(value) and isinstance(value[0], str) and value[0] in trials.PLACEHOLDERS
        for item in value.values() if isinstance(value, dict) else value:
            yield from _placeholders(item)
