"""Requests to a real S3 server, beside stock Ray, and what a trial's end and a resume's load cost."""

import os
import random
import re
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from pyarrow.fs import FileSystem, LocalFileSystem, copy_files
from ray import tune

import raytrack
from benchmarks import seaweed
from benchmarks.bookkeeping import metrics
from benchmarks.common import start_ray, table, timed
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.events import Named, Reported, Started
from raytrack.engine.trial import TrialState
from raytrack.policy.retention import Retention
from raytrack.state import Stager, load
from raytrack.state.streams import Reader
from raytrack.store.folder import Folder
from raytrack.store.lease import Lease
from raytrack.store.writer import Writer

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


def ending(folder, records, rows, before=lambda: None):
    """The seconds for which a trial's end holds up the driver, and those that its compaction takes on a thread."""
    engine, rng = Engine(), random.Random(0)
    with Lease(folder, "a benchmark") as lease:
        writer = Writer(folder, engine, lease)
        engine.add("trial", TrialState(), Retention(), Named("trial", "trial"))
        engine.record("trial", Started(0, {}, 0))
        for step in range(1, records * rows + 1):
            engine.record("trial", Reported({"training_iteration": step, **metrics(10, rng)}))
            if step % rows == 0:
                writer.flush("trial")
        before()
        engine.set_state("trial", "finished", 0)
        return timed(lambda: writer.flush("trial")), timed(writer.drain)


def endings(s3):
    folder = Folder(*FileSystem.from_uri(s3.uri("ending")))
    waits, takes = ending(folder, 120, 1, lambda: setattr(s3, "latency", 0.05))
    s3.latency = 0
    yield ["a trial of 120 records ends, 50 ms a request", f"{waits:.2f} s", f"{takes:.1f} s", ""]
    for records in (100, 400):
        with tempfile.TemporaryDirectory() as root:
            waits, takes = ending(Folder(LocalFileSystem(), f"{root}/timed"), records, 250)
            ending(Folder(LocalFileSystem(), f"{root}/traced"), records, 250, tracemalloc.start)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        yield [
            f"a trial of {250 * records:,} rows ends, local disk",
            f"{waits:.3f} s",
            f"{takes:.1f} s",
            f"{peak / 1e6:.0f} MB",
        ]


def loads(s3):
    """DCP's own reader needs s3fs for a bucket, so it is given raytrack's files."""

    class OneAtATime(Reader):
        read_data = dcp.FileSystemReader.read_data

    def stock():
        with tune.Checkpoint(f"{path}/stock", filesystem).as_directory() as folder:
            for name, tensor in torch.load(f"{folder}/state.pt").items():
                state[name].copy_(tensor)

    state = {f"layer{at}": torch.ones(2**22) for at in range(32)}
    filesystem, path = FileSystem.from_uri(s3.uri("loads"))
    Stager().stage(state).write(filesystem, f"{path}/ours", 0, 1, lambda item: [item])
    with filesystem.open_output_stream(f"{path}/stock/state.pt") as stream:
        torch.save(state, stream)
    s3.latency = 0.05
    ours = timed(lambda: load(state, filesystem, f"{path}/ours"))
    reader = OneAtATime(Folder(filesystem, f"{path}/ours"))
    peers = {"dcp.load": lambda: dcp.load(state, storage_reader=reader), "Ray's download and torch.load": stock}
    for name, theirs in {name: timed(peer) for name, peer in peers.items()}.items():
        yield [
            f"load 512 MiB, 50 ms a request, beside {name}",
            f"{ours:.1f} s",
            f"{theirs:.1f} s",
            f"{ours / theirs:.2f}x",
        ]
    s3.latency = 0


def main():
    if not seaweed.available():
        return print(seaweed.MISSING)
    with seaweed.server() as s3:
        with start_ray():
            table([*one_trial(s3), status(s3, 20), status(s3, 200)])
        table(endings(s3), ["measure", "the driver waits", "in the background", "peak of Python's memory"])
        table(loads(s3))


if __name__ == "__main__":
    main()
