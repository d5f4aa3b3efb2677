"""A grid that has gained values. Its trials are matched by their values, as their numbers no longer tell."""

import json
from collections import Counter
from functools import reduce
from operator import getitem
from typing import Any

from ray.tune.search import BasicVariantGenerator
from ray.tune.search.variant_generator import parse_spec_vars

from raytrack import _ray
from raytrack._ray import search, trials
from raytrack.engine.rows import Row
from raytrack.metrics.shape import is_plain
from raytrack.tune.run import TuneRun

_MOST_TRIALS = 100_000  # Those still to come are all kept in Ray's snapshot.


def grown(old: Any, new: Any) -> Any:
    """The search space ``old``, with each grid that has all its values in ``new`` as it is there."""
    if _is_grid(new):
        values = old["grid_search"] if _is_grid(old) else [old]
        return old if Counter(map(_text, values)) - Counter(map(_text, new["grid_search"])) else new
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: grown(value, new.get(key)) for key, value in old.items()}
    return old


def obstacle(run: TuneRun, spec: Row) -> str | None:
    """Why the trials of this spec's grid cannot be matched by their values."""
    if not isinstance(generator := run.search.inner, BasicVariantGenerator) or search.has_points(generator):
        return "it has a searcher or points_to_evaluate"
    size = spec["num_samples"]
    for path, grid in parse_spec_vars(spec["config"])[2]:
        # Ray knows an object in a grid only by its place there.
        text, size = _text(grid.categories), size * len(grid.categories)
        if not is_plain(grid.categories) or any(f'"{word}"' in text for word in ("grid_search", *trials.PLACEHOLDERS)):
            return f"the grid of {'/'.join(map(str, path))!r} holds more than numbers and text"
    return f"it would have more than {_MOST_TRIALS:,} trials" if size > _MOST_TRIALS else None


def run_the_rest(run: TuneRun, spec: Row) -> int:
    """Have the generator make the configs of ``spec`` that no trial has. Returns how many those are."""
    _ray.require("a grid that has grown")
    paths = [path for path, _ in parse_spec_vars(spec["config"])[2]]

    def values_in(config: Row) -> str:
        return _text([reduce(getitem, path, config) for path in paths])

    made = list(run.search.made.values())
    taken, rest = Counter(values_in(trials.unresolved_config(trial)) for trial in made), []
    for variant in search.variants_of(run.search.inner, spec):
        taken[values := values_in(variant[1]["config"])] -= 1
        rest += [variant] * (taken[values] < 0)
    search.set_variants(run.search.inner, made, rest)
    return len(rest)


def _is_grid(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"grid_search"}


def _text(value: Any) -> str:
    """The same after Ray's snapshot, which turns tuples into lists."""
    return json.dumps(value, default=repr, skipkeys=True)
