import random
from collections import Counter, defaultdict, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from raytrack.state import streams
from raytrack.state.objects import StateMismatchError
from tests.state.saving import assert_same, loaded, network, run_of, save, train

Pair = namedtuple("Pair", "left right")


class Replay:
    def __init__(self, rows):
        self.rows = rows

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9), torch.optim.NAdam])
@pytest.mark.parametrize(("saved_at", "loaded_at"), [(3, 0), (0, 0), (0, 2), (3, 2)])
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, optimizer, saved_at, loaded_at):
    run = train(run_of(network(0), 0, optimizer), saved_at)
    save(run, tmp_path)
    resumed = loaded(train(run_of(network(1), 1, optimizer), loaded_at), tmp_path)
    assert resumed["step"] == saved_at
    assert_same(resumed["optimizer"].state_dict()["state"], run["optimizer"].state_dict()["state"])
    assert_same(train(resumed, 4)["model"].state_dict(), train(run, 4)["model"].state_dict())


@pytest.mark.parametrize(
    ("fresh", "saved"),
    [
        ([], [1, {"a": 2}]),
        (None, {"a": {}, 3: [None]}),
        ({"old": 1}, {}),
        ([1, 2, 3], None),
        (Counter(), Counter(a=2)),
        ({1}, {2}),
        (0, "text"),
    ],
)
def test_a_plain_value_comes_back_whatever_it_was_before(tmp_path, fresh, saved):
    save({"value": saved}, tmp_path)
    assert loaded({"value": fresh}, tmp_path) == {"value": saved}


def test_containers_of_tensors_keep_their_types_and_keys(tmp_path):
    saved = defaultdict(list, {7: [torch.ones(2), Pair(torch.arange(3), 1)], "empty": {}})
    save({"value": saved}, tmp_path)
    value = loaded({"value": None}, tmp_path)["value"]
    assert_same(value, saved)
    assert value["new"] == [] and isinstance(value[7][1], Pair)


def test_tensors_of_every_kind_come_back(tmp_path):
    saved = {
        "half": torch.randn(3).bfloat16(),
        "mask": torch.tensor([True, False]),
        "scalar": torch.tensor(2),
        "empty": torch.empty(0, 3),
        "view": torch.randn(4, 4).T[1:],
        "sparse": torch.eye(3).to_sparse(),
    }
    save(saved, tmp_path)
    assert_same(loaded({}, tmp_path), saved)


def test_what_the_loop_holds_by_another_name_is_filled_in_place(tmp_path):
    critic = network(0)
    save({"losses": [1.0], "nested": {"mean": torch.ones(2), "critics": [critic]}}, tmp_path)
    losses, mean, fresh = [], torch.zeros(2, requires_grad=True), network(1)
    loaded({"losses": losses, "nested": {"mean": mean, "critics": [fresh]}}, tmp_path)
    assert losses == [1.0] and mean.tolist() == [1, 1]
    assert_same(fresh.state_dict(), critic.state_dict())


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng])
def test_a_random_generator_goes_on_where_it_was(tmp_path, make):
    saved, fresh = make(0), make(1)
    save({"rng": saved}, tmp_path)
    loaded({"rng": fresh}, tmp_path)
    assert fresh.random() == saved.random()


def test_an_objects_own_tensors_may_have_grown(tmp_path):
    save({"replay": Replay(torch.ones(5))}, tmp_path)
    assert_same(loaded({"replay": Replay(torch.ones(0))}, tmp_path)["replay"].rows, torch.ones(5))


def test_entries_that_start_as_one_tensor_get_their_own_values(tmp_path):
    save({"low": torch.tensor(1), "high": torch.tensor(2)}, tmp_path)
    assert loaded(dict.fromkeys(["low", "high"], torch.tensor(0)), tmp_path) == {"low": 1, "high": 2}


def test_keys_added_during_the_run_come_back_but_unwanted_objects_do_not(tmp_path):
    save({**run_of(network(0)), "best": 0.5}, tmp_path)
    assert set(loaded({"model": network(1)}, tmp_path)) == {"model", "step", "best"}


def test_a_compiled_models_checkpoint_fits_the_plain_model(tmp_path):
    save({"model": torch.compile(network(0), backend="eager")}, tmp_path)
    assert_same(loaded({"model": network(1)}, tmp_path)["model"].state_dict(), network(0).state_dict())


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"critic": 0}, "lacks 'critic'"),
        ({"stats": {"var": torch.ones(2)}}, "lacks 'stats.var'"),
        ({"stats": {"mean": torch.ones(3)}}, r"'stats.mean' has the shape \(3,\), but \(2,\)"),
        ({"head": torch.nn.Linear(3, 2)}, r"'head.weight' has the shape \(2, 3\), but \(2, 2\)"),
        ({"head": torch.nn.Linear(2, 2, bias=False)}, "has 'head.bias', which the module lacks"),
        ({"head": torch.nn.Linear(2, 2, device="meta")}, "'head.weight' is on the meta device"),
        ({"optimizer": torch.optim.Adam(torch.nn.Linear(3, 2).parameters())}, "parameter 0 of 'optimizer'"),
        ({"step": torch.nn.Linear(2, 2)}, "'step' is a Linear"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(tmp_path, state, words):
    head = torch.nn.Linear(2, 2)
    saved = {"head": head, "optimizer": torch.optim.Adam(head.parameters()), "stats": {"mean": torch.ones(2)}}
    save({"first": torch.ones(1), "step": 1, **saved}, tmp_path)
    first = torch.zeros(1)
    with pytest.raises(StateMismatchError, match=words):
        loaded({"first": first, **state}, tmp_path)
    assert first == 0


def test_a_folder_of_other_files_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="saved with state="):
        loaded({}, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_alone_reads_a_checkpoint(tmp_path):
    run = train(run_of(network(0)), 2)
    save({**run, "schedulers": [run["scheduler"]]}, tmp_path / "saved")

    model = network(1)
    dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path / "saved")
    assert_same(model.state_dict(), run["model"].state_dict())

    dcp_to_torch_save(tmp_path / "saved", tmp_path / "state.pt")
    # weights_only refuses any class of raytrack's.
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    assert_same(state["model"], run["model"].state_dict())
    assert state["step"] == 2


@pytest.mark.parametrize("inferring", [False, True])
def test_a_state_that_is_read_on_several_threads_comes_back_whole_or_fails(tmp_path, monkeypatch, inferring):
    monkeypatch.setattr(streams, "BATCH_BYTES", 1)
    state = {"step": 3, **{f"layer{at}": torch.full((2**10,), at) for at in range(20)}}
    save(state, tmp_path)
    with torch.inference_mode(inferring):
        assert_same(loaded({}, tmp_path), state)
    (data,) = tmp_path.glob("*.distcp")
    data.write_bytes(data.read_bytes()[: -(2**12)])
    with pytest.raises((RuntimeError, OSError)):
        loaded({}, tmp_path)
