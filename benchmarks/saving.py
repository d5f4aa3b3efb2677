"""How long a loop stands still for a save, through real Ray: 1 GiB on a CPU, or 4 GiB where there is a GPU.

A run gives a first save, and the median of the three after it. The loop idles until each save is stored. It begins as a
user's does, with ``load_state`` and some seconds of steps, for which a sleep stands. The two sides go first in turn.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import ray.train
import torch
import torch.distributed.checkpoint as dcp
from ray import tune
from ray.train.torch import TorchTrainer
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import raytrack
from benchmarks.common import median_and_range, start_ray, table, timed
from raytrack import session

GPU = torch.cuda.is_available()
GIB, SAVES = 4 if GPU else 1, 4
FIRST_STEPS_SECONDS = 10


def make_state():
    return {f"layer{at}": torch.ones(2**22, device="cuda" if GPU else "cpu") for at in range(64 * GIB)}


def measure(config, name, save, wait_until_stored=lambda: None):
    times = []
    for _ in range(SAVES):
        times.append(timed(save))
        wait_until_stored()
    Path(config["out"], name).write_text(json.dumps([median(times[1:]), times[0]]))


def saved_folder(state):
    folder = tempfile.mkdtemp()
    torch.save(state, f"{folder}/state.pt")
    return folder


def tracked(config):
    def copy():
        for name, tensor in state.items():
            buffers[name].copy_(tensor, non_blocking=GPU)
        if GPU:
            torch.cuda.synchronize()

    def wait_until_stored():
        deadline = time.monotonic() + 300
        while (newest := getattr(session.get_checkpoint(), "path", None)) in stored:
            if time.monotonic() > deadline:
                raise TimeoutError("a save was not stored in five minutes")
            time.sleep(0.02)
        stored.add(newest)

    state, stored = make_state(), {None}
    session.load_state(state)
    time.sleep(FIRST_STEPS_SECONDS)
    measure(config, "state", lambda: session.report({}, state=state), wait_until_stored)
    buffers = {name: torch.empty(tensor.shape, pin_memory=GPU) for name, tensor in state.items()}
    measure(config, "copy", copy)
    measure(config, "moved", lambda: session.report({}, saved_folder(state), move=True), wait_until_stored)
    asking = timed(lambda: [session.should_save(every=600) for _ in range(100_000)]) / 100_000
    Path(config["out"], "asking").write_text(json.dumps([asking, 0]))


def stock(config):
    def async_save():
        """torch's own background save, with a stager that keeps its buffers. It returns once the state is copied."""
        writing.append(dcp.async_save(state, checkpoint_id=target, async_stager=stager, no_dist=True))

    def report():
        with tempfile.TemporaryDirectory() as folder:
            torch.save(state, f"{folder}/state.pt")
            tune.report({}, checkpoint=tune.Checkpoint.from_directory(folder))

    state, writing = make_state(), []
    on_a_gpu = {"use_pinned_memory": GPU, "use_non_blocking_copy": GPU}
    stager = DefaultStager(StagingOptions(use_shared_memory=False, use_async_staging=False, **on_a_gpu))
    time.sleep(FIRST_STEPS_SECONDS)
    with tempfile.TemporaryDirectory() as target:
        measure(config, "async_save", async_save, lambda: writing.pop().result())
    stager.close()
    measure(config, "stock", report)


def train_v2(config):
    def save():
        checkpoint = ray.train.Checkpoint.from_directory(saved_folder(state))
        ray.train.report({}, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC)

    state = make_state()
    measure(config, "train_v2", save, ray.train.get_all_reported_checkpoints)


def one_run(ours_first):
    sides = [(tracked, [raytrack.TrackingCallback()]), (stock, [])]
    if not ours_first:
        sides.reverse()
    with tempfile.TemporaryDirectory() as out:
        for loop, callbacks in sides:
            with tempfile.TemporaryDirectory() as root:
                options = {"resources_per_trial": {"cpu": 1, "gpu": int(GPU)}, "callbacks": callbacks, "verbose": 0}
                keep = tune.CheckpointConfig(num_to_keep=1)
                tune.run(loop, config={"out": out}, storage_path=root, checkpoint_config=keep, **options)
        with tempfile.TemporaryDirectory() as root:
            run = ray.train.RunConfig(storage_path=root, checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1))
            scaling = ray.train.ScalingConfig(use_gpu=GPU)
            TorchTrainer(train_v2, train_loop_config={"out": out}, scaling_config=scaling, run_config=run).fit()
        return {file.name: json.loads(file.read_text()) for file in Path(out).iterdir()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1 if GPU else 5)
    args = parser.parse_args()
    start_ray()
    runs = [one_run(ours_first=number % 2 == 0) for number in range(args.runs)]
    labels = {
        "copy": "a copy into reused buffers",
        "state": "session.report(state=)",
        "async_save": "dcp.async_save, with reused buffers",
        "moved": "torch.save and session.report(move=True)",
        "train_v2": "torch.save and Train V2's ASYNC upload",
        "stock": "torch.save and tune.report",
    }
    rows = []
    for name, label in labels.items():
        later = [1000 * run[name][0] for run in runs]
        first = [1000 * run[name][1] for run in runs]
        beside_ours = median(run[name][0] / run["state"][0] for run in runs)
        rows.append([label, median_and_range(later, 0), median_and_range(first, 0), f"{beside_ours:.2f}x"])
    stall = f"the loop's stall, {GIB} GiB on a {'GPU' if GPU else 'CPU'}"
    table(rows, [stall, "a save, ms", "the first, ms", "beside state="])
    asking = median(1e6 * run["asking"][0] for run in runs)
    table([["should_save() with no notice, in a Tune function", f"{asking:.1f} us"]], ["call", "time"])


if __name__ == "__main__":
    main()
