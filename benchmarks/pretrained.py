"""Where the time of a user's sweep goes: ``trl grpo`` on a pretrained model, on S3, with halving and one drain.

Three learning rates train all of SmolLM2-135M-Instruct on sums, one at a time, on a local cluster with a spare node.
The first trial's node gets two minutes' notice during its first step. The peer is a shell loop that trains each rate to
the step that it reached in the sweep. It saves only at the end, to local disk, and is not drained.

The model is downloaded from Hugging Face's hub, unless it is in the cache already.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import ray
from huggingface_hub import snapshot_download
from ray.cluster_utils import Cluster

from benchmarks import seaweed
from benchmarks.common import median_and_range, table
from raytrack._ray import nodes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTICE_SECONDS = 120
LIMIT_SECONDS = 1800  # For one command.
SETTINGS = {
    "dataset_name": "data",
    "reward_funcs": ["pretrained_rewards.has_the_sum"],
    "output_dir": "output",
    "max_completion_length": 6,
    "max_steps": 4,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "use_cpu": True,
    "dtype": "bfloat16",
}
SWEEP = {
    "command": ["trl", "grpo", "--config", "grpo.yaml", "${args}"],
    "method": "grid",
    "parameters": {"learning_rate": {"values": [1e-6, 1e-5, 1e-4]}},
    "early_terminate": {"type": "hyperband", "min_iter": 1},
}
# The time up to each mark is counted under this name.
PARTS = {
    "stepped": "steps",
    "validated": "validations",
    "saved": "the trainer's saves",
    "trainer made": "imports, data and the base model",
    "training began": "fetching and loading checkpoints",
    "exited": "from the last save to the exit: the upload, and the script's final model",
    "command began": "before, between and after the commands",
    "ended": "before, between and after the commands",
}


def write_project(folder, model):
    rng = random.Random(0)
    (folder / "data").mkdir()
    for split, size in (("train", 64), ("test", 4)):
        pairs = [(rng.randint(10, 99), rng.randint(10, 99)) for _ in range(size)]
        rows = [{"prompt": f"2 + 2 = 4\n{left} + {right} =", "answer": str(left + right)} for left, right in pairs]
        (folder / f"data/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "grpo.yaml").write_text(json.dumps(SETTINGS | {"model_name_or_path": model}))
    (folder / "sweep.yaml").write_text(json.dumps(SWEEP))
    shutil.copy(Path(__file__).with_name("pretrained_rewards.py"), folder)


def marks_in(folder):
    path = folder / "marks.jsonl"
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().splitlines()]


def account(marks, began, ended):
    """Return the seconds of each part, and some counts."""
    timeline = [{"at": began}, *marks, {"event": "ended", "at": ended}]
    figures = {f"{part}, s": 0.0 for part in PARTS.values()}
    for earlier, later in pairwise(timeline):
        figures[f"{PARTS[later['event']]}, s"] += later["at"] - earlier["at"]
    figures["all, s"] = ended - began
    counts = Counter(mark["event"] for mark in marks)
    return figures | {"commands": counts["command began"], "steps": counts["stepped"], "saves": counts["saved"]}


def steps_reached(marks):
    """Return the last step of each learning rate."""
    reached = {}
    for mark in marks:
        if mark["event"] == "command began":
            rate = mark["rate"]
        elif mark["event"] == "stepped":
            reached[rate] = mark["step"]
    return reached


@contextmanager
def cluster_with_a_spare_node():
    head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 10**8}
    cluster = Cluster(True, head_node_args=head, shutdown_at_exit=False)
    try:
        ray.init(address=cluster.address, log_to_driver=False)
        for _ in range(2):
            cluster.add_node(num_cpus=2, object_store_memory=10**8)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def raylet_of_the_first_step(folder, sweep):
    """Wait for the sweep's first step to begin, and return the process id of its node's raylet."""
    deadline = time.monotonic() + LIMIT_SECONDS
    while not any(mark["event"] == "training began" for mark in marks_in(folder)):
        if sweep.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"the sweep took no step:\n{(folder / 'sweep.log').read_text()}")
        time.sleep(0.1)
    return int(marks_in(folder)[0]["raylet"])


def swept(folder, storage):
    command = ["raytrack", "sweep", "sweep.yaml", "--trainer=trl", "--k=2", "--cpus=2", "--concurrent=1"]
    with cluster_with_a_spare_node() as cluster, (folder / "sweep.log").open("w") as log:
        variables = os.environ | {"RAY_ADDRESS": cluster.address}
        began = time.time()
        sweep = subprocess.Popen([*command, "--storage", storage], cwd=folder, env=variables, stdout=log, stderr=log)
        try:
            raylet = raylet_of_the_first_step(folder, sweep)
            (node,) = [node for node in cluster.worker_nodes if node.all_processes["raylet"][0].process.pid == raylet]
            nodes.drain(node.node_id, NOTICE_SECONDS)
            code = sweep.wait(LIMIT_SECONDS)
        finally:
            sweep.kill()
        ended = time.time()
    if code:
        raise RuntimeError(f"the sweep failed:\n{(folder / 'sweep.log').read_text()}")
    return account(marks_in(folder), began, ended)


def bare(folder, reached):
    began = time.time()
    for rate, steps in reached.items():
        command = ["trl", "grpo", "--config", "grpo.yaml", f"--learning_rate={rate}", f"--max_steps={steps}"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=LIMIT_SECONDS)
    return account(marks_in(folder), began, time.time())


def one_run(model):
    with seaweed.server() as s3, tempfile.TemporaryDirectory() as root:
        write_project(Path(root), model)
        ours = swept(Path(root), s3.direct_uri("runs"))
        reached = steps_reached(marks_in(Path(root)))
    with tempfile.TemporaryDirectory() as root:
        write_project(Path(root), model)
        return ours, bare(Path(root), reached)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if not seaweed.available():
        print(seaweed.MISSING)
        return
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    ours, theirs = zip(*[one_run(model) for _ in range(args.runs)], strict=True)
    rows = []
    for name in ours[0]:
        rows.append([name, *(median_and_range([run[name] for run in side], 0) for side in (ours, theirs))])
    ratios = [sweep["all, s"] / loop["all, s"] for sweep, loop in zip(ours, theirs, strict=True)]
    rows.append(["all, beside the shell loop", median_and_range(ratios), ""])
    table(rows, [f"{args.runs} runs", "sweep", "shell loop"])


if __name__ == "__main__":
    main()
