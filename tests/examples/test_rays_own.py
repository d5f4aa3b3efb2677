"""Ray's installed examples, run as they are but for one more callback in their Tuner."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import raytrack
from raytrack.results.experiment import open_sweep

RUNNER = """
import runpy, sys
from ray import tune
import raytrack
from raytrack.results.experiment import open_sweep

class Tracked(tune.Tuner):
    def __init__(self, *args, run_config=None, **options):
        run_config = run_config or tune.RunConfig()
        run_config.callbacks = [*(run_config.callbacks or []), raytrack.TrackingCallback()]
        run_config.storage_path = root
        super().__init__(*args, run_config=run_config, **options)

tune.Tuner = Tracked
module, root = sys.argv[1:3]
del sys.argv[1:3]
runpy.run_module(module, run_name="__main__", alter_sys=True)
"""
SAVING = ["pbt_example", "pbt_function", "custom_func_checkpointing"]
OTHERS = [
    "async_hyperband_example",
    "custom_checkpointing_with_callback",
    "hyperband_example",
    "hyperband_function_example",
    "logging_example",
    "optuna_define_by_run_example",
    "optuna_example",
    "optuna_multiobjective_example",
    "tune_basic_example",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVING + OTHERS)
def test_it_runs_and_every_trial_is_tracked_to_its_end(tmp_path, own_cluster, name):
    module = f"ray.tune.examples.{name}"
    if importlib.util.find_spec(module) is None:
        pytest.skip("this version of Ray does not have it")
    short = [] if "checkpointing" in name else ["--smoke-test"]  # Cut short, those two would never save.
    subprocess.run([sys.executable, "-c", RUNNER, module, tmp_path, *short], check=True, cwd=tmp_path)
    experiment = raytrack.load(next(tmp_path.glob("*/raytrack")).parent)
    assert {trial.state.state for trial in open_sweep(experiment).trials} == {"finished"}
    on_disk = set(Path(experiment.path).glob("*/checkpoint_*"))
    assert {Path(one.path) for one in experiment.checkpoints()} == on_disk
    assert on_disk or name not in SAVING
