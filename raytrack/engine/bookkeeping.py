"""The engine. Tell it what happened, and ask it what to do.

``next_command`` is a function of the present state, so a command that fails is simply given again. For each trial
the order is fixed: look at what was uploaded, sync it, choose what to evict, store the journal, delete, compact.
Nothing is deleted while an event or a checkpoint that it rests on could still be lost.
"""

import math
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raytrack._log import logger
from raytrack.engine import manifests
from raytrack.engine.commands import Command, Compact, Delete, ListCheckpoints, ListFiles, Store, Sync
from raytrack.engine.events import (
    Abandoned,
    Committed,
    Counted,
    Deleted,
    Event,
    Evicted,
    FoundDamaged,
    Named,
    Reported,
    SaveBegan,
    Scored,
    Started,
    StateChanged,
)
from raytrack.engine.manifests import Files
from raytrack.engine.pins import Pins
from raytrack.engine.trial import ENDED, Checkpoint, TrialState
from raytrack.policy.retention import Retention

# Reports without a checkpoint are stored when there are this many, or after this long.
BATCH_ROWS, BATCH_SECONDS = 256, 5.0


class _Upload(NamedTuple):
    manifest: Files | None  # None if the source is unknown.
    finished: bool  # False if its writer may have been stopped halfway.
    arrived: float | None


@dataclass
class _Trial:
    state: TrialState
    retention: Retention
    identity: Named | None  # Until the journal has it.
    compacted: bool
    unstored: list[Event] = field(default_factory=list)
    store_at: float | None = None  # None until the engine has been asked, and so knows the time.
    rank_unstored: bool = False  # A crash now could lose a checkpoint or a score of this trial.
    uploads: dict[str, _Upload] = field(default_factory=dict)
    unsynced: set[str] = field(default_factory=set)  # A power cut could lose these checkpoints, so they displace none.
    to_sync: set[str] = field(default_factory=set)  # Those of them whose sync has not begun.
    needs_survey: bool = False
    needs_check: bool = False
    to_check: str | None = None  # A checkpoint that another trial is about to start from.
    needs_review: bool = True


class Engine:
    """``unreported`` holds the metrics that no report has had yet. Those may be misspelt, so they evict nothing."""

    def __init__(self, pins: Pins | None = None, unreported: Container[object] = ()) -> None:
        self.commits: list[tuple[str, Checkpoint]] = []  # For whoever acts on them to take.
        self.pins = pins or Pins()
        self._unreported = unreported
        self._trials: dict[str, _Trial] = {}
        self._busy: dict[str, None] = {}
        self._contenders: dict[str, None] = {}  # Under one budget for the sweep: those that may hold one of its best.
        self._evicting = False

    def __getitem__(self, key: str) -> TrialState:
        return self._trials[key].state

    def __contains__(self, key: str) -> bool:
        return key in self._trials

    @property
    def states(self) -> list[TrialState]:
        return [trial.state for trial in self._trials.values()]

    @property
    def busy(self) -> list[str]:
        """The trials for which there may be a command, now or later."""
        return list(self._busy)

    def is_stored(self, key: str) -> bool:
        return not (self._trials[key].unstored or self._trials[key].uploads)

    def unstored(self, key: str) -> Sequence[Event]:
        """The newest events, which a crash would lose."""
        return self._trials[key].unstored

    def add(self, key: str, state: TrialState, retention: Retention, identity: Named, compacted: bool = False) -> None:
        """Track a trial, new or with the ``state`` that its journal gave."""
        self._trials[key] = _Trial(state, retention, None if state.trial_id else identity, compacted)
        if not state.trial_id:
            state.apply(identity)
        self._busy[key] = None
        if retention.overall and state.checkpoints:
            self._contenders[key] = None

    def begin_evicting(self) -> list[Checkpoint]:
        """Call it when every trial, score and pin is known. Returns the checkpoints that have no place."""
        self._evicting = True
        return [checkpoint for key in self._trials for checkpoint in self._review(key)]

    def record(self, key: str, event: Event) -> None:
        trial = self._trials[key]
        trial.state.apply(event)
        if trial.identity is not None:
            trial.unstored.append(trial.identity)
            trial.identity = None
        trial.unstored.append(event)
        self._busy[key] = None
        if not isinstance(event, Reported | SaveBegan | Counted) or len(trial.unstored) >= BATCH_ROWS:
            trial.store_at = -math.inf
        if isinstance(event, Reported | Started | Scored | Counted):
            trial.compacted = False
        if isinstance(event, Committed | Scored | StateChanged):
            trial.needs_review = True
            trial.rank_unstored |= not isinstance(event, StateChanged)

    def set_state(self, key: str, state: str, time: float) -> None:
        if state != self[key].state:
            self.record(key, StateChanged(state, time))

    def save_began(
        self, key: str, name: str, time: float, in_background: bool = False, scored_later: bool = False
    ) -> None:
        """A save in the background is stored at once, so that a crash leaves at most one folder unaccounted for."""
        # Ties go to the newer checkpoint, so a clock that steps back must not reorder a trial's own.
        self.record(key, SaveBegan(name, max(time, self[key].last_saved_at + 1e-6)))
        self[key].saving[name].scored_later = scored_later
        if in_background:
            self._trials[key].store_at = -math.inf

    def save_uploaded(
        self, key: str, name: str, manifest: Files | None, finished: bool = True, at: float | None = None
    ) -> None:
        """The writer is done. The save is committed if storage holds what it should."""
        if name in self[key].saving:
            self._trials[key].uploads.setdefault(name, _Upload(manifest, finished, at))
            self._busy[key] = None

    def save_failed(self, key: str, name: str, reason: str) -> None:
        began = self[key].saving[name]
        logger.error(
            f"Trial {self[key].trial_id} has no checkpoint for step {began.step}: {name} could not be stored, as "
            f"{reason}. No other checkpoint is deleted for it."
        )
        self.record(key, Abandoned(name, reason))

    def attempt_ended(self, key: str) -> None:
        """The trial's workers write nothing more. What they left unfinished is abandoned."""
        trial = self._trials[key]
        for name in sorted(trial.state.saving.keys() - trial.uploads.keys()):
            self.record(key, Abandoned(name, "its attempt ended first", cut_short=True))
        trial.needs_survey, self._busy[key] = True, None

    def attempt_failed(self, key: str) -> None:
        """If it never got past loading a checkpoint that is in doubt, the next attempt takes an earlier one."""
        state = self[key]
        if state.latest and state.latest.doubt and state.latest_undoubted and state.last_seen == state.started_at:
            self._set_aside(state, state.latest, f"{state.latest.doubt}, and an attempt failed to start from it")

    def attempt_is_near(self, key: str) -> None:
        """The next attempt gets its first folder's name now. If storage could not say that it is free, skip it."""
        if self._trials[key].needs_survey:
            self._trials[key].needs_survey = False
            self.record(key, Abandoned(self[key].next_name, "its attempt ended first"))

    def check_resume_point(self, key: str) -> None:
        """Compare the newest checkpoint with its manifest, and the one before it if that fails, and so on."""
        self._trials[key].needs_check, self._busy[key] = True, None

    def check(self, key: str, name: str) -> None:
        self._trials[key].to_check, self._busy[key] = name, None

    def next_command(self, key: str, now: float = math.inf) -> Command | None:
        """Without ``now``, no report waits for others to fill its batch."""
        trial = self._trials[key]
        state = trial.state
        if trial.uploads:
            return ListFiles(key, next(iter(trial.uploads)))
        if trial.needs_survey:
            return ListCheckpoints(key)
        if trial.needs_check and state.latest is not None:
            return ListFiles(key, state.latest.name)
        trial.needs_check = False
        if trial.to_check and trial.to_check in state.checkpoints:
            return ListFiles(key, trial.to_check)
        if trial.to_sync:
            return Sync(key, tuple(sorted(trial.to_sync)))
        if trial.needs_review:
            self._review(key)
        if trial.unstored:
            trial.store_at = now + BATCH_SECONDS if trial.store_at is None else trial.store_at
            if now >= trial.store_at:
                return Store(key, tuple(trial.unstored))
        # Events that discard a folder never wait for a batch, so all of them are stored by now.
        in_use = self.pins.in_use() if state.discarded else {}
        if name := next((name for name in state.discarded if (key, name) not in in_use), None):
            return Delete(key, name)
        is_settled = not (trial.unstored or trial.unsynced)
        if state.state in ENDED and is_settled and not (trial.compacted or self._awaits_scores(state)):
            return Compact(key)
        if not (trial.unstored or trial.needs_review or state.discarded):
            self._busy.pop(key, None)
        return None

    def done(self, command: Command, answer: Any = None) -> None:
        """Storage has carried out ``command``."""
        key = command.trial
        trial = self._trials[key]
        match command:
            case ListFiles() if command.name in trial.uploads:
                self._judge(key, command.name, trial.uploads.pop(command.name), answer)
            case ListFiles() if command.name == trial.to_check:
                trial.to_check = None
                self.compare(key, command.name, answer)
            case ListFiles():
                trial.needs_check = not self.compare(key, command.name, answer)
            case ListCheckpoints():
                trial.needs_survey = False
                self._survey(key, answer)
            case Sync():
                trial.to_sync.difference_update(command.names)
            case Store():
                # Only now may this trial's checkpoints push out those of others.
                trial.needs_review |= trial.rank_unstored and trial.retention.overall is not None
                trial.unstored, trial.store_at, trial.rank_unstored = [], None, False
            case Delete():
                trial.state.apply(Deleted(command.name))
            case Compact():
                trial.compacted = True

    def synced(self, key: str, names: Collection[str]) -> None:
        """These checkpoints would outlast a power cut, and may now displace others."""
        trial = self._trials[key]
        trial.unsynced.difference_update(names)
        trial.needs_review = True
        self._busy[key] = None

    def sync_failed(self, key: str, names: Collection[str]) -> None:
        self._trials[key].to_sync.update(names)
        self._busy[key] = None

    def compaction_failed(self, key: str) -> None:
        self._trials[key].compacted, self._busy[key] = False, None

    def compare(self, key: str, name: str, found: Files) -> bool:
        """Whether a committed checkpoint is still whole."""
        state = self[key]
        checkpoint = state.checkpoints[name]
        if problem := manifests.damage(checkpoint.files, found):
            self._set_aside(state, checkpoint, problem)
        elif checkpoint.files is None:
            checkpoint.files = found
        return problem is None

    def forget_missing(self, key: str, present: Collection[str]) -> None:
        state = self[key]
        for name in sorted(state.checkpoints.keys() - present):
            logger.warning(f"{name} of trial {state.trial_id} was removed by something other than raytrack.")
            state.apply(Deleted(name))
        for name in state.discarded.keys() - present:
            state.apply(Deleted(name))

    def _set_aside(self, state: TrialState, checkpoint: Checkpoint, problem: str) -> None:
        logger.warning(
            f"{checkpoint.name} (step {checkpoint.step}) of trial {state.trial_id} is damaged: {problem}. It is kept, "
            "but it is neither ranked nor resumed from."
        )
        state.apply(FoundDamaged(checkpoint.name, problem))

    def _judge(self, key: str, name: str, upload: _Upload, found: Files) -> None:
        state = self[key]
        began, before = state.saving[name], state.latest_undoubted
        if not upload.finished and not (found and manifests.about_as_large(found, (before and before.files) or {})):
            self.record(key, Abandoned(name, "its attempt ended first", cut_short=True))
        elif not found:
            self.save_failed(key, name, "it has no files")
        else:
            commit = Committed(
                name, began.metrics, began.time, found, scored_later=began.scored_later, arrived=upload.arrived
            )
            if upload.manifest is None:
                rivals = (one for other in self._contenders for one in self[other].checkpoints.values())
                commit = state.with_doubts(commit, rivals)
            elif problem := manifests.damage(upload.manifest, found):
                # Its writer saw it whole, so this listing may be stale. After move=True there is no other copy.
                commit = replace(commit, resumable=False, doubt=problem)
            if commit.doubt and not (commit.resumable and state.latest and state.latest.doubt):
                use = "it displaces none that is whole" if commit.resumable else "it is neither ranked nor resumed from"
                advice = " raytrack.session.report checks its uploads." * (upload.manifest is None)
                logger.warning(
                    f"{name} (step {began.step}) of trial {state.trial_id} may be incomplete: {commit.doubt}. It is "
                    f"kept, but {use}.{advice}"
                )
            self.record(key, commit)
            self.commits.append((key, state.checkpoints[name]))
            trial = self._trials[key]
            if trial.retention.limit:
                trial.unsynced.add(name)
                trial.to_sync.add(name)

    def _survey(self, key: str, present: Collection[str]) -> None:
        """What an attempt left is at the next indices, or under an abandoned name. Other folders are not ours."""
        state = self[key]
        self.forget_missing(key, present)
        for name in sorted(state.abandoned.intersection(present) - state.discarded.keys()):
            self.record(key, Abandoned(name, "it was written again after its attempt"))
        while state.next_name in present:
            self.record(key, Abandoned(state.next_name, "its attempt ended first"))

    def _awaits_scores(self, state: TrialState) -> bool:
        return bool(self.pins.evaluators) and any(map(self.pins.awaited, state.checkpoints.values()))

    def _review(self, key: str) -> list[Checkpoint]:
        """Evict what has neither a place nor a pin."""
        trial = self._trials[key]
        retention = trial.retention
        if not self._evicting or (retention.limit and retention.objective.metric in self._unreported):
            return []
        trial.needs_review = False
        if not retention.limit:
            return []
        keys = [key]
        if retention.overall:
            self._contenders[key] = None
            # What a crash could still lose pushes out only its own trial's checkpoints, in the same record.
            keys = [other for other in self._contenders if other == key or not self._trials[other].rank_unstored]
        groups = {
            other: self[other].candidates(other, retention.objective, without=self._trials[other].unsynced)
            for other in keys
        }
        everything = [one for group in groups.values() for one in group]
        kept, placed = retention.keep(everything), retention.placed(everything)
        evicted = []
        for other in [key] if trial.rank_unstored else keys:
            for checkpoint in [self[other].checkpoints[one.name] for one in groups[other] if one not in kept]:
                if self.pins.reason(other, checkpoint) is None:
                    self.record(other, Evicted(checkpoint.name))
                    evicted.append(checkpoint)
                elif (other, checkpoint.name) in self.pins.in_use():
                    self._trials[other].needs_review, self._busy[other] = True, None
            # It holds only a resume point or pins, and a ranking without those can never delete more.
            if not trial.rank_unstored and placed.keys().isdisjoint(groups[other]):
                self._contenders.pop(other, None)
        return evicted
