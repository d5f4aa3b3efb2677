import runpy
import subprocess
import sys

import pytest

import raytrack
from tests.conftest import ROOT
from tests.tune.wandb_files import stored


def test_the_engine_reports_each_models_phases_only_where_they_ran(cluster, capsys):
    engine = runpy.run_path(str(ROOT / "examples/rlhf_engine.py"), run_name="__example__")["Engine"](episodes=12)
    before, *episodes = engine.run()

    def ran(name):
        return [number for number, report in enumerate(episodes, 1) if f"timing/{name}/mean" in report]

    assert "timing/evaluate/mean" in before and "timing/train/mean" not in before
    assert all(ran(name) == list(range(1, 13)) for name in ("episode", "train", "policy/update", "reward/forward"))
    assert (ran("evaluator/score"), ran("save_checkpoint")) == ([3, 6, 9, 12], [4, 8, 12])
    assert ran("reference/load") == ran("sync_parameters") == [2, 4, 6, 8, 10, 12]
    assert [report["timing/policy/rollout/count"] for report in episodes[:3]] == [1, 1, 2]
    assert episodes[0]["data"] == {"prompts": 512} and "evaluator" not in episodes[0]
    assert episodes[-1]["evaluator"]["pass_k"] > before["evaluator"]["pass_k"] + 0.5
    assert len([line for line in capsys.readouterr().out.splitlines() if "(ms)" in line]) == 13


@pytest.mark.parametrize("options", [[], pytest.param(["--workers", "2"], marks=pytest.mark.slow)])
def test_the_demo_runs_outside_the_checkout(tmp_path, own_cluster, options):
    command = [sys.executable, "-m", "raytrack", "demo", "--storage-path", "out", "--name", "n", "--steps", "90"]
    output = subprocess.check_output([*command, *options], cwd=tmp_path, text=True)
    experiment = raytrack.load(tmp_path / "out/n")
    assert output.split("Best checkpoint: ")[1].strip() in [one.path for one in experiment.checkpoints()]
    assert experiment.best("val/pass_k").score("val/pass_k") > 0.6
    ends = experiment.history().group_by("trial_id").aggregate([("training_iteration", "max")])
    early = sum(end < 90 for end in ends["training_iteration_max"].to_pylist())
    # Halving must stop some. With workers, the patience is longer than the run.
    assert (early > 0, "stopped" in output, f"({early} stopped early)" in output) == (not options,) * 3
    assert (tmp_path / "out/n/report.html").exists()


@pytest.mark.slow
def test_the_language_model_example_runs_to_its_end(tmp_path, own_cluster):
    hub = pytest.importorskip("huggingface_hub")
    if not hub.try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"):
        pytest.skip("the model is not downloaded; run `hf download HuggingFaceTB/SmolLM2-135M-Instruct`")
    subprocess.run([sys.executable, ROOT / "examples/llm_grpo.py", "--small", "--storage-path", tmp_path], check=True)
    history = raytrack.load(next(tmp_path.iterdir())).history()
    assert history["val/rollouts"].to_pylist() == [None, 32, None, 32]
    assert [len(run.rows) for run in stored(tmp_path)] == [4]
