import os
from contextlib import ExitStack

import pytest

from tests.stacks import launchers
from tests.stacks.project import Project, write_model


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder)
    return folder


@pytest.fixture(scope="package")
def warm(local_only):
    """``warm(with_deepspeed)`` starts that launcher, once for all tests."""
    started = {}

    def start(with_deepspeed):
        if with_deepspeed not in started:
            started[with_deepspeed] = running.enter_context(launchers.warm(with_deepspeed))
        return started[with_deepspeed]

    with ExitStack() as running:
        yield start


@pytest.fixture
def project(tmp_path, model, warm, monkeypatch):
    """``project(stack, trainer)`` runs on two CPU ranks, or with ``device="cuda"`` on up to two GPUs."""

    def make(stack, trainer, device="cpu", launcher=None, **settings):
        with_deepspeed = launchers.needs_deepspeed(stack)
        if with_deepspeed:
            if not launchers.has_deepspeed():
                pytest.skip("`make deepspeed` installs DeepSpeed for these tests")
            for name, value in launchers.deepspeed_variables(os.environ["PYTHONPATH"], device).items():
                monkeypatch.setenv(name, value)
        gpus = []
        if device == "cuda":
            gpus = _visible_gpus()[:2]
            launcher = launchers.torchrun(len(gpus))
            settings["full_determinism"] = True
        return Project(tmp_path, model, launcher or warm(with_deepspeed), gpus, stack, trainer, **settings)

    return make


def _visible_gpus():
    import torch

    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return list(range(torch.cuda.device_count()))
