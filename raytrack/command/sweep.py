"""The ``Tuner`` that a sweep file describes."""

import json
import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ray
from pyarrow.fs import FileSystem
from ray import tune

import raytrack
from raytrack._log import logger
from raytrack.command import search
from raytrack.command.program import Program
from raytrack.command.schedule import Schedule
from raytrack.command.sweep_file import SweepFile
from raytrack.command.trainable import trainable_of
from raytrack.command.wandb_runs import wandb_callbacks
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store import snapshots
from raytrack.store.folder import Folder
from raytrack.store.location import SWEEP

_RECORD = "sweep_file.json"


class Sweep:
    def __init__(self, file: SweepFile) -> None:
        self.file, self.schedule = file, Schedule(file)
        self.remarks, self.trials = self.schedule.remarks, self.schedule.trials
        storage = file.flags.storage
        self.storage = storage if "://" in storage else str(Path(storage).expanduser().resolve())

    def commands(self) -> list[list[str]]:
        return [self.file.command.words(config, "config.json") for config in self.schedule.configs()]

    @property
    def folder(self) -> Folder:
        filesystem, path = FileSystem.from_uri(self.storage)
        return Folder(filesystem, path.rstrip("/")) / self.file.name

    def claim(self) -> None:
        """Refuse to resume what another file began. Until a trial has reported, the command may still be mended."""
        file, folder = self.file, self.folder
        now: dict[str, Any] = {"parameters": [asdict(one) for one in file.parameters], "method": file.method}
        now["run_cap"] = "less than the grid" if file.method == "grid" and not self.schedule.whole_grid else None
        now = json.loads(json.dumps(now | {"metric": asdict(file.objective)}, default=repr))
        mendable = {"command": file.typed_command, "trainer": file.takeover and file.takeover["trainer"]}
        mendable |= {name: getattr(file.flags, name) for name in ("k", "reward", "threshold")}
        if snapshots.sessions(folder) or snapshots.has_progress(folder):
            if not (folder / SWEEP).has(_RECORD):
                raise ValueError(f"{folder.path} holds an experiment that no sweep file began. Give another --name.")
            before = json.loads((folder / SWEEP).read(_RECORD))
            has_reports = any(trial.state.last_row for trial in StoredSweep(folder).trials)
            if self.schedule.whole_grid and _has_grown(before["parameters"], now["parameters"]):
                now["parameters"] = before["parameters"]  # The resume compares it with the grid as it last ran.
            for name, value in (now | (mendable if has_reports else {})).items():
                if json.dumps(before.get(name)) != json.dumps(value):
                    raise ValueError(
                        f"a resume cannot change the {name} that {folder.path} was begun with, which its "
                        f"{SWEEP}/{_RECORD} has. Put that back, or give another --name. Nothing was changed."
                    )
        (folder / SWEEP).create()
        (folder / SWEEP).write(_RECORD, json.dumps(now | mendable, indent=2).encode())

    def tuner(self) -> tune.Tuner:
        """It joins the Ray at ``RAY_ADDRESS``, or starts one."""
        file, flags = self.file, self.file.flags
        callbacks = [raytrack.TrackingCallback(notices=flags.notices, grace_seconds=flags.grace_seconds)]
        callbacks += wandb_callbacks(file.wandb)
        program = trainable_of(Program(file.command, os.getcwd(), file.takeover, file.wandb))
        metric, mode = file.objective.metric, file.objective.mode
        return tune.Tuner(
            tune.with_resources(program, self._resources()),
            param_space=search.param_space(file.parameters, self.schedule.whole_grid),
            tune_config=tune.TuneConfig(
                max_concurrent_trials=flags.concurrent, reuse_actors=True, **self.schedule.search
            ),
            run_config=tune.RunConfig(
                name=file.name,
                storage_path=self.storage,
                checkpoint_config=tune.CheckpointConfig(flags.keep, metric, mode),
                failure_config=tune.FailureConfig(max_failures=flags.retries),
                callbacks=[*callbacks, *self.schedule.callbacks],
                verbose=0,
            ),
        )

    def _resources(self) -> dict[str, float]:
        flags, address = self.file.flags, os.environ.get("RAY_ADDRESS")
        os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # The new output prints its banners even with verbose=0.
        if own := not (address or ray.is_initialized()):
            ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR)
        elif not ray.is_initialized():
            ray.init(address=address, logging_level=logging.ERROR)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = int(any("GPU" in node for node in nodes)) if flags.gpus is None else flags.gpus
        wanted = {"CPU": flags.cpus, "GPU": gpus}
        if not any(all(node.get(name, 0) >= count for name, count in wanted.items()) for node in nodes):
            problem = f"A trial needs {flags.cpus:g} CPUs and {gpus:g} GPUs on one node, and no node has that many."
            if own:
                raise ValueError(f"{problem} Lower --cpus or --gpus, or set RAY_ADDRESS.")
            logger.warning(f"{problem} The sweep waits for one to join.")
        return wanted


def _has_grown(before: list[dict[str, Any]], now: list[dict[str, Any]]) -> bool:
    """Whether these are the same parameters, each with at least the values that it had."""
    values = {tuple(one["path"]): one["values"] for one in now}
    return len(before) == len(now) and all(
        value in values.get(tuple(one["path"]), ()) for one in before for value in one["values"]
    )
