import re
import runpy
import subprocess
import sys
from collections import defaultdict
from itertools import combinations
from statistics import fmean

import pytest

import raytrack
from benchmarks.common import kill_tree
from tests.conftest import ROOT
from tests.integrations.wandb.wandb_files import stored
from tests.loops import eventually, notes


@pytest.mark.slow
def test_the_engine_reports_each_models_phases_only_where_they_ran(tmp_path, cluster):
    sweep = runpy.run_path(str(ROOT / "examples/rlhf_engine.py"), run_name="__example__")["sweep"]
    experiment = raytrack.load(sweep(str(tmp_path), [1.0]))
    rows = experiment.history().to_pylist()

    def ran(name):
        return [row["global_step"] for row in rows if row[f"timing/{name}/mean"] is not None]

    assert all(ran(name) == list(range(1, 13)) for name in ("train", "policy/update", "reward/forward"))
    assert (ran("evaluator/score"), ran("save")) == ([0, 3, 6, 9, 12], [3, 6, 9, 12])
    assert ran("reference/load") == ran("sync_parameters") == [2, 4, 6, 8, 10, 12]
    assert [row["timing/policy/rollout/count"] for row in rows[1:5]] == [2, 1, 1, 2]
    assert rows[1]["data/prompts"] == 512
    assert experiment.best("val/pass_k").score("val/pass_k") > rows[0]["val/pass_k"] + 0.5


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


@pytest.fixture
def model():
    hub = pytest.importorskip("huggingface_hub")
    if not hub.try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"):
        pytest.skip("the model is not downloaded; run `hf download HuggingFaceTB/SmolLM2-135M-Instruct`")


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_trl_example_survives_a_kill_and_its_pass_k_is_that_of_its_completions(tmp_path, own_cluster, model):
    command = [sys.executable, ROOT / "examples/trl_grpo.py", "--small"]
    with subprocess.Popen(command, cwd=tmp_path) as first:
        try:
            eventually(lambda: list(tmp_path.glob("results/*/*/checkpoint_*")), 500)
            eventually(lambda: raytrack.load(tmp_path / "results/trl_grpo").checkpoints())
        finally:
            kill_tree(first.pid)
    subprocess.run(command, cwd=tmp_path, check=True)
    experiment = raytrack.load(tmp_path / "results/trl_grpo")
    rows = experiment.history().to_pylist()
    assert sorted(row["global_step"] for row in rows) == [1, 1, 1, 2, 2] and not experiment.verify()
    for row in rows:
        batches = [
            one for one in notes(tmp_path / f"completions/{row['trial_id']}.jsonl") if one[0] == row["global_step"]
        ]
        passes = defaultdict(list)
        for _, _, prompts, completions in (one for one in batches if one[1] == row["pid"]):
            for prompt, text in zip(prompts, completions, strict=True):
                a, b, *_ = map(int, re.findall(r"\d+", prompt))
                passes[prompt].append(re.findall(r"\d+", text)[:1] == [str(a + b)])
        expected = fmean(fmean(map(any, combinations(one, 2))) for one in passes.values())
        print(row["trial_id"], row["global_step"], row["val/pass_k"], expected)
        assert (row["val/pass_k"], row["val/rollouts"]) == (pytest.approx(expected), sum(map(len, passes.values())))
    assert any(0 < row["val/pass_k"] < 1 for row in rows)


@pytest.mark.slow
def test_the_language_model_example_runs_to_its_end(tmp_path, own_cluster, model):
    subprocess.run([sys.executable, ROOT / "examples/llm_grpo.py", "--small", "--storage-path", tmp_path], check=True)
    history = raytrack.load(next(tmp_path.iterdir())).history()
    assert history["val/rollouts"].to_pylist() == [None, 32, None, 32]
    assert [len(run.rows) for run in stored(tmp_path)] == [4]
