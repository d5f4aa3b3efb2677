import time

import pytest
import ray
from click.testing import CliRunner
from ray import tune
from ray.cluster_utils import Cluster

import raytrack
from raytrack import TrackingCallback
from raytrack.cli import main
from raytrack.results.experiment import open_sweep
from raytrack.store.folder import Folder
from raytrack.store.plain_ray import checkpoint_folders
from tests.conftest import slow
from tests.loops import (
    Counter,
    KillDriver,
    first_time,
    keeping,
    logged_steps,
    note,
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
from tests.store.sweeps import Loop, by, describe, local
from tests.store.test_faults import NoListing


@pytest.mark.parametrize("store", ["gcs", *slow("local", "s3", "azure", "adlfs")])
def test_a_sweep_outlives_a_failed_trial_and_a_killed_driver(tmp_path, cluster, server, store, said):
    def run():
        train = scripted([vals(0.1, 0.9, 0.2, 0.3, 0.4, 0.5)], fail_at=4, log=tmp_path / "log")
        callbacks = [TrackingCallback(), KillDriver(tmp_path / "killed", 0, 5, "result")]
        options = {"checkpoint_config": keeping(1), "max_failures": 1, "resume": "AUTO"}
        return sweep(train, root.path, 1, callbacks, storage_filesystem=root.filesystem, **options)

    root = server(store).bucket / "runs"
    run_until_killed(run)
    experiment = raytrack.load(run())
    assert [step for _, step in notes(tmp_path / "log")] == [1, 2, 3, 4, 5, 5, 6]
    assert experiment.history()["val/pass_k"].to_pylist() == [0.1, 0.9, 0.2, 0.3, 0.4, 0.5]
    assert len(checkpoint_folders(open_sweep(experiment).trials[0].folder)) == 2
    assert not experiment.verify() and not said("removed by something")
    if uri := server(store).uri:
        best = CliRunner().invoke(main, ["best", uri.format("runs/sweep")]).output.strip()
        # It prints no key, and a client without one would ask a cloud for it. So only the path is taken.
        path = best.rpartition("://")[2].partition("?")[0]
        assert Folder(root.filesystem, path).read("weights") == b"2"


@pytest.mark.slow
def test_a_class_that_fails_on_gcs_resumes_from_its_last_checkpoint(tmp_path, cluster, server):
    class Failing(Counter):
        def step(self):
            if self.iteration == 3 and first_time(tmp_path / "failed"):
                raise RuntimeError("preempted")
            note(tmp_path / "log", self.state + 1)
            return super().step()

    options = {"checkpoint_config": keeping(1, checkpoint_frequency=1), "stop": {"training_iteration": 5}}
    analysis = sweep(Failing, server("gcs").uri.format("classes"), max_failures=1, **options)
    assert notes(tmp_path / "log") == [[1], [2], [3], [4], [5]]
    assert [one.step for one in raytrack.load(analysis).checkpoints()] == [5]


def test_an_unfit_store_is_refused_before_a_trial_starts(tmp_path, cluster):
    with pytest.raises(OSError, match="cannot use the py::faulty store"):
        sweep(scripted([vals(1)], log=tmp_path / "log"), "runs", storage_filesystem=NoListing(tmp_path).filesystem)
    assert not notes(tmp_path / "log")


def test_revalidate_returns_its_winner_from_read_only_storage(tmp_path, cluster, said):
    describe(tmp_path / "sweep", by("score"))
    Loop(local(tmp_path / "sweep/t")).start().scores(1, 2).finish()
    disk = Faulty(tmp_path)
    disk.full = "sweep"
    experiment = raytrack.load("sweep", filesystem=disk.filesystem)
    winner = raytrack.revalidate(experiment, lambda one, n: [[one.step == 1] * n] * 20, "score", k=1)
    assert winner.checkpoint.step == 1 and said("The winner could not be stored")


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


@pytest.mark.slow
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
