"""How long a loop stands still for a save, through real Ray: 1 GiB on a CPU, or 4 GiB where there is a GPU.

Each figure is the median of five saves after a first, which allocates. The loop idles until each save is stored.
"""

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
from benchmarks.common import start_ray, table, timed
from raytrack import session

GPU = torch.cuda.is_available()
GIB, SAVES, IDLE_SECONDS = (4, 6, 15) if GPU else (1, 6, 4)


def make_state():
    return {f"layer{at}": torch.rand(2**22, device="cuda" if GPU else "cpu") for at in range(64 * GIB)}


def measure(config, **works):
    seconds = {name: [] for name in works}
    for _ in range(SAVES):
        for name, work in works.items():
            seconds[name].append(timed(work))
        time.sleep(IDLE_SECONDS)
    for name, times in seconds.items():
        Path(config["out"], name).write_text(json.dumps([median(times[1:]), times[0]]))


def ours(config):
    def copy():
        for name, tensor in state.items():
            buffers[name].copy_(tensor, non_blocking=GPU)
        if GPU:
            torch.cuda.synchronize()

    state = make_state()
    buffers = {name: torch.empty(tensor.shape, pin_memory=GPU) for name, tensor in state.items()}
    measure(config, copy=copy, state=lambda: session.report({}, state=state))
    asking = timed(lambda: [session.should_save(every=600) for _ in range(100_000)]) / 100_000
    Path(config["out"], "asking").write_text(json.dumps([asking, 0]))


def async_save(config):
    """torch's own background save, with a stager that keeps its buffers. It returns once the state is copied."""

    def save():
        for earlier in writing:
            earlier.result()  # Its buffers are used again.
        writing[:] = [dcp.async_save(state, checkpoint_id=folder, async_stager=stager, no_dist=True)]

    state, writing = make_state(), []
    on_a_gpu = {"use_pinned_memory": GPU, "use_non_blocking_copy": GPU}
    stager = DefaultStager(StagingOptions(use_shared_memory=False, use_async_staging=False, **on_a_gpu))
    with tempfile.TemporaryDirectory() as folder:
        measure(config, async_save=save)
        writing[0].result()
    stager.close()


def stock(config):
    def save():
        with tempfile.TemporaryDirectory() as folder:
            torch.save(state, f"{folder}/state.pt")
            tune.report({}, checkpoint=tune.Checkpoint.from_directory(folder))

    state = make_state()
    measure(config, stock=save)


def moved(config):
    def save():
        folder = tempfile.mkdtemp()
        torch.save(state, f"{folder}/state.pt")
        session.report({}, folder, move=True)

    state = make_state()
    measure(config, moved=save)


def train_v2(config):
    def save():
        folder = tempfile.mkdtemp()
        torch.save(state, f"{folder}/state.pt")
        checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({}, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC)

    state = make_state()
    measure(config, train_v2=save)


def main():
    start_ray()
    with tempfile.TemporaryDirectory() as out:
        for loop in (ours, async_save, stock, moved):
            with tempfile.TemporaryDirectory() as root:
                callbacks = [raytrack.TrackingCallback()] * (loop in (ours, moved))
                options = {"resources_per_trial": {"cpu": 1, "gpu": int(GPU)}, "callbacks": callbacks, "verbose": 0}
                keep = tune.CheckpointConfig(num_to_keep=1)
                tune.run(loop, config={"out": out}, storage_path=root, checkpoint_config=keep, **options)
        with tempfile.TemporaryDirectory() as root:
            run = ray.train.RunConfig(storage_path=root, checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1))
            scaling = ray.train.ScalingConfig(use_gpu=GPU)
            TorchTrainer(train_v2, train_loop_config={"out": out}, scaling_config=scaling, run_config=run).fit()
        found = {file.name: json.loads(file.read_text()) for file in Path(out).iterdir()}
    labels = {
        "copy": "a copy into reused buffers",
        "state": "session.report(state=)",
        "async_save": "dcp.async_save, with reused buffers",
        "moved": "torch.save and session.report(move=True)",
        "train_v2": "torch.save and Train V2's ASYNC upload",
        "stock": "torch.save and tune.report",
    }
    own = found["state"][0]
    rows = [
        [label, *(f"{1000 * s:,.0f} ms" for s in found[name]), f"{found[name][0] / own:.2f}x"]
        for name, label in labels.items()
    ]
    table(rows, [f"the loop's stall, {GIB} GiB on a {'GPU' if GPU else 'CPU'}", "a save", "the first", "beside state="])
    table(
        [["should_save() with no notice, in a Tune function", f"{1e6 * found['asking'][0]:.1f} us"]], ["call", "time"]
    )


if __name__ == "__main__":
    main()
