"""Many seeded schedules of the simulation in tests/engine, and how soon it catches each planted fault."""

import argparse
import logging
import sys
from collections import Counter

from benchmarks.common import table
from tests.engine.audit import Violation
from tests.engine.simulation import PLANTED, World, first_violation

SHOWN = {
    "crash": "drivers killed",
    "failure": "requests that failed",
    "outage": "outages",
    "dropped files": "uploads that lost files",
    "rot": "restores that might find a rotten checkpoint",
    "death": "workers killed",
    "saves cut short": "of those, during a background save",
    "full disk": "times that the disk was full",
    "notice": "preemption notices",
    "request": "requests to stop",
    "slow upload": "slow uploads",
    "stuck upload": "uploads that never ended",
    "lost mail": "messages lost",
    "late mail": "messages delayed",
    "drivers refused": "second drivers refused",
    "takeovers from a live driver": "takeovers from a stalled driver",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000)
    seeds = range(parser.parse_args().schedules)
    logging.getLogger("raytrack").disabled = True
    seen, failed = Counter(), []
    for seed in seeds:
        if seed % 10_000 == 0:
            print(f"schedule {seed:,}", file=sys.stderr, flush=True)
        try:
            seen.update(World(seed).run())
        except Violation as violation:
            failed.append([f"seed {seed}", violation])
            print(failed[-1], flush=True)
    rows = [["schedules", f"{len(seeds):,}"], ["with a violation", len(failed)], *failed[:10]]
    table([*rows, *([label, f"{seen[name]:,}"] for name, label in SHOWN.items())], ["in the simulation", "count"])
    caught = {fault: first_violation(seeds, fault) for fault in PLANTED}
    rows = [[fault, found[0] + 1 if found else "never"] for fault, found in caught.items()]
    table(rows, ["planted fault", "caught by schedule"])


if __name__ == "__main__":
    main()
