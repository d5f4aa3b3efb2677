"""The configs of a sweep file, in order, and the searcher that gives them to Tune."""

import itertools
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search import Searcher
from ray.tune.search.sample import Domain

from raytrack.command.sweep_file.parameters import Parameter, config_of
from raytrack.metrics.checks import sign_of
from raytrack.scheduling import surrogate
from raytrack.tune.run import current_run
from raytrack.tune.schedulers.space import Space

_TRIES = 200


class _Drawn(Domain):
    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        rng = random_state if isinstance(random_state, np.random.Generator) else np.random.default_rng()
        draws = [self._parameter.draw(rng) for _ in range(size)]
        return draws if size > 1 else draws[0]

    @property
    def domain_str(self) -> str:
        return f"({self._parameter.distribution}, {self._parameter.arguments}, {self._parameter.q})"


def param_space(parameters: list[Parameter], as_grid: bool = False) -> dict[str, Any]:
    def domain(one: Parameter) -> Any:
        if len(one.values) == 1:
            return one.values[0]
        return (tune.grid_search if as_grid else tune.choice)(one.values) if one.values else _Drawn(one)

    return config_of(parameters, map(domain, parameters))


def grid_size(parameters: list[Parameter]) -> int:
    return math.prod(len(one.values) for one in parameters)


def seed_of(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))


def configs(parameters: list[Parameter], method: str, seed: int) -> Iterator[dict[str, Any]]:
    """For ``bayes`` and a plan, those that are tried until there are scores to learn from. They never repeat."""
    rng = np.random.default_rng(seed)
    if method == "grid":
        yield from (config_of(parameters, values) for values in itertools.product(*(one.values for one in parameters)))
    elif method == "random":
        yield from (config_of(parameters, [one.draw(rng) for one in parameters]) for _ in itertools.count())
    else:
        yield from _from_model(parameters, Space(param_space(parameters)), None, rng)


class FileSearcher(Searcher):
    """The next config is the first in order that no trial has, so a crash neither skips nor repeats one."""

    # What is left of a fixed order, and how many trials there are if each config that it has given became one.
    _untried: Iterator[dict[str, Any]] | None = None
    _trials_expected = 0

    def __init__(self, parameters: list[Parameter], method: str, seed: int, metric: str, mode: str) -> None:
        super().__init__(metric, mode)
        self._parameters, self._method, self._seed = parameters, method, seed
        self._scores: dict[str, float] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_untried": None}

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        made = current_run().search.made
        if self._is_in_step(len(made)):
            return self._next_in_order(len(made)) or Searcher.FINISHED
        tried = {key: trial.config for key, trial in made.items()}
        return self.next_after(tried) or Searcher.FINISHED

    def next_after(self, tried: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
        """Return the next config. A fixed order is read from its start only after a resume, or a lost trial."""
        if not self._is_in_step(len(tried)):
            self._untried = self._all_but(tried)
        return self._next_in_order(len(tried))

    def _is_in_step(self, trials: int) -> bool:
        return self._method != "bayes" and self._untried is not None and trials == self._trials_expected

    def _next_in_order(self, trials: int) -> dict[str, Any] | None:
        assert self._untried is not None
        self._trials_expected = trials + 1
        return next(self._untried, None)

    def _all_but(self, tried: dict[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
        candidates = configs(self._parameters, self._method, self._seed)
        scores = {key: score for key, score in self._scores.items() if key in tried}
        if self._method == "bayes" and len(scores) >= surrogate.RANDOM_START:
            space, rng = Space(param_space(self._parameters)), np.random.default_rng([self._seed, len(tried)])
            points = np.array([space.point_of(tried[key]) for key in scores])
            model = surrogate.fit(space.levels, points, surrogate.ranks(np.array([*scores.values()])))
            candidates = itertools.chain(_from_model(self._parameters, space, model, rng), candidates)
        taken = Counter(_identity(self._parameters, config) for config in tried.values())
        for config in candidates:
            if not taken[identity := _identity(self._parameters, config)]:
                yield config
            elif self._method != "bayes":  # Random draws and a grid's values may repeat.
                taken[identity] -= 1

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        score = math.nan if error else (result or {}).get(self.metric, math.nan)
        self._scores[trial_id] = -math.inf if math.isnan(score) else sign_of(self.mode) * score

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_text(json.dumps(self._scores))

    def restore(self, checkpoint_path: str) -> None:
        self._scores = json.loads(Path(checkpoint_path).read_text())


def _from_model(
    parameters: list[Parameter], space: Space, model: surrogate.Model | None, rng: np.random.Generator
) -> Iterator[dict[str, Any]]:
    seen, repeats, points = set[str](), 0, surrogate.draws(space.levels, model, rng)
    while repeats < _TRIES + 20 * len(seen):
        drawn = space.config_at(next(points))
        config = config_of(parameters, (_value(one, drawn) for one in parameters))
        repeats = repeats + 1 if (identity := _identity(parameters, config)) in seen else 0
        if not repeats:
            seen.add(identity)
            yield config


def _value(parameter: Parameter, config: Any) -> Any:
    if len(parameter.values) == 1:
        return parameter.values[0]
    for name in parameter.path:
        config = config[name]
    return config


def _identity(parameters: list[Parameter], config: dict[str, Any]) -> str:
    return json.dumps([_value(one, config) for one in parameters], default=repr)
