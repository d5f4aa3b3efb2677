"""The configs of a sweep file, in order, and the searcher that gives them to Tune. ``schedule.py`` sets it up.

Ray pickles ``FileSearcher`` and ``_Drawn`` with a sweep, so they must stay in this module and keep their attributes.
"""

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

# A space counts as used up after so many draws in a row that repeat a config, and so many more for each config seen.
_REPEATS = 200
_REPEATS_PER_CONFIG = 20


class _Drawn(Domain):
    """A parameter's distribution, as a domain of Ray's."""

    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        rng = random_state
        if not isinstance(rng, np.random.Generator):
            rng = np.random.default_rng()
        draws = [self._parameter.draw(rng) for _ in range(size)]
        if size > 1:
            return draws
        return draws[0]

    @property
    def domain_str(self) -> str:
        return f"({self._parameter.distribution}, {self._parameter.arguments}, {self._parameter.q})"


def param_space(parameters: list[Parameter], as_grid: bool = False) -> dict[str, Any]:
    """Describe the parameters as a ``param_space`` of Tune's."""
    return config_of(parameters, [_domain(parameter, as_grid) for parameter in parameters])


def _domain(parameter: Parameter, as_grid: bool) -> Any:
    if parameter.is_constant:
        return parameter.values[0]
    if not parameter.values:
        return _Drawn(parameter)
    if as_grid:
        return tune.grid_search(parameter.values)
    return tune.choice(parameter.values)


def grid_size(parameters: list[Parameter]) -> int:
    return math.prod(len(parameter.values) for parameter in parameters)


def seed_of(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))


def configs(parameters: list[Parameter], method: str, seed: int) -> Iterator[dict[str, Any]]:
    """Give a method's configs in their fixed order.

    For ``bayes`` and a plan, these are the ones to try until there are scores to learn from, and they never repeat.
    """
    rng = np.random.default_rng(seed)
    if method == "grid":
        axes = [parameter.values for parameter in parameters]
        for values in itertools.product(*axes):
            yield config_of(parameters, values)
    elif method == "random":
        while True:
            yield config_of(parameters, [parameter.draw(rng) for parameter in parameters])
    else:
        yield from _distinct_draws(parameters, Space(param_space(parameters)), None, rng)


class FileSearcher(Searcher):
    """Gives Tune the first config in order that no trial has, so a crash neither skips nor repeats one."""

    # What is left of a fixed order, and how many trials there are if each config that it has given became one.
    _untried: Iterator[dict[str, Any]] | None = None
    _trials_expected = 0

    def __init__(self, parameters: list[Parameter], method: str, seed: int, metric: str, mode: str) -> None:
        super().__init__(metric, mode)
        self._parameters = parameters
        self._method = method
        self._seed = seed
        self._scores: dict[str, float] = {}  # By trial id. Larger is better, whatever the mode.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_untried": None}

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        made = current_run().search.made
        if self._is_in_step(len(made)):
            return self._next_in_order(len(made)) or Searcher.FINISHED
        tried = {made_id: trial.config for made_id, trial in made.items()}
        return self.next_after(tried) or Searcher.FINISHED

    def next_after(self, tried: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
        """Return the next config, given those ``tried`` by trial id, or None if there is none left.

        A fixed order is read from its start only after a resume, or a lost trial.
        """
        if not self._is_in_step(len(tried)):
            self._untried = self._all_but(tried)
        return self._next_in_order(len(tried))

    def _is_in_step(self, trials: int) -> bool:
        """Tell whether ``_untried`` still holds. For ``bayes`` it never does, as each score changes the order."""
        return self._method != "bayes" and self._untried is not None and trials == self._trials_expected

    def _next_in_order(self, trials: int) -> dict[str, Any] | None:
        assert self._untried is not None
        self._trials_expected = trials + 1
        return next(self._untried, None)

    def _all_but(self, tried: dict[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Give the configs in order, and skip those that trials have."""
        candidates = configs(self._parameters, self._method, self._seed)
        if self._method == "bayes":
            candidates = itertools.chain(self._favoured(tried), candidates)
        taken = Counter(_identity(self._parameters, config) for config in tried.values())
        for config in candidates:
            identity = _identity(self._parameters, config)
            if not taken[identity]:
                yield config
            elif self._method != "bayes":  # Random draws and a grid's values may repeat.
                taken[identity] -= 1

    def _favoured(self, tried: dict[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Draw configs from a model of the scores so far. There are none while the scores are too few."""
        scores = {trial_id: score for trial_id, score in self._scores.items() if trial_id in tried}
        if len(scores) < surrogate.RANDOM_START:
            return
        space = Space(param_space(self._parameters))
        points = np.array([space.point_of(tried[trial_id]) for trial_id in scores])
        ranks = surrogate.ranks(np.array(list(scores.values())))
        model = surrogate.fit(space.levels, points, ranks)
        rng = np.random.default_rng([self._seed, len(tried)])
        yield from _distinct_draws(self._parameters, space, model, rng)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        score = math.nan
        if result and not error:
            score = result.get(self.metric, math.nan)
        if math.isnan(score):
            self._scores[trial_id] = -math.inf
        else:
            self._scores[trial_id] = sign_of(self.mode) * score

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_text(json.dumps(self._scores))

    def restore(self, checkpoint_path: str) -> None:
        self._scores = json.loads(Path(checkpoint_path).read_text())


def _distinct_draws(
    parameters: list[Parameter], space: Space, model: surrogate.Model | None, rng: np.random.Generator
) -> Iterator[dict[str, Any]]:
    """Draw configs from the model, or at random without one, until no new one turns up."""
    points = surrogate.draws(space.levels, model, rng)
    seen: set[str] = set()
    repeats = 0
    while repeats < _REPEATS + _REPEATS_PER_CONFIG * len(seen):
        drawn = space.config_at(next(points))
        config = config_of(parameters, _values_in(parameters, drawn))
        identity = _identity(parameters, config)
        if identity in seen:
            repeats += 1
        else:
            repeats = 0
            seen.add(identity)
            yield config


def _values_in(parameters: list[Parameter], config: dict[str, Any]) -> list[Any]:
    return [_value_in(parameter, config) for parameter in parameters]


def _value_in(parameter: Parameter, config: dict[str, Any]) -> Any:
    if parameter.is_constant:
        return parameter.values[0]
    value = config
    for name in parameter.path:
        value = value[name]
    return value


def _identity(parameters: list[Parameter], config: dict[str, Any]) -> str:
    return json.dumps(_values_in(parameters, config), default=repr)
