"""How the trials of an experiment stand."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from raytrack.cli.time_left import time_left
from raytrack.engine.rows import Row, global_step_of, step_of
from raytrack.metrics.lookup import find, score, sibling, suggest
from raytrack.metrics.shape import flatten
from raytrack.policy.objective import Objective, rank
from raytrack.store.overview import curve_columns
from raytrack.store.stored_sweep import StoredSweep
from raytrack.store.stored_trial import StoredTrial
from raytrack.store.table import is_number

_RAYS_OWN = re.compile(
    r"config/|time_|(done|pid|timestamp|should_checkpoint|training_iteration|iterations_since_restore)$"
)


@dataclass
class _AtStep:
    step: Any  # Ray's training_iteration.
    global_step: int | None

    @property
    def shown_step(self) -> Any:
        return self.step if self.global_step is None else self.global_step


@dataclass
class Point(_AtStep):
    score: float
    low: float | None
    high: float | None


@dataclass
class Entry(_AtStep):
    trial_id: str
    name: str
    state: str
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


def ranking(sweep: StoredSweep, metric: str | None, mode: str | None, guess: bool = True) -> Objective:
    """What to rank by: what was asked for, else what the sweep itself used."""
    objective = sweep.objectives.choose(metric, mode)
    if objective.metric is None:
        columns = [one.name for one in sweep.history().schema if is_number(one.type) and not _RAYS_OWN.match(one.name)]
        raise ValueError(
            f"this experiment names no metric; give --metric. It has: {', '.join(columns[:12]) or 'none'}."
        )
    if not (mode or guess or sweep.objectives.modes(objective.metric)):
        raise ValueError(f"the sweep did not rank by {objective.metric!r}; give --mode max or --mode min")
    return objective


def leaderboard(sweep: StoredSweep, metric: str | None = None, mode: str | None = None) -> Leaderboard:
    objective = ranking(sweep, metric, mode)
    metric, mode = str(objective.metric), objective.mode
    trials = sweep.trials
    configs = [flatten(trial.state.config) for trial in trials]
    varied = [
        name
        for name in dict.fromkeys(name for config in configs for name in config)
        if len({repr(config.get(name)) for config in configs if config}) > 1
    ]
    entries = []
    for trial, config in zip(trials, configs, strict=True):
        state, curve = trial.state, _curve(trial, metric)
        entries.append(
            Entry(
                trial_id=state.trial_id,
                name=state.name or trial.folder.name,
                state=state.state,
                step=step_of(state.last_row or {}),
                reason=state.stop.reason if state.stop else None,
                stopped_early=state.stop is not None and state.stop.cause != "max_t",
                config={name: config[name] for name in varied if name in config},
                best=max(curve, key=lambda point: rank(point.score, mode, point.step), default=None),
                last=curve[-1] if curve else None,
                curve=curve,
                global_step=global_step_of(state.last_row or {}),
            )
        )
    entries.sort(key=lambda entry: rank(entry.best.score if entry.best else None, mode), reverse=True)
    if entries and entries[0].best is None:
        _check_name(sweep, metric)
    for entry in entries[1:]:
        entry.tied = _tied(entries[0].best, entry.best)
    states = Counter(entry.state for entry in entries)
    if (unstarted := sweep.session.trials - len(entries)) > 0 and not sweep.finished:
        states["queued"] += unstarted
    left = 0.0 if sweep.finished else time_left(sweep)
    return Leaderboard(sweep.folder.path, metric, mode, sweep.finished, dict(states), left, entries)


def _curve(trial: StoredTrial, metric: str) -> list[Point]:
    # The interval that score_rollouts gives is also that of pass@<k> for the largest k.
    columns = curve_columns(metric)
    bounds, spare = columns[1:3], columns[3:]
    table = trial.history(columns)
    if metric in table.column_names and is_number(table[metric].type):
        rows = table.filter(table[metric].is_valid()).to_pylist()
    elif metric in table.column_names or any(part.lstrip("-").isdigit() for part in metric.split("/")):
        rows = trial.rows  # A column of mixed types has lost them, and an element of a list has no column.
    else:
        rows = []
    curve = []
    for row in rows:
        if (value := score(metric, row)) is not None:
            low, high = spare[:2] if metric == sibling(metric, f"pass@{find(spare[2], row)}") else bounds
            curve.append(Point(step_of(row), global_step_of(row), value, score(low, row), score(high, row)))
    return curve


def _tied(leader: Point | None, other: Point | None) -> bool:
    if leader is None or other is None:
        return False
    if leader.low is None or leader.high is None:
        return other.score == leader.score
    return leader.low <= other.score <= leader.high


def _check_name(sweep: StoredSweep, metric: str) -> None:
    """No score yet is normal for the sweep's own metric, and a mistake for any other."""
    columns = sweep.history().column_names
    if metric not in columns and (sweep.finished or metric not in sweep.objectives.metrics):
        raise ValueError(f"no trial has reported {metric!r}. {suggest(metric, columns)}")
