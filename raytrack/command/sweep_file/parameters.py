"""The ``parameters`` of a sweep file, with W&B's distributions."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytrack.command.sweep_file import first_release
from raytrack.command.sweep_file.entries import Entry

_BOUNDS, _BELL = {"min": None, "max": None}, {"mu": 0.0, "sigma": 1.0}
# Each has its keys with their defaults, and its draw. All but the whole numbers have a ``q_`` form, which rounds.
_DISTRIBUTIONS: dict[str, tuple[dict[str, Any], Callable[[np.random.Generator, Any, Any], Any]]] = {
    "int_uniform": (_BOUNDS, lambda rng, a, b: int(rng.integers(a, b, endpoint=True))),
    "uniform": (_BOUNDS, lambda rng, a, b: rng.uniform(a, b)),
    "log_uniform": (_BOUNDS, lambda rng, a, b: math.exp(rng.uniform(a, b))),
    "log_uniform_values": (_BOUNDS, lambda rng, a, b: a * (b / a) ** rng.random()),
    "inv_log_uniform": (_BOUNDS, lambda rng, a, b: math.exp(-rng.uniform(a, b))),
    "inv_log_uniform_values": (_BOUNDS, lambda rng, a, b: a * (b / a) ** rng.random()),
    "normal": (_BELL, lambda rng, a, b: rng.normal(a, b)),
    "log_normal": (_BELL, lambda rng, a, b: rng.lognormal(a, b)),
    "beta": ({"a": 1.0, "b": 1.0}, lambda rng, a, b: rng.beta(a, b)),
}
_LISTED = {"constant": ["value"], "categorical": ["values"], "categorical_w_probabilities": ["values", "probabilities"]}
_NAMES = [*_LISTED, *_DISTRIBUTIONS, *(f"q_{name}" for name in _DISTRIBUTIONS if name != "int_uniform")]
_KEYS = ["value", "values", "distribution", "min", "max", "q", "mu", "sigma", "a", "b", "probabilities", "parameters"]
MOST_IN_A_GRID = 100_000
_TOO_LARGE = f"The limit is {MOST_IN_A_GRID:,}. Give a run_cap within it, or use the method random."


@dataclass(frozen=True)
class Parameter:
    """It has ``values``, or else a ``distribution`` with two ``arguments``."""

    path: tuple[str, ...]
    values: list[Any] = field(default_factory=list)
    probabilities: list[float] | None = None
    distribution: str = ""
    arguments: tuple[Any, ...] = ()
    q: float | None = None

    def draw(self, rng: np.random.Generator) -> Any:
        if self.values:
            return self.values[rng.choice(len(self.values), p=self.probabilities)]
        value = _DISTRIBUTIONS[self.distribution][1](rng, *self.arguments)
        return value if self.q is None else _tidy(round(value / self.q) * self.q, self.q)


def config_of(parameters: list[Parameter], values: Any) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for parameter, value in zip(parameters, values, strict=True):
        group = config
        for name in parameter.path[:-1]:
            group = group.setdefault(name, {})
        group[parameter.path[-1]] = value
    return config


def read_parameters(group: Entry, method: str, run_cap: int | None, first_rules: bool) -> list[Parameter]:
    """Read the file's ``parameters``. In a grid, each has its values listed."""
    is_capped = run_cap is not None and run_cap <= MOST_IN_A_GRID
    parameters, size = [], 1
    for path, entry in _leaves(group, ()):
        parameter = _parameter(entry, path, method, first_rules)
        if method == "grid" and not parameter.values:
            parameter = _listed(parameter, entry, is_capped, first_rules)
        size *= len(parameter.values)
        if method == "grid" and size > MOST_IN_A_GRID and not (is_capped or first_rules):
            raise entry.error(f"brings the grid to {size:,} configs. {_TOO_LARGE}")
        parameters.append(parameter)
    return parameters


def _leaves(group: Entry, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Entry]]:
    entries = group.keys()
    for name, entry in entries.items():
        keys = entry.keys(_KEYS)
        if name == "grid_search" or [*entries] == ["eval"]:
            raise entry.error("has a name that Ray Tune takes for an instruction. Rename it.")
        if "parameters" in keys:
            yield from _leaves(entry.keys(["parameters"])["parameters"], (*path, name))
        else:
            yield (*path, name), entry


def _parameter(entry: Entry, path: tuple[str, ...], method: str, first_rules: bool) -> Parameter:
    keys = entry.keys()
    name = keys["distribution"].choice(*_NAMES) if "distribution" in keys else _implied(entry)
    if name in _LISTED:
        needed = _LISTED["categorical_w_probabilities" if name != "constant" and "probabilities" in keys else name]
        entry.keys([*needed, "distribution"], needed)
        values = [one.value for one in keys["values"].items()] if "values" in keys else [keys["value"].value]
        if any(_is_an_instruction(value) for value in values):
            raise entry.error("has a value with the key grid_search or eval, which Ray Tune takes for an instruction")
        return Parameter(path, values, _chances(keys["probabilities"], values, method) if needed[1:] else None)
    rounds, name = name.startswith("q_"), name.removeprefix("q_")
    defaults = _DISTRIBUTIONS[name][0]
    entry.keys([*defaults, *["q"] * rounds, "distribution"], [key for key in defaults if defaults[key] is None])
    positive = {"sigma", "a", "b", *(_BOUNDS if name.endswith("_values") else ())}
    a, b = (keys[key].number(0 if key in positive else -math.inf) if key in keys else defaults[key] for key in defaults)
    if defaults is _BOUNDS and a > b:
        raise keys["min"].error(f"is above max, {b}")
    if name == "int_uniform" and (a % 1 or b % 1):
        raise entry.error("is an int_uniform, so its min and max must be whole numbers")
    are_not_logarithms = first_release.are_not_logarithms if first_rules else _are_not_logarithms
    if name.endswith("log_uniform") and are_not_logarithms(a, b):
        raise entry.error(
            f"is a {name}, whose min and max are natural logarithms. If {a} and {b} are the values themselves, use "
            f"{'q_' * rounds}{name}_values."
        )
    q = (keys["q"].number(above=0) if "q" in keys else 1) if rounds else None
    return Parameter(path, distribution=name, arguments=(a, b), q=q)


def _implied(entry: Entry) -> str:
    keys = entry.keys()
    if "value" in keys or "values" in keys:
        return "constant" if "value" in keys else "categorical"
    if not keys.keys() & _BOUNDS:
        raise entry.error("needs a value, values, a min and a max, or a distribution")
    return "int_uniform" if all(type(keys[key].number()) is int for key in _BOUNDS if key in keys) else "uniform"


def _chances(entry: Entry, values: list[Any], method: str) -> list[float]:
    chances = [one.number() for one in entry.items()]
    if method != "random":
        raise entry.error("can be honoured only by the method random, without a budget")
    if len(chances) != len(values) or min(chances) < 0 or not math.isclose(sum(chances), 1, abs_tol=0.011):
        raise entry.error(f"must be {len(values)} numbers that add up to 1")
    return [one / sum(chances) for one in chances]


def _are_not_logarithms(low: float, high: float) -> bool:
    """Tell whether the bounds look like the values themselves. As logarithms, 1e-7 and 1 would give 1 to 2.7."""
    return 0 < low < 0.1 or 0 < low <= high <= 1 or high > 700


def _listed(parameter: Parameter, entry: Entry, is_capped: bool, first_rules: bool) -> Parameter:
    """List a range for a grid. As in W&B, a ``q_uniform`` steps from ``min`` by ``q``, and ends before ``max``."""
    (low, high), q = parameter.arguments, parameter.q
    first: float
    if parameter.distribution == "int_uniform":
        first, q, count = int(low), 1, int(high - low) + 1
    elif parameter.distribution != "uniform" or q is None:
        raise entry.error("has no end of values, so a grid cannot try them all. Give values, or use the method random.")
    elif not math.isfinite((high - low) / q):
        raise entry.error(f"has too many values. {_TOO_LARGE}")
    elif first_rules:
        first, count = first_release.grid_steps(low, high, q)
    else:
        first, count = low, max(1, math.ceil((high - low) / q))
    if count < 1 or (count > MOST_IN_A_GRID and not is_capped):
        raise entry.error(f"would give a grid {count:,} values. {_TOO_LARGE}")
    steps = range(min(count, MOST_IN_A_GRID + 1))  # A capped grid never comes to the rest.
    return Parameter(parameter.path, [_tidy(first + step * q, q) for step in steps])


def _tidy(value: float, q: float) -> Any:
    """Take rounding errors off a sum of steps, so that three times 0.1 is 0.3, and 0.3 less that is 0."""
    if isinstance(value, int):
        return value
    if abs(value) < q * 1e-9:
        return 0.0
    return float(f"{value:.12g}")


def _is_an_instruction(value: Any) -> bool:
    if isinstance(value, dict):
        return "grid_search" in value or [*value] == ["eval"] or _is_an_instruction([*value.values()])
    return isinstance(value, list) and any(map(_is_an_instruction, value))
