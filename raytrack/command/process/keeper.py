"""A script that runs its arguments as a program, and leaves none of that program's processes behind.

It ends them when the program exits, and when its own input closes: so also when the trial's worker is killed.
"""

import ctypes
import os
import select
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLITE_SECONDS, _LAST_SECONDS = 2.0, 20.0


def keep(words: list[str]) -> int:
    # torchrun starts each rank in a session of its own. As orphans they become our children, where we can find them.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        program = subprocess.Popen(words, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{words[0]!r} could not be started: {error.strerror}", flush=True)
        return 127
    while program.poll() is None and not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
    code, began = program.poll(), time.monotonic()
    while (left := psutil.Process().children(recursive=True)) and (spent := time.monotonic() - began) < _LAST_SECONDS:
        for process in left:
            with suppress(psutil.Error):
                process.terminate() if spent < _POLITE_SECONDS else process.kill()
        psutil.wait_procs(left, _POLITE_SECONDS)
    return 1 if code is None else code if code >= 0 else 128 - code


if __name__ == "__main__":
    # A Ray worker that is told to exit kills its own children, and only those. So the work is a grandchild's.
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    sys.exit(keep(sys.argv[1:]))
