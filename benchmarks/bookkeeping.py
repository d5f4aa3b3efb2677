"""What tracking costs on local disk: registering checkpoints, and the driver's CPU and memory for each report."""

import argparse
import gc
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import psutil
import pyarrow as pa
from pyarrow.fs import LocalFileSystem
from ray import tune
from ray.train._internal.checkpoint_manager import _CheckpointManager
from ray.train._internal.session import _TrainingResult
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

import raytrack
from benchmarks.common import median_and_range, start_ray, table, timed
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.events import Named, Reported
from raytrack.engine.trial import TrialState
from raytrack.policy.objective import Objective
from raytrack.policy.retention import Retention
from raytrack.store import disk
from raytrack.store.folder import Folder
from raytrack.store.lease import Lease
from raytrack.store.writer import Writer

RUNS = 5


def metrics(count, rng):
    return {"val": {"score": rng.random()}, "train": {f"m{at}": rng.random() for at in range(count - 1)}}


def register(count, tracked, keep=None):
    """The seconds that each of ``count`` checkpoints of 200 metrics takes to register, its deletions included."""
    rng, filesystem = random.Random(0), LocalFileSystem()
    with tempfile.TemporaryDirectory() as root, Lease(Folder(filesystem, root), "a benchmark") as lease:
        manager = _CheckpointManager(tune.CheckpointConfig(num_to_keep=keep, checkpoint_score_attribute="val/score"))
        engine = Engine()
        engine.add("trial", TrialState(), Retention(Objective("val/score"), keep), Named("trial", "trial"))
        engine.begin_evicting()
        writer = Writer(Folder(filesystem, root), engine, lease)

        def ours(folder, row):
            engine.record("trial", Reported(row))
            engine.save_began("trial", folder.name, time.time())
            engine.save_uploaded("trial", folder.name, None)
            writer.flush("trial")
            writer.step()

        def theirs(folder, row):
            manager.register_checkpoint(_TrainingResult(tune.Checkpoint(str(folder), filesystem), row))

        seconds = []
        for at in range(count):
            (folder := Path(root, "trial", f"checkpoint_{at:06d}")).mkdir(parents=True)
            (folder / "weights").write_text("w")
            seconds.append(timed(partial(ours if tracked else theirs, folder, metrics(200, rng))))
        if tracked:
            seconds[-1] += timed(writer.drain)  # The last deletions wait for their syncs.
        writer.close()
        return seconds


def train(config):
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weights").write_text("w")
        for step in range(1, config["reports"] + 1):
            saves = config["save_every"] and step % config["save_every"] == 0
            tune.report(
                metrics(config["metrics"], rng), checkpoint=tune.Checkpoint.from_directory(folder) if saves else None
            )


class Memory(tune.Callback):
    """The driver's resident memory a fifth of the way through a trial, and at its last report."""

    def __init__(self):
        self.samples = []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if result["training_iteration"] in (trial.config["reports"] // 5, trial.config["reports"]):
            gc.collect()
            # Ray's sync copies result.json through Arrow, whose allocator holds on to the freed buffers.
            pa.default_memory_pool().release_unused()
            self.samples.append((psutil.Process().memory_info().rss, sys.getallocatedblocks()))


def driver_cpu(tracked, trials=1, extra=(), at_once=None, searcher=None, **config):
    """The driver's CPU seconds for a whole ``tune.run``, with Ray's default loggers and the final compaction."""
    with tempfile.TemporaryDirectory() as root:
        start = time.process_time()
        tune.run(
            train,
            config=config,
            num_samples=trials,
            max_concurrent_trials=at_once,
            search_alg=searcher and searcher(),
            storage_path=root,
            checkpoint_config=tune.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="val/score"),
            callbacks=[raytrack.TrackingCallback()] * tracked + list(extra),
            reuse_actors=True,
            verbose=0,
        )
        return time.process_time() - start


def warm_up():
    """So that imports count for neither side."""
    driver_cpu(True, metrics=10, reports=10, save_every=1)


def keeping_two():
    """Ray syncs nothing, so one row leaves raytrack's syncs out."""
    seconds = {"raytrack": [], "raytrack without its syncs": [], "stock Ray": []}
    for _ in range(RUNS):
        seconds["raytrack"].append(sum(register(1000, True, keep=2)))
        with mock.patch.object(disk, "sync"):
            seconds["raytrack without its syncs"].append(sum(register(1000, True, keep=2)))
        seconds["stock Ray"].append(sum(register(1000, False, keep=2)))
    return [[side, median_and_range(times)] for side, times in seconds.items()]


def usual():
    ours, theirs, many = sum(register(1000, True)), sum(register(1000, False)), register(10_000, True)
    first, last = (1000 * sum(part) / 1000 for part in (many[:1000], many[-1000:]))
    rows = [
        [
            "register 1,000 checkpoints, all kept",
            f"{ours:.2f} s",
            f"{theirs:.1f} s",
            f"{theirs / ours:.0f}x faster",
        ],
        [
            "each of the first and last 1,000 of 10,000",
            f"{first:.2f} ms, {last:.2f} ms",
            "",
            f"{last / first:.2f}x",
        ],
    ]
    for count, reports in ((10, 1000), (200, 200)):
        for save_every, label in ((0, "no checkpoints"), (10, "saving every 10th")):
            config = {"metrics": count, "reports": reports, "save_every": save_every}
            seconds = {True: [], False: []}
            for tracked in (True, False, False, True) * 3:
                seconds[tracked].append(driver_cpu(tracked, **config))
            ours, theirs = (1000 * median(side) / reports for side in seconds.values())
            rows.append(
                [
                    f"driver CPU a report, {count} metrics, {label}",
                    f"{ours:.2f} ms",
                    f"{theirs:.2f} ms",
                    f"{ours / theirs:.2f}x",
                ]
            )
    return rows


def one_long_trial(tracked, reports):
    """Ray's own loggers are off here: they are most of the driver's work, and would hide a small growth."""
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    memory = Memory()
    with start_ray():
        warm_up()
        cpu = 1000 * driver_cpu(tracked, 1, [memory], metrics=10, reports=reports, save_every=0) / reports
    (resident, blocks), (resident_after, blocks_after) = memory.samples
    return cpu, f"{(resident_after - resident) / 1e6:+.1f} MB, {blocks_after - blocks:+,} Python objects"


def long_trial(reports):
    """Each side has a process of its own, or the second would grow into the memory that the first freed."""
    sides = []
    for tracked in (True, False):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            sides.append(pool.submit(one_long_trial, tracked, reports).result())
    (ours, our_growth), (theirs, their_growth) = sides
    return [
        [
            f"driver CPU a report, {reports:,} reports, Ray's loggers off",
            f"{ours:.2f} ms",
            f"{theirs:.2f} ms",
            f"{ours / theirs:.2f}x",
        ],
        [f"driver memory over the last {reports * 4 // 5:,} of them", our_growth, their_growth, ""],
    ]


def climb(config):
    done = 0
    if checkpoint := tune.get_checkpoint():
        done = int(Path(checkpoint.path, "step").read_text())
    with tempfile.TemporaryDirectory() as folder:
        for step in range(done + 1, 5):
            Path(folder, "step").write_text(str(step))
            tune.report({"val": {"score": config["skill"] * step}}, checkpoint=tune.Checkpoint.from_directory(folder))


def halving_cpu(tracked, trials):
    """Rungs at steps 1 and 2 of 4, and a checkpoint at each step. ASHA never pauses, so it has fewer starts."""
    rungs = {"max_t": 4, "reduction_factor": 2}
    with tempfile.TemporaryDirectory() as root:
        start = time.process_time()
        tune.run(
            climb,
            config={"skill": tune.uniform(0.1, 1)},
            num_samples=trials,
            storage_path=root,
            metric="val/score",
            mode="max",
            scheduler=raytrack.PassKHalvingScheduler("val/score", **rungs) if tracked else ASHAScheduler(**rungs),
            callbacks=[raytrack.TrackingCallback(keep_overall=5)] * tracked,
            reuse_actors=True,
            verbose=0,
        )
        return time.process_time() - start


def many_trials(trials):
    """With a limit on concurrent trials, as with a searcher, Ray makes them one by one and not 200 at a time."""
    optuna = partial(OptunaSearch, metric="val/score", mode="max")
    short = partial(driver_cpu, metrics=10, reports=4, save_every=4)
    sweeps = {
        "": short,
        ", 2 at a time": partial(short, at_once=2),
        ", 2 at a time from Optuna": partial(short, at_once=2, searcher=optuna, x=tune.uniform(0, 1)),
        ", halving and keep_overall beside ASHA": halving_cpu,
    }
    rows = []
    for label, cpu in sweeps.items():
        ours, theirs = (1000 * cpu(side, trials) / trials for side in (True, False))
        name = f"driver CPU a trial, {trials:,} trials of 4 reports{label}"
        rows.append([name, f"{ours:.0f} ms", f"{theirs:.0f} ms", f"{ours / theirs:.2f}x"])
    return rows


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, help="only the sweeps of short trials, with this many")
    parser.add_argument("--reports", type=int, help="only the long trial, with this many reports")
    parser.add_argument("--keeping-two", action="store_true", help="only the registering that also deletes")
    args = parser.parse_args(arguments)
    logging.getLogger("raytrack").setLevel(logging.WARNING)  # Or it prints a line for each trial that it stops.
    everything = not (args.trials or args.reports or args.keeping_two)
    if everything or args.reports:  # First, as it forks.
        table(long_trial(args.reports or 10_000))
    if everything or args.keeping_two:
        table(keeping_two(), ["register 1,000 checkpoints, keep 2", "seconds"])
    if everything or args.trials:
        start_ray()
        warm_up()
        table((usual() if everything else []) + many_trials(args.trials or 100))


if __name__ == "__main__":
    main()
