"""SIGKILL real sweeps, restore them, and audit what is left: raytrack beside stock Ray.

A sweep has 4 trials, two at a time, which save every second step and keep 2 checkpoints by score. It is killed
up to ten times, by turns in the whole cluster, the driver and a worker. Most kills come a random number of
reports and milliseconds after the last; one in six comes while the driver starts up or restores. What counts as
committed is noted by a callback that is the same for both, and does not read the journal.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.common import kill_tree, start_ray, table

TRIALS, STEPS, KEEP, KILLS_A_SWEEP = 4, 130, 2, 10
FAULTS = ["a trial failed", "committed steps redone", "a best checkpoint lost", "folders left over", "history wrong"]


def score(trial, step):
    return random.Random(f"{trial}/{step}").random()


def note(log, *fields):
    with open(log, "a") as file:
        file.write(json.dumps(fields) + "\n")


def notes(log):
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def train(config):
    from ray import tune

    done = 0
    if checkpoint := tune.get_checkpoint():
        done = int(Path(checkpoint.path, "step").read_text())
    note(config["log"], "start", config["trial"], done, os.getpid())
    for step in range(done + 1, STEPS + 1):
        note(config["log"], "step", config["trial"], step, os.getpid())
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            checkpoint = None if step % 2 else tune.Checkpoint.from_directory(folder)
            tune.report({"val": {"score": score(config["trial"], step)}, "step": step}, checkpoint=checkpoint)


def drive(root, address, tracked):
    import ray
    from ray import tune

    class NoteSaves(tune.Callback):
        def on_trial_save(self, iteration, trials, trial, **info):
            note(trial.config["log"], "saved", trial.config["trial"], trial.last_result["step"], 0)

    ray.init(address=address, log_to_driver=False)
    callbacks = [NoteSaves()]
    if tracked:
        import raytrack

        callbacks.insert(0, raytrack.TrackingCallback())
        if Path(root, "large").exists():
            from raytrack._ray import snapshot

            snapshot._FEW_TRIALS = 0
    analysis = tune.run(
        train,
        name="sweep",
        storage_path=root,
        config={"trial": tune.grid_search(list(range(TRIALS))), "log": f"{root}/log"},
        checkpoint_config=tune.CheckpointConfig(num_to_keep=KEEP, checkpoint_score_attribute="val/score"),
        max_concurrent_trials=2,
        max_failures=KILLS_A_SWEEP // 3 + 1,
        callbacks=callbacks,
        resume="AUTO",
        raise_on_failed_trial=False,
        verbose=0,
    )
    ended = [[trial.config["trial"], trial.status, trial.path] for trial in analysis.trials]
    Path(root, "ended").write_text(json.dumps(ended))


class Cluster:
    def __init__(self):
        self.process = None

    def address(self):
        if self.process is None:
            command = [sys.executable, "-m", "benchmarks.crash", "--cluster"]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
            self._address = next(line for line in self.process.stdout if line.startswith("address ")).split()[1]
        return self._address

    def kill(self):
        if self.process is not None:
            kill_tree(self.process.pid)
            self.process.wait()
            self.process = None


def run_sweep(root, cluster, tracked, kills, rng, made):
    """Kill one sweep up to ``kills`` times, and let it end."""
    log, driver = root / "log", None

    def launch():
        command = [sys.executable, "-m", "benchmarks.crash", "--drive", root, cluster.address(), str(int(tracked))]
        with open(root / "output", "a") as output:
            return subprocess.Popen(command, stdout=output, stderr=output)

    for _ in range(kills):
        kind = ["cluster", "driver", "worker"][made.total() % 3]
        fresh, driver = driver is None, driver or launch()
        goal = len(notes(log)) + rng.randint(3, 110)
        early = fresh and kind != "worker" and rng.random() < 0.5
        deadline = time.monotonic() + (rng.uniform(1.5, 4) if early else 120)
        while driver.poll() is None and len(notes(log)) < goal and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.03))
        if driver.poll() is not None:
            break
        if kind == "worker":
            pid = next(pid for what, _, _, pid in reversed(notes(log)) if what != "saved")
            ours = {child.pid: child for child in psutil.Process(cluster.process.pid).children(recursive=True)}
            if pid not in ours:
                continue
            ours[pid].kill()
        else:
            driver.kill()
            if kind == "cluster":
                cluster.kill()
            driver.wait()
            driver = None
        made[kind] += 1
    driver = driver or launch()
    try:
        driver.wait(180)
    except subprocess.TimeoutExpired:
        driver.kill()


def audit(root, tracked):
    faults = set()
    ended = json.loads((root / "ended").read_text()) if (root / "ended").exists() else []
    if sorted(entry[:2] for entry in ended) != [[trial, "TERMINATED"] for trial in range(TRIALS)]:
        faults.add("a trial failed")
    committed = Counter()
    for what, trial, step, _ in notes(root / "log"):
        if what == "saved":
            committed[trial] = step
        elif what == "start" and step < committed[trial]:
            faults.add("committed steps redone")
    folders = {path for path in (root / "sweep").iterdir() if list(path.glob("checkpoint_*"))}
    if folders - {Path(path) for _, _, path in ended}:
        faults.add("folders left over")
    everything = list(range(1, STEPS + 1))
    for trial, _, path in (entry for entry in ended if entry[1] == "TERMINATED"):
        wanted = {STEPS, *sorted(range(2, STEPS + 1, 2), key=lambda step: score(trial, step))[-KEEP:]}
        files = [folder / "step" for folder in Path(path).glob("checkpoint_*")]
        found = {int(file.read_text() or 0) for file in files if file.exists()}
        if wanted - found:
            faults.add("a best checkpoint lost")
        if len(files) > len(wanted & found):
            faults.add("folders left over")
        try:
            steps = [json.loads(line)["step"] for line in Path(path, "result.json").read_text().splitlines()]
        except (OSError, ValueError):
            steps = None
        if steps != everything:
            faults.add("history wrong")
    if tracked:
        import raytrack

        if raytrack.load(root / "sweep").history(["step"])["step"].to_pylist() != everything * TRIALS:
            faults.add("history wrong")
    return faults


def measure(tracked, kills, seed):
    rng, cluster, made, faults, sweeps = random.Random(seed), Cluster(), Counter(), Counter(), 0
    try:
        while made.total() < kills:
            root = Path(tempfile.mkdtemp(prefix="raytrack-crash-"))
            if sweeps % 2:  # Every second sweep stores its new trials as a large one does.
                (root / "large").touch()
            run_sweep(root, cluster, tracked, min(KILLS_A_SWEEP, kills - made.total()), rng, made)
            found = audit(root, tracked)
            faults.update(found)
            sweeps += 1
            print(f"{root}: {made.total()} kills so far, faults: {sorted(found)}", file=sys.stderr, flush=True)
    finally:
        cluster.kill()
    counts = f"{made.total()} ({made['cluster']}, {made['driver']}, {made['worker']})"
    return [counts, *(f"{faults[fault]} of {sweeps}" for fault in FAULTS)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--peer-kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cluster", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--drive", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args(arguments)
    os.environ["RAY_AUTH_MODE"] = "token"  # The driver joins a cluster that another process has started.
    if args.cluster:
        print("address", start_ray().address_info["address"], flush=True)
        time.sleep(7200)
    elif args.drive:
        drive(args.drive[0], args.drive[1], args.drive[2] == "1")
    else:
        columns = measure(True, args.kills, args.seed), measure(False, args.peer_kills, args.seed)
        names = ["kills (cluster, driver, worker)", *(f"sweeps with: {fault}" for fault in FAULTS)]
        table(zip(names, *columns, strict=True), ["after SIGKILL", "raytrack", "stock Ray"])


if __name__ == "__main__":
    main()
