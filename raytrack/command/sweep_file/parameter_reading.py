"""Read and check the ``parameters`` key of a sweep file, for ``reading.py``."""

import math
from collections.abc import Iterator
from typing import Any

from raytrack.command.sweep_file import first_release
from raytrack.command.sweep_file.entries import Entry
from raytrack.command.sweep_file.parameters import (
    BOUNDS,
    DISTRIBUTIONS,
    MOST_IN_A_GRID,
    Parameter,
    without_rounding_error,
)

# The distributions whose values are written out, and the keys that each needs.
_WRITTEN_OUT = {
    "constant": ["value"],
    "categorical": ["values"],
    "categorical_w_probabilities": ["values", "probabilities"],
}
_ROUNDED = [f"q_{name}" for name in DISTRIBUTIONS if name != "int_uniform"]
_KEYS = ["value", "values", "distribution", "min", "max", "q", "mu", "sigma", "a", "b", "probabilities", "parameters"]
_GRID_LIMIT = f"The limit is {MOST_IN_A_GRID:,}. Give a run_cap within it, or use the method random."


def read_parameters(group: Entry, method: str, run_cap: int | None, first_rules: bool) -> list[Parameter]:
    """Read the file's ``parameters``. In a grid, each has its values listed."""
    is_capped = run_cap is not None and run_cap <= MOST_IN_A_GRID
    parameters = []
    grid_size = 1
    for path, entry in _leaves(group, ()):
        parameter = _parameter(entry, path, method, first_rules)
        if method == "grid":
            if not parameter.values:
                parameter = Parameter(path, _grid_values(parameter, entry, is_capped, first_rules))
            grid_size *= len(parameter.values)
            if grid_size > MOST_IN_A_GRID and not (is_capped or first_rules):
                raise entry.error(f"brings the grid to {grid_size:,} configs. {_GRID_LIMIT}")
        parameters.append(parameter)
    return parameters


def _leaves(group: Entry, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Entry]]:
    """Give the path and the entry of each parameter. One that has ``parameters`` of its own is a group."""
    entries = group.keys()
    for name, entry in entries.items():
        keys = entry.keys(_KEYS)
        if name == "grid_search" or list(entries) == ["eval"]:
            raise entry.error("has a name that Ray Tune takes for an instruction. Rename it.")
        if "parameters" in keys:
            entry.keys(known=["parameters"])
            yield from _leaves(keys["parameters"], (*path, name))
        else:
            yield (*path, name), entry


def _parameter(entry: Entry, path: tuple[str, ...], method: str, first_rules: bool) -> Parameter:
    distribution = _distribution_name(entry)
    if distribution in _WRITTEN_OUT:
        return _with_values(entry, path, distribution, method)
    return _with_distribution(entry, path, distribution, first_rules)


def _distribution_name(entry: Entry) -> str:
    """Read the ``distribution``, or infer it from the other keys as W&B does."""
    keys = entry.keys()
    if "distribution" in keys:
        return keys["distribution"].choice(*_WRITTEN_OUT, *DISTRIBUTIONS, *_ROUNDED)
    if "value" in keys:
        return "constant"
    if "values" in keys:
        return "categorical"
    bounds = [keys[key] for key in BOUNDS if key in keys]
    if not bounds:
        raise entry.error("needs a value, values, a min and a max, or a distribution")
    if all(type(bound.number()) is int for bound in bounds):
        return "int_uniform"
    return "uniform"


def _with_values(entry: Entry, path: tuple[str, ...], distribution: str, method: str) -> Parameter:
    keys = entry.keys()
    if distribution == "categorical" and "probabilities" in keys:
        distribution = "categorical_w_probabilities"
    needed = _WRITTEN_OUT[distribution]
    entry.keys([*needed, "distribution"], needed)

    values = _written_values(keys)
    if _holds_an_instruction(values):
        raise entry.error("has a value with the key grid_search or eval, which Ray Tune takes for an instruction")

    if "probabilities" in keys:
        return Parameter(path, values, _probabilities(keys["probabilities"], len(values), method))
    return Parameter(path, values)


def _written_values(keys: dict[str, Entry]) -> list[Any]:
    if "values" in keys:
        return [item.value for item in keys["values"].items()]
    return [keys["value"].value]


def _probabilities(entry: Entry, count: int, method: str) -> list[float]:
    chances = [item.number() for item in entry.items()]
    if method != "random":
        raise entry.error("can be honoured only by the method random, without a budget")
    total = sum(chances)
    if len(chances) != count or min(chances) < 0 or not math.isclose(total, 1, abs_tol=0.011):
        raise entry.error(f"must be {count} numbers that add up to 1")
    return [chance / total for chance in chances]


def _holds_an_instruction(value: Any) -> bool:
    """Tell whether Ray Tune would expand or evaluate any part of a value."""
    if isinstance(value, dict):
        return "grid_search" in value or list(value) == ["eval"] or _holds_an_instruction(list(value.values()))
    return isinstance(value, list) and any(map(_holds_an_instruction, value))


def _with_distribution(entry: Entry, path: tuple[str, ...], typed_name: str, first_rules: bool) -> Parameter:
    is_rounded = typed_name in _ROUNDED
    name = typed_name.removeprefix("q_")
    defaults = DISTRIBUTIONS[name].defaults
    known = list(defaults)
    if is_rounded:
        known.append("q")
    needed = [key for key, default in defaults.items() if default is None]
    keys = entry.keys([*known, "distribution"], needed)

    arguments = _arguments(keys, name)
    if defaults is BOUNDS:
        low, high = arguments
        if low > high:
            raise keys["min"].error(f"is above max, {high}")
        if name == "int_uniform" and (low % 1 or high % 1):
            raise entry.error("is an int_uniform, so its min and max must be whole numbers")
        if name.endswith("log_uniform") and _are_not_logarithms(low, high, first_rules):
            raise entry.error(
                f"is a {name}, whose min and max are natural logarithms. If {low} and {high} are the values "
                f"themselves, use {typed_name}_values."
            )

    q = None
    if "q" in keys:
        q = keys["q"].number(above=0)
    elif is_rounded:
        q = 1
    return Parameter(path, distribution=name, arguments=arguments, q=q)


def _arguments(keys: dict[str, Entry], distribution: str) -> tuple[float, ...]:
    """Read a distribution's two numbers, or take their defaults."""
    positive = {"sigma", "a", "b"}
    if distribution.endswith("_values"):
        positive.update(BOUNDS)
    arguments = []
    for key, default in DISTRIBUTIONS[distribution].defaults.items():
        if key not in keys:
            assert default is not None
            arguments.append(default)
        elif key in positive:
            arguments.append(keys[key].number(above=0))
        else:
            arguments.append(keys[key].number())
    return tuple(arguments)


def _are_not_logarithms(low: float, high: float, first_rules: bool) -> bool:
    """Tell whether the bounds look like the values themselves. As logarithms, 1e-7 and 1 would give 1 to 2.7."""
    if first_rules:
        return first_release.are_not_logarithms(low, high)
    return 0 < low < 0.1 or 0 < low <= high <= 1 or high > 700


def _grid_values(parameter: Parameter, entry: Entry, is_capped: bool, first_rules: bool) -> list[float]:
    """List a range for a grid. As in W&B, a ``q_uniform`` steps from ``min`` by ``q``, and ends before ``max``."""
    low, high = parameter.arguments
    q = parameter.q
    first: float
    if parameter.distribution == "int_uniform":
        q = 1
        first = int(low)
        count = int(high - low) + 1
    elif parameter.distribution != "uniform" or q is None:
        raise entry.error("has no end of values, so a grid cannot try them all. Give values, or use the method random.")
    elif not math.isfinite((high - low) / q):
        raise entry.error(f"has too many values. {_GRID_LIMIT}")
    elif first_rules:
        first, count = first_release.grid_steps(low, high, q)
    else:
        first = low
        count = max(1, math.ceil((high - low) / q))

    if count < 1 or (count > MOST_IN_A_GRID and not is_capped):
        raise entry.error(f"would give a grid {count:,} values. {_GRID_LIMIT}")
    steps = range(min(count, MOST_IN_A_GRID + 1))  # A capped grid never comes to the rest.
    return [without_rounding_error(first + step * q, q) for step in steps]
