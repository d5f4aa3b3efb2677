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
        if not isinstance(scheduler := run.scheduler, PlannedScheduler):
            raise ValueError("the plan's search_alg needs the plan's scheduler; pass both, as in TuneConfig(**plan)")
        scheduler.check_samples(run.search.total_samples)
        space, rung, model = scheduler.space(), scheduler.first_rung(), None
        configs = [trials.unresolved_config(one) for one in run.search.made.values()]
        if len(rung.trials) >= surrogate.RANDOM_START and (known := scheduler.points_of(rung.trials)):
            model = surrogate.fit(*known, surrogate.gains(rung.scores, rung.error))

        seed = zlib.crc32(ascii(run.folder.name).encode()) if self._seed is None else self._seed
        taken = set(map(space.identity, configs))
        # The random configs are one sequence. The first that no trial has is next, so a crash skips none.
        for used, rng, tries in (
            (model, np.random.default_rng([seed, len(configs)]), _TRIES if model else 0),
            (None, np.random.default_rng(seed), _TRIES + 20 * len(configs)),
        ):
            for point in islice(surrogate.draws(space.levels, used, rng), tries):
                if space.identity(config := space.config_at(point)) not in taken:
                    scheduler.reasons[trial_id] = _reason(space, used, len(rung.trials))
                    return config
        logger.info(f"The search space has no config left to try after {len(configs)} trials.")
        return Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_text("{}")

    def restore(self, checkpoint_path: str) -> None:
        pass


def _reason(space: Space, model: surrogate.Model | None, scores: int) -> str:
    if model is None and scores < surrogate.RANDOM_START:
        return f"drawn at random, as the model needs {surrogate.RANDOM_START} scores and there were {scores}"
    if model is None:
        return "drawn at random, as the configs that the model favours had been tried"
    at, place = surrogate.favourite(space.levels, model)
    dimension = space.dimensions[at]
    best = f"near {dimension.value_at(place):.3g}" if dimension.ordered else f"at {dimension.value_at(place)!r:.60}"
    return (
        f"drawn from a model of {scores} trials' scores at the first rung. By it, {dimension.name} matters most (with "
        f"a chance of {model.weights[at]:.0%}), and is best {best}"
    )
