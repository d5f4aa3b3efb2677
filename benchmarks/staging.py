"""How long the loop stands still to stage a state, beside a bare copy of its tensors into reused buffers.

The state is a model of 4 MiB layers and its Adam optimizer. The two are timed by turns, and the medians are shown.
The first save, which allocates the buffers, is shown apart.
"""

from statistics import median

import torch

from benchmarks.common import table, timed
from raytrack.state.staging import Stager


def state_of(gibibytes, device):
    # A layer is 12 MiB with Adam's two moments.
    layers = [torch.nn.Linear(1024, 1024, device=device) for _ in range(round(gibibytes * 1024 / 12))]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, 1024, device=device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer, "step": 1}


def stall(gibibytes, device, repeats=15):
    state, stager, on_gpu = state_of(gibibytes, device), Stager(), device == "cuda"
    moments = [tensor for each in state["optimizer"].state.values() for tensor in each.values()]
    tensors = [*state["model"].state_dict().values(), *moments]
    buffers = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=on_gpu) for tensor in tensors]

    def copy():
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=on_gpu)
        if on_gpu:
            torch.cuda.synchronize()

    def stage():
        stager.stage(state).release()

    first_peer, first = timed(copy), timed(stage)
    ours, peer = map(median, zip(*[(timed(stage), timed(copy)) for _ in range(repeats)], strict=True))
    what = f"{gibibytes} GiB in {len(tensors):,} tensors on {torch.cuda.get_device_name() if on_gpu else 'a CPU'}"
    return [
        [f"Stage {what}", f"{ours * 1e3:.0f} ms", f"{peer * 1e3:.0f} ms", f"{ours / peer:.2f}x"],
        ["The first time", f"{first * 1e3:.0f} ms", "" if on_gpu else f"{first_peer * 1e3:.0f} ms", ""],
    ]


def main():
    table(stall(1, "cpu"))
    if torch.cuda.is_available():
        table(stall(4, "cuda"))
    else:
        print("There is no GPU, so staging from one is not measured.\n")


if __name__ == "__main__":
    main()
