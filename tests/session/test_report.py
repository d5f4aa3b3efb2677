"""One process and no Ray. The GPU is the stand-in."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from raytrack import Timer, reduce, score_rollouts, session
from raytrack.metrics import later
from raytrack.session import base_loop, loop


def test_no_tensor_makes_it_wait_and_each_keeps_the_value_it_had(gpu, rows):
    gpu.launch(1)
    loss, rewards, ids = gpu.tensor(0.5), gpu.tensor([[1, 0], [0, 0]]), [7, 8]
    image, on_cpu = np.ones((1, 1, 1)), torch.ones(())
    metrics = {
        "nested": {"loss": [loss]},
        "mean": reduce.mean(loss, weight=on_cpu),
        "others": [reduce.sum(loss), reduce.min(loss), reduce.max(loss)],
        "val": reduce.rollouts(rewards, prompt_ids=ids),
        "by_row": reduce.rollouts([gpu.tensor([1, 0]), gpu.tensor([0, 0])], prompt_ids=gpu.tensor(ids)),
        "image": image,
    }
    assert session.report(metrics, wait=False) is None
    for changed in (loss.values, rewards.values, image, on_cpu):
        changed *= 0
    ids[1] = 7
    assert rows == []
    gpu.clock.now = 1
    session.report({}, wait=False)
    scores = score_rollouts([[1, 0], [0, 0]])
    expected = {"nested": {"loss": [0.5]}, "mean": 0.5, "others": [0.5] * 3, "val": scores, "by_row": scores}
    assert rows == [expected | {"image": 1}, {}]
    assert gpu.waits == 0


def test_a_ready_report_does_not_overtake_one_that_is_held_back(gpu, rows):
    gpu.launch(1)
    session.report({"n": gpu.tensor(1)}, wait=False)
    session.report({"n": 2}, wait=False)
    assert rows == []
    assert session.report({"n": gpu.tensor(3)}) == {"n": 3}
    assert rows == [{"n": 1}, {"n": 2}, {"n": 3}]


@pytest.mark.parametrize("option", [{"checkpoint": "."}, {"final": True}])
def test_a_checkpoint_or_a_final_report_goes_at_once_after_the_others(gpu, rows, option):
    gpu.launch(1)
    session.report({"n": gpu.tensor(1)}, wait=False)
    assert session.report({"n": gpu.tensor(2)}, wait=False, **option) is None
    assert rows == [{"n": 1}, {"n": 2}]


def test_without_a_gpu_nothing_is_held_back(rows):
    session.report({"loss": torch.tensor(0.5)}, timer=Timer(), wait=False)
    assert rows[0]["loss"] == 0.5


def test_a_wrong_shape_is_refused_at_once(gpu):
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        reduce.mean(gpu.tensor([1, 2]))
    with pytest.raises(ValueError, match=r"'tokens'.*shape \(2,\)"):
        Timer().count("tokens", gpu.tensor([1, 2]))


def test_a_wrong_value_that_arrives_later_names_its_report_and_key(gpu, rows):
    gpu.launch(1)
    session.report({"loss": reduce.mean(1, weight=gpu.tensor(-1))}, wait=False)
    with pytest.raises(ValueError, match=r"held back.*'loss'.*weight must not be negative"):
        loop.current().backlog.flush()
    assert session.report({"n": 1}) == {"n": 1}


def test_a_marked_gpu_value_can_be_sent_to_another_process(gpu, rows):
    gpu.launch(1)
    assert session.report({"n": pickle.loads(pickle.dumps(reduce.sum(gpu.tensor(3))))}) == {"n": 3}


def test_where_the_loops_end_is_unknown_it_waits_and_says_so(gpu, rows, monkeypatch, said):
    loop.current().in_ray = True
    gpu.launch(1)
    session.report({"n": gpu.tensor(1)}, wait=False)
    assert rows == [{"n": 1}] and said("in spite of wait=False")


def test_a_device_that_has_to_be_waited_for_is_named(gpu, rows, monkeypatch, said):
    monkeypatch.setattr(later, "waited_for", set())
    monkeypatch.setattr(base_loop, "waited_for", later.waited_for)
    tensor = gpu.tensor(1)
    tensor.is_cuda, tensor.device = False, SimpleNamespace(type="mps")
    session.report({"n": tensor}, wait=False)
    assert rows == [{"n": 1}] and said("mps")


def test_masked_values_are_missing(rows):
    row = np.ma.array([1.0, 2.0], mask=[0, 1])
    sent = session.report({"row": row, "one": row[1], "mean": reduce.mean(row[1]), "image": row.reshape(1, 1, 2)})
    np.testing.assert_equal(sent, {"row": [1.0, None], "one": None, "mean": None, "image": [[[1.0, np.nan]]]})


@pytest.mark.parametrize("mark", [reduce.mean, reduce.sum, reduce.min, reduce.max])
def test_a_rank_whose_value_is_masked_is_left_out(mark):
    assert reduce.combine([mark(np.ma.array(9, mask=True)), mark(2)]) == 2


@pytest.mark.parametrize("form", [lambda rewards: rewards, list])
def test_masked_rollouts_are_not_scored(rows, form):
    rewards = form(np.ma.array([[0, 0, 1]], mask=[[0, 0, 1]]))
    scores = session.report({"val": reduce.rollouts(rewards, prompt_ids=[0], k=2)})["val"]
    assert (scores["pass_k"], scores["rollouts"]) == (0, 2)
