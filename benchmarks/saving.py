"""How long a loop stands still for a save, through real Ray: 1 GiB on a CPU, or 4 GiB where there is a GPU.

Each figure is the median of three saves after a first, which allocates. The loop idles until each save is stored.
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
GIB, SAVES = 4 if GPU else 1, 4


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
    buffers = {name: torch.empty(tensor.shape, pin_memory=GPU) for name, tensor in state.items()}
    measure(config, "copy", copy)
    measure(config, "state", lambda: session.report({}, state=state), wait_until_stored)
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


def main():
    start_ray()
    with tempfile.TemporaryDirectory() as out:
        for loop, callbacks in ((tracked, [raytrack.TrackingCallback()]), (stock, [])):
            with tempfile.TemporaryDirectory() as root:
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
