"""What the check of a resume adds to the loop's stall at a save of 1 GiB.

The state is that of ``benchmarks.staging``. Saves with and without a fingerprint are timed by turns. A trainer's save
is stood in for by ``torch.save`` to local disk, which is the least that a trainer does.
"""

import tempfile
from statistics import median
from unittest import mock

import torch

from benchmarks.common import table, timed
from benchmarks.staging import state_of
from raytrack.state import fingerprints
from raytrack.state.layout import Parts
from raytrack.state.staging import Stager


def row(what, pairs):
    added, bare = median(checked - bare for checked, bare in pairs), median(bare for _, bare in pairs)
    return [what, f"{(bare + added) * 1e3:.0f} ms", f"{bare * 1e3:.0f} ms", f"{added / bare:+.1%}"]


def main(repeats=101):
    state, stager = state_of(1, "cuda" if torch.cuda.is_available() else "cpu"), Stager()
    owners = {name: state[name] for name in ("model", "optimizer")}

    def stage():
        stager.stage(state).release()

    def unchecked():
        with mock.patch.object(Parts, "notes", lambda *_: dict):
            return timed(stage)

    def trainers():
        with tempfile.TemporaryDirectory() as folder:
            bare = timed(lambda: torch.save({name: one.state_dict() for name, one in owners.items()}, f"{folder}/all"))
            return bare + timed(lambda: torch.save(fingerprints.take(owners), f"{folder}/fingerprint")), bare

    stage()
    staged = [(timed(stage), unchecked()) for _ in range(repeats)]
    table([row("A save with state=", staged), row("A trainer's save", [trainers() for _ in range(5)])])


if __name__ == "__main__":
    main()
