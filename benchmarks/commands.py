"""What ``as_command`` adds to a program's start and to its step, beside the same program run alone.

The program sleeps for 100 ms a step, and reports ten numbers. Its start ends at its first step, and begins when the
trial's function does.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from ray import tune

import raytrack
from benchmarks.common import start_ray, table

PROGRAM = """
import json, sys, time
if tracked := sys.argv[2] == "tracked":
    from raytrack import session
    session.get_checkpoint()
times = []
for step in range(30):
    times.append(time.time())
    time.sleep(0.1)
    if tracked:
        session.should_save()
        session.report({f"m{at}": 0.5 for at in range(10)})
print(json.dumps(times), file=open(sys.argv[1], "a"))
"""
RUNS = 3


def measured(root, name):
    begun, runs = (map(json.loads, Path(root, name + end).read_text().splitlines()) for end in (".begun", ""))
    pairs = [(times[0] - began, (times[-1] - times[0]) / 29) for began, times in zip(begun, runs, strict=True)]
    return [median(column) for column in zip(*pairs, strict=True)]


def begin(root, name):
    with open(f"{root}/{name}.begun", "a") as file:
        print(time.time(), file=file)


def main():
    start_ray()
    with tempfile.TemporaryDirectory() as root:

        class Timed(raytrack.as_command([sys.executable, "-c", PROGRAM, f"{root}/tracked", "tracked"])):
            def run(self, config):
                begin(root, "tracked")
                super().run(config)

        options = {"num_samples": RUNS, "max_concurrent_trials": 1, "reuse_actors": True, "verbose": 0}
        tune.run(Timed, storage_path=root, callbacks=[raytrack.TrackingCallback()], **options)
        for _ in range(RUNS):
            begin(root, "alone")
            subprocess.run([sys.executable, "-c", PROGRAM, f"{root}/alone", "alone"], check=True)
        (start, step), (start_alone, step_alone) = measured(root, "tracked"), measured(root, "alone")
    rows = [
        ["start", f"{start:.2f} s", f"{start_alone:.2f} s", f"{start - start_alone:+.2f} s"],
        ["step", f"{1000 * step:.1f} ms", f"{1000 * step_alone:.1f} ms", f"{step / step_alone - 1:+.1%}"],
    ]
    table(rows)


if __name__ == "__main__":
    main()
