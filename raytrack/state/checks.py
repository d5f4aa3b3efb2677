"""Find, at the first save, what would otherwise go wrong only at a resume. The ``Stager`` calls this."""

import io
import pickle
from typing import Any

import torch

from raytrack._log import Once
from raytrack.state import pickling
from raytrack.state.fingerprints import left_out, listed
from raytrack.state.layout import LARGE, Parts
from raytrack.state.objects import has_state_dict, is_tensor, memory, parameters
from raytrack.state.values import can_fill, is_mutable


class Checks:
    """Checks each entry of a state once, when it first appears."""

    def __init__(self) -> None:
        self._once = Once()
        self._passed: set[tuple[str, type]] = set()

    def check(self, parts: Parts) -> None:
        for name, value in [*parts.objects.items(), *parts.unusual.items()]:
            if (name, type(value)) not in self._passed:
                self._check(name, value, parts)
                self._passed.add((name, type(value)))

    def _check(self, name: str, value: Any, parts: Parts) -> None:
        if has_state_dict(value) and not hasattr(value, "load_state_dict"):
            raise TypeError(f"{name!r} in the state has a state_dict but no load_state_dict, so it could not be loaded")
        if isinstance(value, torch.nn.Module):
            _require_weights(name, value, parts)
        elif isinstance(value, torch.optim.Optimizer):
            self._warn_of_unsaved_parameters(name, value, parts)
        if name in parts.unusual:
            self._warn_if_replaced(name, value, parts)
            _require_unpickling(name, value)

    def _warn_of_unsaved_parameters(self, name: str, optimizer: torch.optim.Optimizer, parts: Parts) -> None:
        trained = [parameter for parameter in parameters(optimizer) if is_tensor(parameter) and parameter.requires_grad]
        absent = [place for place in map(memory, trained) if place and place not in parts.first_names]
        if absent:
            self._once.warn(
                name,
                f"{name!r} trains {len(absent)} parameters that are not in the state, so load_state will not "
                "restore them. Add their module to the state.",
            )

    def _warn_if_replaced(self, name: str, value: Any, parts: Parts) -> None:
        is_in_object = any(name.startswith(f"{owner}.") for owner in parts.objects)
        if is_mutable(value) and not (can_fill(value) or is_in_object):
            self._once.warn(
                type(value),
                f"{name!r} in the state is a {type(value).__name__}, which load_state cannot restore in place. It will "
                "be replaced, so read it from the state after load_state, or give it state_dict and load_state_dict.",
            )


def _require_weights(name: str, module: Any, parts: Parts) -> None:
    """Raise if this module's ``state_dict`` lacks weights that are being trained."""
    stage = getattr(module, "zero_optimization_stage", None)
    if (stage and stage() == 3) or any(hasattr(parameter, "ds_id") for parameter in module.parameters()):
        raise ValueError(
            f"{name!r} in the state is sharded by DeepSpeed ZeRO-3, so its state_dict has no weights. Save with the "
            "engine's save_checkpoint, and report that folder with checkpoint= and move=True."
        )
    stepped: set[int] = set()
    for owner in parts.objects.values():
        if isinstance(owner, torch.optim.Optimizer):
            stepped.update(map(id, parameters(owner)))
    if name in parts.unusual or not any(key.startswith(f"{name}.") for key in parts.paths):
        return  # It is pickled whole.
    # A frozen part may have been left with requires_grad, so only what is seen to be trained counts.
    trained = {key for key, weight in module.named_parameters() if id(weight) in stepped or weight.grad is not None}
    saved = [tensor for key, tensor in parts.tensors.items() if key.startswith(f"{name}.")]
    absent = [f"{name}.{key}" for key in left_out(module, saved) if key in trained]
    if absent:
        raise ValueError(f"the state_dict of {name!r} leaves out {listed(absent)}, which are trained")


class _Shallow(pickle.Pickler):
    """Leaves large tensors out, which always load."""

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) and value.nbytes >= LARGE:
            return torch.empty, (0,)
        return NotImplemented


def _require_unpickling(name: str, value: Any) -> None:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    with pickling.loading_again(repr(name)):
        _Shallow(stream, 5, buffer_callback=buffers.append).dump(value)
        pickle.loads(stream.getvalue(), buffers=buffers)
