"""The engine. Tell it what happened, and ask it what to do.

``next_command`` is a function of the present state, so a command that fails is simply given again. For each trial
the order is fixed: look at what was uploaded, sync it, choose what to evict, store the journal, delete, compact.
Nothing is deleted while an event or a checkpoint that it rests on could still be lost.

``ledger.py`` tells the engine what happened, and ``store/writer.py`` carries out its commands. A ``trial_key`` is the
name of a trial's folder.
"""

import math
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from raytrack._log import logger
from raytrack.engine import manifests
from raytrack.engine.commands import Command, Compact, Delete, ListCheckpoints, ListFiles, Store, Sync
from raytrack.engine.events import (
    Abandoned,
    Committed,
    Counted,
    Deleted,
    Diagnosed,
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
from raytrack.policy.divergence import DIVERGED
from raytrack.policy.retention import Candidate, Retention

# Reports without a checkpoint are stored when there are this many, or after this long.
BATCH_ROWS = 256
BATCH_SECONDS = 5.0


@dataclass(frozen=True)
class _Upload:
    """A save whose writer is done, and whose files have yet to be listed."""

    manifest: Files | None  # None if the source is unknown.
    finished: bool  # False if its writer may have been stopped halfway.
    arrived: float | None


@dataclass
class _Trial:
    """A trial's state, and the work that storage has yet to do for it."""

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
    needs_survey: bool = False  # Its folders are to be listed, for what an attempt left behind.
    needs_check: bool = False  # Its resume point is to be compared with its manifest.
    to_check: str | None = None  # A checkpoint that another trial is about to start from.
    needs_review: bool = True  # Its checkpoints are to be ranked again.


class Engine:
    """Keeps the books of every trial's checkpoints, and says what storage is to do next.

    ``unreported`` holds the metrics that no report has had yet. Those may be misspelt, so they evict nothing.
    """

    def __init__(self, pins: Pins | None = None, unreported: Container[object] = ()) -> None:
        self.commits: list[tuple[str, Checkpoint]] = []  # For whoever acts on them to take.
        self.pins = pins or Pins()
        self._unreported = unreported
        self._trials: dict[str, _Trial] = {}
        self._busy: dict[str, None] = {}  # An ordered set, as is the next.
        self._contenders: dict[str, None] = {}  # Under one budget for the sweep: those that may hold one of its best.
        self._evicting = False

    def __getitem__(self, trial_key: str) -> TrialState:
        return self._trials[trial_key].state

    def __contains__(self, trial_key: str) -> bool:
        return trial_key in self._trials

    @property
    def states(self) -> list[TrialState]:
        return [trial.state for trial in self._trials.values()]

    @property
    def busy(self) -> list[str]:
        """The trials for which there may be a command, now or later."""
        return list(self._busy)

    def is_stored(self, trial_key: str) -> bool:
        """Tell whether a crash now would lose nothing of this trial."""
        trial = self._trials[trial_key]
        return not (trial.unstored or trial.uploads)

    def unstored(self, trial_key: str) -> Sequence[Event]:
        """Return the newest events, which a crash would lose."""
        return self._trials[trial_key].unstored

    def add(
        self, trial_key: str, state: TrialState, retention: Retention, identity: Named, compacted: bool = False
    ) -> None:
        """Track a trial, new or with the ``state`` that its journal gave."""
        trial = _Trial(state, retention, identity=None, compacted=compacted)
        self._trials[trial_key] = trial
        if not state.trial_id:
            trial.identity = identity
            state.apply(identity)
        self._busy[trial_key] = None
        if retention.overall and state.checkpoints:
            self._contenders[trial_key] = None

    def begin_evicting(self) -> list[Checkpoint]:
        """Start to evict, once every trial, score and pin is known. Return the checkpoints that had no place."""
        self._evicting = True
        evicted = []
        for trial_key in self._trials:
            evicted += self._review(trial_key)
        return evicted

    def record(self, trial_key: str, event: Event) -> None:
        """Apply an event to the trial's state, and queue it for the journal."""
        trial = self._trials[trial_key]
        trial.state.apply(event)
        if trial.identity is not None:
            trial.unstored.append(trial.identity)
            trial.identity = None
        trial.unstored.append(event)
        self._busy[trial_key] = None
        if not isinstance(event, Reported | SaveBegan | Counted) or len(trial.unstored) >= BATCH_ROWS:
            trial.store_at = -math.inf
        if isinstance(event, Reported | Started | Scored | Counted):
            trial.compacted = False
        if isinstance(event, Committed | Scored | Diagnosed | StateChanged):
            trial.needs_review = True
            if not isinstance(event, StateChanged):
                trial.rank_unstored = True

    def set_state(self, trial_key: str, state: str, time: float) -> None:
        if state != self[trial_key].state:
            self.record(trial_key, StateChanged(state, time))

    def save_began(
        self, trial_key: str, name: str, time: float, in_background: bool = False, scored_later: bool = False
    ) -> None:
        """Record that the last report is to have the checkpoint ``name``.

        A save in the background is stored at once, so that a crash leaves at most one folder unaccounted for.
        """
        # Ties go to the newer checkpoint, so a clock that steps back must not reorder a trial's own.
        self.record(trial_key, SaveBegan(name, max(time, self[trial_key].last_saved_at + 1e-6)))
        self[trial_key].saving[name].scored_later = scored_later
        if in_background:
            self._trials[trial_key].store_at = -math.inf

    def save_uploaded(
        self, trial_key: str, name: str, manifest: Files | None, finished: bool = True, at: float | None = None
    ) -> None:
        """Hear that a save's writer is done. The save is committed if storage holds what it should."""
        if name in self[trial_key].saving:
            self._trials[trial_key].uploads.setdefault(name, _Upload(manifest, finished, at))
            self._busy[trial_key] = None

    def save_failed(self, trial_key: str, name: str, reason: str) -> None:
        began = self[trial_key].saving[name]
        logger.error(
            f"Trial {self[trial_key].trial_id} has no checkpoint for step {began.step}: {name} could not be stored, as "
            f"{reason}. No other checkpoint is deleted for it."
        )
        self.record(trial_key, Abandoned(name, reason))

    def attempt_ended(self, trial_key: str) -> None:
        """Abandon what the trial's workers left unfinished, as they write nothing more."""
        trial = self._trials[trial_key]
        for name in sorted(trial.state.saving.keys() - trial.uploads.keys()):
            self.record(trial_key, Abandoned(name, "its attempt ended first", cut_short=True))
        trial.needs_survey = True
        self._busy[trial_key] = None

    def attempt_failed(self, trial_key: str) -> None:
        """Set aside a checkpoint in doubt that the attempt never got past, so that the next takes an earlier one."""
        state = self[trial_key]
        latest = state.latest
        if latest is None or not latest.doubt:
            return
        never_reported = state.last_seen == state.started_at
        if never_reported and state.latest_undoubted:
            self._set_aside(state, latest, f"{latest.doubt}, and an attempt failed to start from it")

    def attempt_is_near(self, trial_key: str) -> None:
        """Skip the next folder's name, if storage could not say that it is free. The next attempt gets it now."""
        if self._trials[trial_key].needs_survey:
            self._trials[trial_key].needs_survey = False
            self.record(trial_key, Abandoned(self[trial_key].next_name, "its attempt ended first"))

    def check_resume_point(self, trial_key: str) -> None:
        """Compare the newest checkpoint with its manifest, and the one before it if that fails, and so on."""
        self._trials[trial_key].needs_check = True
        self._busy[trial_key] = None

    def check(self, trial_key: str, name: str) -> None:
        """Compare one checkpoint with its manifest, before another trial starts from it."""
        self._trials[trial_key].to_check = name
        self._busy[trial_key] = None

    def next_command(self, trial_key: str, now: float = math.inf) -> Command | None:
        """Say what storage is to do next for this trial. Without ``now``, no report waits for its batch to fill."""
        trial = self._trials[trial_key]
        state = trial.state
        if trial.uploads:
            return ListFiles(trial_key, next(iter(trial.uploads)))
        if trial.needs_survey:
            return ListCheckpoints(trial_key)
        if trial.needs_check and state.latest is not None:
            return ListFiles(trial_key, state.latest.name)
        trial.needs_check = False
        if trial.to_check and trial.to_check in state.checkpoints:
            return ListFiles(trial_key, trial.to_check)
        if trial.to_sync:
            return Sync(trial_key, tuple(sorted(trial.to_sync)))
        if trial.needs_review:
            self._review(trial_key)
        if trial.unstored:
            if trial.store_at is None:
                trial.store_at = now + BATCH_SECONDS
            if now >= trial.store_at:
                return Store(trial_key, tuple(trial.unstored))
        # Events that discard a folder never wait for a batch, so all of them are stored by now.
        if state.discarded:
            in_use = self.pins.in_use()
            for name in state.discarded:
                if (trial_key, name) not in in_use:
                    return Delete(trial_key, name)
        if self._is_ready_to_compact(trial):
            return Compact(trial_key)
        if not (trial.unstored or trial.needs_review or state.discarded):
            self._busy.pop(trial_key, None)
        return None

    def done(self, command: Command, answer: Any = None) -> None:
        """Hear that storage has carried out ``command``. A listing comes with its ``answer``."""
        trial_key = command.trial
        trial = self._trials[trial_key]
        match command:
            case ListFiles() if command.name in trial.uploads:
                self._settle_upload(trial_key, command.name, trial.uploads.pop(command.name), answer)
            case ListFiles() if command.name == trial.to_check:
                trial.to_check = None
                self.compare(trial_key, command.name, answer)
            case ListFiles():
                trial.needs_check = not self.compare(trial_key, command.name, answer)
            case ListCheckpoints():
                trial.needs_survey = False
                self._survey(trial_key, answer)
            case Sync():
                trial.to_sync.difference_update(command.names)
            case Store():
                # Only now may this trial's checkpoints push out those of others.
                if trial.rank_unstored and trial.retention.overall is not None:
                    trial.needs_review = True
                trial.unstored = []
                trial.store_at = None
                trial.rank_unstored = False
            case Delete():
                trial.state.apply(Deleted(command.name))
            case Compact():
                trial.compacted = True

    def synced(self, trial_key: str, names: Collection[str]) -> None:
        """Hear that these checkpoints would outlast a power cut, and may now displace others."""
        trial = self._trials[trial_key]
        trial.unsynced.difference_update(names)
        trial.needs_review = True
        self._busy[trial_key] = None

    def sync_failed(self, trial_key: str, names: Collection[str]) -> None:
        self._trials[trial_key].to_sync.update(names)
        self._busy[trial_key] = None

    def compaction_failed(self, trial_key: str) -> None:
        self._trials[trial_key].compacted = False
        self._busy[trial_key] = None

    def compare(self, trial_key: str, name: str, listed: Files) -> bool:
        """Tell whether a committed checkpoint is still whole, and set it aside if it is not."""
        state = self[trial_key]
        checkpoint = state.checkpoints[name]
        problem = manifests.damage(checkpoint.files, listed)
        if problem:
            self._set_aside(state, checkpoint, problem)
        elif checkpoint.files is None:
            checkpoint.files = listed
        return problem is None

    def forget_missing(self, trial_key: str, present: Collection[str]) -> None:
        """Drop from the state each folder that is not ``present`` in storage."""
        state = self[trial_key]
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

    def _settle_upload(self, trial_key: str, name: str, upload: _Upload, listed: Files) -> None:
        """Commit or abandon a save, now that its files have been listed."""
        state = self[trial_key]
        if not upload.finished and not _looks_complete(listed, state.latest_undoubted):
            self.record(trial_key, Abandoned(name, "its attempt ended first", cut_short=True))
            return
        if not listed:
            self.save_failed(trial_key, name, "it has no files")
            return

        began = state.saving[name]
        commit = Committed(
            name, began.metrics, began.time, listed, scored_later=began.scored_later, arrived=upload.arrived
        )
        if upload.manifest is None:
            commit = state.with_doubts(commit, self._contending_checkpoints())
        else:
            problem = manifests.damage(upload.manifest, listed)
            if problem:
                # Its writer saw it whole, so this listing may be stale. After move=True there is no other copy.
                commit = replace(commit, resumable=False, doubt=problem)
        if commit.doubt:
            _warn_of_doubt(state, commit, upload)

        self.record(trial_key, commit)
        self.commits.append((trial_key, state.checkpoints[name]))
        trial = self._trials[trial_key]
        if trial.retention.limit:
            trial.unsynced.add(name)
            trial.to_sync.add(name)

    def _contending_checkpoints(self) -> Iterator[Checkpoint]:
        for trial_key in self._contenders:
            yield from self[trial_key].checkpoints.values()

    def _survey(self, trial_key: str, present: Collection[str]) -> None:
        """Abandon what an attempt left: the folders at the next indices, or under an abandoned name.

        Other folders are not ours.
        """
        state = self[trial_key]
        self.forget_missing(trial_key, present)
        for name in sorted(state.abandoned.intersection(present) - state.discarded.keys()):
            self.record(trial_key, Abandoned(name, "it was written again after its attempt"))
        while state.next_name in present:
            self.record(trial_key, Abandoned(state.next_name, "its attempt ended first"))

    def _is_ready_to_compact(self, trial: _Trial) -> bool:
        if trial.state.state not in ENDED or trial.compacted:
            return False
        if trial.unstored or trial.unsynced:
            return False
        return not self._awaits_scores(trial.state)

    def _awaits_scores(self, state: TrialState) -> bool:
        if not self.pins.evaluators:
            return False
        return any(self.pins.awaited(checkpoint) for checkpoint in state.checkpoints.values())

    def _review(self, trial_key: str) -> list[Checkpoint]:
        """Evict what has neither a place nor a pin, and return it."""
        trial = self._trials[trial_key]
        retention = trial.retention
        if not self._evicting:
            return []
        if retention.limit and retention.objective.metric in self._unreported:
            return []
        trial.needs_review = False
        if not retention.limit:
            return []

        self._evict_diverged(trial_key)
        if retention.overall:
            self._contenders[trial_key] = None
        by_trial = self._candidates_against(trial_key)
        everything = list(chain.from_iterable(by_trial.values()))
        kept = retention.keep(everything)
        # What a crash could still lose pushes out only its own trial's checkpoints, in the same record.
        if trial.rank_unstored:
            return self._evict_unkept(trial_key, by_trial[trial_key], kept)

        placed = retention.placed(everything)
        evicted = []
        for other, candidates in by_trial.items():
            evicted += self._evict_unkept(other, candidates, kept)
            # It holds only a resume point or pins, and a ranking without those can never delete more.
            if placed.keys().isdisjoint(candidates):
                self._contenders.pop(other, None)
        return evicted

    def _evict_diverged(self, trial_key: str) -> None:
        """Keep only the newest of the checkpoints that a trial made as it diverged, once it has ended for that."""
        state = self[trial_key]
        if state.state != "finished" or state.stop is None or state.stop.cause != DIVERGED:
            return
        diverged = [checkpoint for checkpoint in state.checkpoints.values() if checkpoint.diverged]
        for checkpoint in diverged[:-1]:
            if not checkpoint.protected:
                self.record(trial_key, Evicted(checkpoint.name))

    def _candidates_against(self, trial_key: str) -> dict[str, list[Candidate]]:
        """Gather, by trial, the checkpoints that are ranked with this trial's. Another's count only once stored."""
        retention = self._trials[trial_key].retention
        trial_keys = [trial_key]
        if retention.overall:
            trial_keys = [
                other for other in self._contenders if other == trial_key or not self._trials[other].rank_unstored
            ]
        return {
            other: self[other].candidates(other, retention.objective, without=self._trials[other].unsynced)
            for other in trial_keys
        }

    def _evict_unkept(
        self, trial_key: str, candidates: list[Candidate], kept: Container[Candidate]
    ) -> list[Checkpoint]:
        evicted = []
        for candidate in candidates:
            if candidate in kept:
                continue
            checkpoint = self[trial_key].checkpoints[candidate.name]
            if self.pins.reason(trial_key, checkpoint) is None:
                self.record(trial_key, Evicted(checkpoint.name))
                evicted.append(checkpoint)
            elif (trial_key, checkpoint.name) in self.pins.in_use():  # No event will say when this pin ends.
                self._trials[trial_key].needs_review = True
                self._busy[trial_key] = None
        return evicted


def _looks_complete(listed: Files, before: Checkpoint | None) -> bool:
    """Tell whether a folder whose writer was stopped holds about as much as the checkpoint ``before`` it."""
    if not listed:
        return False
    if before is None or not before.files:
        return True
    return manifests.about_as_large(listed, before.files)


def _warn_of_doubt(state: TrialState, commit: Committed, upload: _Upload) -> None:
    if commit.resumable:
        if state.latest and state.latest.doubt:  # The warning for that one stands for this one too.
            return
        use = "it displaces none that is whole"
    else:
        use = "it is neither ranked nor resumed from"
    message = (
        f"{commit.name} (step {state.saving[commit.name].step}) of trial {state.trial_id} may be incomplete: "
        f"{commit.doubt}. It is kept, but {use}."
    )
    if upload.manifest is None:
        message += " raytrack.session.report checks its uploads."
    logger.warning(message)
