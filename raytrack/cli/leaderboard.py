"""How the trials of an experiment stand."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from raytrack.cli.time_left import time_left
from raytrack.metrics.lookup import as_score, score, sibling, suggest
from raytrack.metrics.shape import flatten
from raytrack.policy.retention import rank
from raytrack.store import snapshots
from raytrack.store.experiment import Experiment
from raytrack.store.stored_trial import StoredTrial
from raytrack.store.trial_log import Row, step_of

_RAY_STATES = {"TERMINATED": "finished", "ERROR": "failed", "PENDING": "queued"}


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


def ranking(experiment: Experiment, metric: str | None, mode: str | None) -> tuple[str, str]:
    """What to rank by: what was asked for, else what the sweep itself used."""
    own = _own_rankings(experiment)
    metric = metric or next((name for name, _ in own if name), None)
    if metric is None:
        columns = experiment.history().column_names
        raise ValueError(f"this experiment names no metric; give --metric. {suggest('score', columns)}")
    return metric, mode or next((order for name, order in own if name == metric and order), "max")


def leaderboard(experiment: Experiment, metric: str | None = None, mode: str | None = None) -> Leaderboard:
    metric, mode = ranking(experiment, metric, mode)
    trials = experiment._trials
    configs = [flatten(trial.log.config) for trial in trials]
    varied = [
        name
        for name in dict.fromkeys(name for config in configs for name in config)
        if len({repr(config.get(name)) for config in configs if config}) > 1
    ]
    in_ray = {} if all(trial.tracked for trial in trials) else snapshots.trial_states(experiment._folder)
    entries = []
    for trial, config in zip(trials, configs, strict=True):
        log, curve = trial.log, _curve(trial, metric)
        state = log.state if trial.tracked else in_ray.get(trial.folder.name, "unknown")
        entries.append(
            Entry(
                trial_id=log.trial_id,
                name=log.name or trial.folder.name,
                state=_RAY_STATES.get(state, state.lower()),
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
    # An element of a list has no column of its own, so the lists that might hold it are read too.
    lists = [
        metric[:at] for at, char in enumerate(metric) if char == "/" and metric[at + 1 :].lstrip("-")[:1].isdigit()
    ]
    table = trial.history([metric, *bounds, *spare, *lists])
    if metric in table.column_names:
        table = table.filter(table[metric].is_valid())
    curve = []
    for row in table.to_pylist():
        if (value := _number(row[metric]) if metric in row else score(metric, row)) is not None:
            low, high = spare[:2] if metric == sibling(metric, f"pass@{row.get(spare[2])}") else bounds
            curve.append(Point(step_of(row), value, as_score(row.get(low)), as_score(row.get(high))))
    return curve


def _number(value: Any) -> float | None:
    """A column is text if any of its values was, and the rest are still scores."""
    try:
        return as_score(float(value))
    except (TypeError, ValueError):
        return None


def _tied(leader: Point | None, other: Point | None) -> bool:
    if leader is None or other is None:
        return False
    return other.score == leader.score or (leader.low or leader.score) <= other.score <= (leader.high or leader.score)


def _check_name(experiment: Experiment, metric: str) -> None:
    """No score yet is normal for the sweep's own metric, and a mistake for any other."""
    own = dict(_own_rankings(experiment))
    columns = experiment.history().column_names
    if metric not in columns and (experiment._finished or metric not in own):
        raise ValueError(f"no trial has reported {metric!r}. {suggest(metric, columns)}")
