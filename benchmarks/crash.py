"""SIGKILL real sweeps, restore them, and audit what is left: raytrack beside stock Ray.

A sweep has 4 trials, two at a time, which save every second step and keep 2 checkpoints by score. Under raytrack, two
save by tune.report, one by session.report and one in the background, by state=. It is killed up to ten times, by turns
in the whole cluster, the driver and a worker. Most kills come a random number of reports and milliseconds after the
last; one in six comes while the driver starts up or restores. On S3 it is killed twice as often, and half of the kills
follow an outage of up to 4 s. A sweep that makes no new step for two minutes is ended, and counts as failed.
What counts as committed is noted by a callback that is the same for both, and does not read the journal.
"""

import argparse
import contextlib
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
from pyarrow.fs import FileSystem, LocalFileSystem, copy_files

from benchmarks import seaweed
from benchmarks.common import kill_tree, start_ray, table
from raytrack.state import without_torch
from raytrack.store.folder import Folder

TRIALS, STEPS, KEEP, KILLS_A_SWEEP = 4, 130, 2, 10
FAULTS = ["a trial failed", "committed steps redone", "a best checkpoint lost", "folders left over", "history wrong"]
FAULTS += ["folders kept in doubt, and said to be", "no new step in time"]
STUCK_SECONDS = 120


def score(trial, step):
    return random.Random(f"{trial}/{step}").random()


def note(log, *fields):
    with open(log, "a") as file:
        file.write(json.dumps(fields) + "\n")


def notes(log):
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def train(config):
    from ray import tune

    import raytrack

    trial, state = config["trial"], {"step": 0}
    in_background = config["tracked"] and trial == 3
    report = raytrack.session.report if config["tracked"] and trial == 1 else tune.report
    if in_background:
        raytrack.session.load_state(state)
    elif checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state["step"] = int(Path(folder, "step").read_text())
    note(config["log"], "start", trial, state["step"], os.getpid())
    for step in range(state["step"] + 1, STEPS + 1):
        note(config["log"], "step", trial, step, os.getpid())
        metrics = {"val": {"score": score(trial, step)}, "step": step}
        if in_background:
            raytrack.session.report(metrics, state=None if step % 2 else {"step": step})
            continue
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            report(metrics, checkpoint=None if step % 2 else tune.Checkpoint.from_directory(folder))


def step_in(folder):
    """0 for a folder that is not whole."""
    if (folder / without_torch.FILE).exists():
        state = {"step": 0}
        without_torch.load(state, Folder(LocalFileSystem(), str(folder)))
        return state["step"]
    return int((folder / "step").read_text() or 0) if (folder / "step").exists() else 0


def drive(root, storage, address, tracked):
    import ray
    from ray import tune

    class NoteSaves(tune.Callback):
        """The checkpoint that Ray would now resume each trial from. In an outage nothing can be promised."""

        def on_step_end(self, iteration, trials, **info):
            for trial in trials:
                step = trial.latest_checkpoint_result.metrics.get("step", 0) if trial.checkpoint else 0
                if seen.setdefault(trial.trial_id, step) != step and not Path(root, "outage").exists():
                    note(trial.config["log"], "saved", trial.config["trial"], step, 0)
                seen[trial.trial_id] = step

    seen = {}
    ray.init(address=address, log_to_driver=False)
    callbacks = [NoteSaves()]
    if tracked:
        import raytrack

        callbacks.insert(0, raytrack.TrackingCallback())
        if Path(root, "large").exists():
            from raytrack.tune.resume import snapshot

            snapshot._FEW_TRIALS = 0
    analysis = tune.run(
        train,
        name="sweep",
        storage_path=storage,
        config={"trial": tune.grid_search(list(range(TRIALS))), "log": f"{root}/log", "tracked": tracked},
        checkpoint_config=tune.CheckpointConfig(num_to_keep=KEEP, checkpoint_score_attribute="val/score"),
        max_concurrent_trials=2,
        max_failures=KILLS_A_SWEEP // 3 + 1 if storage == root else -1,  # Ray's own uploads fail in an outage.
        callbacks=callbacks,
        resume="AUTO",
        raise_on_failed_trial=False,
        verbose=0,
    )
    ended = [[trial.config["trial"], trial.status, trial.relative_logdir] for trial in analysis.trials]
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


def run_sweep(root, s3, cluster, tracked, kills, rng, made):
    """Kill one sweep up to ``kills`` times, and let it end. Returns whether it got stuck instead."""
    log, driver, progress = root / "log", None, {}

    def is_stuck():
        steps = len({(trial, step) for what, trial, step, _ in notes(log) if what == "step"})
        return time.monotonic() - progress.setdefault(steps, time.monotonic()) > STUCK_SECONDS

    def launch():
        command = [sys.executable, "-m", "benchmarks.crash", "--drive", root, s3.uri(root.name) if s3 else root]
        command += [cluster.address(), str(int(tracked))]
        with open(root / "output", "a") as output:
            return subprocess.Popen(command, stdout=output, stderr=output)

    def wait_for(reports, seconds=STUCK_SECONDS):
        goal, deadline = len(notes(log)) + reports, time.monotonic() + seconds
        while driver.poll() is None and len(notes(log)) < goal and time.monotonic() < deadline and not is_stuck():
            time.sleep(0.01)

    for _ in range(kills):
        kind = ["cluster", "driver", "worker"][killed(made) % 3]
        fresh, driver = driver is None, driver or launch()
        early = fresh and kind != "worker" and rng.random() < 0.5
        wait_for(rng.randint(3, 55 if s3 else 110), rng.uniform(1.5, 4) if early else STUCK_SECONDS)
        if is_stuck():
            break
        if s3 and not early and rng.random() < 0.6:
            (root / "outage").touch()
            s3.down = True
            time.sleep(rng.uniform(0.05, 4))
            s3.down = False
            (root / "outage").unlink()
            made["outages"] += 1
            wait_for(rng.randint(0, 10))
        time.sleep(rng.uniform(0, 0.03))
        if driver.poll() == 0:
            break
        if driver.poll() is not None:
            made["exits"], driver = made["exits"] + 1, None
            continue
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
    while driver.poll() is None and not is_stuck():
        time.sleep(0.2)
    if stuck := driver.poll() is None:
        driver.kill()
        driver.wait()
        cluster.kill()
    if s3:
        filesystem, path = FileSystem.from_uri(s3.uri(root.name))
        copy_files(path, str(root), filesystem)
    return stuck


def killed(made):
    return made["cluster"] + made["driver"] + made["worker"]


def audit(root, tracked, outages):
    faults = set()
    ended = json.loads((root / "ended").read_text()) if (root / "ended").exists() else []
    if sorted(entry[:2] for entry in ended) != [[trial, "TERMINATED"] for trial in range(TRIALS)]:
        faults.add("a trial failed")
    committed, saved = Counter(), {trial: set() for trial in range(TRIALS)}
    for what, trial, step, _ in notes(root / "log"):
        if what == "saved":
            committed[trial] = step
            saved[trial].add(step)
        elif what == "start" and step < committed[trial]:
            faults.add("committed steps redone")
    folders = {path for path in (root / "sweep").iterdir() if list(path.glob("checkpoint_*"))}
    if folders - {root / "sweep" / name for _, _, name in ended}:
        faults.add("folders left over")
    everything = list(range(1, STEPS + 1))
    doubted = set()
    if tracked:
        import raytrack

        doubted = {Path(one.path) for one in raytrack.load(root / "sweep").verify() if "incomplete" in one.problem}
        faults.update(["folders kept in doubt, and said to be"] * bool(doubted))
    for trial, _, name in (entry for entry in ended if entry[1] == "TERMINATED"):
        path = root / "sweep" / name
        files = [folder for folder in path.glob("checkpoint_*") if folder not in doubted]
        found = set(map(step_in, files))
        # A save that an outage swallowed is no one's to keep.
        made = (saved[trial] | found) - {0} if outages else set(range(2, STEPS + 1, 2))
        wanted = {max(made, default=STEPS), *sorted(made, key=lambda step: score(trial, step))[-KEEP:]}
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
    if tracked and raytrack.load(root / "sweep").history(["step"])["step"].to_pylist() != everything * TRIALS:
        faults.add("history wrong")
    return faults


def measure(s3, tracked, kills, seed):
    rng, cluster, made, faults, sweeps = random.Random(seed), Cluster(), Counter(), Counter(), 0
    try:
        while killed(made) < kills:
            root = Path(tempfile.mkdtemp(prefix="raytrack-crash-"))
            if sweeps % 2:  # Every second sweep stores its new trials as a large one does.
                (root / "large").touch()
            most = min(KILLS_A_SWEEP * (2 if s3 else 1), kills - killed(made))
            before, stuck = killed(made), run_sweep(root, s3, cluster, tracked, most, rng, made)
            found = audit(root, tracked, s3 is not None) | ({"no new step in time"} if stuck else set())
            faults.update(found)
            sweeps += 1
            print(f"{root}: {killed(made)} kills so far, faults: {sorted(found)}", file=sys.stderr, flush=True)
            if stuck and killed(made) == before:  # Every further sweep would be, too.
                break
    finally:
        cluster.kill()
    counts = f"{killed(made)} ({made['cluster']}, {made['driver']}, {made['worker']})"
    return [counts, made["outages"], made["exits"], *(f"{faults[fault]} of {sweeps}" for fault in FAULTS)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--peer-kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--s3", action="store_true", help="on SeaweedFS, with outages")
    parser.add_argument("--cluster", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--drive", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args(arguments)
    os.environ["RAY_AUTH_MODE"] = "token"  # The driver joins a cluster that another process has started.
    if args.cluster:
        print("address", start_ray().address_info["address"], flush=True)
        time.sleep(7200)
    elif args.drive:
        drive(*args.drive[:3], args.drive[3] == "1")
    elif args.s3 and not seaweed.available():
        print(seaweed.MISSING)
    else:
        with seaweed.server() if args.s3 else contextlib.nullcontext() as s3:
            columns = measure(s3, True, args.kills, args.seed), measure(s3, False, args.peer_kills, args.seed)
        names = ["kills (cluster, driver, worker)", "outages", "drivers that an outage ended"]
        names += [f"sweeps with: {fault}" for fault in FAULTS]
        table(
            zip(names, *columns, strict=True),
            [f"after SIGKILL, on {'S3' if s3 else 'local disk'}", "raytrack", "stock Ray"],
        )


if __name__ == "__main__":
    main()
