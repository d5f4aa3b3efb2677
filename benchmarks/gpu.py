"""Every CUDA test, the stacks' among them, and every GPU benchmark, and then a table of what ran, for the docs."""

import subprocess
import sys
import tempfile
import time
from xml.etree import ElementTree

import torch

from benchmarks.common import table

BENCHMARKS = ["staging", "saving", "timer"]


def main():
    if not torch.cuda.is_available():
        sys.exit("There is no GPU that this torch can use.")
    began, rows = time.monotonic(), []
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        failed = subprocess.call([sys.executable, "-m", "pytest", "-m", "cuda", f"--junitxml={report.name}"])
        for case in ElementTree.parse(report.name).iter("testcase"):
            outcome = next((child.tag for child in case if child.tag in ("failure", "error", "skipped")), "passed")
            rows.append([case.get("name"), outcome, f"{float(case.get('time')):.0f} s"])
    for name in BENCHMARKS:
        start = time.monotonic()
        status = subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])
        rows.append([f"benchmarks.{name}", "failure" if status else "ran", f"{time.monotonic() - start:.0f} s"])
        failed |= status
    hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    table([*rows, ["all", "", f"{time.monotonic() - began:.0f} s"]], [hardware, "outcome", "time"])
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
