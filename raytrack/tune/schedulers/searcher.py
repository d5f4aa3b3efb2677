"""The searcher of ``plan_sweep``."""

import zlib
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from ray.tune.search import Searcher

from raytrack._log import logger
from raytrack._ray import trials
from raytrack.scheduling import surrogate
from raytrack.tune.run import current_run
from raytrack.tune.schedulers.halving import PlannedScheduler
from raytrack.tune.schedulers.space import Space

_TRIES = 200


class RungSearcher(Searcher):
    """It remembers nothing. Each config follows from the sweep's trials and their scores, which a restore rebuilds."""

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self._seed = seed

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        if config:
            Space(config)
        return True

    def suggest(self, trial_id: str) -> Any:
        run = current_run()
        scheduler = run.scheduler
        if not isinstance(scheduler, PlannedScheduler):
            raise ValueError("the plan's search_alg needs the plan's scheduler; pass both, as in TuneConfig(**plan)")
        scheduler.check_samples(run.search.total_samples)
        space = scheduler.space()
        rung = scheduler.first_rung()
        configs = [trials.unresolved_config(trial) for trial in run.search.made.values()]
        model = None
        if len(rung.trials) >= surrogate.RANDOM_START:
            points = scheduler.points_of(rung.trials)
            if points:
                model = surrogate.fit(*points, surrogate.gains(rung.scores, rung.error))

        seed = self._seed
        if seed is None:
            seed = zlib.crc32(ascii(run.folder.name).encode())
        taken = set(map(space.identity, configs))
        config = None
        if model:
            config = _first_untried(space, model, np.random.default_rng([seed, len(configs)]), _TRIES, taken)
        if config is None:
            # The random configs are one sequence. The first that no trial has is next, so a crash skips none.
            model = None
            config = _first_untried(space, None, np.random.default_rng(seed), _TRIES + 20 * len(configs), taken)
        if config is None:
            logger.info(f"The search space has no config left to try after {len(configs)} trials.")
            return Searcher.FINISHED
        scheduler.reasons[trial_id] = _reason(space, model, len(rung.trials))
        return config

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_text("{}")

    def restore(self, checkpoint_path: str) -> None:
        pass


def _first_untried(
    space: Space, model: surrogate.Model | None, rng: np.random.Generator, tries: int, taken: set[str]
) -> dict[str, Any] | None:
    """Draw configs, from the model or else at random, until one is not taken."""
    for point in islice(surrogate.draws(space.levels, model, rng), tries):
        config = space.config_at(point)
        if space.identity(config) not in taken:
            return config
    return None


def _reason(space: Space, model: surrogate.Model | None, scores: int) -> str:
    """Say why a config was drawn, for ``raytrack why``."""
    if model is None and scores < surrogate.RANDOM_START:
        return f"drawn at random, as the model needs {surrogate.RANDOM_START} scores and there were {scores}"
    if model is None:
        return "drawn at random, as the configs that the model favours had been tried"
    index, place = surrogate.favourite(space.levels, model)
    dimension = space.dimensions[index]
    value = dimension.value_at(place)
    best = f"at {value!r:.60}"
    if dimension.ordered:
        best = f"near {value:.3g}"
    return (
        f"drawn from a model of {scores} trials' scores at the first rung. By it, {dimension.name} matters most (with "
        f"a chance of {model.weights[index]:.0%}), and is best {best}"
    )
