"""Each fixture was written by its format version, and is never regenerated: every later version must open it."""

import json
import math
import shutil
from collections import OrderedDict
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pytest

import raytrack
from raytrack.engine.events import Failed
from raytrack.results.experiment import open_sweep
from raytrack.store.requests import Requests
from tests.store.sweeps import Loop, by, local, steps_on_disk

FIXTURES = Path(__file__).parent / "fixtures"
EVERY_TYPE = {
    "numbers": [math.nan, -math.inf, 2**70, 1j, np.float32(0.5)],
    "collections": [(1, None), {2}, frozenset({3}), OrderedDict(a=True), {4: "int key", "$": "tag"}],
    "text": [b"\x00", "é\ud800", Path("a/b"), date(2026, 1, 2), datetime(2026, 1, 2, 3)],
    "array": np.eye(2, dtype=np.int16),
}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format1", tmp_path / "format1")


def test_it_opens_whole(stored, said):
    experiment = raytrack.load(stored)
    best = experiment.best("val/score")
    assert (best.trial_id, best.step, best.config, best.score("val/late")) == ("finished", 2, {"lr": 0.1}, 0.7)
    assert repr(best.metrics["types"]) == repr(EVERY_TYPE)
    assert experiment.history()["val/score"].to_pylist() == [0.5, 0.2, 0.4, 0.1, 0.9, 0.3]
    assert experiment.history(superseded=True)["val/score"].to_pylist()[-1] == -1
    assert open_sweep(experiment).trials[1].state.stop.cutoff == 0.4
    assert not said()


def test_its_crashed_trial_resumes_with_its_estimate(stored):
    estimator = raytrack.RuntimeEstimator(100, {"evaluate": 10})
    metadata = json.loads((stored / "crashed/checkpoint_000002/.metadata.json").read_text())
    estimator.load_state_dict(metadata["raytrack_estimator"])
    assert estimator.remaining() == 80 + 8 * 5
    loop = Loop(local(stored / "crashed"), by("val/score", per_trial=1)).start()
    loop.report({"val": {"score": 0.45}})
    assert steps_on_disk(stored / "crashed") == [1, 4]


def test_format_2_opens_whole(tmp_path, said):
    experiment = raytrack.load(shutil.copytree(FIXTURES / "format2", tmp_path / "format2"))
    kept = [(one.trial_id, one.global_step, one.score("val/score")) for one in experiment.checkpoints()]
    assert kept == [
        *[("crashed", 100, 0.5), ("crashed", 200, None), ("crashed", 300, 0.2)],
        *[("finished", 200, 0.9), ("finished", 400, 0.3)],
    ]
    assert repr(experiment.checkpoints()[3].metrics["types"]) == repr(EVERY_TYPE)
    assert experiment.best("val/score").trial_id == "crashed"  # The winner of revalidate.
    assert experiment.history()["val/score"].to_pylist() == [0.5, None, 0.2, 0.99, 0.1, 0.9, 0.95, 0.3]
    bill = experiment.costs().to_pylist()[1]
    assert [bill[name] for name in ("gpus", "held_seconds", "validating_seconds")] == [2, 51, 8]
    assert open_sweep(experiment).trials[1].state.stop.global_step == 400
    assert not experiment.verify() and not said()


def test_format_3_opens_whole(tmp_path, said):
    experiment = raytrack.load(shutil.copytree(FIXTURES / "format3", tmp_path / "format3"))
    assert [(one.trial_id, one.step) for one in experiment.checkpoints()] == [("crashed", 1), ("finished", 1)]
    assert experiment.completions()["completion"].to_pylist() == ["wrong", "right é", "no"] * 2
    for trial in open_sweep(experiment).trials:
        assert trial.state.failures == [Failed("MemoryError", 105, "Traceback\nMemoryError")]
    bill = experiment.costs().to_pylist()[1]
    assert [bill[name] for name in ("crashes", "saving_seconds", "other_seconds")] == [1, 2, 3]
    requests = Requests(local(experiment.path)).look()
    assert requests.stops == ["crashed"] and requests.refusal("added_cccccc") == "no such trial"
    assert [(one.like, one.changes, one.source["name"]) for one in requests.additions] == [
        ("finished", {"lr": 0.5}, "checkpoint_000000")
    ]
    assert not experiment.verify() and not said()


def test_format_4_opens_whole(tmp_path, said):
    experiment = raytrack.load(shutil.copytree(FIXTURES / "format4", tmp_path / "format4"))
    best = experiment.best("score")
    assert (best.trial_id, best.global_step) == ("diverged", 10)
    diverged, stalled = (trial.state for trial in open_sweep(experiment).trials)
    assert [checkpoint.diverged for checkpoint in diverged.checkpoints.values()] == [None, "loss was nan"]
    assert diverged.spoilt_from == 2
    (stall,) = stalled.failures
    assert (stall.kind, stall.step, stall.global_step, stall.reports, stall.saved) == ("stall", 1, 10, 1, 10)
    assert (stall.log, stall.silent, stall.final) == ("output_1.log", 600, "fail_fast is set")
    assert stall.nodes == stalled.stays[0].nodes == ["ab12"]
    assert not experiment.verify() and not said()


def test_format_2_resumes_from_before_its_unfinished_save(tmp_path):
    trial = shutil.copytree(FIXTURES / "format2/crashed", tmp_path / "crashed")
    loop = Loop(local(trial), by("val/score", per_trial=1)).start()
    assert (loop.step, steps_on_disk(trial)) == (3, [1, 2, 3])
    loop.report({"val": {"score": 0.6}})
    assert steps_on_disk(trial) == [2, 4]  # Step 2 still waits for its score.
