"""Checkpoints that stay although their rank would not keep them."""

import pytest

from raytrack.engine.bookkeeping import Engine
from raytrack.engine.events import Committed, Named, Started, StateChanged
from raytrack.engine.pins import Pins, clone_sources, protect_if_damaged
from raytrack.engine.rows import checkpoint_name
from raytrack.engine.trial import TrialState
from raytrack.policy.objective import Objective
from raytrack.policy.retention import Retention

WORSE = checkpoint_name(0)
BETTER = checkpoint_name(1)


def trial_with_two_checkpoints():
    return TrialState([Committed(WORSE, {"score": 0.1}, 1), Committed(BETTER, {"score": 0.9}, 2)])


def evicted_from(state, pins=None):
    engine = Engine(pins)
    engine.add("trial", state, Retention(Objective("score"), per_trial=1), Named("id", "name"))
    return [checkpoint.name for checkpoint in engine.begin_evicting()]


@pytest.mark.parametrize(("damage", "evicted"), [([], [WORSE]), (["a record is lost"], [])])
def test_a_trial_whose_journal_is_damaged_loses_no_checkpoint(damage, evicted):
    state = trial_with_two_checkpoints()
    state.damage = damage
    protect_if_damaged(state)
    assert evicted_from(state) == evicted


@pytest.mark.parametrize(("clone_state", "evicted"), [("paused", []), ("failed", []), ("finished", [WORSE])])
def test_a_checkpoint_stays_while_a_clone_could_resume_from_it(clone_state, evicted):
    source = {"trial": "trial", "name": WORSE, "metrics": {}}
    clone = TrialState([Started(1, {}, 3, source), StateChanged(clone_state, 4)])
    pins = Pins(in_use=lambda: clone_sources([clone]))
    assert evicted_from(trial_with_two_checkpoints(), pins) == evicted
