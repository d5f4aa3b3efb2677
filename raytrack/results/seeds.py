"""Rank configs by the mean over their seeds, as one lucky seed can beat a better config.

``status``, the report and ``Experiment.configs`` show this.
"""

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
    """The trials that differ only in their seed, and the mean of their best scores. One seed gives no interval."""

    config: Row
    trials: list[str]
    seeds: int
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    fork_of: str | None = None  # A fork has trained under its parent's config too.


@dataclass
class Seeds:
    keys: list[str]  # Those that hold a seed.
    configs: list[RankedConfig]  # Best first.
    lucky: str | None = None  # The trial of the best checkpoint, if that is not of the best config.

    @property
    def repeated(self) -> bool:
        """Whether the configs say more than the trials do."""
        return bool(self.keys) and any(config.seeds > 1 for config in self.configs)

    def place_of(self, trial_id: str | None) -> int | None:
        return next((place for place, config in enumerate(self.configs) if trial_id in config.trials), None)

    def as_table(self) -> pa.Table:
        flat = table.from_rows("", [{"config": config.config} for config in self.configs])
        flat = flat.select([name for name in flat.column_names if name.startswith("config/")])
        columns = dict(zip(flat.column_names, flat.columns, strict=True))
        for name, kind in (("seeds", "int64"), ("mean", "float64"), ("low", "float64"), ("high", "float64")):
            columns[name] = pa.array([getattr(config, name) for config in self.configs], kind)
        if any(config.fork_of for config in self.configs):
            columns["fork_of"] = pa.array([config.fork_of for config in self.configs], "string")
        return pa.table(columns)


def by_config(sweep: StoredSweep, board: Leaderboard, seed: str | None = None) -> Seeds:
    """Group the trials by config, and rank the groups. ``seed`` is the config's key for the seed."""
    flat_configs = {}
    for trial in sweep.trials:
        state = trial.state
        if state.started_at or state.config or state.last_row:
            flat_configs[state.trial_id] = flatten(state.config)
    names = dict.fromkeys(name for config in flat_configs.values() for name in config)
    keys = _seed_keys(list(names), seed)

    groups: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for entry in board.trials:
        if entry.trial_id in flat_configs and entry.state != "replaced":
            config = _without(flat_configs[entry.trial_id], keys)
            groups[repr(sorted(config.items())), entry.fork_of].append(entry.trial_id)

    scores = {entry.trial_id: entry.peak.score for entry in board.trials if entry.peak}
    configs = []
    for (_, fork_of), trial_ids in groups.items():
        seed_scores = _score_of_each_seed(trial_ids, scores, flat_configs, keys)
        ranked = RankedConfig(_without(flat_configs[trial_ids[0]], keys), trial_ids, len(seed_scores), fork_of=fork_of)
        _set_mean(ranked, seed_scores, is_chance=bool(_PASS_AT_K.search(board.metric)))
        configs.append(ranked)
    configs.sort(key=lambda config: rank(config.mean, board.mode), reverse=True)

    seeds = Seeds(keys, configs)
    seeds.lucky = _lucky_trial(seeds, board)
    return seeds


def _score_of_each_seed(
    trial_ids: list[str], scores: dict[str, float], flat_configs: dict[str, Row], keys: list[str]
) -> list[float]:
    """Average the runs of each seed, as they are one draw. A run without a seed is a draw of its own."""
    draws: dict[str, list[float]] = defaultdict(list)
    for trial_id in trial_ids:
        if trial_id not in scores:
            continue
        seeds = [flat_configs[trial_id].get(key) for key in keys]
        if any(seed is not None for seed in seeds):
            draws[repr(seeds)].append(scores[trial_id])
        else:
            draws[trial_id].append(scores[trial_id])
    return [sum(runs) / len(runs) for runs in draws.values()]


def _lucky_trial(seeds: Seeds, board: Leaderboard) -> str | None:
    """Name the trial of the best checkpoint, if another config has a better mean than its own."""
    leader = board.leader
    if not seeds.repeated or leader is None or not leader.checkpoint:
        return None
    place = seeds.place_of(leader.trial_id)
    if place and seeds.configs[place].mean != seeds.configs[0].mean:
        return leader.trial_id
    return None


def _seed_keys(names: list[str], seed: str | None) -> list[str]:
    """Find the names that hold a seed. One may be nested, or dotted as on a command line."""
    wanted = re.compile(rf"(.*[/.])?{re.escape(seed or 'seed')}")
    keys = [name for name in names if wanted.fullmatch(name)]
    if seed is not None and names and not keys:
        raise ValueError(f"no config has a key {seed!r} to be its seed. {suggest(seed, names)}")
    return keys


def _without(config: Row, keys: list[str]) -> Row:
    return {name: value for name, value in config.items() if name not in keys}


def _set_mean(config: RankedConfig, scores: list[float], is_chance: bool) -> None:
    """Fill in the mean and Student's interval. That of a chance stays between 0 and 1."""
    if not scores:
        return
    if len(scores) < 2 or not all(map(math.isfinite, scores)):
        config.mean = sum(scores) / len(scores)
        return
    mean = fmean(scores)
    half_width = students_t(len(scores) - 1) * stdev(scores) / math.sqrt(len(scores))
    config.mean = mean
    config.low = mean - half_width
    config.high = mean + half_width
    if is_chance:
        config.low = max(0.0, config.low)
        config.high = min(1.0, config.high)
