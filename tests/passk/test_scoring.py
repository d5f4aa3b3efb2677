import json

import numpy as np
import pytest

from raytrack import reduce, score_rollouts
from raytrack.reduce import combine


@pytest.mark.parametrize("kind", ["list", "numpy", "torch", "rows", "signs"])
def test_contiguous_groups(kind):
    rewards = [0, 1, 0, 0, 0, 0, 0, 0]
    if kind == "torch":
        torch = pytest.importorskip("torch")
        rewards = torch.tensor(rewards, dtype=torch.bfloat16, requires_grad=True)
    elif kind != "list":
        rewards = (
            {"numpy": np.array(rewards, bool), "rows": [rewards[:4], rewards[4:]]}.get(kind)
            if kind != "signs"
            else 2 * np.array(rewards) - 1
        )
    scores = json.loads(json.dumps(score_rollouts(rewards, rollouts_per_prompt=4)))
    assert scores["accuracy"] == (-0.75 if kind == "signs" else 0.125)
    assert (scores["pass_k"], scores["k"], scores["prompts"], scores["rollouts"]) == (0.5, 4, 2, 8)
    assert scores["pass_k_low"] < 0.5 < scores["pass_k_high"]


@pytest.mark.parametrize("where", range(5))
def test_several_k_in_any_order_of_rollouts(where):
    scores = score_rollouts(np.arange(5) == where, prompt_ids=["p"] * 5, k=[5, 2])
    assert [scores[name] for name in ("pass@1", "pass@2", "pass@5", "pass_k", "k")] == [0.2, 0.4, 1.0, 1.0, 5]


def test_ragged_groups_by_id_or_by_row():
    by_id = score_rollouts([1, 0, 0, 0, 0], prompt_ids=[1, "1", 1, "1", 1])
    assert by_id == score_rollouts([[1, 0, 0], [0, 0]])
    assert (by_id["k"], by_id["pass_k"]) == (2, pytest.approx(1 / 3))


@pytest.mark.parametrize(
    ("rewards", "options", "cause"),
    [
        ([1, 1, 1], {"prompt_ids": ["a", "a", "short"], "k": 2}, "'short' has 1 rollouts"),
        ([0] * 7, {"rollouts_per_prompt": 4}, "7 rewards"),
        ([], {"rollouts_per_prompt": 4}, "no rewards"),
        ([0.9, 0.2, 0.1, 0.1], {"rollouts_per_prompt": 2}, "passed="),
        ([-1, 0.5, 1], {"rollouts_per_prompt": 3}, "passed="),
        ([1, float("nan")], {"rollouts_per_prompt": 2}, r"rewards\[1\]"),
        ([1, None], {"rollouts_per_prompt": 2}, "numbers"),
        (["1", "0"], {"rollouts_per_prompt": 2}, "numbers"),
        ([1, 0], {}, "prompt_ids or rollouts_per_prompt"),
        ([1, 0], {"prompt_ids": [1]}, "1 entries for 2"),
        ([1, 0], {"prompt_ids": [1, None]}, "None or NaN"),
        ([1, 0], {"prompt_ids": [1, 2], "rollouts_per_prompt": 2}, "but rollouts_per_prompt=2"),
        ([1, 0], {"rollouts_per_prompt": 2, "k": 0}, "k must"),
        ([1, 0], {"rollouts_per_prompt": 2, "passed": [0.5, 1]}, "passed must"),
        ([1, 0], {"rollouts_per_prompt": 2, "datasets": ["x", "y"]}, "datasets changes"),
        ([[0, 1], [0, 1]], {"rollout_ids": [0, 1]}, "rollout_ids has 2 entries for 4"),
        ([[1, 0], [0, 0]], {"prompt_ids": [[5, 6], [7, 8]]}, "changes within a row"),
        (np.ones((2, 3)), {"passed": np.ones((3, 2))}, "in their shape"),
        ([[1], []], {}, "prompt 1 has no"),
    ],
)
def test_what_cannot_be_scored_is_an_error_that_names_the_cause(rewards, options, cause):
    with pytest.raises(ValueError, match=cause):
        score_rollouts(rewards, **options)


def test_an_id_for_each_block_object_arrays_and_hashes_as_ids():
    assert score_rollouts(np.array([1, 0, 0, 0], object), prompt_ids=["a", "b"], rollouts_per_prompt=2)["pass_k"] == 0.5
    shards = [reduce.rollouts([1, 0], prompt_ids=[2**63 + 1, 2**63 + 2]), reduce.rollouts([0], prompt_ids=[5])]
    assert combine(shards)["prompts"] == 3


def test_passed_decides_what_counts():
    rewards = np.array([0.9, 0.2, 0.1, 0.1])
    assert score_rollouts(rewards, rollouts_per_prompt=2, passed=rewards >= 0.8)["pass@2"] == 0.5
    scores = score_rollouts(rewards, rollouts_per_prompt=2, passed=rewards > 0)
    assert (scores["pass@2"], scores["accuracy"]) == (1.0, pytest.approx(0.325))


def test_datasets_with_overlapping_ids_stay_apart():
    scores = score_rollouts([1] * 9 + [0], prompt_ids=[*range(9), 0], datasets=["X"] * 9 + ["Y"])
    assert [scores["datasets"][name]["pass_k"] for name in "XY"] == [1, 0]
    assert (scores["pass_k"], scores["pooled"]["pass_k"], scores["macro"]["pass_k"]) == (0.9, 0.9, 0.5)


def test_sharded_and_padded_rollouts_score_as_on_one_rank():
    rewards, ids = np.random.default_rng(0).random(70) < 0.3, np.arange(70)
    padded = np.r_[ids, 0, 1]
    shards = [padded[rank::3] for rank in range(3)] + [ids[:0]]
    marked = [{"val": reduce.rollouts(rewards[at], prompt_ids=at // 7, rollout_ids=at % 7, k=4)} for at in shards]
    assert combine(marked)["val"] == score_rollouts(rewards, rollouts_per_prompt=7, k=4)


def test_marked_metrics_are_reduced_and_the_rest_come_from_the_lowest_rank():
    first = {"t": {"loss": reduce.mean(1, weight=3), "n": reduce.sum(3)}, "lr": 1, "x": [reduce.max(1), reduce.min(1)]}
    second = {"t": {"loss": reduce.mean(5), "n": reduce.sum(1), "own": 7}, "lr": 2, "x": [reduce.max(4), reduce.min(4)]}
    assert combine([first, second]) == {"t": {"loss": 2, "n": 4, "own": 7}, "lr": 1, "x": [4, 1]}
    with pytest.raises(ValueError, match="'t/n'"):
        combine([first, {"t": {"n": 1}}])


@pytest.mark.parametrize("prompts", [30, 500])
@pytest.mark.parametrize("difficulty", [(0.3, 0.3), (0.2, 3.0), (2.0, 2.0), (3.0, 0.5)])
def test_the_interval_covers_near_95_percent(prompts, difficulty):
    rng, (a, b) = np.random.default_rng(1), difficulty
    truth = 1 - np.prod([(b + i) / (a + b + i) for i in range(4)])
    draws = [score_rollouts(rng.random((prompts, 8)) < rng.beta(a, b, (prompts, 1)), k=4) for _ in range(300)]
    covered = np.mean([scores["pass_k_low"] <= truth <= scores["pass_k_high"] for scores in draws])
    assert 0.92 <= covered <= (0.99 if 0.1 < truth < 0.9 else 1)


@pytest.mark.parametrize(("n", "most"), [(8, 1.15), (6, 1.6), (4, 2.5)])
def test_the_standard_error_is_that_of_the_rollouts_and_errs_high(n, most):
    rng = np.random.default_rng(2)
    chances = rng.beta(0.5, 1, (200, 1))
    draws = [score_rollouts(rng.random((200, n)) < chances, k=4) for _ in range(200)]
    for name in ("pass_k", "accuracy"):
        assert 0.87 < np.mean([d[f"{name}_se"] for d in draws]) / np.std([d[name] for d in draws]) < most


@pytest.mark.parametrize(
    ("rewards", "options", "message"),
    [
        ([[0, 0, 1], [0, 0, 0], [0, 0, 1], [0, 0, 1]], {"prompt_ids": list("aabb")}, r"rewards\.sum\(-1\)"),
        ([[1, 1], [0, 0]], {"prompt_ids": ["q", "q"]}, "different ids"),
        ([[1, 1], [0, 0]], {"prompt_ids": [["q", "q"], ["q", "q"]]}, "different ids"),
        ([1, 0, 0], {"prompt_ids": list("aaa"), "rollout_ids": [0, 1, 0]}, "rollout 0 of prompt 'a' comes twice"),
        ([1, 1, 0, 0], {"prompt_ids": ["q", "q"], "rollouts_per_prompt": 2, "rollout_ids": [0, 1, 0, 1]}, "twice"),
        (np.ma.masked_all(2), {"prompt_ids": [0, 0]}, "no rewards"),
    ],
)
def test_a_layout_that_could_mean_two_things_is_refused(rewards, options, message):
    with pytest.raises(ValueError, match=message):
        score_rollouts(rewards, k=2, **options)


def test_masked_rollouts_are_left_out_and_rows_of_other_datasets_may_share_an_id():
    assert score_rollouts(np.ma.array([0, 0, 1], mask=[0, 0, 1]), prompt_ids=[0, 0, 0], k=2)["pass_k"] == 0
    rewards = np.ma.array([[1, -1, 7], [1, 1, 1], [-1, -1, -1]], mask=[[0, 0, 1], [1, 1, 1], [0, 0, 0]])
    scores = score_rollouts(rewards, prompt_ids=list("qqq"), datasets=list("abc"), rollouts_per_prompt=3, k=2)
    assert (scores["pass_k"], scores["rollouts"], list(scores["datasets"])) == (0.5, 5, ["a", "c"])


def test_padding_that_another_rank_rolled_out_anew_is_dropped():
    ranks = [([[1, 0], [0, 0]], [0, 2]), ([[0, 0], [1, 1]], [1, 0])]
    scores = combine([reduce.rollouts(rewards, prompt_ids=ids, rollout_ids=[0, 1, 0, 1]) for rewards, ids in ranks])
    assert (scores["rollouts"], scores["accuracy"]) == (6, 1 / 6)
