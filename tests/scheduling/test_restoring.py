"""How a trial goes on after a resume, where Tune's snapshot and the journal disagree."""

import time
from dataclasses import dataclass
from unittest.mock import Mock

import pytest

from raytrack.engine.bookkeeping import Engine
from raytrack.engine.driver import Driver
from raytrack.engine.events import Named, Reported, Started, StateChanged
from raytrack.engine.ledger import Ledger
from raytrack.engine.mailbox import Brief
from raytrack.engine.trial import TrialState
from raytrack.policy.retention import Retention
from raytrack.scheduling.restoring import Resume, restore

RUNNING = [Started(0, {}, 1), Reported({"training_iteration": 1})]
DONE = [*RUNNING, Reported({"training_iteration": 2, "done": True})]
HALTED = [*RUNNING, StateChanged("halted", 2)]


@dataclass
class Trial:
    state: str
    id: str = "trial"
    key: str = "trial"

    def put_in(self, state):
        self.state = state

    def number_saves(self, last_index):
        pass


def restored(snapshot, events, **how):
    """Return the trial's state in Tune and in its journal."""
    engine = Engine()
    engine.add("trial", TrialState(events), Retention(), Named("trial", "trial"))
    driver = Driver(Mock(), time)
    driver.ledger = Ledger(engine, Mock(), Mock(), Mock(), Brief("stamp"), time)
    trial = Trial(snapshot)
    restore(driver, None, trial, [], Resume(**how), crashed_at=5)
    return trial.state, engine["trial"].state


def test_a_trial_that_the_snapshot_calls_finished_goes_on_if_storage_lost_its_end():
    assert restored("finished", RUNNING) == ("queued", "queued")


def test_a_trial_that_plain_ray_finished_since_stays_finished():
    assert restored("finished", RUNNING, ran_without_us=True) == ("finished", "finished")


def test_a_trial_that_made_its_last_report_does_not_run_again_for_a_stale_snapshot():
    assert restored("queued", DONE) == ("finished", "finished")


@pytest.mark.parametrize(("goes_on", "expected"), [(True, ("queued", "queued")), (False, ("finished", "halted"))])
def test_a_halted_trial_goes_on_unless_it_would_be_halted_again(goes_on, expected):
    assert restored("finished", HALTED, continues_halted=goes_on) == expected


@pytest.mark.parametrize(("reruns", "state"), [(True, "queued"), (False, "failed")])
def test_a_final_failure_outlasts_a_stale_snapshot_unless_the_resume_reruns_such_trials(reruns, state):
    assert restored("queued", [*RUNNING, StateChanged("failed", 3)], reruns_failed=reruns) == (state, state)
