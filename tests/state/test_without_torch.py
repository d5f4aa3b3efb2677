"""The one pickle that a process without torch stores. ``tests/command/test_program.py`` runs such a process."""

import itertools
import random
import sys
import threading

import numpy as np
import pytest
import torch

from raytrack.state import without_torch
from raytrack.state.objects import StateMismatchError
from raytrack.store.folder import Folder
from tests.state.saving import DISK, write
from tests.state.test_in_place import LEAVES, Record, build, linear, seen

PLAIN_LEAVES = [leaf for leaf in LEAVES if leaf not in (torch.tensor, linear)]


class Position:
    """Its lock cannot be pickled."""

    def __init__(self, row):
        self.row = row
        self.lock = threading.Lock()

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


class FailsToLoad:
    def __reduce__(self):
        return int, ("no number",)


def resumed(saved, fresh, path):
    write(without_torch.Pickled(saved), path)
    without_torch.load(fresh, Folder(DISK, str(path)))
    return fresh


def test_every_mutable_part_of_a_nested_state_is_restored_in_place(tmp_path, said):
    for seed in range(100):
        theirs, ours = [], []
        saved = {"root": build(random.Random(seed), random.Random(1), theirs, leaves=PLAIN_LEAVES)}
        fresh = {"root": build(random.Random(seed), random.Random(2), ours, leaves=PLAIN_LEAVES)}
        resumed(saved, fresh, tmp_path)
        assert seen(fresh) == seen(saved) and seen(ours) == seen(theirs), seed
    assert not said()


def test_an_object_is_restored_by_its_state_dict_and_only_values_are_added(tmp_path):
    position = Position(0)
    state = resumed({"data": Position(7), "best": 0.5, "other": Position(1)}, {"data": position}, tmp_path)
    assert state == {"data": position, "best": 0.5} and position.row == 7


def test_the_loop_may_change_its_state_once_it_is_copied(tmp_path):
    state = {"weights": np.zeros(2**18)}
    copy = without_torch.Pickled(state)
    state["weights"] += 1
    write(copy, tmp_path)
    without_torch.load(state, Folder(DISK, str(tmp_path)))
    assert not state["weights"].any()


def test_one_list_under_two_names_stays_one_only_if_it_was_saved_as_one(tmp_path):
    shared, fresh = [1], []
    saved = {"a": shared, "b": Record(shared), "c": [1]}
    state = resumed(saved, {"a": fresh, "b": Record(fresh), "c": fresh}, tmp_path)
    assert state["a"] is state["b"].left is fresh is not state["c"] and fresh == state["c"] == [1]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"epoch": 0}, "lacks 'epoch'"),
        ({"best": Position(0)}, "'best' is a Position, but not in the checkpoint"),
        ({"parts": {"data": random.Random()}}, "lacks 'parts.data'"),
        ({"parts": {"weights": torch.zeros(1)}}, "lacks 'parts.weights'"),
        ({"parts": {"count": Position(0)}}, "lacks 'parts.count'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_unchanged(tmp_path, extra, message):
    fresh = {"data": Position(0), "scores": [], **extra}
    with pytest.raises(StateMismatchError, match=message):
        resumed({"data": Position(7), "scores": [1], "best": 0.5, "parts": {"count": 1}}, fresh, tmp_path)
    assert (fresh["data"].row, fresh["scores"]) == (0, [])


@pytest.mark.parametrize(
    ("value", "message"), [(lambda: None, "cannot be pickled"), (FailsToLoad(), "could not be loaded again")]
)
def test_what_a_resume_could_not_read_is_named_at_the_save(value, message):
    with pytest.raises(TypeError, match=f"'odd' in the state .* {message}"):
        without_torch.Pickled({"step": 1, "odd": value})


def test_what_needs_torch_or_a_warning_is_left_to_the_stager(monkeypatch):
    assert not without_torch.can_save({"step": 1})
    monkeypatch.delitem(sys.modules, "torch")
    assert without_torch.can_save({"step": 1, "data": Position(0), "run": Record([np.zeros(2)], random.Random())})
    assert not without_torch.can_save({"parts": {"data": Position(0)}})
    assert not without_torch.can_save({"counter": itertools.count()})
