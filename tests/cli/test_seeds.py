"""Configs over their seeds, and the values to try next."""

import numpy as np
import pytest

import raytrack
from raytrack.results.advice import try_next
from tests.cli.test_commands import run
from tests.store.sweeps import Loop, by, describe, local

SCORES = {0.1: [0.70, 0.72, 0.74], 0.2: [0.9, 0.4, 0.5], 0.3: [0.1], 0.4: [None]}


def seeded(root, config, scores=SCORES):
    for rate, own in scores.items():
        for seed, score in enumerate(own):
            loop = Loop(local(root / f"t{rate}_{seed}"), config={"lr": rate, **config(seed)}).start()
            loop.scores(*([] if score is None else [score, 0.0])).finish()
    describe(root, by("score"))
    return raytrack.load(root)


def test_a_lucky_seed_wins_the_checkpoint_and_not_the_configs(tmp_path):
    table = seeded(tmp_path, lambda seed: {"seed": seed}).configs("score")
    assert table.column_names == ["config/lr", "seeds", "mean", "low", "high"]
    assert table["config/lr"].to_pylist() == list(SCORES) and table["seeds"].to_pylist() == [3, 3, 1, 0]
    first, _, single, unscored = table.to_pylist()
    assert [first[name] for name in ("mean", "low", "high")] == pytest.approx([0.72, 0.67032, 0.76968], abs=1e-5)
    assert (single["mean"], single["low"], unscored["mean"]) == (0.1, None, None)
    run("report", tmp_path, "-o", tmp_path / "page.html")
    for text in (run("status", tmp_path), (tmp_path / "page.html").read_text()):
        assert "not of the best config. Its trial, t0.2_0" in text and "0.67 to 0.77" in text
    assert run("status", tmp_path, "--json")["lucky_trial"] == "t0.2_0"


def test_nothing_is_said_of_luck_when_the_best_config_has_the_best_checkpoint(tmp_path):
    seeded(tmp_path, lambda seed: {"loop": {"trainer.seed": seed}}, {0.1: [0.7, 0.9], 0.2: [0.8, 0.1]})
    text = run("status", tmp_path)
    assert "over loop/trainer.seed" in text and "best checkpoint" not in text


def test_the_user_can_name_the_key_and_a_wrong_name_is_an_error(tmp_path):
    experiment = seeded(tmp_path, lambda seed: {"data_seed": seed})
    assert len(experiment.configs("score")) == 8 and len(experiment.configs("score", seed="data_seed")) == 4
    assert "Configs" not in run("status", tmp_path) and "Configs" in run("status", tmp_path, "--seed", "data_seed")
    assert "'data_seed'" in run("status", tmp_path, "--seed", "dataseed", code=1)


def test_two_runs_of_one_seed_count_once(tmp_path):
    table = seeded(tmp_path, lambda seed: {"seed": seed // 2}, {0.1: [0.1, 0.3, 0.8]}).configs("score")
    assert (table["seeds"][0].as_py(), table["mean"][0].as_py()) == (2, 0.5)


@pytest.mark.parametrize(
    ("values", "standing", "expected"),
    [
        (range(8), [0, 1, 2, 7, 6, 3, 2, 1], "3 to 4"),
        (range(8), range(8), "6 or more, and above 7, the most that was tried"),
        (range(8), range(8, 0, -1), "1 or less, and below 0, the least that was tried"),
        ([1, 2, 4] * 3, [0, 9, 1] * 3, "around 2, between 1 and 4"),
        (["sgd", "adam"] * 4, [0, 1] * 4, "adam"),
    ],
)
def test_the_values_to_try_next_are_those_of_the_best_trials(values, standing, expected):
    assert try_next(list(values), np.array(standing)) == expected
