import socket
import subprocess
import sys
import time

import pytest
import ray
from click.testing import CliRunner
from pyarrow.fs import FileSystem
from ray import tune
from ray.cluster_utils import Cluster

import raytrack
from raytrack import TrackingCallback
from raytrack.cli import main
from raytrack.results.experiment import open_sweep
from tests.loops import (
    KillDriver,
    eventually,
    keeping,
    logged_steps,
    notes,
    on_disk,
    report,
    resumed_step,
    run_until_killed,
    scripted,
    sweep,
    vals,
)
from tests.store.faults import Faulty


@pytest.fixture
def s3(cluster):
    """The URI of a bucket on moto's server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            with socket.socket() as probe:
                eventually(lambda: probe.connect_ex(("127.0.0.1", port)) == 0)
            query = f"scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1&allow_bucket_creation=true"
            yield f"s3://key:secret@bucket/{{}}?{query}"
        finally:
            server.kill()


def test_a_kill_and_a_restore_over_s3(tmp_path, s3):
    def run():
        train = scripted([vals(0.1, 0.9, 0.2, 0.3, 0.4)], log=tmp_path / "log")
        callbacks = [TrackingCallback(), KillDriver(tmp_path / "killed", 0, 4, "result")]
        return sweep(train, s3.format("runs"), 1, callbacks, checkpoint_config=keeping(1), resume="AUTO")

    run_until_killed(run)
    run()
    assert [step for _, step in notes(tmp_path / "log")] == [1, 2, 3, 4, 4, 5]
    experiment = raytrack.load(s3.format("runs/sweep"))
    assert experiment.history()["val/pass_k"].to_pylist() == [0.1, 0.9, 0.2, 0.3, 0.4]
    assert len([name for name in open_sweep(experiment).trials[0].folder.folders() if "checkpoint" in name]) == 2
    filesystem, path = FileSystem.from_uri(CliRunner().invoke(main, ["best", s3.format("runs/sweep")]).output.strip())
    assert filesystem.open_input_stream(f"{path}/weights").read() == b"2"


def test_a_users_filesystem_that_fills_up_for_a_while(tmp_path, cluster, said):
    class FillDisk(tune.Callback):
        def on_trial_save(self, iteration, trials, trial, **info):
            step = trial.last_result["training_iteration"]
            disk.full = step < 4 and "journal"
            seen.append(len(list(tmp_path.glob("runs/sweep/*/checkpoint_*"))))

    disk, seen = Faulty(tmp_path), []
    options = {"storage_filesystem": disk.filesystem, "checkpoint_config": keeping(1)}
    analysis = sweep(scripted([vals(1, 2, 3, 4, 5)]), "runs", 1, [TrackingCallback(), FillDisk()], **options)
    assert seen == [1, 2, 3, 4, 1]
    assert said("No space left") and said("works again")
    assert len(raytrack.load(analysis).history()) == 5


def test_a_trial_outlives_its_node(tmp_path, own_cluster):
    def train(config):
        start = resumed_step()
        for step in range(start + 1, 7):
            if step == 4 and not start:
                time.sleep(300)
            report(step, vals(1 / step)[0] | {"node": ray.get_runtime_context().get_node_id()})

    class KillNode(tune.Callback):
        def on_trial_save(self, iteration, trials, trial, **info):
            if trial.last_result["training_iteration"] == 3:
                nodes.remove_node(doomed, allow_graceful=False)
                nodes.add_node(num_cpus=1)

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, "_system_config": quick})
    try:
        ray.init(address=nodes.address)  # First, or the driver may attach to the node that dies.
        doomed = nodes.add_node(num_cpus=1)
        analysis = sweep(
            train, tmp_path, 1, [TrackingCallback(), KillNode()], max_failures=1, checkpoint_config=keeping(1)
        )
    finally:
        ray.shutdown()
        nodes.shutdown()
    assert (on_disk(analysis.trials[0]), logged_steps(analysis.trials[0])) == ([1, 6], [1, 2, 3, 4, 5, 6])
    assert len(set(raytrack.load(analysis).history()["node"].to_pylist())) == 2
