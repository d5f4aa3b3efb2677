"""How the trials of an experiment stand."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raytrack.engine.rows import Row, global_step_of, step_of
from raytrack.metrics.lookup import find, score, sibling, suggest
from raytrack.metrics.shape import flatten
from raytrack.policy.objective import Objective, rank
from raytrack.results.comparison import Comparison, paired
from raytrack.results.failures import SharedError, shared_errors
from raytrack.results.overview import curve_columns
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.results.time_left import time_left
from raytrack.results.verdicts import Verdicts
from raytrack.store import outcomes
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
    tied: bool = False  # With the leader.
    paired: bool = False  # Whether their outcomes decided that, and not the leader's interval.
    curve: list[Point] = field(default_factory=list)
    fork_of: str | None = None  # The checkpoint that it began at, as ``raytrack add --from`` names it.


@dataclass
class Leaderboard:
    path: str
    metric: str
    mode: str
    finished: bool
    states: dict[str, int]
    seconds_left: float | None
    trials: list[Entry]
    dead: bool = False
    errors: list[SharedError] = field(default_factory=list)

    @property
    def varied(self) -> list[str]:
        return list(dict.fromkeys(name for entry in self.trials for name in entry.config))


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
    errors = shared_errors(sweep)
    # Where the trials failed before they could report, the errors are all there is to show.
    unreported = bool(errors) and not any(trial.state.last_row for trial in sweep.trials)
    objective = sweep.objectives.choose(metric, mode) if unreported else ranking(sweep, metric, mode)
    metric, mode = objective.metric or "score", objective.mode
    trials = sweep.trials
    configs = [flatten(trial.state.config) for trial in trials]
    varied = [
        name
        for name in dict.fromkeys(name for config in configs for name in config)
        if len({repr(config.get(name)) for config in configs if config}) > 1
    ]
    entries, dead, verdicts = [], sweep.driver_is_gone, Verdicts(sweep)
    for trial, config in zip(trials, configs, strict=True):
        state, curve = trial.state, curve_of(trial, metric)
        entries.append(
            Entry(
                trial_id=state.trial_id,
                name=state.name or trial.folder.name,
                state="interrupted" if dead and state.state == "running" else state.state,
                step=step_of(state.last_row or {}),
                reason=verdicts.reason(state, state.stop) if state.stop else None,
                stopped_early=verdicts.stopped_early(state),
                config={name: config[name] for name in varied if name in config},
                best=max(curve, key=lambda point: rank(point.score, mode, point.step), default=None),
                last=curve[-1] if curve else None,
                curve=curve,
                global_step=global_step_of(state.last_row or {}),
                fork_of=sweep.name_of(state.added.source) if state.added and state.added.source else None,
            )
        )
    entries.sort(key=lambda entry: rank(entry.best.score if entry.best else None, mode), reverse=True)
    if entries and entries[0].best is None and not unreported:
        _check_name(sweep, metric, bool(errors))
    _mark_ties(sweep, entries, metric)
    states = Counter(entry.state for entry in entries)
    if sweep.unstarted and not sweep.finished:
        states["queued"] += sweep.unstarted
    left = 0.0 if sweep.finished else None if dead else time_left(sweep)
    return Leaderboard(sweep.folder.path, metric, mode, sweep.finished, dict(states), left, entries, dead, errors)


def curve_of(trial: StoredTrial, metric: str) -> list[Point]:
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


def validation_of(trial: StoredTrial, metric: str, step: Any) -> tuple[pa.Table, int] | None:
    """The outcomes behind a score, with its k. There are none unless the score is a pass@k over all their prompts."""
    if (group := outcomes.group_of(metric, trial.state.counted)) == metric:
        return None
    table, column = trial.outcomes(group, step), f"{group}/k".lstrip("/")
    rows = (row for row in trial.history([column]).to_pylist() if step_of(row) == step)
    k = outcomes.k_in(metric) or next((row.get(column) for row in rows), None)
    return (table, int(k)) if len(table) and k else None


def paired_or_none(a: tuple[pa.Table, int] | None, b: tuple[pa.Table, int] | None) -> Comparison | None:
    with suppress(ValueError):  # They have no prompt in common.
        return a and b and paired(a[0], b[0], min(a[1], b[1]))
    return None


def _mark_ties(sweep: StoredSweep, entries: list[Entry], metric: str) -> None:
    if len(entries) < 2 or (best := entries[0].best) is None:
        return
    trials = {trial.state.trial_id: trial for trial in sweep.trials}
    leader = validation_of(trials[entries[0].trial_id], metric, best.step)

    def mark(entry: Entry) -> None:
        entry.tied = inside(best, entry.best)
        # Where the two intervals are far apart the paired test agrees, and reading the outcomes can be spared.
        if leader and entry.best and (entry.best.high or 1) + 0.1 >= (best.low or 0):
            found = paired_or_none(leader, validation_of(trials[entry.trial_id], metric, entry.best.step))
            entry.tied, entry.paired = found.tied if found else entry.tied, found is not None

    list(sweep.folder.each(mark, entries[1:]))


def inside(leader: Point | None, other: Point | None) -> bool:
    if leader is None or other is None:
        return False
    if leader.low is None or leader.high is None:
        return other.score == leader.score
    return leader.low <= other.score <= leader.high


def _check_name(sweep: StoredSweep, metric: str, failed: bool) -> None:
    """No score yet is normal for the sweep's own metric, and a mistake for any other."""
    columns = sweep.history().column_names
    if metric not in columns and ((sweep.finished and not failed) or metric not in sweep.objectives.metrics):
        raise ValueError(f"no trial has reported {metric!r}. {suggest(metric, columns)}")
