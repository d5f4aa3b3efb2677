"""``notices=``. The clouds' metadata services are the stand-ins of ``test_metadata.py``."""

import os
import signal
import threading

import pytest
import ray
from ray import tune
from ray.cluster_utils import Cluster

from raytrack import TrackingCallback
from raytrack.tune import notices
from tests.conftest import slow
from tests.loops import eventually, in_another_driver, note, notes, report, sweep
from tests.tune.test_metadata import service  # noqa: F401
from tests.tune.test_notices import At, asking, each_step_once

pytestmark = pytest.mark.ray


@pytest.mark.parametrize("source", ["oracle", True, 30])
def test_another_source_is_refused(source):
    with pytest.raises(ValueError, match="notices must be"):
        TrackingCallback(notices=source)


@pytest.mark.parametrize("cloud", ["aws", *slow("gcp", "azure")])
def test_a_notice_for_the_drivers_node_ends_the_sweep_as_sigterm_does(tmp_path, cluster, service, cloud):  # noqa: F811
    def run(notices):
        callbacks = [TrackingCallback(notices=notices), At(5, tmp_path / "sent", (tmp_path / "doomed").touch)]
        return sweep(asking(tmp_path / "log", 3), tmp_path, 1, callbacks, resume="AUTO")

    endpoints = {
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": service.url,
        "GCE_METADATA_HOST": service.host,
        "AZURE_POD_IDENTITY_AUTHORITY_HOST": service.url,
    }
    assert in_another_driver(lambda: run(cloud), endpoints).wait(100) == 128 + signal.SIGTERM
    run(None)
    assert each_step_once(tmp_path / "log")


@pytest.mark.slow
def test_a_watcher_without_an_answer_warns_once(tmp_path, cluster, said):
    def broken():
        note(tmp_path / "asked")
        raise OSError("no route")

    def train(config):
        eventually(lambda: len(notes(tmp_path / "asked")) > 2)
        report(1, {})

    sweep(train, tmp_path, callbacks=[TrackingCallback(notices=broken)])
    assert len(said("could not be asked", "no route")) == 1


class Unloadable:
    """A function whose module the nodes lack."""

    def __call__(self):
        return None

    def __reduce__(self):
        return __import__, ("only_on_the_driver",)


@pytest.mark.slow
@pytest.mark.parametrize(("ask", "problem"), [(Unloadable(), "only_on_the_driver"), (lambda: os._exit(1), "for 5 s")])
def test_a_watcher_that_cannot_start_or_keeps_dying_warns_once(tmp_path, cluster, said, monkeypatch, ask, problem):
    class Tell(tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            if said("could not be asked"):
                (tmp_path / "warned").touch()

    monkeypatch.setattr(notices, "_ANSWER_SECONDS", 90 if isinstance(ask, Unloadable) else 5)
    callbacks = [TrackingCallback(notices=ask), Tell()]
    sweep(lambda config: eventually((tmp_path / "warned").exists), tmp_path, 1, callbacks)
    assert len(said("could not be asked", problem)) == 1


@pytest.mark.slow
def test_a_notice_moves_the_trial_of_a_node_that_joined_later_and_keeps_it_off(tmp_path, own_cluster):
    def seconds_left():
        return 60 if (tmp_path / ray.get_runtime_context().get_node_id()).exists() else None

    def doom():
        (tmp_path / notes(tmp_path / "log")[0][1]).touch()
        nodes.add_node(num_cpus=1)

    nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False}, shutdown_at_exit=False)
    try:
        ray.init(address=nodes.address)
        threading.Timer(2, nodes.add_node, kwargs={"num_cpus": 2}).start()
        callbacks = [TrackingCallback(notices=seconds_left), At(5, tmp_path / "doomed", doom)]
        analysis = sweep(asking(tmp_path / "log", 3), tmp_path, 1, callbacks)
    finally:
        ray.shutdown()
        nodes.shutdown()
    first, *_, last = (node for _, node in notes(tmp_path / "log"))
    assert each_step_once(tmp_path / "log") and analysis.trials[0].num_failures == 0 and first != last
