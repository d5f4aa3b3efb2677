import numpy as np
import pytest

import raytrack
from raytrack import compare, reduce, score_rollouts, session
from raytrack.passk.outcomes import take_outcomes
from tests.store.sweeps import Loop, by, describe, local

KEEP_ALL = by("val/pass_k")


def val(passes, n=4, k=2, **options):
    rewards = np.arange(n) < np.array(passes)[:, None]
    return {"val": score_rollouts(rewards, k=k, keep_outcomes=True, **options)}


def trial(folder, *validations, finish=True):
    loop = Loop(local(folder), KEEP_ALL).start()
    for metrics in validations:
        loop.report(metrics)
    if finish:
        loop.finish()
    describe(folder.parent, KEEP_ALL)
    return loop


@pytest.mark.parametrize("finish", [True, False])
def test_they_are_read_back_from_parquet_or_the_journal_and_stay_out_of_the_history(tmp_path, finish):
    trial(
        tmp_path / "a", val([0, 4], prompt_ids=["x", "y"]), {}, val([300, 1], 300, prompt_ids=["y", "z"]), finish=finish
    )
    experiment = raytrack.load(tmp_path)
    assert [list(row.values()) for row in experiment.outcomes().to_pylist()] == [
        ["a", 1, "x", 4, 0],
        ["a", 1, "y", 4, 4],
        ["a", 3, "y", 300, 300],
        ["a", 3, "z", 300, 1],
    ]
    assert experiment.outcomes("val/pass_k").column_names == [
        "trial_id",
        "training_iteration",
        "prompt_id",
        "n",
        "passes",
    ]
    assert (tmp_path / "a/outcomes-val.parquet").exists() == finish
    assert "outcomes" not in str(experiment.history().column_names) + str(experiment.checkpoints()[0].metrics)
    with pytest.raises(ValueError, match="There are outcomes of 'val'"):
        experiment.outcomes("test")


def test_a_redone_step_has_its_new_outcomes_and_a_checkpoint_left_behind_has_its_own(tmp_path):
    trial(tmp_path / "a", val([1, 0]), val([2, 0]), finish=False)
    weights = tmp_path / "a/checkpoint_000001/weights"
    weights.write_text("")
    loop = Loop(local(tmp_path / "a"), KEEP_ALL).start().report(val([0, 3]))
    loop.finish()
    weights.write_text("2")
    experiment = raytrack.load(tmp_path)
    assert experiment.outcomes()["passes"].to_pylist() == [1, 0, 0, 3]
    _, old, new = experiment.checkpoints()
    assert (compare(new, old).gained, compare(new, old).lost) == ([1], [0])


def test_a_damaged_parquet_file_is_replaced_by_the_journal(tmp_path, said):
    trial(tmp_path / "a", val([1, 0]))
    (tmp_path / "a/outcomes-val.parquet").write_text("torn")
    assert raytrack.load(tmp_path).outcomes()["passes"].to_pylist() == [1, 0] and said("Reading the journal")


def test_two_sweeps_are_paired_by_id_at_any_k_and_the_unpaired_are_named(tmp_path, said):
    trial(tmp_path / "new/a", val([4, 0, 0, 2, 1], prompt_ids=[1, 2, 3, 4, 5]))
    trial(tmp_path / "old/b", val([8, 8, 0, 8, 0], 8, 4, prompt_ids=["9", "4", "3", "2", "1"]))
    a, b = (raytrack.load(tmp_path / name).best("val/pass_k") for name in ("new", "old"))
    found = compare(a, b, k=1)
    assert (found.difference, found.prompts) == ((1 - 1 + 0 - 0.5) / 4, 4) and found.low < 0 < found.high
    assert (found.gained, found.lost, found.never_solved) == (["1"], ["2"], ["3"])
    assert (found.only_a, found.only_b) == (["5"], ["9"]) and said("leaves out", "'5'", "'9'")
    assert compare(a, b).k == 2 and compare(b, a, k=4).difference == 0
    with pytest.raises(ValueError, match="k=5 needs 5 rollouts"):
        compare(a, b, k=5)


def test_what_cannot_be_compared_is_refused_with_the_cause(tmp_path):
    trial(tmp_path / "a", val([1], prompt_ids=["x"]), val([1], prompt_ids=["y"]), {"val": {"pass_k": 1}})
    a, b, c = raytrack.load(tmp_path).checkpoints()
    for pair, cause in (((a, b), "no prompt in common"), ((a, c), "no validation that kept"), ((a, "b"), "b must be")):
        with pytest.raises((ValueError, TypeError), match=cause):
            compare(*pair)


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({}, [0, 1]),
        ({"prompt_ids": [1, "1"]}, ["1", "'1'"]),
        ({"prompt_ids": [("a", 1), ("a", 2)]}, ["('a', 1)", "('a', 2)"]),
        ({"prompt_ids": np.array([2**63, 7], np.uint64)}, ["7", str(2**63)]),
        ({"prompt_ids": ["q", "q"], "datasets": ["math", "code"]}, ["math/q", "code/q"]),
    ],
)
def test_ids_of_any_type_stay_apart(options, ids):
    assert take_outcomes(val([1, 1], **options))["val"].prompt_ids == ids


def test_reduce_keeps_them_and_they_are_found_under_flat_names():
    sent = session.report({"val": reduce.rollouts([1, 0, 1, 1], prompt_ids=list("aabb"), keep_outcomes=True)})
    flat = {f"val/{name}": value for name, value in sent["val"].items()}
    assert take_outcomes(flat)["val"].passes.tolist() == [1, 2] and "val/outcomes" not in flat


@pytest.mark.parametrize("prompts", [30, 500])
def test_the_paired_interval_covers_and_is_narrower_than_two_separate_ones(prompts):
    from benchmarks.outcomes import coverage

    covered, paired, separate = coverage(prompts, "a small gain", repeats=200)
    assert covered >= 0.92 and paired < 0.7 * separate
