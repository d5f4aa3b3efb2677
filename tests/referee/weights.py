"""Reads and compares the weights that the trainers save."""

from pathlib import Path

import numpy as np

Weights = dict[str, list[float]]
FILE_NAMES = ("adapter_model.safetensors", "model.safetensors", "checkpoint.ckpt")


def read_weights(path: Path) -> Weights:
    """Read a file of weights, or the one in a checkpoint's folder. Where there is none, the result is empty."""
    if path.is_dir():
        for name in FILE_NAMES:
            if (path / name).exists():
                return read_weights(path / name)
        return {}
    if not path.exists():
        return {}
    if path.suffix == ".ckpt":
        import torch

        tensors = torch.load(path, weights_only=False)["state_dict"]
    else:
        import safetensors.numpy

        tensors = safetensors.numpy.load_file(path)
    return {name: tensor.flatten().tolist() for name, tensor in tensors.items()}


def are_equal(first: Weights, second: Weights) -> bool:
    """Allows for rounding, and for far less than one step of the slowest config."""
    if first.keys() != second.keys():
        return False
    return all(np.allclose(first[name], second[name], rtol=0, atol=1e-6) for name in first)
