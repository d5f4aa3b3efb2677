"""The watchdog's side in one of Ray's processes: a trial's actor, one of Train's workers, or an evaluator's task.

The processes of one attempt or evaluation share a stamp. Each keeps a file open in a folder of that name on its node,
for its stacks. That is also how a task of ``killing.py`` finds them there, with no risk of a process id used again.
"""

import itertools
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import ray

from raytrack._ray.post import KeyValuePost
from raytrack.engine.mailbox import Sign, sign_address
from raytrack.inside import signs, stacks

_POLL_SECONDS = 0.1


def join(stamp: str) -> None:
    """Have this process give its stacks when asked, and post its signs of progress."""
    offer_stacks(stamp)
    post = KeyValuePost()
    node = ray.get_runtime_context().get_node_id()
    numbers = itertools.count()
    signs.forward(lambda doing: post.put(sign_address(stamp), Sign(next(numbers), doing, node)))


def offer_stacks(stamp: str) -> None:
    stacks.register(_folder_of(stamp))


def stacks_here(stamp: str) -> str:
    """Describe the stamp's processes on this node."""
    processes = _processes_of(stamp)
    if not processes:
        return ""
    return f"On {ray.util.get_node_ip_address()}:\n\n{stacks.collect(_folder_of(stamp), processes)}"


def kill_here(stamp: str, grace_seconds: float) -> None:
    """Kill those of the stamp's processes on this node that do not end by themselves in time."""
    processes = _processes_of(stamp)
    deadline = time.monotonic() + grace_seconds
    while time.monotonic() < deadline and any(map(_is_alive, processes)):
        time.sleep(_POLL_SECONDS)
    for process in {*processes, *_processes_of(stamp)}:
        with suppress(psutil.Error):
            process.kill()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _processes_of(stamp: str) -> list[psutil.Process]:
    """Find the processes that have their file open, and their descendants."""
    found: dict[psutil.Process, None] = {}
    for path in sorted(Path(_folder_of(stamp)).glob("*")):
        with suppress(psutil.Error):
            process = psutil.Process(int(path.name))
            if any(file.path == str(path) for file in process.open_files()):
                found |= dict.fromkeys([process, *process.children(recursive=True)])
    return list(found)


def _folder_of(stamp: str) -> str:
    return os.path.join(_root(), stamp)


@cache
def _root() -> str:
    """Make a folder in this node's folder of the Ray session, so that it goes when that does."""
    own_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == own_id)
    socket = Path(node["RayletSocketName"]).resolve()
    # Ray's tests run several nodes on one machine, in one session.
    root = socket.parent.parent / "raytrack-stacks" / own_id[:8]
    root.mkdir(parents=True, exist_ok=True)
    return str(root)
