"""How the trials of an experiment stand."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa

from raytrack.engine.events import Revalidated
from raytrack.engine.rows import Row, global_step_of, step_of
from raytrack.metrics.lookup import suggest
from raytrack.metrics.shape import flatten
from raytrack.policy.objective import Objective, rank
from raytrack.results import winner
from raytrack.results.comparison import Comparison, paired
from raytrack.results.curves import AtStep, Point, curve_of
from raytrack.results.failures import SharedError, shared_errors
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.results.time_left import time_left
from raytrack.results.verdicts import Verdicts
from raytrack.results.winner import Standing
from raytrack.store import outcomes
from raytrack.store.table import is_number

_RAYS_OWN = re.compile(
    r"config/|time_|(done|pid|timestamp|should_checkpoint|training_iteration|iterations_since_restore)$"
)
_DEFAULT_METRIC = "val/pass_k"  # That of a sweep file which names none.


@dataclass
class BoardEntry(AtStep):
    trial_id: str
    name: str
    state: str
    reason: str | None
    stopped_early: bool
    config: Row  # Only the values that differ between trials.
    best: Point | None  # What it is ranked by: its best checkpoint's score, or without one its best validation.
    last: Point | None
    tied: bool = False  # With the leader.
    paired: bool = False  # Whether their outcomes decided that, and not the leader's interval.
    curve: list[Point] = field(default_factory=list)
    fork_of: str | None = None  # The checkpoint that it began at, as ``raytrack add --from`` names it.
    checkpoint: str | None = field(default=None, compare=False)  # The path of the one that scored ``best``.
    peak: Point | None = None  # Its best validation, saved or not.
    finalist: Revalidated | None = None  # That checkpoint's fresh score, if ``revalidate`` chose the winner.


@dataclass
class Leaderboard:
    path: str
    metric: str
    mode: str
    finished: bool
    states: dict[str, int]
    seconds_left: float | None
    trials: list[BoardEntry]
    dead: bool = False
    errors: list[SharedError] = field(default_factory=list)
    by_command: bool = False  # Whether ``raytrack sweep`` began it.
    ranked: bool = True  # False for a sweep file that names no metric, while its trials report no default one.

    @property
    def leader(self) -> BoardEntry | None:
        """The trial that is winning, if any has a score."""
        if self.trials and self.trials[0].best:
            return self.trials[0]
        return None

    @property
    def better_unsaved(self) -> BoardEntry | None:
        """The trial with the best validation of all, if that beats the leader's checkpoint and has none itself."""
        leader = self.leader
        if leader is None or leader.best is None or leader.finalist:
            return None
        found, to_beat = None, rank(leader.best.score, self.mode)
        for entry in self.trials:
            if entry.peak and rank(entry.peak.score, self.mode) > to_beat:
                found, to_beat = entry, rank(entry.peak.score, self.mode)
        return found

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
    objective = sweep.objectives.choose(metric, mode)
    if objective.metric is None and not unreported and not sweep.by_command:
        objective = ranking(sweep, metric, mode)
    name = objective.metric or "score"
    curves: dict[StoredTrial, list[Point]] = {trial: [] for trial in sweep.trials}
    if objective.metric is not None:
        curves = {trial: curve_of(trial, name) for trial in sweep.trials}
    standings = winner.standings(sweep, objective, curves)
    entries = _entries(sweep, standings, curves, objective.mode)
    _mark_ties(sweep, standings, entries, name)

    states = Counter(entry.state for entry in entries)
    if sweep.unstarted and not sweep.finished:
        states["queued"] += sweep.unstarted
    board = Leaderboard(sweep.folder.path, name, objective.mode, sweep.finished, dict(states), None, entries)
    board.dead, board.errors, board.by_command = sweep.driver_is_gone, errors, sweep.by_command
    if sweep.finished:
        board.seconds_left = 0.0
    elif not board.dead:
        board.seconds_left = time_left(sweep)

    if board.leader is None:
        board.ranked = metric is not None or not _lacks_a_metric(sweep, objective)
        if board.ranked and entries and not unreported:
            _check_name(sweep, name, bool(errors))
    return board


def _lacks_a_metric(sweep: StoredSweep, objective: Objective) -> bool:
    """Tell whether a sweep file's trials have nothing to be ranked by."""
    if not sweep.by_command:
        return False
    if objective.metric is None:
        return True
    return objective.metric == _DEFAULT_METRIC and _DEFAULT_METRIC not in sweep.history([_DEFAULT_METRIC]).column_names


def _entries(
    sweep: StoredSweep, standings: list[Standing], curves: dict[StoredTrial, list[Point]], mode: str
) -> list[BoardEntry]:
    configs = {trial: flatten(trial.state.config) for trial in sweep.trials}
    varied = [
        name
        for name in dict.fromkeys(name for config in configs.values() for name in config)
        if len({repr(config.get(name)) for config in configs.values() if config}) > 1
    ]
    verdicts = Verdicts(sweep)
    entries = []
    for standing in standings:
        trial, state = standing.trial, standing.trial.state
        config, curve = configs[trial], curves[trial]
        entry = BoardEntry(
            trial_id=state.trial_id,
            name=state.name or trial.folder.name,
            state=state.state,
            step=step_of(state.last_row or {}),
            global_step=global_step_of(state.last_row or {}),
            reason=None,
            stopped_early=verdicts.stopped_early(state),
            config={name: config[name] for name in varied if name in config},
            best=standing.point,
            last=curve[-1] if curve else None,
            curve=curve,
            peak=winner.peak(curve, mode) or standing.point,
            finalist=standing.finalist,
        )
        if state.state == "running" and sweep.driver_is_gone:
            entry.state = "interrupted"
        if state.stop:
            entry.reason = verdicts.reason(state, state.stop)
        if state.added and state.added.source:
            entry.fork_of = sweep.name_of(state.added.source)
        if standing.saved:
            entry.checkpoint = standing.checkpoint.path
        entries.append(entry)
    return entries


def validation_of(standing: Standing, metric: str) -> tuple[pa.Table, int] | None:
    """The outcomes behind a score, with its k. There are none unless the score is a pass@k over all their prompts."""
    trial = standing.trial
    group = outcomes.group_of(metric, trial.state.counted)
    if group == metric or standing.point is None:
        return None
    step, column = standing.point.step, f"{group}/k".lstrip("/")
    if standing.saved:
        table = trial.outcomes(group, step, standing.saved.name)
        reported_k = standing.checkpoint.score(column)
    else:
        table = trial.outcomes(group, step)
        rows = (row for row in trial.history([column]).to_pylist() if step_of(row) == step)
        reported_k = next((row.get(column) for row in rows), None)
    k = outcomes.k_in(metric) or reported_k
    return (table, int(k)) if len(table) and k else None


def paired_or_none(a: tuple[pa.Table, int] | None, b: tuple[pa.Table, int] | None) -> Comparison | None:
    with suppress(ValueError):  # They have no prompt in common.
        return a and b and paired(a[0], b[0], min(a[1], b[1]))
    return None


def _mark_ties(sweep: StoredSweep, standings: list[Standing], entries: list[BoardEntry], metric: str) -> None:
    if len(entries) < 2 or (best := entries[0].best) is None:
        return
    leader = validation_of(standings[0], metric)

    def mark(place: int) -> None:
        entry = entries[place]
        entry.tied = inside(best, entry.best)
        # Where the two intervals are far apart the paired test agrees, and reading the outcomes can be spared.
        if leader and entry.best and (entry.best.high or 1) + 0.1 >= (best.low or 0):
            found = paired_or_none(leader, validation_of(standings[place], metric))
            if found is not None:
                entry.tied, entry.paired = found.tied, True

    list(sweep.folder.each(mark, range(1, len(entries))))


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
