"""Ray's search space as the model sees it: a quantile for each ordered hyperparameter, and an index for any other."""

import json
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from operator import getitem
from typing import Any

import numpy as np
from ray.tune.search.sample import Categorical, Domain
from ray.tune.search.variant_generator import parse_spec_vars

from raytrack._ray.trials import sampled_by_functions

_DRAWS = 4096


@dataclass
class Dimension:
    path: tuple[Any, ...]
    values: list[Any]  # The levels; or sorted draws from the domain, which give its quantiles whatever its kind.
    ordered: bool
    continuous: bool = False

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    def value_at(self, place: float) -> Any:
        if self.continuous:
            return float(np.interp(place, np.linspace(0, 1, len(self.values)), self.values))
        return self.values[min(len(self.values) - 1, int(place * len(self.values) if self.ordered else place))]

    def place_of(self, config: dict[str, Any]) -> float:
        value: Any = reduce(getitem, self.path, config)
        if not self.ordered:
            return next((at for at, one in enumerate(self.values) if _text(one) == _text(value)), 0)
        return (bisect_left(self.values, value) + bisect_right(self.values, value)) / 2 / len(self.values)


class Space:
    def __init__(self, config: dict[str, Any]) -> None:
        for path in sampled_by_functions(config):
            raise ValueError(
                f"plan_sweep cannot search {_name(path)}, a sample_from. Work it out in the trial's function."
            )
        _, domains, grids = parse_spec_vars(config)
        for path, _ in grids:
            raise ValueError(
                f"plan_sweep chooses its own configs, so {_name(path)} cannot be a grid_search. Use choice."
            )
        if not domains:
            raise ValueError("plan_sweep needs a search space, such as {'lr': tune.loguniform(1e-6, 1e-4)}")
        self._config = config
        self.dimensions = [_dimension(tuple(path), domain) for path, domain in domains]
        self.levels = [0 if one.ordered else len(one.values) for one in self.dimensions]

    def point_of(self, config: dict[str, Any]) -> list[float]:
        return [one.place_of(config) for one in self.dimensions]

    def config_at(self, point: np.ndarray) -> dict[str, Any]:
        """Only the entries that hold a hyperparameter. Ray adds the rest."""
        values = {one.path: one.value_at(place) for one, place in zip(self.dimensions, point, strict=True)}

        def filled(given: Any, path: tuple[Any, ...], whole: bool) -> Any:
            if path in values:
                return values[path]
            if isinstance(given, dict):
                keys = [key for key in given if whole or any(one[: len(path) + 1] == (*path, key) for one in values)]
                return {key: filled(given[key], (*path, key), whole) for key in keys}
            if isinstance(given, list | tuple) and any(one[: len(path)] == path for one in values):
                return type(given)(filled(item, (*path, at), True) for at, item in enumerate(given))
            return given

        return dict(filled(self._config, (), False))

    def identity(self, config: dict[str, Any]) -> str:
        values = (reduce(getitem, one.path, config) for one in self.dimensions)
        return _text([value + 0.0 if isinstance(value, float) else value for value in values])  # Rounding gives -0.0.


def _dimension(path: tuple[Any, ...], domain: Domain) -> Dimension:
    if not isinstance(domain, Categorical):
        draws = np.sort(domain.sample(size=_DRAWS, random_state=np.random.default_rng(0))).tolist()
        return Dimension(path, draws, True, type(draws[0]) is float and len(set(draws)) == _DRAWS)
    levels = list(domain.categories)
    if any(parse_spec_vars({"level": level})[1:] != ([], []) for level in levels):
        raise ValueError(f"plan_sweep cannot search {_name(path)}, whose choices hold a search space of their own")
    numeric = len(levels) > 2 and all(isinstance(one, Real) and not isinstance(one, bool) for one in levels)
    return Dimension(path, sorted(levels) if numeric else levels, numeric)


def _text(value: Any) -> str:
    """The same after Ray's snapshot, which turns tuples into lists."""
    return json.dumps(value, default=repr, skipkeys=True)


def _name(path: Any) -> str:
    return repr("/".join(map(str, path)))
