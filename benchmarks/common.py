"""What the benchmarks share."""

import contextlib
import logging
import os
import time
from pathlib import Path
from statistics import median

import psutil


def table(rows, headers=("measure", "raytrack", "peer", "result")):
    lines = [headers, ["---"] * len(headers), *rows]
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines), end="\n\n", flush=True)


def median_and_range(values, digits=2):
    middle, low, high = (f"{pick(values):,.{digits}f}" for pick in (median, min, max))
    return f"{middle} ({low} to {high})"


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.system + times.nice


def start_ray(cpus=2):
    import ray

    # Workers import the trainables of a benchmark by name.
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    return ray.init(
        address="local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False
    )


def kill_tree(pid):
    """SIGKILL a process that we started, and all that it started."""
    try:
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
