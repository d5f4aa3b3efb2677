"""A pause that waits for a save in flight."""

import time
from dataclasses import dataclass, field

import pytest

from raytrack.engine.attempt import Input, Order
from raytrack.engine.driver import Driver
from raytrack.engine.mailbox import Note


@dataclass
class Trial:
    saved: bool
    orders: list = field(default_factory=list)
    id = "trial"
    state = "running"
    saving = False
    is_class = False

    def has_workers(self):
        return True

    def carry_out(self, order):
        self.orders.append(order)


@pytest.mark.parametrize(("stored", "order"), [(True, Order.PAUSE), (False, Order.CONTINUE)])
def test_a_trial_pauses_once_its_save_is_stored_and_trains_on_if_that_fails(stored, order):
    trial = Trial(saved=stored)
    driver = Driver(None, time)
    driver.trials[trial.id] = trial
    driver.heard(trial, Note("checkpoint_000000"), pausable=False)
    assert driver.answer(trial, Input.PAUSE, {}) is Order.HOLD
    driver.step()
    assert trial.orders == []

    driver.attempts[trial.id].saves.clear()  # As the save's receipt does, whatever it says.
    driver.step()
    assert trial.orders == [order]
