import numpy as np
import pytest

import raytrack
from raytrack import reduce, score_rollouts
from raytrack.passk.completions import MOST_BYTES, MOST_CHARACTERS, unpack
from tests.cli.test_commands import NASTY, run
from tests.store.sweeps import Loop, by, describe, local


def kept(scores):
    outcomes = scores["outcomes"]
    return {(outcomes.prompt_ids[place], passed): text for place, passed, text in unpack(outcomes.completions)}


def test_a_passing_and_a_failing_one_are_kept_however_the_rollouts_come():
    expected = {("p", False): "a", ("p", True): "b", ("q", False): "d"}
    rows = [[0, 1, 1], [0, 0, 0]]
    assert kept(score_rollouts(rows, prompt_ids=["p", "q"], completions=[list("abc"), list("def")])) == expected
    flat = np.ma.array([1, 0, 0, 1], mask=[1, 0, 0, 0])
    assert kept(score_rollouts(flat, prompt_ids=list("xqpp"), completions=np.array(list("?dab")))) == expected
    ranks = [([0, 0], "pq", "ad"), ([], "", ""), ([1], "p", "b")]
    shares = [reduce.rollouts(own, prompt_ids=list(ids), completions=list(texts)) for own, ids, texts in ranks]
    assert kept(reduce.combine(shares)) == expected


@pytest.mark.parametrize(
    ("completions", "message"),
    [
        ("abcd", "a list of texts"),
        (list("abc"), "3 entries for 4"),
        ([[1, 2], [3, 4]], "decode"),
        ([["a"], list("bcd")], "rows"),
    ],
)
def test_texts_that_do_not_fit_the_rewards_are_refused(completions, message):
    with pytest.raises(ValueError, match=message):
        score_rollouts([[0, 1], [1, 1]], completions=completions)


def test_the_sample_is_bounded_and_is_of_the_same_prompts_in_any_order():
    rng, ids, found = np.random.default_rng(0), list(range(500)), []
    for order in (ids, ids[::-1]):
        texts = [f"start{rng.bytes(1500).hex()}end" for _ in order]
        scores = score_rollouts([[1]] * 500, prompt_ids=list(map(str, order)), completions=texts)
        assert 0.9 * MOST_BYTES < len(scores["outcomes"].completions) <= MOST_BYTES
        found.append(kept(scores))
    assert found[0].keys() <= found[1].keys() or found[1].keys() <= found[0].keys()
    assert {(one[:5], len(one), one[-3:]) for one in found[0].values()} == {("start", MOST_CHARACTERS, "end")}


def test_they_are_stored_with_the_rows_that_stand_and_compare_shows_them_as_text(tmp_path):
    def val(rewards, mark):
        return {
            "val": score_rollouts(
                [[one] for one in rewards], completions=[f"{mark}{at}{NASTY}\ud800" for at in range(3)]
            )
        }

    keep = by("val/pass_k")
    Loop(local(tmp_path / "b"), keep).start().report(val([0, 0, 1], "b")).report(
        val([0, 0, 0], "lost"), save=False
    ).start().finish()
    Loop(local(tmp_path / "a"), keep).start().report(val([1, 1, 0], "a"))
    describe(tmp_path, keep)
    table = raytrack.load(tmp_path).completions()
    assert table.column_names == ["trial_id", "training_iteration", "prompt_id", "completion", "passed"]
    assert [text[:2] for text in table["completion"].to_pylist()] == ["a0", "a1", "a2", "b0", "b1", "b2"]
    assert table["passed"].to_pylist() == [True, True, False, False, False, True]
    gained, _, lost = (line for line in run("compare", tmp_path).splitlines() if "[bold]" in line)
    assert gained.index("[passed] a0") < gained.index("[failed] b0") and "[passed] b2" in lost
    assert run("compare", tmp_path, "--json")["completions"]["lost"][0]["prompt_id"] == 2
    with pytest.raises(ValueError, match="There are outcomes of 'val'"):
        raytrack.load(tmp_path).completions("test")
