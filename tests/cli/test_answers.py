"""``compare``, paired ties, ``why`` and what the report says."""

import re
import time

import numpy as np
import pytest

from raytrack import score_rollouts
from raytrack.engine.events import Decided, Revalidated
from raytrack.policy import importance
from raytrack.policy.objective import Objectives
from raytrack.results import overview
from raytrack.scheduling.ladder import Ladder
from raytrack.store.journal import Journal
from tests.cli.test_commands import NASTY, run
from tests.store.sweeps import Loop, by, describe, local, write_overview

KEEP = by("val/pass_k", per_trial=2)
IDS = [f"{NASTY}{at}" for at in range(200)]


def solving(prompts):
    rewards = np.repeat(np.isin(range(200), prompts)[:, None], 8, 1)
    return {"val": score_rollouts(rewards, prompt_ids=IDS, k=4, keep_outcomes=True), "train": {"reward": 0.5}}


@pytest.fixture
def root(tmp_path):
    """The second is inside the leader's interval, but worse on every prompt on which they differ."""
    for name, lr, solved in (("a", 0.1, range(110)), ("b", 0.2, range(100)), ("c", 0.3, range(110, 200))):
        loop = Loop(local(tmp_path / name), KEEP, config={"lr": lr, "size": 7}).start()
        loop.report(solving(range(150, 160))).report(solving(solved)).finish()
    describe(tmp_path, KEEP)
    return tmp_path


def test_ties_go_by_the_paired_test(root):
    trials = run("status", root, "--json")["trials"]
    assert [(one["tied"], one["paired"]) for one in trials[1:]] == [(False, True), (True, True)]
    assert "a paired test" in run("status", root)


def test_the_overview_has_the_outcomes_that_ties_need(root):
    write_overview(root, Objectives(("val/pass_k", "max")))
    trials = overview.read(local(root), local(root).folders(), None).trials
    assert [sum(one.outcomes_at["val", 2]["passes"].to_pylist()) for one in trials.values()] == [880, 800, 720]


def test_compare_takes_an_experiment_two_paths_or_two_trials(root):
    found = run("compare", root, "--json")
    assert (found["difference"], found["gained"], found["tied"]) == (pytest.approx(0.05), IDS[100:110], False)
    assert run("compare", root, root / "b", "--json") == found == run("compare", root, "a", "b", "--json")
    text = run("compare", root / "a/checkpoint_000000", root / "a/checkpoint_000001", "-k", 8)
    assert "pass@8 differs by -0.500" in text and "10 gained, 110 lost" in text
    assert run("compare", root, "--metric", "val/pass@1", "--json")["k"] == 1
    assert "disagree" in run("compare", root, "--metric", "val/pass@1", "-k", 2, code=1)
    assert "There are outcomes of 'val'" in run(
        "compare", root / "a/checkpoint_000000", root / "a/checkpoint_000001", "--metric", "test", code=1
    )


def test_the_report_opens_with_the_answer(root):
    run("report", root, "-o", root / "page.html", "--price", 2)
    page = (root / "page.html").read_text()
    opening = re.sub(r"<.*?>|\n", "", page[page.index("<section") : page.index("</section>")])
    for part in ("Winner: lr=0.1", "0.55", "95% interval", f"{root}/a/checkpoint_000001", "size=7", "winner is better"):
        assert part in opening
    for part in (
        "110 prompts gained",
        "10 prompts lost",
        "80 prompts never solved",
        "widened",
        "too few",
        "train/reward",
    ):
        assert part in page
    assert page.count("<script") == 1 and "\x1b" not in page


def test_a_winner_with_no_rival_among_the_finalists_is_compared_on_the_sweeps_own_validations(root):
    won = Revalidated(1, "val/pass_k", "a", 2, time.time(), 1, 0.38, 0.34, 0.42, 64, False)
    Journal(local(root / "raytrack/finalists")).append([won])
    run("report", root, "-o", root / "page.html")
    page = (root / "page.html").read_text()
    assert "<b>0.38</b>" in page and "where the winner had 0.55" in page and "The winner is better" in page


def test_a_pooled_score_has_the_outcomes_of_its_group(tmp_path):
    for name, solved in (("a", 110), ("b", 100)):
        scores = score_rollouts(
            np.arange(200) < solved, rollouts_per_prompt=1, datasets=["x", "y"] * 100, keep_outcomes=True
        )
        Loop(local(tmp_path / name), KEEP).start().report({"val": scores}).finish()
    assert run("status", tmp_path, "--metric", "val/pooled/pass_k", "--json")["trials"][1]["paired"]
    assert not run("status", tmp_path, "--metric", "val/macro/pass_k", "--json")["trials"][1]["paired"]


def test_every_trial_of_a_rung_is_ranked_among_the_same_and_a_tie_break_is_named(tmp_path):
    scores = dict(zip("abcdefghi", [0.1, 0.2, 0.3, 0.4, 0.7, 0.8, 0.9, 0.5, 0.7], strict=True))
    ladder, loops = Ladder([1], 3), {name: Loop(local(tmp_path / name)).start() for name in scores}
    for name, score in scores.items():
        ladder.record(name, 1, score)
        for key, (decision,) in ladder.decide(scores).items():
            loops[key].record(Decided(**vars(decision)))
            loops[key].finish()
    texts = {name: run("why", tmp_path, name) for name in scores}
    ranks = [re.search(r"ranks (\d) of 9 at rung 1, where 3 went on", text)[1] for text in texts.values()]
    assert "".join(ranks) == "987632154"
    assert {re.search(r"Cutoff: (\S+)\.", text)[1] for text in texts.values()} == {"0.7"}
    assert [name for name, text in texts.items() if "tie-break" in text] == ["e", "i"]


def test_a_rank_at_a_rung_counts_the_allowances(tmp_path):
    scores, ladder = {"a": 0.5, "b": 0.52, "c": 0.6}, Ladder([1], 3)
    ladder.allow({"a": 0.03, "b": -0.01, "c": 0.0})
    for name, score in scores.items():
        ladder.record(name, 1, score)
    for name, (decision,) in ladder.decide(scores).items():
        loop = Loop(local(tmp_path / name)).start()
        loop.record(Decided(**vars(decision)))
        loop.finish()
    assert "Promote: 0.5, with an allowance of +0.03, ranks 2 of 3" in run("why", tmp_path, "a")
    assert "Stop: 0.52, with an allowance of -0.01, ranks 3 of 3 at rung 1, where 2 went on.\n" in run(
        "why", tmp_path, "b"
    )


def test_why_explains_a_promotion_from_below_a_stopped_trial(tmp_path):
    for name, action, score in (("a", "stop", 0.6), ("b", "promote", 0.5)):
        loop = Loop(local(tmp_path / name)).start()
        loop.record(Decided(action, "rung", "", score=score, rung=1))
        loop.finish()
    assert "ranks 2 of 2 at rung 1, where 1 went on. Higher ones had been stopped" in run("why", tmp_path, "b")


def test_an_early_stop_is_no_mark_against_a_trial():
    slow, stopped = [(1, 0.1), (2, 0.9)], [(1, 0.2)]
    assert importance.standings([slow, stopped]).tolist() == [0, 1]


def test_what_mattered_is_told_from_what_did_not():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(20):
        values = {"lr": rng.random(30), "kl": rng.random(30), "kind": rng.choice(["x", "y"], 30).tolist()}
        scores = -4 * (values["lr"] - 0.5) ** 2 + 0.4 * (np.array(values["kind"]) == "x") + rng.normal(0, 0.05, 30)
        found = importance.effects(values, importance.standings([[(1, one)] for one in scores]))
        assert {one.name for one in found[:2] if one.mattered} == {"lr", "kind"}
        alarms += found[2].mattered
    assert alarms <= 3 and importance.effects({"lr": [1, 2, 3]}, np.array([0, 0.5, 1])) == []
