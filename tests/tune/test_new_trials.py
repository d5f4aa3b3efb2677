"""Trials that Ray makes one by one, between two whole snapshots of a large sweep."""

import json

import pytest
import ray.data
from ray import tune
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

import raytrack
from raytrack.tune.resume import snapshot
from tests.loops import (
    KillDriver,
    by_index,
    first_time,
    last_steps,
    note,
    notes,
    report,
    resumed_step,
    run_until_killed,
    sweep,
)

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(autouse=True)
def ray_stores_no_snapshots_of_its_own(monkeypatch):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "1000")


def listed(root):
    return len(json.loads(max(root.glob("sweep/experiment_state*")).read_text())["trial_data"])


def runner(root, fails=None):
    """Runs or resumes five trials of three steps. The first run is killed in the fourth trial."""

    def train(config):
        for step in range(resumed_step() + 1, 4):
            if (config["i"], step) == (fails, 2) and first_time(root / "failed"):
                raise RuntimeError("preempted")
            note(root / "log", config["i"], step)
            report(step, {"score": config["i"] + step / 10})

    def run(**options):
        callbacks = [raytrack.TrackingCallback(), KillDriver(root / "killed", 3, 2, "result")]
        options = {"metric": "score", "mode": "max", "resume": "AUTO", "resources_per_trial": {"cpu": 2}, **options}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(snapshot, "_FEW_TRIALS", 0)
            return sweep(train, root, 5, callbacks, **options)

    return run


def check_resumed(root, analysis):
    assert last_steps(analysis) == [3] * 5 and listed(root) == 5
    assert sorted(notes(root / "log")) == sorted([[3, 2], *([i, step] for i in range(5) for step in (1, 2, 3))])
    assert len(raytrack.load(root / "sweep").history()) == 15
    assert not list(root.glob("sweep/raytrack/added*"))


def test_trials_that_rays_snapshot_lacks_are_resumed_with_the_new_resources(tmp_path):
    run = runner(tmp_path)
    run_until_killed(lambda: run(max_concurrent_trials=1))
    assert listed(tmp_path) == 1
    analysis = run(max_concurrent_trials=1, resources_per_trial={"cpu": 1})
    check_resumed(tmp_path, analysis)
    assert by_index(analysis)[3].placement_group_factory.required_resources == {"CPU": 1}


@pytest.mark.slow
@pytest.mark.parametrize("limit, batch", [(1, False), (2, True)])
def test_a_searcher_learns_from_each_of_them_once(tmp_path, limit, batch):
    def searching():
        searcher = OptunaSearch(points_to_evaluate=[{"i": i} for i in range(5)])
        limiter = ConcurrencyLimiter(searcher, limit, batch)
        return run(search_alg=limiter, config={"i": tune.randint(0, 9)}, num_samples=5), searcher

    run = runner(tmp_path)
    run_until_killed(searching)
    assert listed(tmp_path) < 4
    analysis, searcher = searching()
    check_resumed(tmp_path, analysis)
    assert [one.value for one in searcher._ot_study.trials] == [i + 0.3 for i in range(5)]


@pytest.mark.slow
def test_one_that_failed_is_known_to_have_failed(tmp_path):
    run = runner(tmp_path, fails=1)
    run_until_killed(lambda: run(max_concurrent_trials=1))
    analysis = run(max_concurrent_trials=1, raise_on_failed_trial=False)
    assert last_steps(analysis) == [3, 1, 3, 3, 3] and by_index(analysis)[1].status == "ERROR"


@pytest.mark.slow
@pytest.mark.parametrize("few, seconds, whole", [(0, 1000, 2), (2, 1000, 3), (0, 0, 5)])
def test_the_whole_snapshot_is_stored_for_the_first_trials_and_then_by_the_clock(
    tmp_path, monkeypatch, few, seconds, whole
):
    monkeypatch.setattr(snapshot, "_FEW_TRIALS", few)
    monkeypatch.setattr(snapshot, "_ADDITION_SECONDS", seconds)
    sweep(lambda config: {"score": 1}, tmp_path, 4, max_concurrent_trials=1)
    assert [path.name for path in tmp_path.glob("sweep/raytrack/*-*.zip")] == [f"snapshot-{whole:08d}.zip"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.data.context")
def test_a_dataset_in_the_config_is_stored_as_its_lineage_as_ray_stores_it(tmp_path):
    sweep(lambda config: {"score": 1}, tmp_path, config={"data": ray.data.range(3)})
    assert b"_deserialize_and_fully_execute".hex() in max(tmp_path.glob("sweep/experiment_state*")).read_text()
