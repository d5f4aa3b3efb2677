"""What syncing checkpoints to a local disk adds to a loop's stall, beside the same sweep with syncing turned off.

The loop reports every 50 ms and saves every two seconds, so it runs while the checkpoint before is synced. A report
waits for the driver, so its time also shows whether the driver stood still. The two sides take turns.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from unittest.mock import patch

import torch
from ray import tune

import raytrack
from benchmarks.common import start_ray, table, timed
from raytrack import session
from raytrack.store import disk

STEP_SECONDS, STEPS_A_SAVE = 0.05, 40
WARM_UP_SAVES = 2  # They import torch's checkpoint package and allocate the buffers.


def train(config):
    state = {f"layer{index}": torch.ones(2**22) for index in range(config["mib"] // 16)}
    stalls = {"save": [], "report": []}
    for save in range(WARM_UP_SAVES + config["saves"]):
        saving = timed(partial(session.report, {}, state=state))
        reporting = []
        for _ in range(STEPS_A_SAVE):
            time.sleep(STEP_SECONDS)
            reporting.append(timed(partial(session.report, {})))
        if save >= WARM_UP_SAVES:
            stalls["save"].append(saving)
            stalls["report"] += reporting
    Path(config["out"]).write_text(json.dumps(stalls))


def run_sweep(args, sync):
    """Return the stalls of one trial, in a sweep whose driver calls ``sync`` to sync."""
    with tempfile.TemporaryDirectory(dir=args.folder) as root, patch.object(disk, "sync", sync):
        out = Path(root, "stalls.json")
        tune.run(
            train,
            config={"mib": args.mib, "saves": args.saves, "out": str(out)},
            storage_path=str(Path(root).resolve()),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
            callbacks=[raytrack.TrackingCallback()],
            verbose=0,
        )
        return json.loads(out.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256, help="the size of a checkpoint")
    parser.add_argument("--saves", type=int, default=8, help="how many to time in each sweep")
    parser.add_argument("--rounds", type=int, default=2, help="how many sweeps of each side")
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary folder")
    args = parser.parse_args()
    real_sync, sync_seconds = disk.sync, []

    def timed_sync(root, names):
        sync_seconds.append(timed(partial(real_sync, root, names)))

    start_ray()
    synced, unsynced = {"save": [], "report": []}, {"save": [], "report": []}
    sides = [(synced, timed_sync), (unsynced, lambda root, names: None)]
    for _ in range(args.rounds):
        for stalls, sync in sides:
            for kind, seconds in run_sweep(args, sync).items():
                stalls[kind] += seconds
        sides.reverse()

    rows = []
    for label, kind, summarize in (
        ("a save, median", "save", median),
        ("a report, median", "report", median),
        ("a report, 99th percentile", "report", lambda seconds: quantiles(seconds, n=100, method="inclusive")[-1]),
    ):
        ours, peer = summarize(synced[kind]), summarize(unsynced[kind])
        rows.append([label, f"{1000 * ours:.1f} ms", f"{1000 * peer:.1f} ms", f"{ours / peer:.2f}x"])
    rows.append(["the longest sync, on its own thread", f"{1000 * max(sync_seconds):.0f} ms", "", ""])
    table(rows, [f"the loop's stall, {args.mib} MiB", "with syncing", "without", "ratio"])


if __name__ == "__main__":
    main()
