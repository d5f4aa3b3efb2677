"""Load 200 finished trials of 500 results each, beside ``ExperimentAnalysis`` on the same folder.

A real ``tune.run`` makes the trials and Ray's snapshot. Each trial's ``result.json`` and journal are then filled
with the same rows, shaped like a real result, and raytrack compacts them as it does when a trial ends.
"""

import json
import random
import shutil
import tempfile
from pathlib import Path

import ray
from pyarrow.fs import LocalFileSystem
from ray import tune

import raytrack
from benchmarks.bookkeeping import metrics, train
from benchmarks.common import start_ray, table, timed
from raytrack.engine.events import Named, Reported, Started, StateChanged
from raytrack.engine.rows import without_config
from raytrack.store.compaction import compact
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal


def fill(trials, count, results):
    rng = random.Random(0)
    for trial in trials:
        rows = [trial.last_result | metrics(count, rng) | {"training_iteration": step + 1} for step in range(results)]
        Path(trial.path, "result.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
        shutil.rmtree(Path(trial.path, "journal"), ignore_errors=True)
        folder = Folder(LocalFileSystem(), trial.path)
        begun = [Named(trial.trial_id, str(trial)), Started(0, trial.config, 0)]
        reports = [Reported(without_config(row)) for row in rows]
        Journal(folder / "journal").append([*begun, *reports, StateChanged("finished", 0)])
        compact(folder, 1)


def main():
    start_ray()
    with tempfile.TemporaryDirectory() as root:
        config = {"metrics": 10, "reports": 1, "save_every": 0}
        analysis = tune.run(train, config=config, num_samples=200, storage_path=root, reuse_actors=True, verbose=0)
        ray.shutdown()
        path, rows, ours = analysis.experiment_path, [], {}
        for count, results in ((10, 500), (200, 500), (10, 5000)):
            fill(analysis.trials, count, results)
            assert len(raytrack.load(path).history()) == 200 * results
            seconds = ours[count, results] = timed(lambda: raytrack.load(path).history())
            if results == 500:
                theirs = timed(lambda: tune.ExperimentAnalysis(path))
                rest = [f"{theirs:.1f} s", f"{theirs / seconds:.0f}x faster"]
            else:
                rest = ["", f"{seconds / ours[10, 500]:.1f}x the time"]
            rows.append([f"load 200 trials x {results:,} results x {count} metrics", f"{seconds:.2f} s", *rest])
    table(rows)


if __name__ == "__main__":
    main()
