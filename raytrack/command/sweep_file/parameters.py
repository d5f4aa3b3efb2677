"""A parameter of a sweep file, and W&B's distributions. ``search.py`` draws configs from these.

Ray pickles ``Parameter`` with a sweep, so it must stay in this module and keep its fields.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MOST_IN_A_GRID = 100_000


@dataclass(frozen=True)
class Distribution:
    """One of W&B's distributions, which all take two numbers."""

    defaults: dict[str, float | None]  # By the numbers' keys in a sweep file. None for a key that must be given.
    draw: Callable[..., float]  # Of a random generator and the two numbers.


BOUNDS: dict[str, float | None] = {"min": None, "max": None}
_BELL: dict[str, float | None] = {"mu": 0.0, "sigma": 1.0}
# All but ``int_uniform`` also have a ``q_`` form, which rounds to a multiple of ``q``.
DISTRIBUTIONS = {
    "int_uniform": Distribution(BOUNDS, lambda rng, low, high: int(rng.integers(low, high, endpoint=True))),
    "uniform": Distribution(BOUNDS, lambda rng, low, high: rng.uniform(low, high)),
    "log_uniform": Distribution(BOUNDS, lambda rng, low, high: math.exp(rng.uniform(low, high))),
    "log_uniform_values": Distribution(BOUNDS, lambda rng, low, high: low * (high / low) ** rng.random()),
    "inv_log_uniform": Distribution(BOUNDS, lambda rng, low, high: math.exp(-rng.uniform(low, high))),
    "inv_log_uniform_values": Distribution(BOUNDS, lambda rng, low, high: low * (high / low) ** rng.random()),
    "normal": Distribution(_BELL, lambda rng, mu, sigma: rng.normal(mu, sigma)),
    "log_normal": Distribution(_BELL, lambda rng, mu, sigma: rng.lognormal(mu, sigma)),
    "beta": Distribution({"a": 1.0, "b": 1.0}, lambda rng, a, b: rng.beta(a, b)),
}


@dataclass(frozen=True)
class Parameter:
    """One value of a config, at ``path``. It has ``values``, or else a ``distribution`` with two ``arguments``."""

    path: tuple[str, ...]
    values: list[Any] = field(default_factory=list)
    probabilities: list[float] | None = None
    distribution: str = ""
    arguments: tuple[float, ...] = ()
    q: float | None = None

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def is_constant(self) -> bool:
        return len(self.values) == 1

    def draw(self, rng: np.random.Generator) -> Any:
        if self.values:
            return self.values[rng.choice(len(self.values), p=self.probabilities)]
        value = DISTRIBUTIONS[self.distribution].draw(rng, *self.arguments)
        if self.q is None:
            return value
        return without_rounding_error(round(value / self.q) * self.q, self.q)


def config_of(parameters: list[Parameter], values: Iterable[Any]) -> dict[str, Any]:
    """Nest one value for each parameter by its path."""
    config: dict[str, Any] = {}
    for parameter, value in zip(parameters, values, strict=True):
        group = config
        for name in parameter.path[:-1]:
            group = group.setdefault(name, {})
        group[parameter.path[-1]] = value
    return config


def without_rounding_error(value: float, q: float) -> float:
    """Tidy a sum of steps of ``q``, so that three times 0.1 is 0.3, and 0.3 less that is 0."""
    if isinstance(value, int):
        return value
    if abs(value) < q * 1e-9:
        return 0.0
    return float(f"{value:.12g}")
