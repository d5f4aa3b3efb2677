"""The ``Tuner`` that a sweep file describes."""

import itertools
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
from raytrack.command.sweep_file import SweepFile
from raytrack.command.trainable import trainable_of
from raytrack.policy.ladder import NO_END
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store import snapshots
from raytrack.store.folder import Folder
from raytrack.store.location import SWEEP

_USUAL_TRIALS = 20  # W&B would go on for ever.
_RECORD = "sweep_file.json"


class Sweep:
    def __init__(self, file: SweepFile) -> None:
        self.file, self.remarks = file, list(file.remarks)
        storage = file.flags.storage
        self.storage = storage if "://" in storage else str(Path(storage).expanduser().resolve())
        self._seed, self.search = search.seed_of(file.name), dict[str, Any]()
        metric, mode = str(file.objective.metric), file.objective.mode
        # A loss of 0 is no collapse.
        rule: dict[str, Any] = {"mode": mode, "target": file.target, "stop_experiment": file.target is not None}
        rule |= {} if mode == "max" and "pass" in metric else {"collapse": None}
        if file.flags.budget is not None and file.max_steps:
            # Finalists need a function that draws fresh rollouts, and a command has none.
            plan = raytrack.plan_sweep(file.flags.budget, file.max_steps, metric, finalists=0, seed=self._seed, **rule)
            self.trials = min(plan.num_samples, file.run_cap or plan.num_samples)
            self.search = {**plan, "num_samples": self.trials}
            self.remarks += str(plan).splitlines()
        else:
            self.trials = self._count()
            self.search = {"scheduler": self._scheduler(metric, rule)}
        self._whole_grid = file.method == "grid" and self.trials == search.grid_size(file.parameters)
        if file.method != "plan" and not self._whole_grid:
            searcher = search.FileSearcher(file.parameters, file.method, self._seed, metric, mode)
            self.search |= {"search_alg": searcher, "num_samples": self.trials}

    def commands(self) -> list[list[str]]:
        configs = itertools.islice(search.configs(self.file.parameters, self.file.method, self._seed), self.trials)
        return [self.file.command.words(config, "config.json") for config in configs]

    @property
    def folder(self) -> Folder:
        filesystem, path = FileSystem.from_uri(self.storage)
        return Folder(filesystem, path.rstrip("/")) / self.file.name

    def claim(self) -> None:
        """Refuse to resume what another file began. Until a trial has reported, the command may still be mended."""
        file, folder = self.file, self.folder
        now: dict[str, Any] = {"parameters": [asdict(one) for one in file.parameters], "method": file.method}
        now["run_cap"] = "less than the grid" if file.method == "grid" and not self._whole_grid else None
        now = json.loads(json.dumps(now | {"metric": asdict(file.objective)}, default=repr))
        mendable = {"command": file.typed_command, "trainer": file.takeover and file.takeover["trainer"]}
        mendable |= {name: getattr(file.flags, name) for name in ("k", "reward", "threshold")}
        if snapshots.sessions(folder) or snapshots.has_progress(folder):
            if not (folder / SWEEP).has(_RECORD):
                raise ValueError(f"{folder.path} holds an experiment that no sweep file began. Give another --name.")
            before = json.loads((folder / SWEEP).read(_RECORD))
            has_reports = any(trial.state.last_row for trial in StoredSweep(folder).trials)
            if self._whole_grid and _has_grown(before["parameters"], now["parameters"]):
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
        callbacks += [raytrack.WandbCallback(**file.wandb)] if file.wandb else []  # type: ignore[arg-type]
        program = trainable_of(Program(file.command, os.getcwd(), file.takeover))
        metric, mode = file.objective.metric, file.objective.mode
        return tune.Tuner(
            tune.with_resources(program, self._resources()),
            param_space=search.param_space(file.parameters, self._whole_grid),
            tune_config=tune.TuneConfig(max_concurrent_trials=flags.concurrent, reuse_actors=True, **self.search),
            run_config=tune.RunConfig(
                name=file.name,
                storage_path=self.storage,
                checkpoint_config=tune.CheckpointConfig(flags.keep, metric, mode),
                failure_config=tune.FailureConfig(max_failures=flags.retries),
                callbacks=callbacks,
                verbose=0,
            ),
        )

    def _count(self) -> int:
        file = self.file
        if file.method == "grid":
            return min(size := search.grid_size(file.parameters), file.run_cap or size)
        if file.run_cap is None:
            self.remarks.append(f"The file has no run_cap, so the sweep ends after {_USUAL_TRIALS} trials.")
        return file.run_cap or _USUAL_TRIALS

    def _scheduler(self, metric: str, rule: dict[str, Any]) -> Any:
        file = self.file
        if file.halving is None and file.max_steps is None:
            return raytrack.PassKScheduler(metric, **rule)
        first, factor = file.halving or (file.max_steps or 1, 3)
        if file.halving:
            share = f"1 in {factor:g} goes on, and at least two"
            self.remarks.append(f"Trials are first compared at step {first:g}, where {share}.")
        max_t = file.max_steps or NO_END
        return raytrack.PassKHalvingScheduler(metric, max_t=max_t, grace_period=first, reduction_factor=factor, **rule)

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
