"""A sweep on a local cluster whose nodes are drained one after another: raytrack beside stock Ray.

Two trials, each on a node of its own, train in steps of 0.2 s with a state of 512 MiB. Some seconds after a loop has
begun, its node is drained, and it is killed 6 s later. Both sides get the same times. Spare nodes stand ready, as one
that started meanwhile would take this machine's cores from the trials, and put those times off.
Stock Ray saves at the period that would have been best for exactly those times, given the measured cost of its save.
"""

import argparse
import os
import random
import tempfile
import threading
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import ray
from ray import tune
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

from benchmarks.common import median_and_range, table
from benchmarks.crash import note, notes

TRIALS, STEP_SECONDS, NOTICE_SECONDS = 2, 0.2, 6
SHARE, LOST = "useful share of the time held, %", "time held and lost, for each drain, s"
PHASES = [
    "from the notice to the last step",
    "then until the attempt has ended",
    "then until the next has a process",
    "then until it has imported torch",
    "then until it has made its state",
    "then until it has loaded it, raytrack's imports included",
]


def train(config):
    import torch

    trial, log = config["trial"], Path(config["root"], "log")
    note(log, "imported", trial, time.time(), None)
    state = {"step": 0, **{f"layer{at}": torch.ones(2**22) for at in range(32)}}
    note(log, "made", trial, time.time(), None)
    if config["period"] is None:
        from raytrack import session

        session.load_state(state)
    elif checkpoint := tune.get_checkpoint():
        state = torch.load(Path(checkpoint.path, "state.pt"))
    note(log, "resumed", trial, time.time(), state["step"])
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
    """A save that was planned to end just at the kill would miss it half of the time, so it gets room to be slow."""

    def kept(period):
        return sum((life + NOTICE_SECONDS - cost) // (period + STEP_SECONDS + cost) * period for life in lives)

    return max(
        (STEP_SECONDS * steps for steps in range(1, int((max(lives) + NOTICE_SECONDS) / STEP_SECONDS))), key=kept
    )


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
                note(log, "notice", trial, time.time(), None)
                doomed.append((time.time() + NOTICE_SECONDS, trial, node))
                gcs.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "preempted", int(1000 * doomed[-1][0]))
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
    steps, kept = 0, {}  # A step is kept only if the last attempt has it, as the sweep may end before it is redone.
    for what, trial, at, detail in notes(log):
        if what == "held":
            attempts[trial].append({"held": at})
        elif what == "step":
            steps, kept[trial], attempts[trial][-1]["last step"] = steps + 1, detail, at
        elif what == "resumed":
            kept[trial] = detail
        elif what != "killed":
            attempts[trial][-1] |= {what: at} | ({"node": detail} if detail else {})
    held = starting = 0.0
    for one in (one for group in attempts.values() for one in group):
        one["freed"] = min(one["freed"], killed.get(one.get("node"), one["freed"]))
        one["last step"] = min(one["freed"], one.get("last step", one["freed"]))  # A worker briefly outlives its node.
        held, starting = held + one["freed"] - one["held"], starting + one.get("began", one["freed"]) - one["held"]
    useful, lost = sum(kept.values()) * STEP_SECONDS, steps - sum(kept.values())
    whole = sum(own[-1]["freed"] - own[0]["held"] for own in attempts.values())
    moves = [pair for own in attempts.values() for pair in pairwise(own) if "notice" in pair[0] and "began" in pair[1]]
    marks = [
        (old["notice"], old["last step"], old["freed"], new["held"], new["imported"], new["made"], new["began"])
        for old, new in moves
    ]
    return {
        "steps lost": lost,
        "held, s": held,
        "of that, start-ups, s": starting,
        SHARE: 100 * useful / held,
        LOST: (held - useful) / len(killed),
        "the same with the gaps between attempts, s": (whole - useful) / len(killed),
        **{f"{name}, s": median(one[at + 1] - one[at] for one in marks) for at, name in enumerate(PHASES)},
        "then redoing the lost steps, on average, s": STEP_SECONDS * lost / len(killed),
    }


def sweep(lives, tracked):
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 10**8, "_system_config": quick}
    cluster = Cluster(True, head_node_args=head, shutdown_at_exit=False)
    try:
        ray.init(address=cluster.address, log_to_driver=False)
        for _ in range(TRIALS + sum(map(len, lives))):
            cluster.add_node(num_cpus=1, object_store_memory=10**8, wait=False)
        cluster.wait_for_nodes()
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
            return audit(Path(root, "log")) | ({"save period, s": period} if period else {})
    finally:
        ray.shutdown()
        cluster.shutdown()


def compare(runs, drains, life, rng):
    found = []
    for _ in range(runs):
        lives = [[life + rng.uniform(-4, 4) for _ in range(drains // TRIALS)] for _ in range(TRIALS)]
        found.append([sweep(lives, True), sweep(lives, False)])

    shown = partial(median_and_range, digits=1)
    rows = [
        [name, *(shown([run[side][name] for run in found]) if name in found[0][side] else "auto" for side in (0, 1))]
        for name in found[0][1]
    ]
    ratios = [ours[LOST] / stock[LOST] for ours, stock in found]
    rows += [
        ["time held and lost, beside stock Ray", median_and_range(ratios), ""],
        ["useful share, points ahead", shown([ours[SHARE] - stock[SHARE] for ours, stock in found]), ""],
    ]
    return rows, [f"{runs} x {drains} drains, about {life:g} s apart", "raytrack", "stock Ray"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drains", type=int, default=8)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="leave out the runs with drains two minutes apart")
    args, rng = parser.parse_args(), random.Random(0)
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    table(*compare(args.runs, args.drains, 8, rng))
    if not args.quick:
        table(*compare(args.runs, TRIALS, 120, rng))


if __name__ == "__main__":
    main()
