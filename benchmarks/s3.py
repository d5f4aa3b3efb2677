"""Requests to a real S3 server, beside stock Ray."""

import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from pyarrow.fs import FileSystem, LocalFileSystem, copy_files
from ray import tune

import raytrack
from benchmarks import seaweed
from benchmarks.common import start_ray, table

SNAPSHOTS = re.compile(r"experiment_state|basic-variant-state")


def train(config):
    report = raytrack.session.report if config["checked"] else tune.report
    for step in range(config["steps"]):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "weights").write_text(str(step))
            report({"score": random.Random(step).random()}, checkpoint=tune.Checkpoint.from_directory(folder))


class NoForcedSnapshots(tune.Callback):
    """With num_to_keep, stock Ray syncs every second checkpoint. Those requests are left out of its count."""

    def setup(self, **info):
        frame = sys._getframe()
        while "runner" not in frame.f_locals:
            frame = frame.f_back
        frame.f_locals["runner"]._checkpoint_manager._sync_every_n_trial_checkpoints = None


def run(storage, callback, steps, trials=1, checked=False):
    keep = tune.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="score")
    options = {"config": {"steps": steps, "checked": checked}, "num_samples": trials, "checkpoint_config": keep}
    tune.run(train, name="sweep", storage_path=storage, callbacks=[callback], reuse_actors=True, verbose=0, **options)


def counted(s3, work):
    s3.requests.clear()
    work()
    return len(s3.requests)


def one_trial(s3):
    def requests(name, callback, **options):
        counted(s3, lambda: run(s3.uri(name), callback, 40, **options))
        return sum(not SNAPSHOTS.search(request) for request in s3.requests)

    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_GLOBAL_CHECKPOINT_S="1000")
    theirs = requests("stock", NoForcedSnapshots())
    for call, checked in (("tune.report", False), ("session.report", True)):
        ours = requests(call, raytrack.TrackingCallback(), checked=checked)
        yield [f"requests for 40 checkpoints, keep 2, by {call}", ours, theirs, f"{ours / theirs:.2f}x"]
    del os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"]


def status(s3, trials):
    uri = s3.uri(f"status{trials}")
    with tempfile.TemporaryDirectory() as root:
        run(root, raytrack.TrackingCallback(), 3, trials)
        filesystem, path = FileSystem.from_uri(uri)
        copy_files(f"{root}/sweep", path, LocalFileSystem(), filesystem, use_threads=False)
    command = [sys.executable, "-m", "raytrack", "status", uri]
    ours = counted(s3, lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    theirs = counted(s3, lambda: tune.ExperimentAnalysis(path, storage_filesystem=filesystem))
    return [f"requests for the status of {trials} finished trials", ours, theirs, ""]


def main():
    if not seaweed.available():
        return print(seaweed.MISSING)
    with seaweed.server() as s3, start_ray():
        table([*one_trial(s3), status(s3, 20), status(s3, 200)])


if __name__ == "__main__":
    main()
