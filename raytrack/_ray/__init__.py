"""Every use of a private Ray name. tests/tune/test_ray_assumptions.py fails if what they answer changes."""

from importlib import import_module
from operator import attrgetter

import ray

_NEEDED = {
    "ray._private.state": ["state.get_draining_nodes"],
    "ray.train._internal.checkpoint_manager": ["_CheckpointManager.register_checkpoint"],
    "ray.train._internal.session": [
        "_FutureTrainingResult",
        "_TrainingResult",
        "_TrainSession._auto_fill_metrics",
        "_TrainSession.get_state",
        "get_session",
    ],
    "ray.train._internal.storage": ["StorageContext._update_checkpoint_index"],
    "ray.train.v2._internal.execution.context": ["get_train_context"],
    "ray.tune.execution.tune_controller": [
        "TuneController._cleanup_cached_actors",
        "TuneController._execute_action",
        "TuneController._requeue_restored_trials",
        "TuneController._restore_trials",
        "TuneController._schedule_trial_save",
        "TuneController._schedule_trial_stop",
        "TuneController._schedule_trial_task",
        "TuneController._set_trial_status",
        "TuneController._trial_task_failure",
        "TuneController.resume",
        "TuneController.save_to_dir",
        "TuneController.update_max_pending_trials",
    ],
    "ray.tune.experiment.config_parser": ["_create_trial_from_spec", "_make_parser"],
    "ray.tune.impl.out_of_band_serialize_dataset": ["out_of_band_serialize_dataset"],
    "ray.tune.trainable.metadata": ["_TrainingRunMetadata.update_metric"],
    "ray.tune.trainable.function_trainable": ["FunctionTrainable._trainable_func", "FunctionTrainable.execute"],
}
_NEEDED_FOR_WORKERS = {
    "ray.train.v2._internal.constants": ["get_env_vars_to_propagate"],
    "ray.train.v2._internal.execution.callback": ["WorkerGroupCallback.before_worker_group_start"],
    "ray.train.v2._internal.execution.controller.controller": ["TrainController.worker_group_cls"],
    "ray.train.v2._internal.execution.worker_group": [
        "Worker",
        "WorkerGroup._assign_worker_ranks",
        "WorkerGroup._create_workers",
        "WorkerGroup._worker_cls",
    ],
    "ray.train.v2._internal.util": ["bundle_to_remote_args"],
    "ray.train.v2.api.data_parallel_trainer": ["DataParallelTrainer._initialize_and_run_controller"],
}


def require(owner: object, names: list[str]) -> None:
    """Fail before a sweep starts, not in the middle of it."""
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            raise unsupported(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None


def unsupported(name: str) -> RuntimeError:
    return RuntimeError(
        f"raytrack needs {name}, which Ray {ray.__version__} does not have. "
        "Install a Ray version that raytrack declares, or a newer raytrack."
    )


def check_ray(for_workers: bool = False) -> None:
    for module, names in (_NEEDED_FOR_WORKERS if for_workers else _NEEDED).items():
        try:
            require(import_module(module), names)
        except ModuleNotFoundError as error:
            raise unsupported(module) from error


check_ray()
