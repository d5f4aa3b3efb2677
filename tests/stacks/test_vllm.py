"""GRPO with vLLM in the trainer's processes. These run only where vLLM is installed."""

import importlib.util

import pytest

from raytrack.command.process.program import ProgramFailed
from tests.stacks import launchers
from tests.stacks.project import STEPS
from tests.stacks.test_stacks import FURTHER, ON_GPUS

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="vLLM is not installed"),
    pytest.mark.timeout(1800),
]
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_CI_ENV": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
COLOCATED = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 64, "vllm_gpu_memory_utilization": 0.1}


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=FURTHER), pytest.param("cuda", marks=ON_GPUS)])
@pytest.mark.parametrize("stack", ["zero3", "fsdp2"])
def test_a_trial_scores_with_vllm_and_gives_it_the_resumed_weights(project, monkeypatch, stack, device):
    variables = LOCAL
    if device == "cpu":
        variables = LOCAL | ON_A_CPU
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    on_cpu = [*launchers.torchrun(2), str(launchers.RIG / "on_cpu.py")]
    project = project(stack, "trl", device, on_cpu, **COLOCATED)

    killed = project.trial()
    with pytest.raises(ProgramFailed) as failure:
        project.run(killed, die_at=3)
    assert killed.steps == [1, 2], failure.value

    resumed = project.run(project.trial(killed))
    assert resumed.steps == [*range(3, STEPS + 1)] and 0 <= resumed.rows[-1]["val"]["pass_k"] <= 1
    assert resumed.rows[0]["sampling/sampling_logp_difference/mean"] < 0.05
