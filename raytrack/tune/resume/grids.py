"""Resume a grid that has gained values. Its trials are matched by their values, as their numbers no longer tell."""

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
from raytrack.tune.schedulers.space import as_text

_MOST_TRIALS = 100_000  # Those still to come are all kept in Ray's snapshot.


def grown(old: Any, new: Any) -> Any:
    """Return the search space ``old``, with the grids of ``new`` wherever those have lost no value."""
    if _is_grid(new):
        old_values = [old]
        if _is_grid(old):
            old_values = old["grid_search"]
        lost = Counter(map(as_text, old_values)) - Counter(map(as_text, new["grid_search"]))
        if lost:
            return old
        return new
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: grown(value, new.get(name)) for name, value in old.items()}
    return old


def obstacle(run: TuneRun, spec: Row) -> str | None:
    """Say why the trials of this spec's grid cannot be matched by their values, if they cannot."""
    generator = run.search.inner
    if not isinstance(generator, BasicVariantGenerator) or search.has_points(generator):
        return "it has a searcher or points_to_evaluate"
    size = spec["num_samples"]
    _, _, grids = parse_spec_vars(spec["config"])
    for path, grid in grids:
        if not _are_plain_values(grid.categories):
            return f"the grid of {'/'.join(map(str, path))!r} holds more than numbers and text"
        size *= len(grid.categories)
    if size > _MOST_TRIALS:
        return f"it would have more than {_MOST_TRIALS:,} trials"
    return None


def run_the_rest(run: TuneRun, spec: Row) -> int:
    """Have the generator make the configs of ``spec`` that no trial has. Returns how many those are."""
    _ray.require("a grid that has grown")
    _, _, grids = parse_spec_vars(spec["config"])
    paths = [path for path, _ in grids]

    def values_in(config: Row) -> str:
        return as_text([reduce(getitem, path, config) for path in paths])

    made = list(run.search.made.values())
    unmatched = Counter(values_in(trials.unresolved_config(trial)) for trial in made)
    rest = []
    for variant in search.variants_of(run.search.inner, spec):
        _, variant_spec = variant
        values = values_in(variant_spec["config"])
        if unmatched[values] > 0:
            unmatched[values] -= 1
        else:
            rest.append(variant)
    search.set_variants(run.search.inner, made, rest)
    return len(rest)


def _is_grid(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"grid_search"}


def _are_plain_values(values: list[Any]) -> bool:
    """Whether a grid's values hold no further grid, and no object, which Ray knows only by its place."""
    text = as_text(values)
    return is_plain(values) and not any(f'"{word}"' in text for word in ("grid_search", *trials.PLACEHOLDERS))
