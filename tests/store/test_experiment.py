import json
import math
import pickle
import shutil

import duckdb
import numpy as np
import pytest

import raytrack
from tests.store.sweeps import Loop, by, local

ALL = by("score")


def test_best_is_over_all_trials_and_steps_also_after_a_move(tmp_path):
    Loop(local(tmp_path / "old/a"), ALL, config={"lr": 1}).start().scores(0.9, 0.3).finish()
    Loop(local(tmp_path / "old/b"), ALL).start().scores(0.5, math.nan, 0.6).report({"loss": 1})
    experiment = raytrack.load(shutil.move(tmp_path / "old", tmp_path / "new"))
    best = experiment.best("score")
    assert (best.trial_id, best.step, best.metrics["score"], best.config) == ("a", 1, 0.9, {"lr": 1})
    assert best.path == str(tmp_path / "new/a/checkpoint_000000")
    assert experiment.best("score", "min").score("score") == 0.3


def test_a_checkpoint_that_is_gone_is_not_offered(tmp_path):
    Loop(local(tmp_path / "a"), ALL).start().scores(0.9, 0.3).finish()
    shutil.rmtree(tmp_path / "a/checkpoint_000000")
    assert [one.step for one in raytrack.load(tmp_path).checkpoints()] == [2]


@pytest.mark.parametrize(("metric", "cause"), [("score", "NaN"), ("scroe", "'score'"), ("val", "saved no checkpoint")])
def test_no_scored_checkpoint_says_why(tmp_path, metric, cause):
    loop = Loop(local(tmp_path / "a")).start()
    loop.report({"val": 1}, save=False)
    loop.scores(math.nan)
    with pytest.raises(ValueError, match=f"no scored checkpoint.*{cause}"):
        raytrack.load(tmp_path).best(metric)


@pytest.mark.parametrize("finished", [False, True])
def test_history_has_every_metric_however_it_comes(tmp_path, finished):
    reports = {
        "a": [{"n": 1, "x": 1, "l": [1, 2], "a/b": 1, "a": {"b": 2}}, {"n": 2.5, "x": "oops", "late": {"key": 7}}],
        "b": [{"n": np.int8(3), "x": 0.5, "l": [0.5], "big": 2**70, "odd": [{"a": 1}, 2]}, {"n": True, "x": {"y": 1}}],
    }
    for trial, rows in reports.items():
        loop = Loop(local(tmp_path / trial)).start()
        for row in rows:
            loop.report(row)
        if finished:
            loop.finish()
    history = raytrack.load(tmp_path).history().to_pydict()
    assert history["n"] == [1, 2.5, 3, 1]
    assert history["x"] == ["1", "oops", "0.5", None]
    assert history["l"] == [[1, 2], None, [0.5], None]
    assert (history["late/key"], history["x/y"]) == ([None, 7, None, None], [None, None, None, 1])
    assert (history["a/b"][0], history["a/b#"][0], history["big"][2]) == (1, 2, str(2**70))
    assert history["odd"][2] == '[{"a": 1}, 2]'


def test_a_rollback_leaves_each_step_once_and_the_old_rows_on_request(tmp_path):
    loop = Loop(local(tmp_path / "a")).start()
    for step in range(1, 6):
        loop.report({"attempt": 1}, save=step == 3)
    loop.start()
    for _ in range(3):
        loop.report({"attempt": 2}, save=False)
    loop.finish()
    experiment = raytrack.load(tmp_path)
    assert experiment.history()["attempt"].to_pylist() == [1, 1, 1, 2, 2, 2]
    old = [row for row in experiment.history(superseded=True).to_pylist() if row["superseded"]]
    assert [(row["training_iteration"], row["attempt"]) for row in old] == [(4, 1), (5, 1)]
    query = f"select training_iteration from '{tmp_path}/*/history.parquet'"
    assert duckdb.sql(query).fetchall() == [(step,) for step in range(1, 7)]


def test_columns_and_trials_can_be_selected(tmp_path):
    for trial in "ab":
        Loop(local(tmp_path / trial)).start().report({"val": {"x": 1, "y": 2}, "loss": 3})
    experiment = raytrack.load(tmp_path)
    assert experiment.history(["val"], ["b"]).to_pylist() == [
        {"trial_id": "b", "training_iteration": 1, "val/x": 1, "val/y": 2}
    ]
    with pytest.raises(KeyError, match="'loss'"):
        experiment.history(["los"])
    with pytest.raises(KeyError, match="no trial 'c'"):
        experiment.history(trials=["c"])


@pytest.mark.parametrize("cache", ["history.parquet", "journal/*.summary.jsonl"])
def test_a_damaged_derived_file_costs_nothing(tmp_path, cache):
    Loop(local(tmp_path / "a")).start().scores(1, 2).finish()
    next((tmp_path / "a").glob(cache)).write_bytes(b"junk")
    assert raytrack.load(tmp_path).history()["score"].to_pylist() == [1, 2]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_plain_ray_results_open_without_unpickling(tmp_path, monkeypatch, said, newline):
    monkeypatch.setattr(pickle, "loads", None)
    (tmp_path / "t/checkpoint_000001").mkdir(parents=True)
    (tmp_path / "t/checkpoint_000001/weights").write_text("x")
    rows = [
        {"trial_id": "abc", "training_iteration": step, "val": {"s": s}, "config": {"lr": 1}, "checkpoint_dir_name": at}
        for step, s, at in [(1, 9, "checkpoint_000000"), (2, 0, None), (2, 5, "checkpoint_000001"), (3, math.nan, None)]
    ]
    text = "\ufeff" + newline.join(map(json.dumps, rows)) + newline + '{"torn'
    (tmp_path / "t/result.json").write_bytes(text.encode())
    experiment = raytrack.load(tmp_path)
    assert experiment.history()["val/s"].to_pylist()[:2] == [9, 5]
    best = experiment.best("val/s")
    assert (best.trial_id, best.step, best.config) == ("abc", 2, {"lr": 1})
    assert said("Line 5")


def test_a_wrong_folder_is_named_with_what_it_holds(tmp_path):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/experiment_state-1.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match="in it: sweep"):
        raytrack.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="not a folder"):
        raytrack.load(tmp_path / "nothing")
