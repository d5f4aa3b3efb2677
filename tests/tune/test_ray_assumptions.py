"""What stock Ray does that ``raytrack/_ray`` answers. When one of these fails, a workaround may be due to go."""

import inspect

import pytest
from ray import tune
from ray.train._internal.checkpoint_manager import _CheckpointManager
from ray.tune.execution.tune_controller import TuneController
from ray.tune.schedulers import PopulationBasedTraining

from raytrack import _ray
from tests.loops import keeping, logged_steps, on_disk, scripted, sweep, vals

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_report_without_the_metric_ends_the_experiment(tmp_path):
    with pytest.raises(tune.TuneError, match="did not include"):
        sweep(scripted([[{"loss": 1}]]), tmp_path, callbacks=[], metric="val/pass_k", mode="max")


def test_a_torn_snapshot_restarts_the_experiment_and_a_score_in_a_list_is_not_read(tmp_path):
    train = scripted([[{"by_k": [0, score]} for score in (0.9, 0.1)]])
    first = sweep(train, tmp_path, callbacks=[], checkpoint_config=keeping(1, "by_k/1")).trials[0]
    assert 1 not in on_disk(first)
    next((tmp_path / "sweep").glob("experiment_state*")).write_text("{")
    assert sweep(train, tmp_path, callbacks=[], resume=True).trials[0].trial_id != first.trial_id


def test_a_retry_leaves_result_json_wrong(tmp_path):
    train = scripted([vals(1, 2, 3, 4)], lambda step: step == 1, fail_at=4, log=tmp_path / "log")
    assert logged_steps(sweep(train, tmp_path, callbacks=[], max_failures=1).trials[0]) != [1, 2, 3, 4]


def test_pbt_assigns_the_managers_latest_and_the_manager_reads_these_attributes():
    assert "_latest_checkpoint_result" in inspect.getsource(PopulationBasedTraining._exploit)
    assert {"_checkpoint_config", "_checkpoint_results", "_latest_checkpoint_result"} <= vars(
        _CheckpointManager(None)
    ).keys()


def test_a_missing_private_name_is_reported_with_rays_version(monkeypatch):
    monkeypatch.delattr(TuneController, "_set_trial_status")
    with pytest.raises(RuntimeError, match=rf"_set_trial_status, which Ray {_ray.ray.__version__}"):
        _ray.check_ray()
