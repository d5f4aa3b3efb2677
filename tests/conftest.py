"""Keeps Ray and W&B on this machine, and shares one Ray among the tests that need it."""

import contextlib
import logging
import os
import secrets
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parents[1]

# Ray reads these when it is imported. The token lets a test's second driver join the cluster.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(32),
)

# A shell's background job ignores SIGINT, and so would the drivers that the tests of Ctrl-C start.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def slow(*values):
    """Cases of a parametrised test that only ``make test-slow`` runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def pytest_collection_modifyitems(items):
    for item in items:
        if {"cluster", "own_cluster"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.ray)


@pytest.fixture(scope="session")
def local_only(tmp_path_factory):
    # ray.init asks cloud metadata addresses which cloud it is on, unless the home folder has a cluster config.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = {
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "HOME": str(home),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield
        if "ray" in sys.modules:
            sys.modules["ray"].shutdown()


@pytest.fixture
def cluster(local_only):
    import ray

    from tests.loops import end_other_drivers

    if not ray.is_initialized():
        ray.init(address="local", num_cpus=2, include_dashboard=False, logging_level=logging.ERROR)
    yield
    end_other_drivers()


@pytest.fixture
def own_cluster(local_only, monkeypatch):
    """For a test that starts Ray by itself. Without the variable, a script would join any Ray that is running."""
    import ray

    from tests.loops import end_other_drivers

    ray.shutdown()
    monkeypatch.setenv("RAY_ADDRESS", "local")
    yield
    end_other_drivers()
    ray.shutdown()


@pytest.fixture(scope="session")
def server():
    """``server(name)`` starts that store's server, once for all tests."""
    from tests.store import servers

    started = {}

    def start(name):
        try:
            return started.get(name) or started.setdefault(name, running.enter_context(servers.STORES[name]()))
        except servers.Absent as error:
            pytest.skip(str(error))

    with contextlib.ExitStack() as running:
        yield start


@pytest.fixture
def said(caplog):
    """The messages that raytrack has logged with all these words in them."""

    def find(*words):
        messages = [record.getMessage() for record in caplog.records if record.name == "raytrack"]
        return [message for message in messages if all(word in message for word in words)]

    return find


@pytest.fixture
def data():
    folder = Path(os.environ.get("RAYTRACK_TEST_DATA", ROOT.parent / "shared/data"))
    if not folder.is_dir():
        pytest.skip("the published results are not part of the repository; RAYTRACK_TEST_DATA names their folder")
    return folder
