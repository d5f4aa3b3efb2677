"""Workers on every GPU of the machine, over NCCL. The same cases run on four CPU workers, over gloo."""

import os
import signal
from functools import partial

import pytest
import ray
import torch
from ray.train import ScalingConfig

import raytrack
from raytrack import reduce, session
from tests.loops import first_time, sweep

GPUS = torch.cuda.device_count()
ON_GPUS = pytest.param(True, marks=[pytest.mark.cuda, pytest.mark.skipif(not GPUS, reason="there is no GPU")])
pytestmark = pytest.mark.parametrize("use_gpu", [ON_GPUS, pytest.param(False, marks=pytest.mark.slow)])


@pytest.fixture
def scaling(own_cluster, use_gpu):
    workers = 4
    if use_gpu:
        workers = GPUS
    ray.init(address="local", num_cpus=workers + 1, include_dashboard=False)
    return ScalingConfig(num_workers=workers, use_gpu=use_gpu)


def test_workers_save_in_the_background_and_resume_after_a_kill(tmp_path, scaling, use_gpu):
    def train():
        import ray.train.torch

        assert torch.distributed.get_backend() == ("nccl" if use_gpu else "gloo")
        torch.manual_seed(0)
        device, timer = ray.train.torch.get_device(), raytrack.Timer()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        state = {"model": model, "optimizer": optimizer, "step": 0}
        session.load_state(state)
        for step in range(state["step"] + 1, 7):
            state["step"] = step
            with timer("update"):
                optimizer.zero_grad()
                loss = model(torch.ones(4, device=device)).square().sum()
                loss.backward()
                optimizer.step()
            if state["step"] == 6 and first_time(tmp_path / "killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            saved = None if state["step"] == 4 else state
            session.report({"loss": reduce.mean(loss)}, state=saved, timer=timer, wait=False)

    trainable = raytrack.as_trainable(train, scaling)
    killed, whole = (raytrack.load(sweep(trainable, tmp_path / name, max_failures=1)) for name in "ab")
    assert killed.history()["loss"].to_pylist() == whole.history()["loss"].to_pylist()
    assert [one.step for one in killed.checkpoints()] == [1, 2, 3, 5, 6]


def test_trl_fits_and_validates(tmp_path, scaling, use_gpu):
    def train():
        from tests.integrations import tiny

        # Each worker takes two prompts a step, and TRL drops a batch that the data cannot fill.
        prompts = partial(tiny.prompts, 3 * scaling.num_workers)
        periods = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3}
        trainer = tiny.reinforced(tmp_path / "output", data=prompts, use_cpu=not use_gpu, **periods)
        raytrack.integrations.trl.fit(trainer, k=2)

    experiment = raytrack.load(sweep(raytrack.as_trainable(train, scaling), tmp_path))
    assert 0 <= experiment.best("val/pass_k").score("val/pass_k") <= 1 and not experiment.verify()
