"""A script that runs its arguments as a program, and leaves none of that program's processes behind.

It ends them when the program exits, and when its own input closes: so also when the trial's worker is killed.
One byte of input has it first print their stacks, or let them wind down. ``node.py`` starts it by its path.
"""

import ctypes
import os
import select
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

STACKS, WIND_DOWN = b"s", b"w"
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.05
_POLITE_SECONDS = 2.0  # From asking the processes to end, to killing them.
_GIVE_UP_SECONDS = 20.0
_LINGER_SECONDS = 30.0  # For processes to end by themselves.


def keep(words: list[str]) -> int:
    """Run a program, end what is left of it, and return its exit code as a shell would give it."""
    # torchrun starts each rank in a session of its own. As orphans they become our children, where we can find them.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        program = subprocess.Popen(words, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{words[0]!r} could not be started: {error.strerror}", flush=True)
        return 127

    while program.poll() is None:
        if _has_input_within(_POLL_SECONDS):
            break
    code = program.poll()
    try:
        if code is None:
            _obey(os.read(sys.stdin.fileno(), 1))
        elif code == 0:
            _wait_for(_ranks_left(), _LINGER_SECONDS)
    finally:  # As on a full disk.
        _end_descendants()

    if code is None:  # It was still running when it was told to end.
        return 1
    if code < 0:  # A signal ended it.
        return 128 - code
    return code


def _has_input_within(seconds: float) -> bool:
    """Wait for a byte, or for the input to close."""
    readable, _, _ = select.select([sys.stdin], [], [], seconds)
    return bool(readable)


def _obey(order: bytes) -> None:
    if order == STACKS:
        _print_stacks()
    elif order == WIND_DOWN:
        _wind_down()


def _wind_down() -> None:
    """Let the program end by itself, until the input closes.

    A training that is cut short exits with 0, so that W&B and a launcher close in good order. A shell would then go on
    to its next line, and merge or upload a model that was never saved. So the shells are ended at once.
    """
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error):
            if os.path.basename(process.exe()) in _SHELLS:
                process.terminate()
    _wait_for(descendants, _LINGER_SECONDS)


def _ranks_left() -> list[psutil.Process]:
    """List the processes that have joined the trial and still run. Lightning's rank 0 does not wait for the others."""
    scratch = Path(os.environ["RAYTRACK_SCRATCH"])
    descendants = psutil.Process().children(recursive=True)
    return [process for process in descendants if (scratch / f"{process.pid}.exit").exists()]


def _wait_for(processes: list[psutil.Process], seconds: float) -> None:
    """Wait until they have ended, or the input closes."""
    deadline = time.monotonic() + seconds
    while processes and time.monotonic() < deadline and not _has_input_within(0):
        _, processes = psutil.wait_procs(processes, _POLL_SECONDS)


def _print_stacks() -> None:
    stacks = sys.modules["raytrack_stacks"]  # The start-up hook has loaded it here too.
    folder = os.path.join(os.environ["RAYTRACK_SCRATCH"], "stacks")
    text = stacks.collect(folder, psutil.Process().children(recursive=True))
    print(f"\nraytrack: The stacks of the program, which has stalled and is now ended:\n\n{text}", flush=True)


def _end_descendants() -> None:
    began = time.monotonic()
    while True:
        descendants = psutil.Process().children(recursive=True)
        spent = time.monotonic() - began
        if not descendants or spent >= _GIVE_UP_SECONDS:
            return
        for process in descendants:
            with suppress(psutil.Error):
                if spent < _POLITE_SECONDS:
                    process.terminate()
                else:
                    process.kill()
        psutil.wait_procs(descendants, _POLITE_SECONDS)


if __name__ == "__main__":
    # A Ray worker that is told to exit kills its own children, and only those. So the work is a grandchild's.
    child = os.fork()
    if child:
        _, status = os.waitpid(child, 0)
        sys.exit(os.waitstatus_to_exitcode(status))
    sys.exit(keep(sys.argv[1:]))
