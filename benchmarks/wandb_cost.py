"""The CPU time and peak memory that W&B logging adds to 8 trials of 50 reports, offline.

Each variant runs in a fresh process with its own Ray. CPU is the whole machine's, so keep it otherwise idle.
Memory is the peak over samples of the proportional set size of that process and all below it.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import psutil

from benchmarks.common import busy_seconds, start_ray, table


def run(logger):
    from ray import tune

    def train(config):
        for step in range(50):
            tune.report({f"m{at}": step / (at + 1) for at in range(10)})

    start_ray()
    callbacks = []
    if logger == "raytrack":
        import raytrack

        callbacks = [raytrack.WandbCallback("benchmark")]
    elif logger == "ray":
        from ray.air.integrations.wandb import WandbLoggerCallback

        callbacks = [WandbLoggerCallback("benchmark")]
    with tempfile.TemporaryDirectory() as root:
        tune.run(train, num_samples=8, storage_path=root, callbacks=callbacks, verbose=0)


def cost(logger):
    start, own, peak = busy_seconds(), time.process_time(), 0
    command, environment = (
        [sys.executable, "-m", "benchmarks.wandb_cost", logger],
        os.environ | {"WANDB_MODE": "offline"},
    )
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(one.memory_full_info().pss for one in [process, *process.children(recursive=True)]))
        time.sleep(0.5)
    assert process.returncode == 0
    return busy_seconds() - start - (time.process_time() - own), peak / 1e6


def main():
    runs = [[cost(logger) for logger in ("none", "raytrack", "ray")] for _ in range(3)]
    rows = []
    for at, (name, unit) in enumerate([("CPU time", "s"), ("peak memory", "MB")]):
        none, ours, theirs = (sorted(run[logger][at] for run in runs)[1] for logger in range(3))
        added = [f"{value - none:+.1f} {unit}" for value in (ours, theirs)]
        rows.append([f"W&B: {name} added", *added, f"{(ours - none) / (theirs - none):.2f}x"])
    table(rows)


if __name__ == "__main__":
    run(sys.argv[1]) if sys.argv[1:] else main()
