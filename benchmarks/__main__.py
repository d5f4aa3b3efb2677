"""Run the benchmarks one after another, each in a process of its own, and print their tables."""

import argparse
import subprocess
import sys
import tempfile

NAMES = [
    "faults",
    "watching",
    "crash",
    "s3",
    "fingerprints",
    "saving",
    "syncing",
    "drains",
    "loading",
    "bookkeeping",
    "history",
    "export",
    "outcomes",
    "wandb_cost",
    "trainers",
    "stacks",
    "commands",
    "handover",
    "pretrained",
    "wandb_logs",
    "remaining",
    "confidence",
    "claims",
    "scheduling",
    "reality",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; all by default")
parser.add_argument("--large", action="store_true", help="add the runs of 100,000 reports and 1,000 trials")
parser.add_argument("--tables", help="for the scheduling and claims benchmarks")
parser.add_argument("--curves", help="for the scheduling benchmark")
parser.add_argument("--prompts", help="for the scheduling benchmark")
args = parser.parse_args()
if unknown := set(args.names) - set(NAMES):
    parser.error(f"there is no benchmark {min(unknown)!r}")


def run(*command):
    """Show the tables, and leave out Ray's banners."""
    output = subprocess.run([sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True, check=True).stdout
    for block in output.split("\n\n"):
        if lines := [line for line in block.splitlines() if line.startswith(("| ", "Replayed", "There is no"))]:
            print("\n".join(lines), end="\n\n", flush=True)


for name in args.names or NAMES:
    print(f"## {name}\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        options = []
        if name == "scheduling":
            options = [f"--{key}={value}" for key in ("tables", "curves", "prompts") if (value := getattr(args, key))]
        elif name == "claims" and args.tables:
            options = [f"--tables={args.tables}"]
        elif name == "remaining":
            run("raytrack", "demo", "--storage-path", scratch, "--name", "demo")
            options = ["--demo", f"{scratch}/demo"]
        run(f"benchmarks.{name}", *options)
    if name == "crash":
        run("benchmarks.crash", "--s3")
    if name == "bookkeeping" and args.large:
        run("benchmarks.bookkeeping", "--trials=1000", "--reports=100000")
