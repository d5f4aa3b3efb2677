"""Save a model as FSDP2, verl and ZeRO-3 do, on two CPU ranks, for the export's benchmark and its tests.

Each kind goes through its library's own save, into a folder of its name.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def variables():
    """The environment in which DeepSpeed and verl can be imported, where ``make`` has installed them."""
    deepspeed = Path(sys.prefix, "deepspeed")
    path = [ROOT, deepspeed, ROOT / "tests/verl/rig", Path(sys.prefix, "verl")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "DS_ACCELERATOR": "cpu",
        "TORCH_EXTENSIONS_DIR": str(deepspeed / "ops"),
        "VERL_USE_EXTERNAL_MODULES": "verl_cpu",
        "VERL_PLATFORM": "cpu",
        "VERL_ENGINE_DEVICE": "cuda",
    }


def is_installed(library):
    return Path(sys.prefix, library, library).is_dir()


def save(model, folder, kinds):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "benchmarks.sharding", str(model), str(folder), *kinds]
    done = subprocess.run(command, env=os.environ | variables(), capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise RuntimeError(done.stderr[-4000:])


def _sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("fsdp",)))


def with_lora(model):
    import peft
    import torch

    torch.manual_seed(0)
    settings = {"r": 2, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def _fsdp(model, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    model.config.save_pretrained(folder)
    dcp.save({"model": get_model_state_dict(_sharded(model))}, checkpoint_id=folder / "pytorch_model_fsdp_0")


def _verl(model, folder):
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    contents = {"save_contents": ["model"], "load_contents": ["model"]}
    FSDPCheckpointManager(_sharded(model), checkpoint_config=contents).save_checkpoint(str(folder / "actor"))


def _verl_lora(model, folder):
    _verl(with_lora(model), folder)


def _zero3(model, folder):
    import deepspeed
    import torch

    model.config.save_pretrained(folder)
    config = {
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**6},
        "bf16": {"enabled": model.dtype is torch.bfloat16},
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
    engine.save_checkpoint(str(folder))


def main():
    import torch.distributed as dist
    import transformers

    model, folder, *kinds = sys.argv[1:]
    dist.init_process_group("gloo")
    for kind in kinds:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
        {"fsdp": _fsdp, "verl": _verl, "verl_lora": _verl_lora, "zero3": _zero3}[kind](loaded, Path(folder, kind))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
