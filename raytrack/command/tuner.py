"""The ``Tuner`` that a sweep file describes, and the commands that it would run."""

import json
import logging
import os
from collections import Counter
from typing import Any

import ray
from ray import tune

import raytrack
from raytrack._log import logger
from raytrack.command.process.program import Program
from raytrack.command.process.trainable import trainable_of
from raytrack.command.storage import Storage
from raytrack.command.sweep_file import search
from raytrack.command.sweep_file.reading import SweepFile
from raytrack.command.sweep_file.schedule import Schedule
from raytrack.command.wandb_runs import wandb_callbacks
from raytrack.results.stored_sweep import StoredSweep


class Sweep:
    def __init__(self, file: SweepFile, storage: Storage | None = None) -> None:
        self.file, self.schedule = file, Schedule(file)
        self.remarks, self.trials = self.schedule.remarks, self.schedule.trials
        self.storage = storage or Storage.open(file.flags.storage)
        self.folder = self.storage.root / file.name

    def commands(self, stored: StoredSweep | None = None) -> list[list[str]]:
        """List the commands that would run, without their secrets. ``stored`` is the sweep that would be resumed."""
        configs = self.schedule.configs()
        if stored is not None:
            configs = self._configs_left(configs, stored)
        return [self.file.command.shown_words(config, "config.json") for config in configs]

    def _configs_left(self, planned: list[dict[str, Any]], stored: StoredSweep) -> list[dict[str, Any]]:
        begun = [trial.state for trial in stored.trials if trial.state.config and trial.state.state != "replaced"]
        scheduler = self.schedule.search["scheduler"]
        going_on = [state.config for state in begun if state.state != "finished" or scheduler.outgrows(state)]
        tried = Counter(_identity(state.config) for state in begun if not state.added)
        room = max(0, self.trials - tried.total())
        untried = []
        for config in planned:
            if tried[_identity(config)]:
                tried[_identity(config)] -= 1
            else:
                untried.append(config)
        return going_on + untried[:room] + [request.config for request in stored.untaken]

    def tuner(self) -> tune.Tuner:
        """Make the ``Tuner``. It joins the Ray at ``RAY_ADDRESS``, or starts one."""
        file, flags, root = self.file, self.file.flags, self.storage.root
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
                storage_path=root.path,
                storage_filesystem=root.filesystem,
                checkpoint_config=tune.CheckpointConfig(flags.keep, metric, mode),
                failure_config=tune.FailureConfig(max_failures=flags.retries),
                callbacks=[*callbacks, *self.schedule.callbacks],
                verbose=0,
            ),
        )

    def _resources(self) -> dict[str, float]:
        flags, address = self.file.flags, os.environ.get("RAY_ADDRESS")
        os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # The new output prints its banners even with verbose=0.
        starts_ray = not (address or ray.is_initialized())
        if starts_ray:
            ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR)
        elif not ray.is_initialized():
            ray.init(address=address, logging_level=logging.ERROR)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = flags.gpus
        if gpus is None:
            gpus = int(any("GPU" in node for node in nodes))
        wanted = {"CPU": flags.cpus, "GPU": gpus}
        if not any(all(node.get(name, 0) >= count for name, count in wanted.items()) for node in nodes):
            problem = f"A trial needs {flags.cpus:g} CPUs and {gpus:g} GPUs on one node, and no node has that many."
            if starts_ray:
                raise ValueError(f"{problem} Lower --cpus or --gpus, or set RAY_ADDRESS.")
            logger.warning(f"{problem} The sweep waits for one to join.")
        return wanted


def _identity(config: dict[str, Any]) -> str:
    return json.dumps(config, sort_keys=True, default=repr)
