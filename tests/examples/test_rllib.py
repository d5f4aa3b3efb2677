import subprocess
import sys

import pytest

import raytrack
from benchmarks.common import kill_tree
from tests.conftest import ROOT
from tests.examples.test_manual import blocks, run_commands
from tests.loops import eventually

PAGE = ROOT / "docs/rllib.md"
METRIC, SAMPLED = "env_runners/episode_return_mean", "env_runners/num_env_steps_sampled_lifetime"


@pytest.mark.slow
def test_the_pages_ppo_sweep_goes_on_from_its_checkpoints_after_a_kill(tmp_path, own_cluster, monkeypatch):
    for package in ("gymnasium", "tree", "lz4", "scipy", "ormsgpack"):
        pytest.importorskip(package, reason=f"RLlib needs {package}; run `pip install 'ray[rllib]'`")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweep.py").write_text("\n".join(blocks(PAGE, "python")))
    folder = tmp_path / "results/cartpole"
    with subprocess.Popen([sys.executable, "sweep.py"]) as first:
        try:
            eventually(lambda: list(folder.glob("*/checkpoint_*")), 200)
            eventually(lambda: raytrack.load(folder).checkpoints())
        finally:
            kill_tree(first.pid)
    saved = raytrack.load(folder).checkpoints()[-1]
    subprocess.run([sys.executable, "sweep.py"], check=True)

    experiment = raytrack.load(folder)
    rows = experiment.history().to_pylist()
    trials = {row["trial_id"]: [one for one in rows if one["trial_id"] == row["trial_id"]] for row in rows}
    assert len(trials) == 3 and sum(len(own) == 8 for own in trials.values()) == 2
    for own in trials.values():
        assert [(row["training_iteration"], row[SAMPLED]) for row in own] == [
            (step, 512 * step) for step in range(1, len(own) + 1)
        ]
    before, after = trials[saved.trial_id][saved.step - 1 : saved.step + 1]
    assert before["pid"] == saved.metrics["pid"] != after["pid"]
    assert experiment.best(METRIC).score(METRIC) == max(row[METRIC] for row in rows)
    assert len(list(folder.glob("*/checkpoint_*"))) == len(experiment.checkpoints()) <= 9 and not experiment.verify()
    run_commands(PAGE)
