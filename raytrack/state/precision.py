"""Keep an optimizer's state in the precision that it was saved in.

torch's ``load_state_dict`` casts the state to its parameter's type. That rounds the float32 moments which Adafactor
and others keep for bfloat16 weights, so the resumed run would differ from the saved one.
"""

from collections.abc import Mapping
from typing import Any

import torch

from raytrack.state.fingerprints import Sample
from raytrack.state.objects import is_tensor, parameters


def undo_casts(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any], samples: Mapping[str, Sample]) -> None:
    """Put back each tensor of ``saved`` that the load has cast, unless its parameter's type has changed since."""
    for index, parameter in enumerate(parameters(optimizer)):
        for key, value in saved.get("state", {}).get(index, {}).items():
            loaded = optimizer.state.get(parameter, {}).get(key)
            sample = samples.get(f"state.{index}.{key}")
            if sample is None:
                continue
            _, dtype_at_save, _ = sample
            if dtype_at_save != str(parameter.dtype):
                continue
            if is_tensor(loaded) and loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)


def keep_through_next_load(optimizer: Any, samples: Mapping[str, Sample]) -> None:
    """Undo the casts of the next ``load_state_dict``, which a trainer calls. ``samples`` is the saved fingerprint."""
    # A wrapper that skips torch's __init__, as DeepSpeed's do, has no hooks and loads in its own way.
    if not hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):
        return
    pending: list[Mapping[str, Any]] = []

    def before(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        pending.append(saved)

    def after(_: torch.optim.Optimizer) -> None:
        if pending:
            undo_casts(optimizer, pending.pop(), samples)
            first_hook.remove()

    first_hook = optimizer.register_load_state_dict_pre_hook(before)
    optimizer.register_load_state_dict_post_hook(after)
