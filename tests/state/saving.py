"""What the tests of saving share: a small training run, and storage that fails."""

import io
from pathlib import Path

import pyarrow as pa
import torch
from fsspec.implementations.local import LocalFileSystem as FsspecDisk
from pyarrow.fs import FSSpecHandler, LocalFileSystem, PyFileSystem
from torch.utils._python_dispatch import TorchDispatchMode

from raytrack.state.loading import load
from raytrack.state.staging import Stager

DISK = LocalFileSystem()


class Copies(TorchDispatchMode):
    """The tensors that are copied into. Holding them keeps the allocator from giving out an address twice."""

    def __init__(self):
        super().__init__()
        self.targets = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation == torch.ops.aten.copy_.default:
            self.targets.append(args[0])
        return operation(*args, **(kwargs or {}))


def write(staged, path, filesystem=DISK):
    return staged.write(filesystem, str(path), 0, 1, lambda item: [item])


def save(state, path, filesystem=DISK):
    return write(Stager().stage(state), path, filesystem)


def loaded(state, path, **options):
    load(state, DISK, str(path), **options)
    return state


def network(seed):
    torch.manual_seed(seed)
    # The last layer's one row leaves a second rank with an empty shard.
    return torch.nn.Sequential(torch.nn.Linear(4, 65), torch.nn.Tanh(), torch.nn.Linear(65, 65), torch.nn.Linear(65, 1))


def run_of(model, seed=0, optimizer=torch.optim.AdamW):
    optimizer = optimizer(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    data = torch.Generator().manual_seed(seed)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data, "step": 0}


def train(run, steps):
    device = next(run["model"].parameters()).device
    for _ in range(steps):
        run["optimizer"].zero_grad()
        run["model"](torch.randn(8, 4, generator=run["data"]).to(device)).square().mean().backward()
        run["optimizer"].step()
        run["scheduler"].step()
        run["step"] += 1
    return run


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def failing(at, file):
    """The local disk, but for an error at each "write" or "close" of the files with this in their name."""

    def reach(operation, path):
        if operation == at and file in path.rpartition("/")[2]:
            Path(path).unlink(missing_ok=True)  # A bucket keeps nothing of an upload that failed.
            raise OSError("the bucket is gone")

    class File(io.FileIO):
        def write(self, data):
            reach("write", self.name)
            return super().write(data)

        def close(self):
            if not self.closed:
                super().close()
                reach("close", self.name)

    class Handler(FSSpecHandler):
        def open_output_stream(self, path, metadata):
            return pa.PythonFile(File(path, "w"), mode="w")

    return PyFileSystem(Handler(FsspecDisk()))
