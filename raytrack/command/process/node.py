"""Start and end a command on one node: for ``program.py`` on node 0, and for ``other_nodes.py`` on the rest."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from raytrack.command.process import keeper, takeover
from raytrack.command.process.output import Output
from raytrack.command.process.spelling import as_json
from raytrack.command.process.startup.raytrack_gpus import REFUSAL, VISIBLE, listed
from raytrack.command.process.words import Command
from raytrack.inside import notes
from raytrack.inside.placement import Placement
from raytrack.inside.process import checksum
from raytrack.inside.wandb_hooks import Terms
from raytrack.session.prefetch import Prefetch
from raytrack.session.program import TRIAL_ID, as_variables
from raytrack.session.remote import Address
from raytrack.store.folder import Folder

_KEEPER_SECONDS = 25.0
_SEARCH_SECONDS = 2.0  # Between two looks at the command's processes.
# Those of the job that started Ray would make the program take itself for one rank of several.
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "NNODES")
_OF_SRUN = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS_PER_NODE")
_OF_MPI = ("PMI_RANK", "PMI_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
_OF_TORCHRUN = ("PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE", "PET_MASTER_ADDR")
# The driver's W&B service would hold on to the run of a program that has crashed, and refuse it to the next attempt.
_NOT_INHERITED = (*_OF_A_LAUNCHER, *_OF_SRUN, *_OF_MPI, *_OF_TORCHRUN, "WANDB_SERVICE")


class Unfit(ValueError):
    """No trial of the sweep can have a result."""


@contextmanager
def scratch_folder(programs_folder: str) -> Iterator[Path]:
    """Make the attempt's folder on this node, if the program can run here."""
    if not os.path.isdir(programs_folder):
        raise Unfit(f"{socket.gethostname()} does not have {programs_folder}, the folder that the program runs in.")
    # A Ray that the program starts has its sockets in there, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="raytrack-", dir=os.environ.get("RAY_TMPDIR") or None) as scratch:
        yield Path(scratch)


@dataclass(frozen=True)
class Launch:
    """What each node needs to start the command for one attempt."""

    command: Command
    folder: str  # The command runs in it.
    takeover: dict[str, Any] | None
    wandb: dict[str, str] | None
    trial_id: str
    config: dict[str, Any]
    storage: Folder  # The trial's.
    checkpoint: Folder | None  # The one to resume from.

    @property
    def resumes(self) -> bool:
        return self.checkpoint is not None


class Node:
    """The command's processes on this node, under a keeper, with their output. ``began`` is that of node 0's output."""

    def __init__(self, launch: Launch, scratch: Path, place: Placement, began: str | None = None) -> None:
        self._launch = launch
        self._scratch = scratch
        self._place = place
        source = ""
        if place.node > 0:
            source = f"node{place.node}"
        self.output = Output(launch.storage, scratch, launch.command.without_secrets, source, began)
        config_file = scratch / "config.json"
        config_file.write_text(as_json(launch.config))
        self.words = launch.command.words(launch.config, str(config_file))
        self.variables = self._make_variables()
        self._stray: str | None = None
        self._search_at = 0.0
        self._is_winding_down = False
        self._prefetch: Prefetch | None = None

    def start(self, trial: Address, gpus: list[Any]) -> None:
        self._prefetch = self._begin_prefetch()
        self.variables |= as_variables(trial, gpus)
        with self.output.path.open("ab") as output:
            self._keeper = subprocess.Popen(
                [sys.executable, keeper.__file__, *self.words],
                cwd=self._launch.folder,
                env=self.variables,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                start_new_session=True,
            )

    def _begin_prefetch(self) -> Prefetch | None:
        """Only a trainer is sure to download its checkpoint whole. ``load_state`` reads straight from the bucket."""
        checkpoint = self._launch.checkpoint
        trainer_settings = self._launch.takeover
        if checkpoint is None or checkpoint.is_local or trainer_settings is None:
            return None
        if trainer_settings["trainer"] == "verl" and self._place.nodes > 1:
            return None  # It needs the checkpoint under one path on all nodes.
        return Prefetch(checkpoint, self._scratch)

    @property
    def code(self) -> int | None:
        """The command's exit code, once it has ended and none of its processes is left."""
        return self._keeper.poll()

    def wind_down(self) -> None:
        """Keep the command's shells from starting anything more. Call it before the program hears of its end."""
        if not self._is_winding_down:
            self._is_winding_down = True
            self._tell_keeper(keeper.WIND_DOWN)

    def end(self, grace_seconds: float, with_stacks: bool = False) -> int:
        """End all processes, after their grace or once their stacks are printed. Returns the command's exit code."""
        assert self._keeper.stdin is not None
        with self._keeper.stdin:  # The keeper ends the program when this closes.
            if with_stacks:
                self._tell_keeper(keeper.STACKS)
            else:
                self.wind_down()
                (self._scratch / notes.OVER).touch()
                with suppress(subprocess.TimeoutExpired):
                    self._keeper.wait(grace_seconds)
        if self._prefetch:
            self._prefetch.stop()
        return self._keeper.wait(_KEEPER_SECONDS)

    def _tell_keeper(self, order: bytes) -> None:
        assert self._keeper.stdin is not None
        with suppress(BrokenPipeError):  # It has ended.
            self._keeper.stdin.write(order)

    def refusal(self) -> str | None:
        """Say why the command cannot be kept on the trial's GPUs or nodes, if that has shown."""
        with suppress(FileNotFoundError):
            return (self._scratch / REFUSAL).read_text() or None
        if self._stray is None and time.monotonic() >= self._search_at:
            self._search_at = time.monotonic() + _SEARCH_SECONDS
            self._stray = self._find_stray()
        return self._stray

    def _find_stray(self) -> str | None:
        """Look for a process that has lost the start-up hook, and names a GPU that is not the trial's."""
        own = listed(self.variables[VISIBLE])
        if not own or self.code is not None:
            return None
        for variables in _environments_below(self._keeper.pid):
            has_hook = takeover.STARTUP in variables.get("PYTHONPATH", "")
            if not has_hook and not set(listed(variables.get(VISIBLE, ""))) <= set(own):
                return (
                    f"The command uses the GPUs {variables[VISIBLE]}, and the trial has {','.join(own)}. raytrack "
                    "cannot move it, as it replaces PYTHONPATH. Add to that variable, as in PYTHONPATH=.:$PYTHONPATH."
                )
        return None

    def _make_variables(self) -> dict[str, str]:
        launch = self._launch
        wandb_config = self._scratch / "config.yaml"
        values = json.loads(as_json(launch.config))
        wandb_config.write_text(yaml.safe_dump({name: {"value": value} for name, value in values.items()}))
        # Another sweep may have a trial of this id in the same project, but not in a folder of this name.
        run_id = f"{launch.trial_id}-{checksum(launch.storage.name):08x}"
        has_trainer = launch.takeover is not None
        terms = Terms(run_id, launch.storage.parent.name, not launch.resumes, has_trainer, **launch.wandb or {})
        unspelt = {name: value for name, value in values.items() if launch.command.leaves_out(value)}
        left_out = {*_NOT_INHERITED, *takeover.not_inherited(launch.takeover)}
        inherited = {name: value for name, value in os.environ.items() if name not in left_out}
        return {
            "PYTHONUNBUFFERED": "1",
            **_gloo_interface(self._place),
            **inherited,
            "PWD": launch.folder,
            "PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]),
            "WANDB_SWEEP_PARAM_PATH": str(wandb_config),  # It fills ``wandb.config``.
            notes.SCRATCH: str(self._scratch),
            TRIAL_ID: launch.trial_id,
            **self._place.as_variables(),
            **terms.as_variables(),
            **takeover.variables(launch.takeover, str(self._scratch), unspelt, self._place),
        }


def _environments_below(pid: int) -> Iterator[dict[str, str]]:
    """Give the variables that each descendant of a process was started with."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                yield process.environ()


def _gloo_interface(place: Placement) -> dict[str, str]:
    """Point gloo at the interface that Ray uses. It would go by the host's name, which may resolve to loopback."""
    if place.nodes == 1:
        return {}
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == place.address for entry in addresses):
            return {"GLOO_SOCKET_IFNAME": interface}
    return {}
