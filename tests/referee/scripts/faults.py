"""Makes the fault that ``../marks/fault.json`` describes. A bare training has no such file, and so no fault."""

import json
import os
import signal
import sys
import time
from pathlib import Path

MARKS = Path("../marks").resolve()
HOLD_SECONDS = 600


def planned_fault():
    path = MARKS / "fault.json"
    if not path.exists():
        return {"kind": "none"}
    return json.loads(path.read_text())


def at_start(learning_rate):
    fault = planned_fault()
    if fault["kind"] == "silent-config" and learning_rate == fault["learning_rate"]:
        (MARKS / "struck").touch()
        sys.exit(0)


def before_step(learning_rate, step):
    fault = planned_fault()
    if fault["kind"] in ("none", "silent-config", "misspelt-metric"):
        return
    if step != fault["step"] or os.environ.get("RANK", "0") != "0":
        return
    if fault["kind"] == "all-fail":
        (MARKS / "struck").touch()
        raise RuntimeError(fault["message"])
    if learning_rate != fault["learning_rate"] or (MARKS / "struck").exists():
        return
    (MARKS / "struck").touch()
    if fault["kind"] == "exception":
        raise RuntimeError(fault["message"])
    elif fault["kind"] == "exit-1":
        sys.exit(1)
    elif fault["kind"] == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault["kind"] == "sigterm":
        os.kill(os.getpid(), signal.SIGTERM)
    else:
        hold_for_the_referee()


def hold_for_the_referee():
    """Stay at this step while the referee signals the driver."""
    deadline = time.monotonic() + HOLD_SECONDS
    while not (MARKS / "released").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
