"""Decide what a second run of ``raytrack sweep`` may change, and what it then does.

``claim.py`` calls ``decide``, which reads storage and writes nothing.

| What the sweep has               | What may change                                                             |
| -------------------------------- | --------------------------------------------------------------------------- |
| No checkpoint, score or finisher | Everything                                                                  |
| No score                         | The metric, its goal, and how a pass is scored                              |
| Anything                         | The other flags and the number of trials. With ``--accept-changes``, inputs |
|                                  | and ``--nodes``                                                             |
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any

from raytrack.command.memory import inputs
from raytrack.command.memory.record import Record, Search
from raytrack.command.process.arrival import VOID
from raytrack.command.sweep_file.flags import SCORING, spelt
from raytrack.engine.rows import Row
from raytrack.metrics.lookup import score
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.store import snapshots
from raytrack.store.folder import Folder
from raytrack.store.location import JOURNAL, SWEEP

_UNCHANGED = "Nothing was changed."


class Action(Enum):
    START = "start"
    RESUME = "resume"
    NOTHING = "nothing"  # The sweep has finished.
    RESTART = "restart"  # It was mended, and its trials so far are of no use. They are set aside, in its folder.
    REPLACE = "replace"  # Its results are void. The whole folder is set aside.


@dataclass(frozen=True)
class Wanted:
    """What this run asks for. ``record`` is as if the sweep were new, and ``shape`` is its scheduler's."""

    record: Record
    trials: int
    shape: Row
    is_ranked: bool
    accepts_changes: bool


@dataclass(frozen=True)
class Verdict:
    """What this run does. ``record`` is to be stored if the sweep runs. ``stored`` is the sweep that goes on."""

    action: Action
    record: Record
    stored: StoredSweep | None = None
    remarks: list[str] = field(default_factory=list)


def decide(experiment: Folder, before: Record | None, wanted: Wanted) -> Verdict:
    """Settle what this run does, or raise a ``ValueError`` that names what it cannot change."""
    if before is not None and experiment.has(f"{SWEEP}/{VOID}"):
        return _replace_void(experiment, wanted)
    has_begun = snapshots.sessions(experiment) or snapshots.has_progress(experiment)
    if not (has_begun or experiment.has(f"{SWEEP}/{JOURNAL}")):
        return Verdict(Action.START, wanted.record)
    if before is None:
        raise ValueError(f"{experiment.path} holds an experiment that no sweep file began. Give another --name.")
    return _Comparison(StoredSweep(experiment), before, wanted).verdict()


def _replace_void(experiment: Folder, wanted: Wanted) -> Verdict:
    reason = " ".join((experiment / SWEEP).read(VOID).decode(errors="replace").split())
    if not experiment.is_local:
        raise ValueError(f"the results in {experiment.path} are void: {reason} Give another --name. {_UNCHANGED}")
    return Verdict(Action.REPLACE, wanted.record)


class _Comparison:
    """Compares what a stored sweep ran with ``before`` and what this run wants ``now``, by the table above."""

    def __init__(self, stored: StoredSweep, before: Record, wanted: Wanted) -> None:
        self._stored = stored
        self._before = before
        self._wanted = wanted
        self._now = wanted.record
        self._states = [trial.state for trial in stored.trials]
        self._outputs = sorted({*before.outputs, *self._outputs_of_last_run()})
        self._version = inputs.without(self._now.accepted, self._outputs)
        self._input_changes = inputs.changes(inputs.without(before.accepted, self._outputs), self._version)

    def verdict(self) -> Verdict:
        if self._has_nothing_to_lose():
            return self._mend()

        forbidden = self._search_changes() + self._schedule_changes()
        if forbidden:
            raise self._refusal(forbidden[0])
        scoring = self._scoring_changes()
        if scoring and self._has_scores:
            raise self._refusal(f"{scoring[0]}, as the scores so far would not compare with the new ones")
        unaccepted = self._input_changes + self._size_changes()
        if unaccepted and not self._wanted.accepts_changes:
            raise ValueError(
                f"{_listed(unaccepted)} changed since {self._stored.folder.path} last ran, so its trials "
                "would not compare. Give --accept-changes to resume all the same, or another --name to start afresh. "
                f"{_UNCHANGED}"
            )

        changes = scoring + self._input_changes
        if changes and not self._has_scores and self._must_train_again(scoring):
            return self._restart(changes)
        if self._has_finished():
            return Verdict(Action.NOTHING, self._before, self._stored)
        return Verdict(Action.RESUME, self._continued(), self._stored, self._remarks(scoring))

    def _has_nothing_to_lose(self) -> bool:
        if any(state.checkpoints or state.state == "finished" for state in self._states):
            return False
        return not self._has_scores

    @cached_property
    def _has_scores(self) -> bool:
        return any(_has_score(trial, self._before.metric) for trial in self._stored.trials)

    def _mend(self) -> Verdict:
        """Accept any change to a sweep that has nothing to lose.

        Ray's snapshot has the old configs, and the journals have the old rungs. So a change to those restarts it.
        """
        changes = self._search_changes() + self._schedule_changes() + self._scoring_changes()
        if changes:
            return self._restart(changes)
        record = replace(self._now, versions=[self._version], outputs=self._outputs, runs=self._before.runs)
        return Verdict(Action.RESUME, record, self._stored)

    def _restart(self, changes: list[str]) -> Verdict:
        folder = self._stored.folder
        if not folder.is_local and any(state.checkpoints for state in self._states):
            raise self._refusal(f"{changes[0]}, as the trials that have run would be left without a score")
        record = replace(self._now, versions=[self._version], outputs=self._outputs)
        return Verdict(Action.RESTART, record)

    def _must_train_again(self, scoring: list[str]) -> bool:
        """Tell whether the trials so far could not be ranked fairly if the mended sweep went on from here."""
        metric = self._now.metric
        if not self._wanted.is_ranked:
            return False
        for trial in self._stored.trials:
            if trial.state.state == "finished" and not _has_score(trial, metric):
                return True
        # A trainer is made to save its best validations, which it could not know under the wrong name.
        if scoring and self._now.flags.get("trainer"):
            return any(_best_is_unsaved(trial, metric, self._now.mode) for trial in self._stored.trials)
        return False

    def _has_finished(self) -> bool:
        """Tell whether nothing is left to run. Other flags or an edited file may ask for more."""
        if self._before.flags != self._now.flags or self._before.file_digest != self._now.file_digest:
            return False
        if not self._stored.finished or self._stored.unstarted or self._stored.untaken:
            return False
        return all(state.state == "finished" for state in self._states)

    def _search_changes(self) -> list[str]:
        """Name what has changed in which configs there are."""
        before = self._before.search
        now = self._now.search
        if (before.method == "plan") != (now.method == "plan"):
            return ["whether it has a --budget"]
        if before.method != now.method:
            return [f"the method from {before.method} to {now.method}"]
        names = _changed_parameters(before, now)
        if names:
            return [f"the parameters ({', '.join(names)}). A grid may gain values, and `raytrack add` adds one trial"]
        if before.whole_grid != now.whole_grid:
            return ["whether run_cap cuts the grid short"]
        return []

    def _schedule_changes(self) -> list[str]:
        """Name what has changed in the number of trials or in the rungs, if a resume cannot follow that."""
        session = self._stored.session
        if self._now.search.method == "plan":  # Its scheduler has rules of its own for a larger budget.
            if self._has_nothing_to_lose() and self._before.flags != self._now.flags:
                return ["the plan"]
            return []
        if not self._now.search.whole_grid and self._wanted.trials < (session.samples or 0):
            return [f"run_cap from {session.samples} to {self._wanted.trials}, as it can only grow"]
        if self._has_compared_trials() and _rungs_differ(session.scheduler, self._wanted.shape):
            return ["the rungs that --first-rung or early_terminate set, as trials have been compared there"]
        return []

    def _size_changes(self) -> list[str]:
        """Name ``--nodes`` if it has changed. The same command then has another number of ranks, and another batch."""
        if self._before.flags.get("nodes", 1) != self._now.flags["nodes"]:
            return [spelt("nodes")]
        return []

    def _has_compared_trials(self) -> bool:
        return any(decision.cause == "rung" for state in self._states for decision in state.decisions)

    def _scoring_changes(self) -> list[str]:
        """Name what has changed in how a trial is scored."""
        before = self._before
        now = self._now
        changes = []
        if before.metric != now.metric:
            changes.append(f"the metric from {before.metric} to {now.metric}")
        elif before.mode != now.mode:
            changes.append("the metric's goal")
        changes += [spelt(name) for name in SCORING if before.flags.get(name) != now.flags.get(name)]
        return changes

    def _outputs_of_last_run(self) -> set[str]:
        """Find the files that the last run's trials wrote. If that run was killed, it could not note them itself."""
        if not self._before.runs:
            return set()
        ended = max((state.last_seen for state in self._states), default=0.0)
        return inputs.written_by_trials(self._before.accepted, self._now.accepted, self._before.runs[-1].time, ended)

    def _continued(self) -> Record:
        """Make the record of a sweep that goes on, with a new version if the trials will run something else."""
        *earlier, last = self._before.versions
        changes = inputs.changes(inputs.without(last, self._outputs), self._version)
        if changes:
            versions = [*earlier, last, replace(self._version, changes=changes)]
        else:
            versions = [*earlier, replace(self._version, time=last.time, changes=last.changes)]
        return replace(self._now, versions=versions, outputs=self._outputs, runs=self._before.runs)

    def _remarks(self, scoring: list[str]) -> list[str]:
        remarks = []
        if scoring:
            remarks.append(f"No trial has a score yet, so this run changes {_listed(scoring)}.")
        if self._input_changes:
            remarks.append(f"{_listed(self._input_changes)} changed. The results will say which trials ran what.")
        return remarks

    def _refusal(self, change: str) -> ValueError:
        return ValueError(
            f"a resume cannot change {change}. Put back what {self._stored.folder.path} was begun with, or give "
            f"another --name. {_UNCHANGED}"
        )


def _changed_parameters(before: Search, now: Search) -> list[str]:
    """Name the parameters that differ, other than by values that a whole grid has gained."""
    old = {".".join(parameter["path"]): parameter for parameter in before.parameters}
    new = {".".join(parameter["path"]): parameter for parameter in now.parameters}
    is_grid = before.whole_grid and now.whole_grid
    changed = []
    for name in old | new:
        if name not in old or name not in new:
            changed.append(name)
        elif is_grid:
            if _has_lost_a_value(old[name]["values"], new[name]["values"]):
                changed.append(name)
        elif _as_json(old[name]) != _as_json(new[name]):
            changed.append(name)
    if not (changed or is_grid) and list(old) != list(new):
        return ["their order, which the draws follow"]
    return changed


def _has_lost_a_value(before: list[Any], now: list[Any]) -> bool:
    remaining = set(map(_as_json, now))
    return any(_as_json(value) not in remaining for value in before)


def _rungs_differ(before: Row, now: Row) -> bool:
    """Compare two schedulers' rungs, as far as both reach. Halving may be taken out altogether."""
    if "rungs" not in before or "rungs" not in now:
        return False
    end = min(before["max_t"], now["max_t"])
    old_rungs = [rung for rung in before["rungs"] if rung < end]
    new_rungs = [rung for rung in now["rungs"] if rung < end]
    if old_rungs != new_rungs:
        return True
    return list(before.get("validation_rungs", ())) != list(now.get("validation_rungs", ()))


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _scores_in(rows: Iterable[Row], metric: str | None) -> Iterator[float]:
    for row in rows:
        value = score(metric, row)
        if value is not None:
            yield value


def _saved_scores(trial: StoredTrial, metric: str | None) -> list[float]:
    rows = [checkpoint.metrics for checkpoint in trial.state.checkpoints.values()]
    return list(_scores_in(rows, metric))


def _has_score(trial: StoredTrial, metric: str | None) -> bool:
    if _saved_scores(trial, metric):  # The checkpoints are read already, and the rows are not.
        return True
    return next(_scores_in(trial.rows, metric), None) is not None


def _best_is_unsaved(trial: StoredTrial, metric: str | None, mode: str) -> bool:
    saved = _saved_scores(trial, metric)
    scores = [*saved, *_scores_in(trial.rows, metric)]
    if not scores:
        return False
    if mode == "max":
        return max(scores) not in saved
    return min(scores) not in saved


def _listed(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} and {names[-1]}"
