"""Reports that are held back reach real Tune. The stand-in GPU never catches up by itself."""

import time

import pytest
from ray import tune
from ray.train import ScalingConfig

from raytrack import Timer, as_trainable, reduce, session
from tests.loops import eventually, note, notes
from tests.timing.fake_gpu import FakeGpu

pytestmark = pytest.mark.usefixtures("cluster")


def train(config):
    # The last reports go after the function has returned, so the stand-in is removed only when its process ends.
    gpu = FakeGpu(pytest.MonkeyPatch().setattr)
    timer = Timer(clock=gpu.clock)
    for step in range(1, 5):
        with timer("train"):
            gpu.launch(step)
        session.report({"n": reduce.sum(gpu.tensor(step)), "waits": gpu.waits}, timer=timer, wait=False)
    return config.get("returns")


def results(trainable, folder, **options):
    seen = {}

    class Watch(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            seen.setdefault(trial.trial_id, []).append([result.get(key) for key in ("n", "timing/train/mean", "waits")])

    tune.run(trainable, storage_path=str(folder), callbacks=[Watch()], verbose=0, max_concurrent_trials=1, **options)
    return list(seen.values())


def test_they_go_when_a_tune_function_returns_and_ahead_of_its_return_value(tmp_path):
    config = {"returns": tune.grid_search([None, {"n": 5}])}
    rows = [[step, step, 0] for step in range(1, 5)]
    assert results(train, tmp_path, config=config, reuse_actors=True) == [rows, [*rows, [5, None, None]]]


def test_a_stop_drops_the_rest_and_leaves_none_for_the_next_trial(tmp_path):
    found = results(train, tmp_path, stop={"n": 2}, num_samples=2, reuse_actors=True)
    assert found == [[[1, 1, 0], [2, 2, 0]]] * 2


@pytest.mark.slow
def test_they_go_when_the_loops_of_as_trainable_return(tmp_path):
    trainable = as_trainable(train, ScalingConfig(num_workers=2))
    assert results(trainable, tmp_path) == [[[2 * step, step, 0] for step in range(1, 5)]]


def test_the_loop_goes_on_while_tune_thinks_and_hears_of_a_stop_at_its_next_report(tmp_path):
    def train(config):
        session.report({"n": 0}, wait=False)
        note(tmp_path / "log", "went on")
        time.sleep(2.5)  # Longer than Ray waits before it reuses an actor.
        session.report({"n": 1}, wait=False)
        note(tmp_path / "log", "missed the stop")

    def stop(trial_id, result):
        stopped.append(trial_id)
        eventually(lambda: len(notes(tmp_path / "log")) == len(stopped))
        return True

    stopped = []
    assert results(train, tmp_path, stop=stop, num_samples=2, reuse_actors=True) == [[[0, None, None]]] * 2
    assert notes(tmp_path / "log") == [["went on"]] * 2
