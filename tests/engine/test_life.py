"""When a checkpoint may be listed, resumed from or deleted."""

import pytest

from raytrack.engine.bookkeeping import Engine
from raytrack.engine.commands import Delete, ListCheckpoints, ListFiles, Store, Sync
from raytrack.engine.events import (
    Abandoned,
    Committed,
    Decided,
    Deleted,
    Evicted,
    FoundDamaged,
    Named,
    Reported,
    SaveBegan,
    Started,
)
from raytrack.engine.life import IllegalMove
from raytrack.engine.trial import TrialState
from raytrack.policy.objective import Objective
from raytrack.policy.retention import Retention

FIRST = "checkpoint_000000"
SECOND = "checkpoint_000001"
FILES = {"weights": 8}


class Trial:
    """A running trial that keeps its best checkpoint. The test plays storage, and says how far that gets."""

    def __init__(self):
        self.state = TrialState()
        self.engine = Engine()
        self.engine.add("trial", self.state, Retention(Objective("score"), per_trial=1), Named("id", "name"))
        self.engine.begin_evicting()
        self.engine.record("trial", Started(0, {}, 0))
        self.folders = {}
        self.journal = []
        self.deleted = []
        self.step = 0

    @property
    def listed(self):
        return [checkpoint.name for checkpoint in self.state.usable]

    def begin_save(self, score):
        self.step += 1
        name = self.state.next_name
        self.engine.record("trial", Reported({"training_iteration": self.step, "score": score}))
        self.engine.save_began("trial", name, time=self.step)
        self.folders[name] = dict(FILES)
        return name

    def upload(self, score):
        self.engine.save_uploaded("trial", self.begin_save(score), FILES)

    def save(self, score):
        self.upload(score)
        self.run_storage()

    def run_storage(self, until=(), syncs_end=True):
        """Carry out commands, up to the first of the kind ``until``."""
        while True:
            command = self.engine.next_command("trial")
            if command is None or isinstance(command, until):
                return
            self.engine.done(command, self._carry_out(command))
            if isinstance(command, Sync) and syncs_end:
                self.engine.synced("trial", command.names)

    def _carry_out(self, command):
        match command:
            case ListFiles():
                return dict(self.folders.get(command.name, {}))
            case ListCheckpoints():
                return list(self.folders)
            case Store():
                self.journal += command.events
            case Delete():
                self.deleted.append(command.name)
                del self.folders[command.name]
        return None


@pytest.fixture
def trial():
    """It has one checkpoint, whose score is 0.5."""
    trial = Trial()
    trial.save(0.5)
    return trial


def test_a_save_in_flight_is_neither_listed_nor_resumed_from_and_displaces_nothing(trial):
    trial.begin_save(0.9)
    trial.run_storage()
    assert trial.listed == [FIRST]
    assert trial.state.latest.name == FIRST
    assert trial.deleted == []


def test_a_save_counts_only_once_its_files_have_been_seen(trial):
    trial.upload(0.1)
    trial.run_storage(until=ListFiles)
    assert trial.listed == [FIRST]

    trial.run_storage()
    assert trial.listed == [FIRST, SECOND]
    assert trial.state.latest.name == SECOND


def test_a_displaced_checkpoint_is_unlisted_at_once_and_deleted_only_after_its_eviction_is_stored(trial):
    trial.upload(0.9)
    trial.run_storage(until=Store)
    assert trial.listed == [SECOND]
    assert trial.deleted == []

    trial.run_storage(until=Delete)
    assert Evicted(FIRST) in trial.journal
    trial.run_storage()
    assert trial.deleted == [FIRST]


def test_a_checkpoint_that_a_power_cut_could_lose_displaces_nothing(trial):
    trial.upload(0.9)
    trial.run_storage(syncs_end=False)
    assert trial.deleted == []

    trial.engine.synced("trial", [SECOND])
    trial.run_storage()
    assert trial.deleted == [FIRST]


def test_a_save_that_its_attempt_left_unfinished_is_deleted_only_after_that_is_stored(trial):
    trial.begin_save(0.9)
    trial.engine.attempt_ended("trial")
    trial.run_storage(until=Store)
    assert trial.deleted == []

    trial.run_storage()
    assert trial.deleted == [SECOND]
    assert trial.listed == [FIRST]


def test_an_abandoned_folder_is_deleted_again_if_its_writer_makes_it_again(trial):
    trial.begin_save(0.9)
    trial.engine.attempt_ended("trial")
    trial.run_storage()

    trial.folders[SECOND] = dict(FILES)
    trial.engine.attempt_ended("trial")
    trial.run_storage()
    assert list(trial.folders) == [FIRST]


def test_a_folder_that_no_attempt_can_have_made_is_left_alone(trial):
    trial.folders["checkpoint_000007"] = dict(FILES)
    trial.engine.attempt_ended("trial")
    trial.run_storage()
    assert trial.deleted == []


def test_an_upload_that_differs_from_its_manifest_is_kept_but_neither_listed_nor_resumed_from(trial):
    trial.upload(0.9)
    trial.folders[SECOND]["weights"] = 3
    trial.run_storage()
    assert trial.listed == [FIRST]
    assert trial.state.latest.name == FIRST
    assert trial.deleted == []


def test_a_damaged_resume_point_gives_way_to_the_one_before_and_is_never_deleted(trial):
    trial.save(0.1)
    trial.folders[SECOND]["weights"] = 3
    trial.engine.check_resume_point("trial")
    trial.run_storage()
    assert trial.listed == [FIRST]
    assert trial.state.latest.name == FIRST

    trial.save(0.9)
    assert trial.deleted == [FIRST]


def test_a_checkpoint_that_something_else_removed_is_no_longer_resumed_from(trial):
    del trial.folders[FIRST]
    trial.engine.attempt_ended("trial")
    trial.run_storage()
    assert trial.listed == []
    assert trial.state.latest is None


def test_a_resume_finishes_a_deletion_that_a_crash_interrupted(trial):
    trial.upload(0.9)
    trial.run_storage(until=Delete)

    resumed = Engine()
    resumed.add("trial", TrialState(trial.journal), Retention(), Named("id", "name"))
    assert list(resumed["trial"].checkpoints) == [SECOND]
    assert resumed.next_command("trial") == Delete("trial", FIRST)


def test_a_summary_that_has_an_eviction_without_its_commit_still_gets_the_folder_deleted():
    state = TrialState([Evicted(FIRST)])
    assert list(state.discarded) == [FIRST]
    assert state.damage == []


@pytest.mark.parametrize("discard", [Evicted(FIRST), Abandoned(FIRST, "why")])
def test_a_folder_that_is_adopted_under_a_discarded_name_is_no_longer_to_be_deleted(discard):
    state = TrialState([discard, Committed(FIRST, {}, 1)])
    assert state.latest.name == FIRST
    assert not state.discarded


@pytest.mark.parametrize("event", [Abandoned(FIRST, "why"), SaveBegan(FIRST, 2)])
def test_a_committed_checkpoint_cannot_be_abandoned_or_saved_over(trial, event):
    with pytest.raises(IllegalMove, match="committed"):
        trial.engine.record("trial", event)
    assert trial.listed == [FIRST]


@pytest.mark.parametrize("event", [Evicted(SECOND), Deleted(SECOND), FoundDamaged(SECOND, "how")])
def test_a_save_in_flight_cannot_be_taken_from_its_writer(trial, event):
    trial.begin_save(0.1)
    with pytest.raises(IllegalMove, match="saving"):
        trial.engine.record("trial", event)
    assert list(trial.state.saving) == [SECOND]


def test_a_stored_event_that_is_out_of_place_marks_the_journal_as_damaged_and_discards_nothing():
    state = TrialState([Committed(FIRST, {}, 1), Abandoned(FIRST, "why")])
    assert state.damage
    assert state.latest.name == FIRST
    assert not state.discarded


STOPPING = [Started(0, {}, 0), Decided("stop", "target", "won"), Reported({"done": True}), SaveBegan(FIRST, 1)]


def test_a_stop_is_void_if_its_save_is_cut_short():
    state = TrialState([*STOPPING, Abandoned(FIRST, "why", cut_short=True)])
    assert state.stop is None
    assert state.decisions == []
    assert not state.done


def test_a_stop_stands_if_its_save_only_failed():
    state = TrialState([*STOPPING, Abandoned(FIRST, "why")])
    assert state.stop.cause == "target"
    assert state.done


def test_a_save_that_arrives_after_the_trial_went_back_is_no_resume_point():
    metrics = {"training_iteration": 1}
    saving = [Started(0, {}, 0), Reported(metrics), SaveBegan(FIRST, 1)]
    state = TrialState([*saving, Started(0, {}, 2), Committed(FIRST, metrics, 1)])
    assert state.checkpoints[FIRST].usable
    assert state.latest is None
