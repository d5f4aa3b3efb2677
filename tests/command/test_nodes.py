"""A trial on several nodes: first with followers in this process, then on Ray's local cluster of several nodes."""

import json
import os
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import ray
from click.testing import CliRunner
from ray import tune
from ray.cluster_utils import Cluster

import raytrack
from raytrack.cli import main
from raytrack.command import room
from raytrack.command.process.program import ProgramFailed, Unfit
from raytrack.engine.events import LOST, STALL
from raytrack.results.experiment import open_sweep
from tests.command.trial import Node, Trial
from tests.conftest import slow
from tests.loops import drain, eventually, first_time, sweep

# Node 1 does its part once node 0 is under way. Node 0 would go on for ever.
ONE_GOES_WRONG = """
    import os, pathlib, time
    pathlib.Path(f"pid{os.environ['NODE_RANK']}").write_text(str(os.getpid()))
    print("this is node", os.environ["NODE_RANK"])
    if os.environ["NODE_RANK"] == "0":
        session.report({"a": 1})
        pathlib.Path("under way").touch()
        time.sleep(600)
    while not os.path.exists("under way"):
        time.sleep(0.01)
    session.get_checkpoint()
"""


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr("raytrack.command.process.program._GRACE_SECONDS", 0)


def alive(folder):
    return [path.name for path in folder.glob("pid*") if psutil.pid_exists(int(path.read_text()))]


@pytest.mark.parametrize("shell", ["exec python train.py", "python train.py | cat"])
def test_an_error_on_one_node_ends_all_and_is_named_with_that_nodes_log(tmp_path, shell):
    with pytest.raises(ProgramFailed, match=r"(?s)node1\.log ends with.*n node 1.*ZeroDivisionError"):
        Trial(tmp_path).run(ONE_GOES_WRONG + "    1 / 0", ["sh", "-c", shell], others=[Node()])
    logs = [path.read_text().splitlines()[0] for path in sorted(tmp_path.glob("trial/output_*.log"))]
    assert logs == ["this is node 0", "this is node 1"] and alive(tmp_path) == []


def test_a_node_that_stops_answering_fails_the_attempt_and_is_not_held_against_the_program(tmp_path):
    class Silent(Node):
        def call(self, seconds, method, *arguments):
            if (tmp_path / "under way").exists():
                raise TimeoutError("it has not answered")
            return {"address": "127.0.0.1"}.get(method)

    trial = Trial(tmp_path)
    with pytest.raises(ProgramFailed, match="Node 1 of the trial was lost: it has not answered"):
        trial.run(ONE_GOES_WRONG, others=[Silent()])
    assert alive(tmp_path) == [] and trial.letters == []


def test_a_stall_logs_the_stacks_of_every_node(tmp_path):
    class Stalling(Trial):
        def news(self):
            return replace(self.brief, stall="Stalled." if (tmp_path / "asleep").exists() else None)

    with pytest.raises(ProgramFailed, match="Stalled"):
        Stalling(tmp_path).run(ONE_GOES_WRONG + "    open('asleep', 'w'); time.sleep(600)", others=[Node()])
    assert ["train.py" in path.read_text() for path in tmp_path.glob("trial/output_*.log")] == [True, True]
    assert alive(tmp_path) == []


def test_nodes_that_form_no_group_stop_the_sweep(tmp_path):
    trial = Trial(tmp_path)
    with pytest.raises(Unfit, match="form no group"):
        trial.run(ONE_GOES_WRONG + "    session.report({'a': 2})", others=[Node()])
    assert trial.rows == [{"a": 1}] and alive(tmp_path) == []


def test_a_node_that_does_not_see_the_storage_stops_the_sweep(tmp_path):
    trial = Trial(tmp_path)
    trial.brief = replace(trial.brief, claim=str(tmp_path / "only on the driver's disk"))
    with pytest.raises(Unfit, match=r"Node 1 of the trial.* does not see the files"):
        trial.run(ONE_GOES_WRONG, others=[Node()])


def test_a_node_that_only_serves_is_ended_after_node_0(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrack.command.process.program._LINGER_SECONDS", 0)
    serving = 'if [ $NODE_RANK = 1 ]; then echo $$ > pid1; exec sleep 600; fi; until [ -s pid1 ]; do :; done; "$0" "$@"'
    command = ["sh", "-c", serving, "${interpreter}", "train.py"]
    assert Trial(tmp_path).run("session.report({'a': 1})", command, others=[Node()]) == [{"a": 1}]
    assert alive(tmp_path) == []


# Each rank saves a shard on a disk of its node's own. In the first attempt, rank 1 has the test's fault at step 3.
SHARDS = """
import json, os, pathlib, signal, sys, tempfile, time
import torch.distributed as dist
from raytrack import session

dist.init_process_group("gloo")
rank, start = dist.get_rank(), 0
pathlib.Path(f"pid{os.getpid()}").write_text(str(os.getpid()))
if checkpoint := session.get_checkpoint():
    with checkpoint.as_directory() as folder:
        start = int(pathlib.Path(folder, f"shard{rank}").read_text())
for step in range(start + 1, 6):
    with open(f"steps{rank}", "a") as steps:
        print(json.dumps([step, os.environ["NODE_NAME"], os.environ["CUDA_VISIBLE_DEVICES"]]), file=steps)
    if step == 3 and not start and "fault" in sys.argv:
        pathlib.Path(f"at fault {rank}").write_text(os.environ["NODE_NAME"])
        if "notice" in sys.argv:
            while not session.should_save():
                session.report({}, step=step)
                time.sleep(0.1)
        elif rank == 1:
            time.sleep(600)
    folder = tempfile.mkdtemp(dir=os.environ["RAYTRACK_SCRATCH"])
    pathlib.Path(folder, f"shard{rank}").write_text(str(step))
    session.report({"score": step}, folder, move=True, step=step)
"""
TORCHRUN = ["torchrun", "--nproc_per_node", "1", "train.py"]


def add_node(cluster):
    """Add one whose processes have its name in a variable."""
    name = f"node{len(cluster.by_name)}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NODE_NAME", name)
        cluster.by_name[name] = cluster.add_node(num_cpus=1, num_gpus=1, object_store_memory=100 * 2**20)


@pytest.fixture
def nodes(own_cluster, tmp_path, monkeypatch):
    """A head without resources, and two nodes with a GPU that Ray only counts."""
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SHARDS)
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        cluster.by_name = {}
        add_node(cluster)
        add_node(cluster)
        ray.init(address=cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def steps_of(rank):
    return [json.loads(line) for line in Path(f"steps{rank}").read_text().splitlines()]


def check_whole_and_nothing_left(experiment):
    saved = [sorted(os.listdir(checkpoint.path)) for checkpoint in experiment.checkpoints()]
    assert saved and all({"shard0", "shard1"} <= set(files) for files in saved)
    assert experiment.best("score").global_step == 5
    eventually(lambda: not alive(Path()) and ray.available_resources().get("GPU") == ray.cluster_resources()["GPU"])


def test_a_sweep_holds_its_nodes_and_says_at_once_if_there_are_too_few(nodes):
    file = {"command": [*TORCHRUN, "${args}"], "method": "grid", "parameters": {"lr": {"values": [1]}}}
    Path("sweep.yaml").write_text(json.dumps(file | {"metric": {"name": "score", "goal": "maximize"}}))

    def run(count):
        return CliRunner().invoke(main, ["sweep", "sweep.yaml", "--storage", "runs", "--nodes", count])

    refused = run("3")
    assert refused.exit_code and "3 nodes with 1 CPUs and 1 GPUs each, and the cluster has 2" in refused.output
    result = run("2")
    assert result.exit_code == 0, result.output
    first, second = steps_of(0)[0], steps_of(1)[0]
    assert first[1] != second[1] and first[2] == second[2] == "0"
    check_whole_and_nothing_left(raytrack.load("runs/sweep"))
    assert "--nodes changed" in run("1").output


@pytest.mark.parametrize("fault", slow("death", "death of node 0", "hang", "notice"))
def test_a_fault_of_one_node_resumes_the_whole_trial(nodes, tmp_path, fault):
    class Fault(tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            marker = Path("at fault 0" if fault == "death of node 0" else "at fault 1")
            if fault == "hang" or not (marker.exists() and marker.read_text()) or not first_time(Path("faulted")):
                return
            node = nodes.by_name[marker.read_text()]
            if fault == "notice":
                drain(node.node_id)
            else:
                nodes.remove_node(node, allow_graceful=False)
            add_node(nodes)

    trainable = tune.with_resources(raytrack.as_command([*TORCHRUN, "fault", fault], nodes=2), {"CPU": 1, "GPU": 1})
    tracking = raytrack.TrackingCallback(stall_seconds=40 if fault == "hang" else 0)
    analysis = sweep(trainable, tmp_path, 1, [tracking, Fault()], config={}, metric="score", mode="max")
    kinds = {failure.kind for failure in open_sweep(analysis).trials[0].state.failures}
    assert kinds == {"hang": {STALL}, "notice": set()}.get(fault, {LOST})
    redone = [3] * (fault != "notice")
    assert [step for step, _, _ in steps_of(1)] == [1, 2, 3, *redone, 4, 5]
    check_whole_and_nothing_left(raytrack.load(analysis.experiment_path))


@pytest.mark.slow
def test_a_node_of_an_autoscalers_group_shows_that_the_cluster_may_grow(nodes):
    assert not room.look().may_autoscale
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_NODE_TYPE_NAME", "workers")
        add_node(nodes)
    assert room.look().may_autoscale
