"""What it adds to a call of ``wandb.log`` that the call is a report, beside the same script run alone.

The script logs ten numbers 2,000 times without a break, offline. The trial takes each row through real Tune meanwhile.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from ray import tune

import raytrack
from benchmarks.common import start_ray, table

CALLS, RUNS = 2000, 5
SCRIPT = f"""
import sys, time, wandb
wandb.init(dir=sys.argv[1])
began = time.perf_counter()
for step in range({CALLS}):
    wandb.log({{f"m{{at}}": 0.5 * step for at in range(10)}})
print((time.perf_counter() - began) / {CALLS}, file=open(sys.argv[2], "a"))
"""


def shown(seconds):
    return f"{1000 * median(seconds):.2f} ms ({1000 * min(seconds):.2f} to {1000 * max(seconds):.2f})"


def main():
    os.environ["WANDB_MODE"] = "offline"
    start_ray()
    with tempfile.TemporaryDirectory() as root:
        command = [sys.executable, "-c", SCRIPT, root]
        options = {"num_samples": RUNS, "max_concurrent_trials": 1, "reuse_actors": True, "verbose": 0}
        trainable = raytrack.as_command([*command, f"{root}/swept"])
        began = time.perf_counter()
        analysis = tune.run(trainable, storage_path=root, callbacks=[raytrack.TrackingCallback()], **options)
        sweep_seconds = time.perf_counter() - began
        rows = len(raytrack.load(analysis).history())
        began = time.perf_counter()
        for _ in range(RUNS):
            subprocess.run([*command, f"{root}/alone"], check=True, capture_output=True)
        alone_seconds = time.perf_counter() - began
        swept, alone = ([*map(float, Path(root, name).read_text().split())] for name in ("swept", "alone"))
    added = f"{1000 * (median(swept) - median(alone)):+.2f} ms, {median(swept) / median(alone):.2f}x"
    whole = [f"{sweep_seconds / RUNS:.1f} s", f"{alone_seconds / RUNS:.1f} s", f"{rows // RUNS} rows stored"]
    table([["a call of wandb.log", shown(swept), shown(alone), added], ["the whole trial", *whole]])


if __name__ == "__main__":
    main()
