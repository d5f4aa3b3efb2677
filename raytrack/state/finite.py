"""Find the weights in a state that are not finite. A save asks on its writer's thread, and so do the trainers."""

from collections.abc import Iterable, Mapping

import torch

from raytrack.state.layout import Parts
from raytrack.state.objects import identity, is_tensor, local

_IN_A_STATE_DICT = ("weight", "bias")
_AT_THE_TOP = ("w", "weights", "params", "parameters", "model", "policy", "theta")


def weights_in(parts: Parts) -> set[str]:
    """Name the tensors that are weights. A buffer, an optimizer's state or a statistic may rightly hold a NaN."""
    modules = [owner for owner in parts.objects.values() if isinstance(owner, torch.nn.Module)]
    of_modules = {identity(weight) for module in modules for weight in module.parameters() if _is_plain(weight)}
    names = set()
    for name, tensor in parts.tensors.items():
        is_parameter = isinstance(tensor, torch.nn.Parameter) or parts.identities[name] in of_modules
        if is_parameter or name in _AT_THE_TOP or name.rpartition(".")[2] in _IN_A_STATE_DICT:
            names.add(name)
    return names


def first_not_finite(tensors: Mapping[str, object], names: Iterable[str]) -> str | None:
    """Return the first of these ``names`` whose tensor has diverged."""
    for name in sorted(names):
        if has_diverged([tensors.get(name)]):
            return name
    return None


def has_diverged(tensors: Iterable[object]) -> bool | None:
    """Tell whether this rank's part of any tensor has a NaN or +inf. ``None`` if there was nothing to look at.

    A mask or a forbidden transition is -inf on purpose. The host waits once for each device.
    """
    peaks: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if not (isinstance(tensor, torch.Tensor) and _is_plain(tensor)):
            continue
        part = local(tensor)
        if part.is_floating_point() and part.element_size() > 1 and part.numel():  # torch has no max of 8-bit floats.
            peaks.setdefault(part.device, []).append(part.max())
    if not peaks:
        return None
    return not all(bool(torch.stack(of_device).max() < torch.inf) for of_device in peaks.values())


def _is_plain(tensor: torch.Tensor) -> bool:
    """Leave out sparse, quantized, lazy and offloaded tensors, whose values cannot be read like this."""
    return is_tensor(tensor) and not tensor.is_meta
