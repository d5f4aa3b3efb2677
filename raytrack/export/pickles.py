"""Read the tensors of a file that ``torch.save`` wrote, and run none of its code.

Lightning and DeepSpeed store the script's own objects beside the weights. ``weights_only`` refuses such a file, and a
plain load would import the script. Here every class but a tensor's is read as an ``_Ignored``.
"""

import pickle
import types
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from raytrack.export.tensors import Weight, Weights

_OF_TENSORS = {
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_tensor_v3"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch.storage", "UntypedStorage"),
    ("torch", "Size"),
    ("collections", "OrderedDict"),
}


class _Ignored:
    """Takes whatever a pickle does to an object, and keeps nothing."""

    def __new__(cls, *arguments: Any, **options: Any) -> "_Ignored":
        return super().__new__(cls)

    def __call__(self, *arguments: Any) -> "_Ignored":
        return self

    def _ignore(self, *arguments: Any, **options: Any) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in _OF_TENSORS:
            return super().find_class(module, name)
        return _Ignored


def weights_in(path: Path, key: str | None = None) -> Weights:
    """Map the state dict that a file is, or that it has under ``key``."""
    module = types.SimpleNamespace(Unpickler=_Unpickler, __name__=__name__)
    try:
        state = torch.load(path, map_location="cpu", mmap=True, weights_only=False, pickle_module=module)
    except (RuntimeError, pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{path.name} cannot be read: {error}") from None
    if key is not None and isinstance(state, dict):
        state = state.get(key)
    if type(state) not in (dict, OrderedDict):
        raise ValueError(f"{path.name} has no state dict")

    weights = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            weights[name] = Weight.of(value)
        elif isinstance(value, _Ignored) and not name.endswith("_extra_state"):
            raise ValueError(f"{name} in {path.name} is no plain tensor, so safetensors cannot hold it")
    return weights
