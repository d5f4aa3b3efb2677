"""Many seeded schedules of the simulation in tests/engine, and how soon it catches each planted fault."""

import argparse
import logging
import multiprocessing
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


def run(seeds):
    logging.getLogger("raytrack").disabled = True
    seen, failed = Counter(), []
    for seed in seeds:
        try:
            seen.update(World(seed).run())
        except (Violation, Exception) as violation:
            failed.append([f"seed {seed}", repr(violation)])
    return seen, failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000)
    seeds = range(parser.parse_args().schedules)
    seen, failed, done = Counter(), [], 0
    batches = [seeds[start : start + 1000] for start in seeds[::1000]]
    with multiprocessing.get_context("spawn").Pool() as pool:
        for batch, (counts, violations) in zip(batches, pool.imap(run, batches), strict=True):
            seen, failed, done = seen + counts, failed + violations, done + len(batch)
            print(f"{done:,} schedules", *violations, file=sys.stderr, flush=True)
    rows = [["schedules", f"{done:,}"], ["with a violation", len(failed)], *failed[:10]]
    table([*rows, *([label, f"{seen[name]:,}"] for name, label in SHOWN.items())], ["in the simulation", "count"])
    logging.getLogger("raytrack").disabled = True
    caught = {fault: first_violation(seeds, fault) for fault in PLANTED}
    rows = [[fault, found[0] + 1 if found else "never"] for fault, found in caught.items()]
    table(rows, ["planted fault", "caught by schedule"])


if __name__ == "__main__":
    main()
