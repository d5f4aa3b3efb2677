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

    @property
    def levels(self) -> int:
        """How many unordered values it has. The model takes 0 for an ordered one."""
        if self.ordered:
            return 0
        return len(self.values)

    def value_at(self, place: float) -> Any:
        if self.continuous:
            return float(np.interp(place, np.linspace(0, 1, len(self.values)), self.values))
        if self.ordered:
            place = place * len(self.values)
        return self.values[min(len(self.values) - 1, int(place))]

    def place_of(self, config: dict[str, Any]) -> float:
        value: Any = reduce(getitem, self.path, config)
        if not self.ordered:
            return next((index for index, level in enumerate(self.values) if as_text(level) == as_text(value)), 0)
        return (bisect_left(self.values, value) + bisect_right(self.values, value)) / 2 / len(self.values)


class Space:
    def __init__(self, config: dict[str, Any]) -> None:
        path = next(sampled_by_functions(config), None)
        if path is not None:
            raise ValueError(
                f"plan_sweep cannot search {_name(path)}, a sample_from. Work it out in the trial's function."
            )
        _, domains, grids = parse_spec_vars(config)
        if grids:
            path, _ = grids[0]
            raise ValueError(
                f"plan_sweep chooses its own configs, so {_name(path)} cannot be a grid_search. Use choice."
            )
        if not domains:
            raise ValueError("plan_sweep needs a search space, such as {'lr': tune.loguniform(1e-6, 1e-4)}")
        self._config = config
        self.dimensions = [_dimension(tuple(path), domain) for path, domain in domains]
        self.levels = [dimension.levels for dimension in self.dimensions]

    def point_of(self, config: dict[str, Any]) -> list[float]:
        return [dimension.place_of(config) for dimension in self.dimensions]

    def config_at(self, point: np.ndarray) -> dict[str, Any]:
        """Return the config at a point, with only the entries that hold a hyperparameter. Ray adds the rest."""
        pairs = zip(self.dimensions, point, strict=True)
        values = {dimension.path: dimension.value_at(place) for dimension, place in pairs}

        def holds_hyperparameter(path: tuple[Any, ...]) -> bool:
            return any(searched[: len(path)] == path for searched in values)

        def filled(part: Any, path: tuple[Any, ...], whole: bool) -> Any:
            """Ray does not fill in what is inside a list, so there a dict is kept ``whole``."""
            if path in values:
                return values[path]
            if isinstance(part, dict):
                names = [name for name in part if whole or holds_hyperparameter((*path, name))]
                return {name: filled(part[name], (*path, name), whole) for name in names}
            if isinstance(part, list | tuple) and holds_hyperparameter(path):
                return type(part)(filled(item, (*path, index), True) for index, item in enumerate(part))
            return part

        return dict(filled(self._config, (), False))

    def identity(self, config: dict[str, Any]) -> str:
        """Return text that is the same for two configs if all their hyperparameters are."""
        values = []
        for dimension in self.dimensions:
            value: Any = reduce(getitem, dimension.path, config)
            if isinstance(value, float):
                value = value + 0.0  # Rounding gives -0.0, and this makes it 0.0.
            values.append(value)
        return as_text(values)


def _dimension(path: tuple[Any, ...], domain: Domain) -> Dimension:
    if not isinstance(domain, Categorical):
        draws = np.sort(domain.sample(size=_DRAWS, random_state=np.random.default_rng(0))).tolist()
        continuous = type(draws[0]) is float and len(set(draws)) == _DRAWS
        return Dimension(path, draws, ordered=True, continuous=continuous)
    levels = list(domain.categories)
    if any(parse_spec_vars({"level": level})[1:] != ([], []) for level in levels):
        raise ValueError(f"plan_sweep cannot search {_name(path)}, whose choices hold a search space of their own")
    numeric = len(levels) > 2 and all(isinstance(choice, Real) and not isinstance(choice, bool) for choice in levels)
    if numeric:
        return Dimension(path, sorted(levels), ordered=True)
    return Dimension(path, levels, ordered=False)


def as_text(value: Any) -> str:
    """Give a value as text that is the same after Ray's snapshot, which turns tuples into lists."""
    return json.dumps(value, default=repr, skipkeys=True)


def _name(path: Any) -> str:
    return repr("/".join(map(str, path)))
