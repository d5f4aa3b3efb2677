"""A call in the background gives its outcome to a future, and never holds up the process's exit."""

import subprocess
import sys

import pytest

from raytrack._threads import in_background


def test_the_future_gets_what_the_call_returns_or_raises():
    assert in_background(int, "ff", base=16).result(10) == 255
    with pytest.raises(SystemExit):
        in_background(sys.exit).result(10)


def test_a_process_exits_although_a_call_never_returns():
    script = "import threading; from raytrack._threads import in_background; in_background(threading.Event().wait)"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
