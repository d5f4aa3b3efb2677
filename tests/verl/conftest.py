import logging
import os
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.verl import task

INSTALLED = Path(sys.prefix, "verl")


@pytest.fixture
def importable(local_only, monkeypatch):
    """Programs can import verl, and it runs on the CPU."""
    if not (INSTALLED / ".installed").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make verl` installs verl for these tests")
    variables = {
        # verl's wheel has a package named tests too.
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, Path(__file__).with_name("rig"), INSTALLED])),
        "VERL_USE_EXTERNAL_MODULES": "verl_cpu",
        "VERL_PLATFORM": "cpu",
        "VERL_ENGINE_DEVICE": "cuda",
        "USE_HUB_KERNELS": "0",
        "TORCHDYNAMO_DISABLE": "1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def verl(importable, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task.write(tmp_path)


@pytest.fixture
def two_gpus(verl, own_cluster):
    """Ray counts them, but they are not there."""
    import ray

    ray.init(address="local", num_cpus=2, num_gpus=2, include_dashboard=False, logging_level=logging.ERROR)
