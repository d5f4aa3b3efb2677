"""The real launchers, in a trial that has been given GPUs which are not there."""

import json
import os
import sys
from pathlib import Path

import pytest

from raytrack.command.process.launchers import Unconfined, accelerate_ranks_per_node, deepspeed_gpus
from raytrack.command.process.program import Unfit
from raytrack.command.process.startup.raytrack_gpus import listed, translated
from tests.command.trial import Node, Trial
from tests.conftest import slow

DEEPSPEED = Path(sys.prefix, "deepspeed")
# Each rank writes down what it was given. It needs no torch, and so starts at once.
RANK = """
    import json, os, pathlib
    names = ["RANK", "WORLD_SIZE", "MASTER_PORT", "PET_MASTER_PORT", "CUDA_VISIBLE_DEVICES"]
    seen = {name: os.environ.get(name) for name in names}
    pathlib.Path(f"rank{os.environ.get('RANK', '')}.json").write_text(json.dumps(seen))
    if os.environ.get("RANK", "0") == "0":
        session.report({"a": 1})
"""
ACCELERATE = """
    compute_environment: LOCAL_MACHINE
    distributed_type: {kind}
    gpu_ids: "0,1"
    machine_rank: 0
    main_process_ip: 127.0.0.9
    main_process_port: 29500
    num_machines: 1
    num_processes: 2
"""
LAUNCHERS = {
    "torchrun": "CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 2 --master_port 29500",
    "torchrun-module": "python -m torch.distributed.run --standalone --nproc_per_node 2",
    "torchrun-c10d": "torchrun --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint localhost:29500",
    "accelerate": "accelerate launch --config_file multi.yaml",
    "accelerate-zero": "python -m accelerate.commands.launch --config_file zero.yaml",
    "deepspeed": "deepspeed",
    "deepspeed-count": "python -m deepspeed.launcher.runner --num_gpus 2 --master_port 29500",
    "deepspeed-include": "deepspeed --include localhost:0,1",
}


@pytest.fixture
def with_deepspeed(monkeypatch):
    def add():
        if not (DEEPSPEED / "bin/deepspeed").exists():
            pytest.skip("`make test-stacks` installs DeepSpeed")
        monkeypatch.setenv("PYTHONPATH", str(DEEPSPEED), prepend=os.pathsep)
        monkeypatch.setenv("PATH", str(DEEPSPEED / "bin"), prepend=os.pathsep)
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")

    return add


def launch(folder, line, gpus, others=()):
    """Run a line of a shell script, and return what each rank saw."""
    trial = Trial(folder).write("run.sh", f'{line} train.py "$@"')
    trial.write("multi.yaml", ACCELERATE.format(kind="MULTI_GPU"))
    trial.write("zero.yaml", ACCELERATE.format(kind="DEEPSPEED") + "    deepspeed_config: {zero_stage: 2}\n")
    trial.run(RANK, ["sh", "run.sh"], gpus=gpus, others=others)
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


@pytest.mark.parametrize("nodes", [*slow(1), 2])
@pytest.mark.parametrize("name", ["torchrun", *slow(*list(LAUNCHERS)[1:])])
def test_a_launcher_stays_on_its_trials_nodes_gpus_and_port(name, nodes, tmp_path, with_deepspeed):
    if "deepspeed" in name or "zero" in name:
        with_deepspeed()
    ranks = launch(tmp_path, LAUNCHERS[name], [2, 3], [Node(gpus=[6, 7])] * (nodes - 1))
    assert [(rank["RANK"], rank["WORLD_SIZE"]) for rank in ranks] == [
        (str(at), str(2 * nodes)) for at in range(2 * nodes)
    ]
    assert [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["2,3", "2,3", "6,7", "6,7"][: 2 * nodes]
    assert {rank["MASTER_PORT"] for rank in ranks} == {ranks[0]["PET_MASTER_PORT"]} != {"29500"}


@pytest.mark.slow
def test_accelerate_makes_each_nodes_one_process_a_rank(tmp_path):
    ranks = launch(tmp_path, "accelerate launch --gpu_ids 0", [3], [Node(gpus=[5])])
    seen = [(rank["RANK"], rank["WORLD_SIZE"], rank["CUDA_VISIBLE_DEVICES"]) for rank in ranks]
    assert seen == [("0", "2", "3"), ("1", "2", "5")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1,2 python", "CUDA_VISIBLE_DEVICES=0,1,2, and a trial has 2 GPUs"),
        pytest.param("torchrun --nnodes 2", "runs on one node. Give --nodes 2", marks=pytest.mark.slow),
        pytest.param("accelerate launch --gpu_ids 5", "gpu_ids=5, and a trial has 2 GPUs", marks=pytest.mark.slow),
        pytest.param("deepspeed --num_gpus 8", "--num_gpus 8, and a trial has 2 GPUs", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_confined_stops_the_sweep_before_it_runs(line, message, tmp_path, with_deepspeed):
    if "deepspeed" in line:
        with_deepspeed()
    with pytest.raises(Unfit, match=message):
        launch(tmp_path, line, [2, 3])
    assert not [*tmp_path.glob("rank*.json")]


def test_gpus_that_a_script_names_or_unsets_are_the_trials(tmp_path):
    script = """
        import os, subprocess
        seen = {"unset": os.environ["CUDA_VISIBLE_DEVICES"]}
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        seen["in a child"] = subprocess.check_output("printf $CUDA_VISIBLE_DEVICES", shell=True, text=True)
        session.report(seen)
    """
    command = ["env", "-u", "CUDA_VISIBLE_DEVICES", "${interpreter}", "train.py"]
    assert Trial(tmp_path).run(script, command, gpus=[4, 6]) == [{"unset": "4,6", "in a child": "6"}]


def test_a_script_that_drops_the_hook_and_takes_other_gpus_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrack.command.process.node._SEARCH_SECONDS", 0)
    monkeypatch.setattr("raytrack.command.process.program._GRACE_SECONDS", 0)
    with pytest.raises(Unfit, match="uses the GPUs 0, and the trial has 3"):
        Trial(tmp_path).run(command=["env", "PYTHONPATH=.", "CUDA_VISIBLE_DEVICES=0", "sleep", "600"], gpus=[3])


def test_a_program_is_no_rank_of_the_slurm_step_that_started_ray(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    assert Trial(tmp_path).run("import os; session.report({'has': 'SLURM_NTASKS' in os.environ})") == [{"has": False}]


@pytest.mark.parametrize(
    ("asked", "own", "chosen"),
    [
        ("1,0", "4,5", "5,4"),
        ("5", "4,5", "5"),
        ("6,7", "4,5", "4,5"),
        ("1", "GPU-a,GPU-b", "GPU-b"),
        ("-1", "4,5", ""),
        ("0", "", ""),
        ("7", "4,5", None),
        ("0,1", "4", None),
    ],
)
def test_named_gpus_never_lead_out_of_the_trial(asked, own, chosen):
    found = translated(listed(asked), listed(own))
    assert chosen == (found if found is None else ",".join(found))


def test_accelerates_processes_are_one_nodes_unless_they_must_be_all_nodes():
    assert accelerate_ranks_per_node(8, machines=1, nodes=2, gpus=8) == 8
    assert accelerate_ranks_per_node(16, machines=1, nodes=2, gpus=8) == 8
    assert accelerate_ranks_per_node(8, machines=2, nodes=2, gpus=8) == 4
    with pytest.raises(Unconfined, match="Give --nodes 4"):
        accelerate_ranks_per_node(32, machines=4, nodes=2, gpus=8)
    with pytest.raises(Unconfined, match="evenly"):
        accelerate_ranks_per_node(9, machines=2, nodes=2, gpus=8)


def test_deepspeeds_filters_count_within_the_trials_gpus():
    own = ["4", "5", "6"]
    assert deepspeed_gpus(2, "", "", own) == ["4", "5"]
    assert deepspeed_gpus(-1, "worker-0:2@worker-1:2", "", own) == ["6"]
    assert deepspeed_gpus(-1, "localhost", "", own) == own
    assert deepspeed_gpus(-1, "", "localhost:1", own) == ["4", "6"]
    with pytest.raises(Unconfined, match="leaves none"):
        deepspeed_gpus(-1, "", "localhost:0,1,2", own)
