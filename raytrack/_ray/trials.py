"""Reading and setting the private state of a ``Trial``."""

import json
from collections.abc import Callable, Iterable, Iterator
from numbers import Number
from pathlib import Path
from typing import Any

import ray
from ray.tune.experiment import Trial
from ray.tune.result import DEBUG_METRICS
from ray.tune.search.sample import Categorical, Function
from ray.tune.trainable import FunctionTrainable
from ray.tune.utils.util import SafeFallbackEncoder

from raytrack.engine.rows import Row, step_of
from raytrack.metrics.shape import flatten
from raytrack.store.folder import Folder
from raytrack.store.plain_ray import RESULTS

PLAN = "raytrack_plan"
_REASON = "raytrack_reason"
PLACEHOLDERS = ("__ref_ph", "__fn_ph")  # Ray's stand-ins for the objects and functions in a config.


class _RetriedByUs(Trial):
    """Asks raytrack whether to retry. Tune decides that before it calls any callback, by ``max_failures`` alone.

    Its own attributes are in ``temporary_state``, and it pickles as the stock class, so no snapshot shows it.
    """

    def handle_error(self, exc: Any = None) -> None:
        failures = self.num_failures
        super().handle_error(exc)
        counts = self.num_failures > failures
        self.temporary_state.is_retried = self.temporary_state.on_error(self, exc, counts)

    def should_recover(self) -> bool:
        return bool(self.temporary_state.is_retried)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (Trial,), self.__getstate__()


def decide_retries(trial: Trial, on_error: Callable[[Trial, BaseException | None, bool], bool]) -> None:
    """Have ``on_error`` say whether the trial is retried. It gets the error, and whether Ray counts that."""
    trial.temporary_state.on_error = on_error
    trial.__class__ = _RetriedByUs


def folder_of(trial: Trial) -> Folder:
    if not trial.relative_logdir:
        trial.init_local_path()
    return Folder(trial.storage.storage_filesystem, trial.path)


def key_of(trial: Trial) -> str:
    """The engine knows a trial by the name of its folder."""
    return str(trial.relative_logdir or folder_of(trial).name)


def rename_folder(trial: Trial, name: str) -> None:
    trial.relative_logdir = name
    trial.storage.trial_dir_name = name
    trial.init_local_path()


def set_storage(trial: Trial, sweeps: Any) -> None:
    """Point a trial at the sweep's storage. A restored generator still makes trials where a moved sweep began."""
    for name in ("storage_filesystem", "storage_fs_path", "experiment_dir_name"):
        setattr(trial.storage, name, getattr(sweeps, name))


def manager_of(trial: Trial) -> Any:
    return trial.run_metadata.checkpoint_manager


def set_manager(trial: Trial, manager: Any) -> None:
    trial.run_metadata.checkpoint_manager = manager


def set_checkpoint_config(trial: Trial, config: Any) -> None:
    manager_of(trial)._checkpoint_config = config


def kept_checkpoints(trial: Trial, manager: Any) -> list[tuple[str, Row]]:
    """The path and metrics of each checkpoint of its own that ``manager`` has, worst first."""
    results = [*manager._checkpoint_results, manager.latest_checkpoint_result]
    by_path = {result.checkpoint.path: result.metrics for result in results if result}
    return [(path, metrics) for path, metrics in by_path.items() if path.rpartition("/")[0] == trial.path]


def set_checkpoint_index(trial: Trial, index: int) -> None:
    """The trial's next actor numbers its folders from here."""
    trial.storage.current_checkpoint_index = index
    trial.invalidate_json_state()


def send_plan(trial: Trial, plan: dict[str, Any]) -> None:
    """Give the trial its validation plan, on the storage context.

    That is the one thing besides the config that reaches every new or reused actor.
    """
    setattr(trial.storage, PLAN, plan)


def set_reason(trial: Trial, reason: str) -> None:
    """Why the searcher made it. Ray's snapshot carries this until the trial has a journal."""
    setattr(trial.storage, _REASON, reason)


def reason_of(trial: Trial) -> str | None:
    return getattr(trial.storage, _REASON, None)


def unresolved_config(trial: Trial) -> Row:
    """Return the config with Ray's placeholders for objects, as the search space has them."""
    return dict(trial._Trial__unresolved_config or trial.config)


def is_saved(trial: Trial) -> bool:
    """Whether its last result has a checkpoint."""
    latest = manager_of(trial).latest_checkpoint_result
    return latest is not None and step_of(latest.metrics) >= step_of(trial.run_metadata.last_result)


def is_function(trial: Trial) -> bool:
    return issubclass(trial.get_trainable_cls(), FunctionTrainable)


def sees_file(trial: Trial, path: str) -> bool:
    """Whether the trial's actor finds a file in storage. True if the actor does not answer, which Ray deals with."""

    filesystem = trial.storage.storage_filesystem

    def look(trainable: Any) -> bool:
        return bool(filesystem.get_file_info(path).is_file)

    try:
        return bool(ray.get(trial.temporary_state.ray_actor.__ray_call__.remote(look), timeout=60))
    except ray.exceptions.RayError:
        return True


def catch_up(trial: Trial, rows: list[Row]) -> None:
    """Bring the last result and the running statistics from the snapshot's step to the journal's."""
    snapshot = trial.run_metadata.last_result
    for row in rows:
        if step_of(row) > step_of(snapshot):
            count_metrics(trial, row, step_of(row))
    if rows:
        result = dict(rows[-1])
        if trial.experiment_tag:
            result["experiment_tag"] = trial.experiment_tag
        result["config"] = trial.config
        trial.run_metadata.last_result = result


def count_metrics(trial: Trial, metrics: Row, step: int) -> None:
    """Add a report's numbers to the statistics that Ray keeps for the trial."""
    counted = {name: value for name, value in metrics.items() if name not in DEBUG_METRICS}
    for name, value in flatten(counted).items():
        if isinstance(value, Number):
            trial.run_metadata.update_metric(name, value, step=step)


def rewrite_results(trial: Trial, rows: Iterable[Row]) -> None:
    _store_results(trial, [json.dumps(row, cls=SafeFallbackEncoder).encode() for row in rows])


def roll_back_results(trial: Trial, step: int) -> None:
    """Drop the steps that are about to be redone from ``result.json``, and store Ray's logs as they stand.

    When a trial starts again, Ray's loggers overwrite their files with the stored copies, which are stale.
    """
    local = Path(trial.local_path)
    if (local / RESULTS).exists():
        lines = (local / RESULTS).read_bytes().splitlines()
        while lines and step_of(json.loads(lines[-1])) > step:
            lines.pop()
        _store_results(trial, lines)
    if (local / "progress.csv").exists():
        folder_of(trial).write("progress.csv", (local / "progress.csv").read_bytes())


def _store_results(trial: Trial, lines: list[bytes]) -> None:
    data = b"".join(line + b"\n" for line in lines)
    Path(trial.local_path, RESULTS).write_bytes(data)
    folder_of(trial).write(RESULTS, data)


def sampled_by_functions(space: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Where a search space has a ``sample_from``. By the time a searcher sees it, Ray has put a placeholder there."""
    if isinstance(space, Function) or (type(space) is tuple and space[:1] == PLACEHOLDERS[1:]):
        yield path
    elif isinstance(space, Categorical):
        for choice in space.categories:
            yield from sampled_by_functions(choice, path)
    elif isinstance(space, dict):
        for name, item in space.items():
            yield from sampled_by_functions(item, (*path, name))
    elif isinstance(space, list | tuple):
        for index, item in enumerate(space):
            yield from sampled_by_functions(item, (*path, index))
