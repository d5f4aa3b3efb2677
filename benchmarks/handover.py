"""What ``raytrack sweep`` costs between two trials, beside the same commands in a shell loop, and how a sweep scales.

The program takes three steps of 10 ms, and saves its state at the last. Trials run one at a time. A handover runs from
one trial's last step to the next one's first, so it includes the program's own exit and start.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.common import median_and_range, table

PROGRAM = """
import json, sys, time
from raytrack import session

score = float(sys.argv[1].removeprefix("--score="))
state = {"step": 0}
session.load_state(state)
times = []
for step in (1, 2, 3):
    times.append(time.time())
    time.sleep(0.01)
    session.report({"score": score * step}, state={"step": step} if step == 3 else None)
print(json.dumps([times[0], times[-1] + 0.01]), file=open(sys.argv[2], "a"))
"""
FEW, MANY = 20, 200


def handover(log):
    spans = sorted(map(json.loads, log.read_text().splitlines()))
    return median(later[0] - earlier[1] for earlier, later in pairwise(spans))


def in_a_shell_loop(trials):
    with tempfile.TemporaryDirectory() as root:
        Path(root, "train.py").write_text(PROGRAM)
        loop = f'for score in $(seq {trials}); do "$0" train.py --score=$score times; done'
        subprocess.run(["sh", "-c", loop, sys.executable], cwd=root, check=True)
        return handover(Path(root, "times"))


def in_a_sweep(trials):
    """Return the handover, the seconds of the whole command, and the peak megabytes of its largest process."""
    with tempfile.TemporaryDirectory() as root:
        Path(root, "train.py").write_text(PROGRAM)
        sweep = {
            "command": ["${interpreter}", "train.py", "${args}", "times"],
            "method": "grid",
            "metric": {"name": "score", "goal": "maximize"},
            "parameters": {"score": {"values": list(range(trials))}},
        }
        Path(root, "sweep.yaml").write_text(json.dumps(sweep))
        command = [sys.executable, "-m", "raytrack", "sweep", "sweep.yaml", "--storage", "runs", "--concurrent", "1"]
        began = time.monotonic()
        process = subprocess.Popen(command, cwd=root, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"the sweep ended with status {status}")
        return handover(Path(root, "times")), time.monotonic() - began, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help=f"leave out the sweeps of {MANY} trials")
    args = parser.parse_args()
    loops, few = zip(*[(in_a_shell_loop(FEW), in_a_sweep(FEW)) for _ in range(args.runs)], strict=True)
    handovers = [run[0] for run in few]
    added = [ours - bare for ours, bare in zip(handovers, loops, strict=True)]
    table([["a handover, s", *map(median_and_range, (handovers, loops, added))]], ["", "sweep", "shell loop", "added"])
    sweeps = {FEW: few}
    if not args.quick:
        sweeps[MANY] = [in_a_sweep(MANY) for _ in range(args.runs)]
    rows = [[trials, *map(median_and_range, zip(*runs, strict=True))] for trials, runs in sweeps.items()]
    table(rows, ["trials", "a handover, s", "the whole command, s", "peak memory, MB"])


if __name__ == "__main__":
    main()
