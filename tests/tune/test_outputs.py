"""What functions, classes and Train's workers print is kept for ``raytrack logs``."""

import os
import sys

import pytest
from ray import tune
from ray.train import ScalingConfig

import raytrack
from tests.cli.test_commands import run
from tests.loops import first_time, sweep

pytestmark = pytest.mark.usefixtures("cluster")


def test_each_trial_of_a_reused_actor_has_its_own_output_over_its_attempts(tmp_path):
    def train(config):
        print(f"printed by {config['name']}")
        os.system(f"echo child of {config['name']} >&2")
        if config["name"] == "b" and first_time(tmp_path / "raised"):
            raise KeyError("lost")
        tune.report({"x": 1})
        print(f"last of {config['name']}", end="", file=sys.stderr)

    space = {"name": tune.grid_search(["a", "b"])}
    sweep(train, tmp_path, config=space, reuse_actors=True, max_concurrent_trials=1, max_failures=1)
    first = run("logs", tmp_path / "sweep", "00000").splitlines()
    second = run("logs", tmp_path / "sweep", "00001")
    assert {"printed by a", "child of a", "last of a"} <= set(first) and not any(line[0] == ":" for line in first)
    assert second.count("printed by b") == 2 and "last of b" in second and " a\n" not in second
    assert second.index("printed by b") < second.index("KeyError: 'lost'") < second.index("Attempt 2")


@pytest.mark.slow
def test_a_class_has_the_output_of_its_setup_and_its_cleanup(tmp_path):
    class Talker(tune.Trainable):
        def setup(self, config):
            print("setting up")

        def step(self):
            return {"done": True}

        def cleanup(self):
            print("cleaning up")

    sweep(Talker, tmp_path)
    assert "setting up\ncleaning up" in run("logs", tmp_path / "sweep", "00000")


@pytest.mark.slow
def test_each_of_trains_workers_has_its_output_and_the_one_that_raised_gives_the_cause(tmp_path):
    def train(config):
        print(f"hello from {os.environ['RANK']}")
        raytrack.session.report({"x": 1})
        if os.environ["RANK"] == "1":
            raise ValueError("bad batch")
        raytrack.session.report({"x": 2})

    trainable = raytrack.as_trainable(train, ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}))
    sweep(trainable, tmp_path, metric="x", mode="max", raise_on_failed_trial=False)
    output = run("logs", tmp_path / "sweep", "00000")
    assert all(f"Attempt 1, rank{rank}" in output and f"hello from {rank}" in output for rank in (0, 1))
    assert ": ValueError: bad batch (log: " in run("status", tmp_path / "sweep")
