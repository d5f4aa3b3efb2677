"""Make the ``Tuner`` that a sweep file describes, or list the commands that it would run, for ``raytrack sweep``."""

import json
import logging
import os
from collections import Counter
from typing import Any

import ray
from ray import tune

import raytrack
from raytrack._log import logger
from raytrack.command import room
from raytrack.command.process.program import Program
from raytrack.command.process.trainable import trainable_of
from raytrack.command.storage import Storage
from raytrack.command.sweep_file import search
from raytrack.command.sweep_file.reading import SweepFile
from raytrack.command.sweep_file.schedule import Schedule
from raytrack.command.wandb_runs import wandb_callbacks
from raytrack.results.stored_sweep import StoredSweep


class Sweep:
    """A sweep file, with its schedule and its place in storage."""

    def __init__(self, file: SweepFile, storage: Storage | None = None) -> None:
        self.file = file
        self.schedule = Schedule(file)
        self.remarks = self.schedule.remarks
        self.trials = self.schedule.trials
        self.storage = storage or Storage.open(file.flags.storage)
        self.folder = self.storage.root / file.name

    def commands(self, stored: StoredSweep | None = None) -> list[list[str]]:
        """List the commands that would run, without their secrets. ``stored`` is the sweep that would be resumed."""
        configs = self.schedule.configs()
        if stored is not None:
            configs = self._configs_left(configs, stored)
        return [self.file.command.shown_words(config, "config.json") for config in configs]

    def _configs_left(self, planned: list[dict[str, Any]], stored: StoredSweep) -> list[dict[str, Any]]:
        """List the configs that a resume would run: the trials that go on, then new ones, then those added by hand."""
        begun = [trial.state for trial in stored.trials if trial.state.config and trial.state.state != "replaced"]
        scheduler = self.schedule.scheduler
        going_on = [state.config for state in begun if state.state != "finished" or scheduler.outgrows(state)]

        tried = Counter(_identity(state.config) for state in begun if not state.added)
        room = max(0, self.trials - tried.total())
        untried = []
        for config in planned:
            identity = _identity(config)
            if tried[identity]:
                tried[identity] -= 1
            else:
                untried.append(config)
        return going_on + untried[:room] + [request.config for request in stored.untaken]

    def tuner(self) -> tune.Tuner:
        """Make the ``Tuner``. It joins the Ray at ``RAY_ADDRESS``, or starts one."""
        file = self.file
        flags = file.flags
        tracking = raytrack.TrackingCallback(
            notices=flags.notices, grace_seconds=flags.grace_seconds, stall_seconds=flags.stall_seconds
        )
        callbacks = [tracking, *wandb_callbacks(file.wandb)]
        program = Program(file.command, os.getcwd(), file.takeover, file.wandb)
        trainable = trainable_of(program, flags.nodes, checks_room=False)
        return tune.Tuner(
            tune.with_resources(trainable, self._resources()),
            param_space=search.param_space(file.parameters, self.schedule.whole_grid),
            tune_config=tune.TuneConfig(
                max_concurrent_trials=flags.concurrent, reuse_actors=True, **self.schedule.tune_arguments
            ),
            run_config=tune.RunConfig(
                name=file.name,
                storage_path=self.storage.root.path,
                storage_filesystem=self.storage.root.filesystem,
                checkpoint_config=tune.CheckpointConfig(flags.keep, file.objective.metric, file.objective.mode),
                failure_config=tune.FailureConfig(max_failures=flags.retries),
                callbacks=callbacks,
                verbose=0,
            ),
        )

    def _resources(self) -> dict[str, float]:
        """Connect to Ray, and return what a trial needs on each of its nodes."""
        flags = self.file.flags
        cluster = room.look(is_ours=_connect_to_ray())
        gpus = flags.gpus
        if gpus is None:
            gpus = room.default_gpus(cluster, flags.cpus)
        needed = {"CPU": flags.cpus, "GPU": gpus}
        warning = room.check(cluster, needed, flags.nodes)
        if warning:
            logger.warning(warning)
        return needed


def _connect_to_ray() -> bool:
    """Join the Ray at ``RAY_ADDRESS``, or start one. Return whether this call started one."""
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # The new output prints its banners even with verbose=0.
    if ray.is_initialized():
        return False
    address = os.environ.get("RAY_ADDRESS")
    if address and address != "local":
        ray.init(address=address, logging_level=logging.ERROR)
        return False
    ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR)
    return True


def _identity(config: dict[str, Any]) -> str:
    return json.dumps(config, sort_keys=True, default=repr)
