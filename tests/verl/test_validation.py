"""Scoring what verl's validation gives. This needs no verl."""

import numpy as np
import pytest

from raytrack.integrations.verl.validation import NoPassRule, Prompt, Prompts, score

PROMPTS = {"u1": Prompt("sums", "one", 2), "u2": Prompt("code", "two", 2)}
UIDS = ["u2", "u1", "u1", "u2"]


def scored(values, uids=UIDS, **options):
    return score(PROMPTS, uids, values, ["text"] * len(uids), 1, **options)


def by_source(scores):
    return {name: one["pass_k"] for name, one in scores["datasets"].items()}


def test_acc_decides_for_the_data_sources_that_have_it():
    values = {"reward": [1.0, 0.1, 0.9, 1.0], "acc": [None, False, True, None]}
    assert by_source(scored(values)) == {"sums": 0.5, "code": 1.0}


def test_a_rollout_that_verl_lost_fails():
    scores = scored({"reward": [1.0]}, ["u1"])
    assert by_source(scores) == {"sums": 0.5, "code": 0.0} and scores["rollouts"] == 4


def test_partial_rewards_need_a_threshold_or_another_result():
    values = {"reward": [float(np.float32(0.7)), 0.1, 0.1, 0.1], "solved": [0, 1, 1, 0]}
    assert by_source(scored(values, threshold=0.7)) == {"sums": 0.0, "code": 0.5}
    assert by_source(scored(values, reward="solved")) == {"sums": 1.0, "code": 0.0}
    with pytest.raises(NoPassRule, match=r"\[0.1, 0.7\] are not all-or-nothing"):
        scored(values)
    with pytest.raises(NoPassRule, match="results: reward, solved"):
        scored(values, reward="solve")


def test_a_prompt_keeps_its_id_whatever_its_uid_and_a_repeat_is_another_prompt():
    def seen(texts, rollouts):
        prompts = Prompts([{"raw_prompt": [[{"role": "user", "content": text}]]} for text in texts], rollouts)
        for at, batch in enumerate(prompts):
            assert list(batch["__rollout_n__"]) == [rollouts]
            batch["uid"] = [f"{texts}{at}"]
        return sorted(one.label for one in prompts.by_uid.values())

    assert seen("aba", 2) == seen("baa", 8) and len(set(seen("aba", 2))) == 3
