"""How the trials of a sweep stand. ``status``, the report and ``Experiment.configs`` begin with this."""

import re
from collections import Counter
from dataclasses import dataclass, field

from raytrack.engine.events import Revalidated
from raytrack.engine.rows import Row, global_step_of, step_of
from raytrack.metrics.lookup import suggest
from raytrack.metrics.shape import flatten
from raytrack.policy.objective import Objective, rank
from raytrack.results import winner
from raytrack.results.choices import Contest, Pick
from raytrack.results.curves import AtStep, Point, curve_of
from raytrack.results.expected import Expected, expected_of_leader
from raytrack.results.failures import SharedError, shared_errors
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.results.ties import PromptOutcomes, paired_or_none, tied_by_intervals, validation_of
from raytrack.results.time_left import time_left
from raytrack.results.verdicts import Verdicts
from raytrack.results.winner import Standing
from raytrack.store.table import is_number

_RAYS_OWN = re.compile(
    r"config/|time_|(done|pid|timestamp|should_checkpoint|training_iteration|iterations_since_restore)$"
)
_DEFAULT_METRIC = "val/pass_k"  # That of a sweep file which names none.


@dataclass
class BoardEntry(AtStep):
    """One trial on the leaderboard. ``status --json`` prints every field but ``curve``.

    Fill a new field from ``trial.state`` if you can. On a bucket the trials come from ``overview.py``, where a long
    history has only the score's columns.
    """

    trial_id: str
    name: str
    state: str
    reason: str | None
    stopped_early: bool
    config: Row  # Only the values that differ between trials.
    best: Point | None  # What it is ranked by: its best checkpoint's score, or without one its best validation.
    last: Point | None
    tied: bool = False  # With the leader.
    paired: bool = False  # Whether their outcomes decided that, and not their intervals.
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
    interrupted: bool = False  # Its driver left in good order, before the end.
    errors: list[SharedError] = field(default_factory=list)
    by_command: bool = False  # Whether ``raytrack sweep`` began it.
    ranked: bool = True  # False for a sweep file that names no metric, while its trials report no default one.
    expected: Expected | None = None  # What the leader should score on fresh rollouts, if that can be told.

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
        better = None
        to_beat = rank(leader.best.score, self.mode)
        for entry in self.trials:
            if entry.peak and rank(entry.peak.score, self.mode) > to_beat:
                better = entry
                to_beat = rank(entry.peak.score, self.mode)
        return better

    @property
    def varied(self) -> list[str]:
        """The names in the config whose values differ between trials."""
        return list(dict.fromkeys(name for entry in self.trials for name in entry.config))


def ranking(sweep: StoredSweep, metric: str | None, mode: str | None, guess: bool = True) -> Objective:
    """Choose what to rank by: what was asked for, else what the sweep itself used.

    Without ``guess``, a metric whose mode is unknown is an error.
    """
    objective = sweep.objectives.choose(metric, mode)
    if objective.metric is None:
        numeric = [column.name for column in sweep.history().schema if is_number(column.type)]
        columns = [name for name in numeric if not _RAYS_OWN.match(name)]
        raise ValueError(
            f"this experiment names no metric; give --metric. It has: {', '.join(columns[:12]) or 'none'}."
        )
    if not (mode or guess or sweep.objectives.modes(objective.metric)):
        raise ValueError(f"the sweep did not rank by {objective.metric!r}; give --mode max or --mode min")
    return objective


def leaderboard(sweep: StoredSweep, metric: str | None = None, mode: str | None = None) -> Leaderboard:
    """Rank the trials by ``metric``, or by the sweep's own. A metric that no trial has is a ``ValueError``."""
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

    states = Counter(entry.state for entry in entries)
    if sweep.unstarted and not sweep.finished:
        states["queued"] += sweep.unstarted
    board = Leaderboard(sweep.folder.path, name, objective.mode, sweep.finished, dict(states), None, entries)
    if board.leader:
        contest = contest_of(board)
        leading_validation = validation_of(standings[0], name)
        _mark_ties(sweep, board, contest, standings, leading_validation)
        board.expected = expected_of_leader(sweep, contest, standings[0], leading_validation, name)
    board.interrupted = sweep.was_interrupted
    board.dead = sweep.driver_is_gone and not board.interrupted
    board.errors = errors
    board.by_command = sweep.by_command
    if sweep.finished:
        board.seconds_left = 0.0
    elif not sweep.driver_is_gone:
        board.seconds_left = time_left(sweep)

    if board.leader is None:
        board.ranked = metric is not None or not _lacks_a_metric(sweep, objective)
        if board.ranked and entries and not unreported:
            _check_name(sweep, name, bool(errors))
    return board


def contest_of(board: Leaderboard) -> Contest:
    """Gather the validations that the leader was chosen from."""
    return Contest({entry.trial_id: entry.curve for entry in board.trials}, board.mode)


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
    varied = _varied_names(list(configs.values()))
    verdicts = Verdicts(sweep)
    entries = []
    for standing in standings:
        trial = standing.trial
        state = trial.state
        config = configs[trial]
        curve = curves[trial]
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
            last=None,
            curve=curve,
            peak=winner.peak(curve, mode) or standing.point,
            finalist=standing.finalist,
        )
        if curve:
            entry.last = curve[-1]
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


def _varied_names(configs: list[Row]) -> list[str]:
    """List the names whose values differ between the flattened configs. An empty config does not count."""
    varied = []
    for name in dict.fromkeys(name for config in configs for name in config):
        values = {repr(config.get(name)) for config in configs if config}
        if len(values) > 1:
            varied.append(name)
    return varied


def _mark_ties(
    sweep: StoredSweep,
    board: Leaderboard,
    contest: Contest,
    standings: list[Standing],
    leading_validation: PromptOutcomes | None,
) -> None:
    """Mark the trials that cannot be told from the leader, after allowing for its having been chosen."""
    leader = board.trials[0]

    def mark(place: int) -> None:
        entry = board.trials[place]
        if leader.best is None or entry.best is None:
            return
        choices = contest.choices_of_pair(Pick(leader.trial_id, leader.best), Pick(entry.trial_id, entry.best))
        entry.tied = tied_by_intervals(leader.best, entry.best, choices)
        if leading_validation and (entry.tied or _is_near(leader.best, entry.best)):
            comparison = paired_or_none(leading_validation, validation_of(standings[place], board.metric), choices)
            if comparison is not None:
                entry.tied = comparison.tied
                entry.paired = True

    list(sweep.folder.each(mark, range(1, len(board.trials))))


def _is_near(leader: Point, other: Point) -> bool:
    """Tell whether the outcomes are worth reading. Where two intervals are far apart, the paired test agrees."""
    return (other.high or 1) + 0.1 >= (leader.low or 0)


def _check_name(sweep: StoredSweep, metric: str, failed: bool) -> None:
    """Refuse a metric that no trial has reported, unless it is the sweep's own and has a reason to be missing."""
    columns = sweep.history().column_names
    if metric in columns:
        return
    ended_well = sweep.finished and not failed
    if ended_well or metric not in sweep.objectives.metrics:
        raise ValueError(f"no trial has reported {metric!r}. {suggest(metric, columns)}")
