"""What ``as_command`` adds to a program's start, its step, its first save and its resume, beside the program alone.

The program sleeps for 100 ms a step, and reports ten numbers. Its start ends at its first step, and begins when the
trial's function does. It then saves a state without tensors and crashes, and its second attempt loads that state.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ray import tune

import raytrack
from benchmarks.common import median_and_range, start_ray, table

PROGRAM = """
import json, sys, time

def note(name, seconds):
    print(json.dumps(seconds), file=open(f"{sys.argv[1]}.{name}", "a"))

state = {"step": 0, "best": 0.5, "losses": [1.0] * 100}
if tracked := sys.argv[2] == "tracked":
    from raytrack import session
    began = time.time()
    if session.load_state(state):
        note("resume", time.time() - began)
        sys.exit()
times = []
for step in range(30):
    times.append(time.time())
    time.sleep(0.1)
    if tracked:
        session.should_save()
        session.report({f"m{at}": 0.5 for at in range(10)})
note("first_step", times[0])
note("step", 1000 * (times[-1] - times[0]) / 29)
if tracked:
    began = time.time()
    session.report({}, state=state)
    note("save", time.time() - began)
    sys.exit(1)
"""
RUNS = 5


def noted(root, name):
    return [json.loads(line) for line in Path(root, name).read_text().splitlines()]


def starts(root, side):
    pairs = zip(noted(root, f"{side}.begun"), noted(root, f"{side}.first_step"), strict=True)
    return [first_step - began for began, first_step in pairs]


def begin(root, side):
    with open(f"{root}/{side}.begun", "a") as file:
        print(time.time(), file=file)


def main():
    start_ray()
    with tempfile.TemporaryDirectory() as root:

        class Timed(raytrack.as_command([sys.executable, "-c", PROGRAM, f"{root}/tracked", "tracked"])):
            def run(self, config):
                if raytrack.session.get_checkpoint() is None:
                    begin(root, "tracked")
                super().run(config)

        options = {"num_samples": RUNS, "max_concurrent_trials": 1, "reuse_actors": True, "max_failures": 1}
        tune.run(Timed, storage_path=root, callbacks=[raytrack.TrackingCallback()], verbose=0, **options)
        for _ in range(RUNS):
            begin(root, "alone")
            subprocess.run([sys.executable, "-c", PROGRAM, f"{root}/alone", "alone"], check=True)
        sides = ("tracked", "alone")
        rows = [
            ["start, s", *(median_and_range(starts(root, side)) for side in sides)],
            ["step, ms", *(median_and_range(noted(root, f"{side}.step"), digits=1) for side in sides)],
            ["first save, s", median_and_range(noted(root, "tracked.save"), digits=3), ""],
            ["resume, s", median_and_range(noted(root, "tracked.resume"), digits=3), ""],
        ]
    table(rows, ["", "raytrack", "alone"])


if __name__ == "__main__":
    main()
