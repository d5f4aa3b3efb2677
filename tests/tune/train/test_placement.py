"""Where the workers of ``as_trainable`` go, on clusters that grow and lose nodes."""

import logging
import time

import pytest
import ray
from ray.cluster_utils import Cluster
from ray.train import ScalingConfig
from ray.util import placement_group_table

import raytrack
from raytrack import as_trainable, session
from tests.loops import drain, eventually, in_another_driver, logged_steps, note, notes, report, resumed_step, sweep

HEAD_NODE = "node:__internal_head__"


@pytest.fixture
def nodes(own_cluster):
    """A cluster of a head node that has no CPUs to give."""
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    ray.init(address=cluster.address, logging_level=logging.ERROR)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def groups(state):
    """The CPUs of each placement group that has any, and is in this state."""
    found = [group["bundles"].values() for group in placement_group_table().values() if group["state"] == state]
    return [cpus for bundles in found if (cpus := sum(bundle.get("CPU", 0) for bundle in bundles))]


def this_node():
    return ray.get_runtime_context().get_node_id()


@pytest.mark.parametrize(("room", "cpus"), [(2, 1), (5, 0.4), (13, 0.15)])
def test_no_more_trials_get_resources_than_fit_and_the_head_node_stays_open(cluster, room, cpus):
    request = as_trainable(print, ScalingConfig(resources_per_worker={"CPU": cpus})).default_resource_request({})
    asked = [request.to_placement_group() for _ in range(room + 1)]
    try:
        ready, _ = ray.wait([group.ready() for group in asked], num_returns=room, timeout=60)
        assert len(ready) == room
        # Train and Ray Data each start an actor that asks for this, and wait for it without a word.
        ray.get(ray.remote(num_cpus=0, resources={HEAD_NODE: 0.001})(lambda: None).remote(), timeout=60)
        assert sorted(placement_group_table(group)["state"] for group in asked) == ["CREATED"] * room + ["PENDING"]
    finally:
        for group in asked:
            ray.util.remove_placement_group(group)


def test_resources_set_around_the_trainable_are_refused(cluster, tmp_path):
    trainable = ray.tune.with_resources(as_trainable(print, ScalingConfig(num_workers=2)), {"CPU": 1})
    trial = sweep(trainable, tmp_path, raise_on_failed_trial=False).trials[0]
    assert "takes its resources from scaling_config" in str(trial.get_error())


@pytest.mark.slow
def test_an_empty_cluster_is_asked_for_every_trials_workers_at_once(nodes, tmp_path):
    in_another_driver(lambda: sweep(as_trainable(print, ScalingConfig(num_workers=2)), tmp_path, 3))
    eventually(lambda: groups("PENDING") == [2, 2, 2])
    nodes.add_node(num_cpus=4)
    eventually(lambda: (groups("CREATED"), groups("PENDING")) == ([2, 2], [2]))


@pytest.mark.slow
def test_trials_train_side_by_side_on_a_node_that_joins_later(nodes, tmp_path):
    def train(config):
        note(tmp_path / "log", config["i"])
        eventually(lambda: len(notes(tmp_path / "log")) == 2)
        session.report({})

    driver = in_another_driver(lambda: sweep(as_trainable(train, ScalingConfig()), tmp_path, 2))
    eventually(lambda: groups("PENDING") == [1, 1])
    nodes.add_node(num_cpus=2)
    assert driver.wait(200) == 0


@pytest.mark.slow
def test_a_preempted_worker_resumes_from_its_newest_checkpoint_and_is_no_failure(nodes, tmp_path):
    def train(config):
        start = resumed_step()
        note(tmp_path / "log", start, this_node() == doomed_id)
        for step in range(start + 1, 6):
            report(step, {"step": step})
            if step == 3 and this_node() == doomed_id:
                time.sleep(300)

    class Preempt(ray.tune.Callback):
        def on_trial_save(self, iteration, trials, trial, **info):
            if trial.last_result["step"] == 3:
                drain(doomed_id, seconds=0)
                nodes.add_node(num_cpus=1)
                nodes.remove_node(doomed)

    doomed = nodes.add_node(num_cpus=1)
    doomed_id = doomed.node_id
    callbacks = [raytrack.TrackingCallback(), Preempt()]
    analysis = sweep(as_trainable(train, ScalingConfig()), tmp_path, 1, callbacks, max_failures=0)
    assert notes(tmp_path / "log") == [[0, True], [3, False]]
    assert raytrack.load(analysis).history()["step"].to_pylist() == logged_steps(analysis.trials[0]) == [1, 2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(ScalingConfig, "elasticity_enabled"), reason="this Ray has no elastic training")
def test_an_elastic_range_runs_at_its_lower_end_and_says_so(cluster, tmp_path, said):
    def train(config):
        session.report({"size": ray.train.get_context().get_world_size()})

    trainable = as_trainable(train, ScalingConfig(num_workers=(1, 2), elastic_resize_monitor_interval_s=0))
    assert raytrack.load(sweep(trainable, tmp_path)).history()["size"].to_pylist() == [1]
    assert said("num_workers=(1, 2)", "fixed size of 1")


@pytest.mark.slow
def test_a_strict_strategy_binds_only_the_workers(nodes, tmp_path):
    nodes.add_node(num_cpus=2)
    trainable = as_trainable(lambda: session.report({}), ScalingConfig(num_workers=2, placement_strategy="STRICT_PACK"))
    assert logged_steps(sweep(trainable, tmp_path).trials[0]) == [1]
