"""The fixture was written by format version 1, and is never regenerated: every later version must open it."""

import json
import math
import shutil
from collections import OrderedDict
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pytest

import raytrack
from raytrack.store.experiment import open_sweep
from tests.store.sweeps import Loop, by, local, steps_on_disk

EVERY_TYPE = {
    "numbers": [math.nan, -math.inf, 2**70, 1j, np.float32(0.5)],
    "collections": [(1, None), {2}, frozenset({3}), OrderedDict(a=True), {4: "int key", "$": "tag"}],
    "text": [b"\x00", "é\ud800", Path("a/b"), date(2026, 1, 2), datetime(2026, 1, 2, 3)],
    "array": np.eye(2, dtype=np.int16),
}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures/format1", tmp_path / "format1")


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
