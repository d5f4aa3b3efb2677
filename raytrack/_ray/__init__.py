"""Every use of a private Ray name, and no policy. tests/tune/test_ray_assumptions.py pins what they answer.

Each feature lists its names here, so a Ray that lacks one loses that feature alone. ``a.b>c`` is an attribute or a
local variable ``c`` that the function ``b`` sets.

A name is private if it begins with an underscore, if its module does or is ``impl``, or if it is a local variable.
tests/tune/test_listed_names.py fails on one that is not listed.
"""

from importlib import import_module
from operator import attrgetter

import ray

from raytrack._log import Once

TESTED = (2, 61)
_SESSION = "ray.train._internal.session:"
_CONTROLLER = "ray.tune.execution.tune_controller:TuneController."
_GRID = "ray.tune.search:BasicVariantGenerator.__init__>"
_TRAIN = "ray.train.v2._internal."

# By feature: where its names are, and the names.
FEATURES = {
    "session.report": {
        _SESSION: "get_session _TrainingResult _TrainSession._auto_fill_metrics",
        _SESSION + "_TrainSession.reset>": "result_queue continue_lock stop_event loaded_checkpoint",
        "ray.air._internal.util:RunnerThread.__init__>": "_error_queue",
    },
    "reports to a plain Ray trainer": {_TRAIN + "execution.context:": "get_train_context"},
    "its callbacks and schedulers": {
        _CONTROLLER: "_execute_action _schedule_trial_save _schedule_trial_task _set_trial_status _trial_task_failure",
        _CONTROLLER + "__init__>": "_actor_manager _actor_to_trial _cached_trial_decisions _callbacks _fail_fast "
        "_has_errored _max_pending_trials _metric _scheduler_alg _search_alg _stopper _storage",
        "ray.air.execution._internal.actor_manager:RayActorManager.__init__>": "_live_actors_to_ray_actors_resources",
        "ray.tune.callback:": "CallbackList.__init__>_callbacks",
        "ray.tune.stopper:": "CombinedStopper.__init__>_stoppers TrialPlateauStopper.__init__>_metric "
        "ExperimentPlateauStopper.__init__>_metric",
        "ray.tune:run>": "experiments experiment_interrupted_event",
        "ray.tune.schedulers:": "ResourceChangingScheduler.__init__>_base_scheduler",
        _GRID: "_iterators _live_trials",
    },
    "TrackingCallback": {
        _CONTROLLER: "_mark_trial_to_checkpoint __init__>_checkpoint_manager __init__>_trial_checkpoint_config",
        "ray.tune.execution.experiment_state:_ExperimentCheckpointManager.": "__init__>_sync_every_n_trial_checkpoints",
        "ray.train._internal.checkpoint_manager:_CheckpointManager.__init__>": "_checkpoint_config "
        "_checkpoint_results _latest_checkpoint_result",
        "ray.tune.impl.out_of_band_serialize_dataset:": "out_of_band_serialize_dataset",
        "ray.tune.schedulers:": "ASHAScheduler.__init__>_max_t ASHAScheduler.__init__>_time_attr "
        "ASHAScheduler.__init__>_mode HyperBandScheduler.__init__>_max_t_attr",
        "ray.air.execution._internal.actor_manager:RayActorManager.__init__>": "_resource_manager",
        "ray.air.execution.resources.request:": "ResourceRequest.__init__>_bound",
        "ray.tune.impl.placeholder:": "_RefResolver.TOKEN _FunctionResolver.TOKEN",
        "ray.experimental.internal_kv:": "_internal_kv_put _internal_kv_get _internal_kv_del",
    },
    "a resume": {
        _CONTROLLER: "_requeue_restored_trials __init__>_resumed __init__>_reuse_actors",
        "ray.tune.stopper:": "TimeoutStopper.__init__>_timeout_seconds",
        _GRID: "_finished _total_samples _trial_generator",
    },
    "fit_or_resume": {
        "ray.tune.tuner:Tuner.__init__>": "_local_tuner",
        "ray.tune.impl.tuner_internal:TunerInternal.__init__>": "_tune_config _tuner_kwargs",
    },
    "a grid that has grown": {
        "ray.tune.search.basic_variant:": "_VariantIterator _TrialIterator.__init__>variants "
        "_TrialIterator.__init__>counter",
        "ray.tune.experiment:Trial.__init__>": "_Trial__unresolved_config",
    },
    "raytrack add": {"ray.tune.experiment:Trial.__init__>": "_Trial__unresolved_config"},
    "reuse_actors": {_CONTROLLER: "_cleanup_cached_actors __init__>_actor_cache"},
    "PBT": {
        "ray.tune.schedulers.pbt:": "PopulationBasedTraining.__init__>_trial_state "
        "_PBTTrialState.__init__>last_checkpoint PopulationBasedTraining._exploit>_latest_checkpoint_result",
    },
    "plan_sweep": {"ray.tune.experiment:Trial.__init__>": "_Trial__unresolved_config"},
    "notices of drained nodes": {
        "ray._private.state:": "state.get_draining_nodes",
        "ray:": "_raylet.GcsClient",
        "ray.core.generated.autoscaler_pb2:": "DRAIN_NODE_REASON_PREEMPTION",
    },
    "as_trainable": {
        "ray.tune.trainable:": "FunctionTrainable._trainable_func FunctionTrainable._name",
        _TRAIN + "constants:": "get_env_vars_to_propagate",
        _TRAIN + "execution.callback:": "WorkerGroupCallback.before_worker_group_start",
        _TRAIN + "execution.controller.controller:": "TrainController.worker_group_cls",
        _TRAIN + "execution.worker_group:WorkerGroup.": "_assign_worker_ranks _create_workers _worker_cls",
        _TRAIN + "execution.worker_group:": "Worker",
        _TRAIN + "util:": "bundle_to_remote_args",
        "ray.train.v2.api.data_parallel_trainer:": "DataParallelTrainer._initialize_and_run_controller",
    },
}
# Ray adds these to each actor, looks for them in what it is given, or has them only in newer versions.
UNCHECKED = {
    "ray.actor:": "ActorHandle.__ray_call__",
    "ray.tune.impl.tuner_internal:": "_handles_checkpoint_freq",
    _TRAIN + "execution.train_fn_utils:": "DistributedTrainFnUtils set_train_fn_utils",
    _TRAIN + "callbacks.placement_group_callback:": "PlacementGroupCleanerCallback",
}
_once = Once()


def entries() -> set[str]:
    """Return each listed name once, with its place."""
    return {entry for places in (*FEATURES.values(), UNCHECKED) for entry in _entries_in(places)}


def _entries_in(places: dict[str, str]) -> list[str]:
    return [place + name for place, names in places.items() for name in names.split()]


def lacking(feature: str) -> str | None:
    """Return a name that the feature needs and this Ray does not have, if there is one."""
    for entry in _entries_in(FEATURES[feature]):
        missing = _missing_part(entry)
        if missing:
            return missing
    return None


def _missing_part(entry: str) -> str | None:
    """Look for ``module:path`` or ``module:path>attribute``. Returns the dotted name of what is not there."""
    module, _, rest = entry.partition(":")
    path, _, attribute = rest.partition(">")
    try:
        target = attrgetter(path)(import_module(module))
    except (AttributeError, ImportError):
        return f"{module}.{path}"
    if not attribute:
        return None
    code = getattr(target, "__wrapped__", target).__code__
    if attribute in (*code.co_names, *code.co_varnames, *code.co_cellvars):
        return None
    owner = path.rpartition(".")[0] or path
    return f"{module}.{owner}.{attribute}"


def unsupported(feature: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"For {feature}, raytrack needs {name}, which Ray {ray.__version__} does not have. "
        "Install a Ray version that raytrack declares, or a newer raytrack."
    )


def require(feature: str) -> None:
    """Raise if this Ray lacks a name of the feature's, so that a sweep fails before it starts."""
    if name := lacking(feature):
        raise unsupported(feature, name)


def has(feature: str) -> bool:
    """Whether this Ray has a feature that a sweep can do without. It warns once if not."""
    if name := lacking(feature):
        _once.warn(feature, f"{unsupported(feature, name)} All else works without.")
    return name is None


def warn_if_untested() -> None:
    if tuple(map(int, ray.__version__.split(".")[:2])) > TESTED:
        tested = ".".join(map(str, TESTED))
        _once.warn(
            "version", f"raytrack uses private names of Ray's, and is tested up to {tested}, not {ray.__version__}."
        )
