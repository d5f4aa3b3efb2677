"""In each test the loop holds its objects under names of its own."""

import copy
import itertools
import random
from array import array
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch

from raytrack.state import layout
from raytrack.state.staging import Stager
from tests.state.saving import assert_same, loaded, network, run_of, save, train, write


@dataclass
class Record:
    left: Any
    right: Any = None


@dataclass(frozen=True, slots=True)
class Frozen:
    left: Any
    right: Any


class Slots:
    __slots__ = ("left", "right")

    def __init__(self, left, right):
        self.left, self.right = left, right


def seeded(kind):
    return lambda number: kind(int(number * 100))


def linear(number):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, number)
    return layer


LEAVES = [
    *(float, str, lambda n: None, lambda n: {n}, lambda n: bytearray(str(n).encode()), lambda n: array("d", [n])),
    *(lambda n: [n] * int(n * 4), lambda n: deque([n] * int(n * 4), 3), lambda n: Counter({n: 2})),
    *(torch.tensor, lambda n: np.full((2, 3), n).T, lambda n: np.full(40, n), linear),
    *(seeded(random.Random), seeded(np.random.RandomState), seeded(np.random.default_rng)),
]
BRANCHES = [
    *(Record, Frozen, Slots, lambda a, b: SimpleNamespace(left=a, right=b), lambda a, b: OrderedDict(a=a, b=b)),
    *(lambda a, b: [a, b], lambda a, b: (a, b), lambda a, b: deque([a, b]), lambda a, b: {"a": a, 2: b}),
]


def build(shape, values, held, depth=3, leaves=LEAVES):
    """``shape`` draws what is where, and ``values`` what it holds."""
    if depth and shape.random() < 0.7:
        made = shape.choice(BRANCHES)(*(build(shape, values, held, depth - 1, leaves) for _ in range(2)))
    else:
        made = shape.choice(leaves)(values.random())
    if not isinstance(made, float | str | tuple | Frozen | None):
        held.append(made)
    return made


def seen(value):
    """In a form that ``==`` compares."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, torch.nn.Module):
        return value.weight.tolist()
    if hasattr(value, "random"):
        return copy.deepcopy(value).random()
    if hasattr(value, "left"):
        return type(value), seen(value.left), seen(value.right)
    if isinstance(value, dict):
        return type(value), [(key, seen(item)) for key, item in value.items()]
    return (type(value), list(map(seen, value))) if isinstance(value, list | tuple | deque) else value


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 1000), marks=pytest.mark.slow)])
def test_every_mutable_part_of_a_nested_state_is_restored_in_place(tmp_path, monkeypatch, said, seeds):
    monkeypatch.setattr(layout, "LARGE", 256)
    for seed in seeds:
        theirs, ours = [], []
        saved = {"root": build(random.Random(seed), random.Random(1), theirs)}
        fresh = {"root": build(random.Random(seed), random.Random(2), ours)}
        save(saved, tmp_path / str(seed))
        loaded(fresh, tmp_path / str(seed))
        assert seen(fresh) == seen(saved) and seen(ours) == seen(theirs), seed
    assert not said()


def test_an_object_that_holds_a_model_and_refers_to_itself_trains_on(tmp_path):
    run, fresh = (Record(run_of(network(seed), seed)) for seed in range(2))
    run.right, fresh.right = run, fresh
    names = dict(fresh.left)
    train(run.left, 2)
    save({"run": run}, tmp_path)
    assert loaded({"run": fresh}, tmp_path)["run"] is fresh is fresh.right
    assert_same(train(names, 2)["model"].state_dict(), train(run.left, 2)["model"].state_dict())


def test_an_optimizer_that_was_made_later_gets_the_loops_parameters(tmp_path):
    model, fresh = network(0), Record(network(1))
    save({"run": Record(model, torch.optim.Adam(model.parameters()))}, tmp_path)
    loaded({"run": fresh}, tmp_path)
    assert fresh.right.param_groups[0]["params"][0] is fresh.left[0].weight


@pytest.mark.parametrize("hold", [dict, lambda **parts: {"all": SimpleNamespace(**parts)}])
@pytest.mark.parametrize("view", [lambda one: one, torch.flatten, torch.Tensor.numpy])
def test_the_best_weights_are_not_overwritten_by_the_model_that_they_start_as(tmp_path, hold, view):
    def weights(model):
        return {key: view(one) for key, one in model.state_dict().items()}

    save(hold(best=weights(network(0)), model=network(1)), tmp_path)
    best = weights(model := network(2))
    loaded(hold(best=best, model=model), tmp_path)
    assert_same([best, model.state_dict()], [weights(network(0)), network(1).state_dict()])


def test_one_list_under_two_names_stays_one_only_if_it_was_saved_as_one(tmp_path):
    shared, fresh = [1], []
    save({"a": shared, "b": Record(shared), "c": [1]}, tmp_path)
    state = loaded({"a": fresh, "b": Record(fresh), "c": fresh}, tmp_path)
    assert state["a"] is state["b"].left is fresh is not state["c"] and fresh == state["c"] == [1]


def test_a_tensor_that_starts_as_a_whole_number_gets_its_fraction(tmp_path):
    def state(number):
        module = torch.nn.Module()
        module.register_buffer("best", torch.tensor(number))
        return {"loose": torch.tensor(number), "module": module, "record": Record(torch.tensor(number))}

    save(state(0.73), tmp_path)
    fresh = state(0)
    held = [fresh["loose"], fresh["module"].best, fresh["record"].left]
    loaded(fresh, tmp_path)
    assert_same(held, [torch.tensor(0.73)] * 3)


def test_what_cannot_be_filled_is_named_at_the_first_save_and_replaced(tmp_path, said):
    stager = Stager()
    for _ in range(2):
        write(stager.stage({"data": {"ids": itertools.count(7)}, "fine": (1, "a")}), tmp_path)
    assert len(said()) == len(said("'data.ids'", "cannot restore in place")) == 1
    assert next(loaded({"data": {"ids": itertools.count()}}, tmp_path)["data"]["ids"]) == 7


def test_an_array_that_has_grown_is_replaced_with_a_warning(tmp_path, said):
    save({"seen": np.arange(3)}, tmp_path)
    assert loaded({"seen": np.arange(0)}, tmp_path)["seen"].tolist() == [0, 1, 2] and said("'seen' is replaced")
