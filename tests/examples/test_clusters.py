"""The examples for Slurm and KubeRay. Slurm's two commands are stood in for.

The job has one node, as ``ray start --address`` refuses to run while the tests keep Ray to one machine.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

from raytrack.cli.commands.sweep import sweep
from tests.conftest import ROOT

STAND_INS = {
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; echo $$ >> steps; exec "$@" --num-cpus=1',
    "scontrol": "echo 127.0.0.1",
}


def test_the_ray_jobs_entrypoint_is_one_sweep_that_fits_its_pods(tmp_path, monkeypatch):
    job = yaml.safe_load((ROOT / "examples/rayjob.yaml").read_text())["spec"]
    assert not re.search("[;&|`]", job["entrypoint"])
    monkeypatch.chdir(tmp_path)
    Path("sweep.yaml").touch()
    flags = sweep.make_context("sweep", shlex.split(job["entrypoint"])[2:]).params
    head = job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    worker = job["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]
    assert flags["gpus"] == int(worker["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert head["containers"][0]["workingDir"] == worker["containers"][0]["workingDir"]
    for pod in (head, worker):
        for variable in pod["containers"][0]["env"]:
            assert flags["grace_seconds"] < int(variable["value"]) < pod["terminationGracePeriodSeconds"]


@pytest.mark.slow
def test_the_batch_script_starts_a_ray_and_sweeps_on_it(tmp_path, own_cluster, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in STAND_INS.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    Path("train.py").write_text("import raytrack; raytrack.session.report({'score': 1})")
    file = {"command": ["python", "train.py", "${args}"], "method": "grid", "parameters": {"lr": {"values": [1]}}}
    Path("sweep.yaml").write_text(json.dumps(file | {"metric": {"name": "score", "goal": "maximize"}}))
    job = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_JOB_NODELIST": "one", "SLURM_JOB_NUM_NODES": "1"}
    job |= {"SLURMD_NODENAME": "127.0.0.1", "SLURM_CPUS_ON_NODE": "1"}
    job["PATH"] = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    words = ["bash", ROOT / "examples/sweep.sbatch", "sweep.yaml", "--storage", "runs"]
    with tempfile.TemporaryDirectory() as rays_folder, open("log", "w") as log:
        try:
            variables = os.environ | job | {"RAY_TMPDIR": rays_folder}
            code = subprocess.run(words, env=variables, stdout=log, stderr=log, timeout=150).returncode
        finally:
            end_steps()
    assert code == 0 and "Winner" in Path("log").read_text(), Path("log").read_text()


def end_steps():
    """As Slurm does when the job ends."""
    steps = [psutil.Process(int(pid)) for pid in Path("steps").read_text().split() if psutil.pid_exists(int(pid))]
    processes = steps + [child for step in steps for child in step.children(recursive=True)]
    for process in processes:
        if process.is_running():
            process.kill()
    psutil.wait_procs(processes, 10)
