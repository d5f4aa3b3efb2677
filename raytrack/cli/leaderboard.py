"""How the trials of an experiment stand."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from raytrack.cli.time_left import time_left
from raytrack.metrics.lookup import find, score, sibling, suggest
from raytrack.metrics.shape import flatten
from raytrack.policy.retention import rank
from raytrack.store.experiment import Experiment
from raytrack.store.stored_trial import StoredTrial
from raytrack.store.table import is_number
from raytrack.store.trial_log import Row, step_of

_RAYS_OWN = re.compile(
    r"config/|time_|(done|pid|timestamp|should_checkpoint|training_iteration|iterations_since_restore)$"
)


@dataclass
class Point:
    step: Any
    score: float
    low: float | None
    high: float | None


@dataclass
class Entry:
    trial_id: str
    name: str
    state: str
    step: Any
    reason: str | None
    stopped_early: bool
    config: Row  # Only the values that differ between trials.
    best: Point | None
    last: Point | None
    tied: bool = False  # With the leader, as far as the intervals tell.
    curve: list[Point] = field(default_factory=list)


@dataclass
class Leaderboard:
    path: str
    metric: str
    mode: str
    finished: bool
    states: dict[str, int]
    seconds_left: float | None
    trials: list[Entry]


def ranking(experiment: Experiment, metric: str | None, mode: str | None, guess: bool = True) -> tuple[str, str]:
    """What to rank by: what was asked for, else what the sweep itself used."""
    own = _own_rankings(experiment)
    metric = metric or next((name for name, _ in own if name), None)
    if metric is None:
        columns = [
            one.name for one in experiment.history().schema if is_number(one.type) and not _RAYS_OWN.match(one.name)
        ]
        raise ValueError(
            f"this experiment names no metric; give --metric. It has: {', '.join(columns[:12]) or 'none'}."
        )
    mode = mode or next((order for name, order in own if name == metric and order), None)
    if mode is None and not guess:
        raise ValueError(f"the sweep did not rank by {metric!r}; give --mode max or --mode min")
    return metric, mode or "max"


def leaderboard(experiment: Experiment, metric: str | None = None, mode: str | None = None) -> Leaderboard:
    metric, mode = ranking(experiment, metric, mode)
    trials = experiment._trials
    configs = [flatten(trial.log.config) for trial in trials]
    varied = [
        name
        for name in dict.fromkeys(name for config in configs for name in config)
        if len({repr(config.get(name)) for config in configs if config}) > 1
    ]
    entries = []
    for trial, config in zip(trials, configs, strict=True):
        log, curve = trial.log, _curve(trial, metric)
        entries.append(
            Entry(
                trial_id=log.trial_id,
                name=log.name or trial.folder.name,
                state=log.state,
                step=step_of(log.last_row or {}),
                reason=log.stop["reason"] if log.stop else None,
                stopped_early=log.stop is not None and log.stop["cause"] != "max_t",
                config={name: config[name] for name in varied if name in config},
                best=max(curve, key=lambda point: rank(point.score, mode, point.step), default=None),
                last=curve[-1] if curve else None,
                curve=curve,
            )
        )
    entries.sort(key=lambda entry: rank(entry.best.score if entry.best else None, mode), reverse=True)
    if entries and entries[0].best is None:
        _check_name(experiment, metric)
    for entry in entries[1:]:
        entry.tied = _tied(entries[0].best, entry.best)
    states = Counter(entry.state for entry in entries)
    if (unstarted := experiment._session.get("trials", 0) - len(entries)) > 0 and not experiment._finished:
        states["queued"] += unstarted
    left = 0.0 if experiment._finished else time_left(experiment)
    return Leaderboard(experiment.path, metric, mode, experiment._finished, dict(states), left, entries)


def _own_rankings(experiment: Experiment) -> list[tuple[str | None, str | None]]:
    session = experiment._session
    sources = session.get("retention", {}), session, session.get("scheduler", {})
    return [(source.get("metric"), source.get("mode")) for source in sources]


def _curve(trial: StoredTrial, metric: str) -> list[Point]:
    # The interval that score_rollouts gives is also that of pass@<k> for the largest k.
    bounds = [f"{metric}_low", f"{metric}_high"]
    spare = [sibling(metric, leaf) for leaf in ("pass_k_low", "pass_k_high", "k")]
    table = trial.history([metric, *bounds, *spare])
    if metric in table.column_names and is_number(table[metric].type):
        rows = table.filter(table[metric].is_valid()).to_pylist()
    else:  # An element of a list has no column, and a column of mixed types has lost them.
        rows = trial.whole.rows
    curve = []
    for row in rows:
        if (value := score(metric, row)) is not None:
            low, high = spare[:2] if metric == sibling(metric, f"pass@{find(spare[2], row)}") else bounds
            curve.append(Point(step_of(row), value, score(low, row), score(high, row)))
    return curve


def _tied(leader: Point | None, other: Point | None) -> bool:
    if leader is None or other is None:
        return False
    if leader.low is None or leader.high is None:
        return other.score == leader.score
    return leader.low <= other.score <= leader.high


def _check_name(experiment: Experiment, metric: str) -> None:
    """No score yet is normal for the sweep's own metric, and a mistake for any other."""
    own = dict(_own_rankings(experiment))
    columns = experiment.history().column_names
    if metric not in columns and (experiment._finished or metric not in own):
        raise ValueError(f"no trial has reported {metric!r}. {suggest(metric, columns)}")
