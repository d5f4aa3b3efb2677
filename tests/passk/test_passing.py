import numpy as np
import pytest

from raytrack import score_rollouts
from raytrack.integrations.verl.validation import Prompt, score
from raytrack.passk.passing import PartialRewards, fill_missing, passes


def test_of_minus_one_zero_and_one_only_one_passes_for_every_scorer():
    rewards = [-1, 0, 1, 1]
    by_verl = score({"u": Prompt("sums", "one", 4)}, ["u"] * 4, {"reward": rewards}, ["text"] * 4, 1)
    assert score_rollouts(rewards, rollouts_per_prompt=4, k=1)["pass_k"] == by_verl["pass_k"] == 0.5


def test_no_reward_fails_and_is_never_better_than_a_wrong_answer():
    rewards = np.array([np.nan, -1, 1])
    assert passes(rewards).tolist() == [False, False, True]
    assert passes(rewards, threshold=-5).tolist() == [False, True, True]
    assert fill_missing(rewards).tolist() == [-1, -1, 1]


def test_partial_rewards_need_a_threshold():
    with pytest.raises(PartialRewards, match=r"\[0.5\]"):
        passes(np.array([0, 0.5, 1]))
