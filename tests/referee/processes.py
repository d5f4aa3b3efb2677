"""The environment of the referee's processes, the Ray that its runs share, and ending what a run leaves behind."""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
_RAY = """
import logging, sys, ray
context = ray.init(address="local", num_cpus=int(sys.argv[1]), include_dashboard=False, logging_level=logging.ERROR)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


def local_environment(home: Path) -> dict[str, str]:
    """Variables that keep Ray, W&B and Hugging Face on this machine, and choose the raytrack beside these tests."""
    # ray.init asks cloud metadata addresses which cloud it is on, unless the home folder has a cluster config.
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), **os.environ}
    variables.pop("RAY_ADDRESS", None)
    variables.update(
        HOME=str(home),
        HF_HOME=str(home / "huggingface"),
        HF_HUB_OFFLINE="1",
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        AWS_EC2_METADATA_DISABLED="true",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    )
    if sys.platform == "darwin":
        variables["GLOO_SOCKET_IFNAME"] = "lo0"
    return variables


@contextlib.contextmanager
def shared_ray(variables: dict[str, str], cpus: int) -> Iterator[str]:
    """Start a Ray, and give its address. It ends when its input closes, so also if the referee is killed."""
    command = [sys.executable, "-c", _RAY, str(cpus)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=variables, cwd=variables["HOME"], text=True, **pipes) as process:
        address = process.stdout.readline().strip()
        if not address:
            raise RuntimeError("the shared Ray did not start")
        yield address


def end_with_descendants(process: subprocess.Popen) -> None:
    if process.poll() is None:
        _kill([*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)])
    process.wait()


def leave_with_descendants(signal_number: int, frame: object) -> None:
    """A signal handler. Drivers have sessions of their own, so a signal to the referee does not reach them."""
    _kill(psutil.Process().children(recursive=True))
    os._exit(128 + signal_number)


def end_leftovers(project: Path, patience: float) -> list[str]:
    """End the processes that a sweep started in its project's folder and left running. Returns their commands."""
    found = []
    for process in psutil.process_iter(["cwd", "cmdline"]):
        if process.info["cwd"] == str(project):
            found.append(process)
    psutil.wait_procs(found, patience)
    alive = [process for process in found if _is_alive(process)]
    _kill(alive)
    return [" ".join(process.info["cmdline"] or [])[:200] for process in alive]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
