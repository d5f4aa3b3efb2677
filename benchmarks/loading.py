"""How long a new process takes to load 512 MiB of state, imports included: raytrack beside ``torch.load``.

``drains`` has a state of bare tensors. A real one has an optimizer, and making that imports most of what torch's
distributed checkpoints need. The files are on local disk, and in the system's cache.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import median_and_range, table

PROGRAM = """
import sys, time
import torch

kind, side, action, folder = sys.argv[1:]
if kind == "tensors":
    state = {f"layer{at}": torch.ones(2**22) for at in range(32)}
else:
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2080) for _ in range(10)), torch.nn.Linear(2048, 1040))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

if action == "save":
    from pyarrow.fs import LocalFileSystem
    from raytrack.session.checkpoints import stage

    plain = state
    if kind != "tensors":
        sum(parameter.sum() for parameter in model.parameters()).backward()
        state["optimizer"].step()
        plain = {name: part.state_dict() for name, part in state.items()}
    stage(state).write(LocalFileSystem(), f"{folder}/ours", 0, 1, lambda part: [part])
    torch.save(plain, f"{folder}/state.pt")
    sys.exit()

from ray.tune import Checkpoint  # A trial's process has this already.

began = time.perf_counter()
if side == "raytrack":
    from raytrack.session.checkpoints import restore

    restore(state, Checkpoint.from_directory(f"{folder}/ours"), 0)
else:
    saved = torch.load(f"{folder}/state.pt")
    if kind != "tensors":
        for name, part in state.items():
            part.load_state_dict(saved[name])
print(time.perf_counter() - began)
"""
KINDS = {"tensors": "bare tensors", "adamw": "a model and its AdamW"}


def run(*arguments):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[1], check=True, stdout=subprocess.PIPE, text=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    rows = []
    for kind, label in KINDS.items():
        seconds = {"raytrack": [], "stock": []}
        with tempfile.TemporaryDirectory() as folder:
            run(kind, "both", "save", folder)
            for _ in range(args.runs):
                for side, times in seconds.items():
                    times.append(float(run(kind, side, "load", folder)))
        rows.append([label, *map(median_and_range, seconds.values())])
    table(rows, ["loading, s", "raytrack", "torch.load"])


if __name__ == "__main__":
    main()
