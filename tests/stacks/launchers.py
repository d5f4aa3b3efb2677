"""The stacks by name, and how their ranks are started. The referee and the benchmarks use this too."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RIG = Path(__file__).with_name("rig")
DEEPSPEED = Path(sys.prefix, "deepspeed")  # Where `make deepspeed` installs it.
STACKS = ("zero2", "zero3", "zero3_sharded", "fsdp2", "fsdp2_sharded")  # Each is a file in the rig.
_PRELOADED = (
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "trl.trainer.grpo_trainer",
    "torch.distributed.checkpoint.state_dict",
    "ray.tune",
    "raytrack.integrations.trl",
)


def needs_deepspeed(stack: str) -> bool:
    return stack.startswith("zero")


def has_deepspeed() -> bool:
    return (DEEPSPEED / ".installed").exists()


def settings_of(stack: str) -> dict[str, str]:
    """Return the training arguments that choose this stack."""
    file = str(RIG / f"{stack}.json")
    if needs_deepspeed(stack):
        return {"deepspeed": file}
    return {"fsdp": "full_shard", "fsdp_config": file}


def deepspeed_variables(path: str | None, device: str = "cpu") -> dict[str, str]:
    """Return the variables with which a program finds DeepSpeed and its compiled op. ``path`` is its PYTHONPATH."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [path, str(DEEPSPEED)])),
        "DS_ACCELERATOR": device,
        "TORCH_EXTENSIONS_DIR": str(DEEPSPEED / "ops"),
    }


def torchrun(ranks: int) -> list[str]:
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]


@contextmanager
def warm(with_deepspeed: bool) -> Iterator[list[str]]:
    """Start ``rig/warm.py``, and give the words that go before a script to run it on two CPU ranks."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "USE_HUB_KERNELS": "0"}
    modules = list(_PRELOADED)
    if with_deepspeed:
        variables |= deepspeed_variables(variables.get("PYTHONPATH"))
        modules.append("deepspeed")
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        command = [sys.executable, "-u", RIG / "warm.py", address, *modules]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=variables, text=True, **pipes) as launcher:
            if "ready\n" not in launcher.stdout:
                raise RuntimeError("the launcher did not start")
            yield [sys.executable, "-I", "-S", str(RIG / "launch.py"), address]
