"""A trial that needs no Ray to run a program in."""

import os
import shutil
import subprocess
import sys
import textwrap
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

from raytrack.command.process import takeover
from raytrack.command.process.other_nodes import Follower, OtherNodes
from raytrack.command.process.program import Program
from raytrack.command.process.words import Command
from raytrack.engine.mailbox import Brief
from raytrack.policy.objective import Objective
from raytrack.policy.retention import Keeping
from raytrack.store.folder import Folder


class Trial:
    """It stands in for Tune and the driver. The attempt is over once ``stop_at`` reports have come."""

    plan = None

    def __init__(self, root, folder=None, stop_at=None, metric=None, trial_id="t1", wandb=None):
        self.root, self.folder = root, folder or Folder(LocalFileSystem(), str(root / "trial"))
        self.brief = Brief("stamp", claim=__file__, keeping=Keeping(Objective(metric)))
        self.id, self.wandb, self.stop_at, self.over = trial_id, wandb, stop_at, threading.Event()
        self.rows, self.notes, self.letters, self.saves, self.latest = [], [], [], [], None

    def run(
        self, script=None, command=("${interpreter}", "train.py", "${args}"), config=None, gpus=(), others=(), **trainer
    ):
        """A ``script`` becomes train.py, with ``session`` imported. ``others`` are the lines to further nodes."""
        if script:
            self.write("train.py", "from raytrack import session\n" + textwrap.dedent(script))
        name = trainer.pop("trainer", None)
        settings = takeover.settings(name, **trainer)
        program = Program(Command(command, trainer=name, nodes=1 + len(others)), str(self.root), settings, self.wandb)
        program.run(self.id, config or {}, self, list(gpus), self.over, OtherNodes(lines=others))
        return self.rows

    def write(self, name, text):
        (self.root / name).write_text(textwrap.dedent(text))
        return self

    def checkpoint(self):
        if self.latest is not None:
            from ray.tune import Checkpoint

            return Checkpoint((self.folder / self.latest).path, self.folder.filesystem)

    def reserve(self):
        self.saves.append(f"checkpoint_{len(self.saves):06d}")
        return self.saves[-1]

    def stored(self, name):
        self.latest = name

    def deliver(self, metrics, note):
        self.rows.append(metrics)
        self.notes.append(note)
        if len(self.rows) == self.stop_at:
            self.over.set()

    def goes_on(self, timeout):
        return not self.over.is_set()

    def post(self, letter):
        self.letters.append(letter)

    def flush(self):
        pass

    def news(self):
        """A refusal ends the sweep."""
        return None if any(hasattr(letter, "reason") for letter in self.letters) else self.brief


class Node:
    """A further node of a ``Trial``, whose follower is in this process."""

    def __init__(self, gpus=()):
        self.follower = Follower("127.0.0.1", list(gpus))

    def call(self, seconds, method, *arguments):
        return getattr(self.follower, method)(*arguments)


def on_its_own_disk(root):
    """Return the words before a command that give each node its own ``root/disk``, with its temporary folder."""
    (root / "disk").mkdir()
    mounting = 'mount -t tmpfs none disk && mkdir disk/tmp && TMPDIR="$PWD/disk/tmp" exec "$@"'
    words = ["unshare", "--mount", "sh", "-c", mounting, "sh"]
    if not shutil.which("unshare") or subprocess.run([*words, "true"], cwd=root).returncode:
        pytest.skip("a disk for each node needs a mount namespace")
    return words


def in_a_bucket(trial):
    """Give a trial storage that is no local folder, so that its checkpoints must be uploaded and downloaded."""
    trial.folder = Folder(SubTreeFileSystem(str(trial.root), LocalFileSystem()), "bucket/trial")
    trial.brief = replace(trial.brief, claim="claim")
    return trial.write("claim", "")


def installed(name):
    return str(Path(os.path.dirname(sys.executable), name))
