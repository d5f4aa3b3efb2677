"""What DeepSpeed keeps in its own way, for ``StartingPoint`` to check and mend after a load."""

from typing import Any

import torch

from raytrack.integrations.common.classes import comes_from
from raytrack.state.fingerprints import Shards
from raytrack.state.objects import parameters


def shards(engine: Any, optimizer: torch.optim.Optimizer) -> Shards:
    """Collect this rank's pieces that neither the model nor the plain ``optimizer`` inside the engine shows."""
    if engine.zero_optimization_partition_weights():
        return Shards(_of_stage_3(engine, optimizer))
    if not engine.zero_load_from_fp32_weights():  # The config has the master weights made anew at each load.
        return Shards({})
    return Shards({f"master_weights.{index}": piece for index, piece in enumerate(parameters(optimizer))})


def _of_stage_3(engine: Any, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """Under ZeRO-3 each parameter is empty, and the optimizer lists its pieces only during a step."""
    if engine.optimizer.swap_optimizer or engine.optimizer.params_in_nvme_and_cpu:  # They are on a disk.
        return {}
    pieces = {}
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            pieces[name] = parameter.ds_tensor
    for index, master in enumerate(engine.optimizer.fp32_partitioned_groups_flat):
        pieces[f"master_weights.{index}"] = master
        for key, value in optimizer.state.get(master, {}).items():
            if isinstance(value, torch.Tensor):
                pieces[f"state.{index}.{key}"] = value
    return pieces


def clipping(prepared: Any) -> float | None:
    """Return the norm that gradients are clipped to, if the optimizer has it. ``prepared`` is accelerate's wrapper."""
    return getattr(prepared.optimizer, "clip_grad", None)


def restore_clipping(prepared: Any, norm: float | None) -> None:
    """Put the config's norm back. ZeRO-1 and ZeRO-2 load the checkpoint's."""
    if norm is not None:
        prepared.optimizer.clip_grad = norm


def follow_own_schedule(schedule: Any) -> None:
    """Set the rate that a schedule of DeepSpeed's has at this step. It loads only its place, and not its settings."""
    if comes_from(schedule, "deepspeed.") and schedule.last_batch_iteration >= 0:
        schedule.step(schedule.last_batch_iteration)
