"""Rank configs by the mean over their seeds, as one lucky seed can beat a better config."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev

import pyarrow as pa

from raytrack.engine.rows import Row
from raytrack.metrics.lookup import suggest
from raytrack.metrics.shape import flatten
from raytrack.passk.paired import students_t
from raytrack.policy.objective import rank
from raytrack.results.leaderboard import Leaderboard
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store import table

_PASS_AT_K = re.compile(r"(^|/)pass(_k|@\d+)$")


@dataclass
class RankedConfig:
    """The scores are each seed's best validation. One seed gives no interval."""

    config: Row
    trials: list[str]
    seeds: int
    mean: float | None
    low: float | None
    high: float | None
    fork_of: str | None = None  # A fork has trained under its parent's config too.


@dataclass
class Seeds:
    keys: list[str]  # Those that hold a seed.
    configs: list[RankedConfig]  # Best first.
    lucky: str | None = None  # The trial of the best checkpoint, if that is not of the best config.

    @property
    def repeated(self) -> bool:
        """Whether the configs say more than the trials do."""
        return bool(self.keys) and any(one.seeds > 1 for one in self.configs)

    def place_of(self, trial_id: str | None) -> int | None:
        return next((place for place, one in enumerate(self.configs) if trial_id in one.trials), None)

    def as_table(self) -> pa.Table:
        found = table.from_rows("", [{"config": one.config} for one in self.configs])
        found = found.select([name for name in found.column_names if name.startswith("config/")])
        columns = dict(zip(found.column_names, found.columns, strict=True))
        for name, kind in (("seeds", "int64"), ("mean", "float64"), ("low", "float64"), ("high", "float64")):
            columns[name] = pa.array([getattr(one, name) for one in self.configs], kind)
        if any(one.fork_of for one in self.configs):
            columns["fork_of"] = pa.array([one.fork_of for one in self.configs], "string")
        return pa.table(columns)


def by_config(sweep: StoredSweep, board: Leaderboard, seed: str | None = None) -> Seeds:
    states = (trial.state for trial in sweep.trials)
    flat = {one.trial_id: flatten(one.config) for one in states if one.started_at or one.config or one.last_row}
    keys = _seed_keys(list(dict.fromkeys(name for config in flat.values() for name in config)), seed)
    groups: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for entry in board.trials:
        if entry.trial_id in flat and entry.state != "replaced":
            groups[repr(sorted(_without(flat[entry.trial_id], keys).items())), entry.fork_of].append(entry.trial_id)
    scores, configs = {entry.trial_id: entry.peak.score for entry in board.trials if entry.peak}, []
    for (_, fork_of), trials in groups.items():
        # Two runs of one seed are one draw. Without a seed, each run is its own.
        draws: dict[str, list[float]] = defaultdict(list)
        for key in filter(scores.__contains__, trials):
            seeds = [flat[key].get(name) for name in keys]
            draws[repr(seeds) if any(one is not None for one in seeds) else key].append(scores[key])
        means = [sum(one) / len(one) for one in draws.values()]
        figures = _mean_and_interval(means, is_chance=bool(_PASS_AT_K.search(board.metric)))
        configs.append(RankedConfig(_without(flat[trials[0]], keys), trials, len(means), *figures, fork_of))
    configs.sort(key=lambda one: rank(one.mean, board.mode), reverse=True)
    found = Seeds(keys, configs)
    if found.repeated and board.leader and board.leader.checkpoint:
        place = found.place_of(board.leader.trial_id)
        if place and configs[place].mean != configs[0].mean:
            found.lucky = board.leader.trial_id
    return found


def _seed_keys(names: list[str], seed: str | None) -> list[str]:
    """A key may be nested, or dotted as on a command line."""
    wanted = re.compile(rf"(.*[/.])?{re.escape(seed or 'seed')}")
    keys = [name for name in names if wanted.fullmatch(name)]
    if seed is not None and names and not keys:
        raise ValueError(f"no config has a key {seed!r} to be its seed. {suggest(seed, names)}")
    return keys


def _without(config: Row, keys: list[str]) -> Row:
    return {name: value for name, value in config.items() if name not in keys}


def _mean_and_interval(scores: list[float], is_chance: bool) -> tuple[float | None, float | None, float | None]:
    if len(scores) < 2 or not all(map(math.isfinite, scores)):
        return sum(scores) / len(scores) if scores else None, None, None
    mean, half = fmean(scores), students_t(len(scores) - 1) * stdev(scores) / math.sqrt(len(scores))
    return (mean, max(0.0, mean - half), min(1.0, mean + half)) if is_chance else (mean, mean - half, mean + half)
