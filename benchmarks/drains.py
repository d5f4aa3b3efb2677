"""A sweep on a local cluster whose nodes are drained one after another: raytrack beside stock Ray.

Two trials, each on a node of its own, train in steps of 0.2 s with a state of 512 MiB. Some seconds after a loop has
begun, its node is drained and a new one is added. The node is killed 6 s later. Both sides get the same times.
Stock Ray saves at the period that would have been best for exactly those times, given the measured cost of its save.
"""

import argparse
import os
import random
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import ray
from ray import tune
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

from benchmarks.common import table
from benchmarks.crash import note, notes

TRIALS, STEP_SECONDS, NOTICE_SECONDS = 2, 0.2, 6


def train(config):
    import torch

    from raytrack import session

    trial, log = config["trial"], Path(config["root"], "log")
    state = {"step": 0, **{f"layer{at}": torch.ones(2**22) for at in range(32)}}
    if config["period"] is None:
        session.load_state(state)
    elif checkpoint := tune.get_checkpoint():
        state = torch.load(Path(checkpoint.path, "state.pt"))
    note(log, "began", trial, time.time(), ray.get_runtime_context().get_node_id())
    saved_at = time.monotonic()
    while not Path(config["root"], f"end{trial}").exists():
        time.sleep(STEP_SECONDS)
        state["step"] += 1
        note(log, "step", trial, time.time(), state["step"])
        if config["period"] is None:
            session.report({}, state=state if session.should_save(every="auto") else None)
        elif time.monotonic() - saved_at < config["period"]:
            tune.report({})
        else:
            stock_save(state, tune.report)
            saved_at = time.monotonic()


def stock_save(state, report):
    import torch

    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, f"{folder}/state.pt")
        report({}, checkpoint=tune.Checkpoint.from_directory(folder))


def measure_stock_save(config):
    import torch

    state = {f"layer{at}": torch.ones(2**22) for at in range(32)}
    began = time.monotonic()
    for _ in range(3):
        stock_save(state, tune.report)
    return {"cost": (time.monotonic() - began) / 3}


def best_period(lives, cost):
    def kept(period):
        return sum((life + NOTICE_SECONDS) // (period + cost) * period for life in lives)

    return max((STEP_SECONDS * steps for steps in range(1, 200)), key=kept)


class NoteAttempts(tune.Callback):
    def __init__(self, log):
        self.log, self.running = log, set()

    def on_trial_start(self, iteration, trials, trial, **info):
        self.running.add(trial)
        note(self.log, "held", trial.config["trial"], time.time(), None)

    def on_step_end(self, iteration, trials, **info):
        for trial in [trial for trial in self.running if trial.status != "RUNNING"]:
            self.running.remove(trial)
            note(self.log, "freed", trial.config["trial"], time.time(), None)


def preempt(cluster, root, lives):
    """``lives`` are the seconds from each loop's beginning to its notice, by trial."""
    gcs, log = ray._raylet.GcsClient(address=cluster.address), root / "log"
    drained, doomed = set(), []
    while any(lives) or doomed:
        time.sleep(0.1)
        began = {trial: (at, node) for what, trial, at, node in notes(log) if what == "began"}
        for trial, (at, node) in began.items():
            if lives[trial] and node not in drained and time.time() >= at + lives[trial][0]:
                lives[trial].pop(0)
                drained.add(node)
                doomed.append((time.time() + NOTICE_SECONDS, trial, node))
                gcs.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "preempted", int(1000 * doomed[-1][0]))
                cluster.add_node(num_cpus=1, object_store_memory=10**8, wait=False)
        while doomed and time.time() >= doomed[0][0]:
            _, trial, node = doomed.pop(0)
            note(log, "killed", trial, time.time(), node)
            cluster.remove_node(next(one for one in cluster.worker_nodes if one.node_id == node), allow_graceful=False)
    while len({node for what, _, _, node in notes(log) if what == "began"}) < len(drained) + TRIALS:
        time.sleep(0.1)
    for trial in range(TRIALS):
        (root / f"end{trial}").touch()


def audit(log):
    """An attempt ends when the driver frees it, or when its node is killed if that is sooner."""
    attempts, killed = defaultdict(list), {node: at for what, _, at, node in notes(log) if what == "killed"}
    steps = []
    for what, trial, at, detail in notes(log):
        if what == "held":
            attempts[trial].append({"held": at})
        elif what == "step":
            steps.append((trial, detail))
        elif what != "killed":
            attempts[trial][-1] |= {what: at} | ({"node": detail} if detail else {})
    held = starting = 0.0
    for one in (one for group in attempts.values() for one in group):
        end = min(one["freed"], killed.get(one.get("node"), one["freed"]))
        held, starting = held + end - one["held"], starting + one.get("began", end) - one["held"]
    useful = len(set(steps)) * STEP_SECONDS
    return [
        len(killed),
        len(steps) - len(set(steps)),
        f"{held:.0f} s",
        f"{starting:.0f} s",
        f"{useful / (held - starting):.1%}",
        f"{(held - starting - useful) / len(killed):.1f} s",
    ]


def sweep(lives, tracked):
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 10**8, "_system_config": quick}
    cluster = Cluster(True, head_node_args=head, shutdown_at_exit=False)  # Or only the main thread could add a node.
    try:
        ray.init(address=cluster.address, log_to_driver=False)
        for _ in range(TRIALS):
            cluster.add_node(num_cpus=1, object_store_memory=10**8)
        with tempfile.TemporaryDirectory() as root:
            options = {"storage_path": root, "checkpoint_config": tune.CheckpointConfig(num_to_keep=1), "verbose": 0}
            period, callbacks = None, [NoteAttempts(Path(root, "log"))]
            if tracked:
                import raytrack

                callbacks.insert(0, raytrack.TrackingCallback())
            else:
                cost = tune.run(measure_stock_save, **options).trials[0].last_result["cost"]
                period = best_period([life for group in lives for life in group], cost)
            arguments = cluster, Path(root), [list(group) for group in lives]
            threading.Thread(target=preempt, args=arguments, daemon=True).start()
            config = {"trial": tune.grid_search(list(range(TRIALS))), "root": root, "period": period}
            tune.run(train, config=config, callbacks=callbacks, max_failures=0 if tracked else -1, **options)
            return ["auto" if tracked else f"{period:.1f} s", *audit(Path(root, "log"))]
    finally:
        ray.shutdown()
        cluster.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drains", type=int, default=20)
    parser.add_argument("--life", type=float, default=8, help="the mean seconds from a loop's beginning to its notice")
    args, rng = parser.parse_args(), random.Random(0)
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    lives = [[args.life * rng.uniform(0.5, 1.5) for _ in range(args.drains // TRIALS)] for _ in range(TRIALS)]
    names = ["save period", "drains", "steps redone", "held", "of that, start-ups", "useful share of the rest"]
    columns = sweep(lives, True), sweep(lives, False)
    table(zip([*names, "lost for each drain"], *columns, strict=True), ["with drains", "raytrack", "stock Ray"])


if __name__ == "__main__":
    main()
