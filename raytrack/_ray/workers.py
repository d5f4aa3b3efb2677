"""Ray Train V2 workers under a Tune trial."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.tune import PlacementGroupFactory
from ray.tune.trainable import FunctionTrainable
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from raytrack import _ray
from raytrack._log import Once
from raytrack._ray.sessions import end_function
from raytrack.store.folder import Folder

# The least that Ray can count. Train and Ray Data start actors that wait for a share of the head node too.
_ON_HEAD_NODE = {"node:__internal_head__": 0.0001}


class WorkersTrainable(FunctionTrainable):
    """A function trainable that is told when to end its workers. A plain function's thread is only abandoned."""

    _handles_checkpoint_freq = False
    ends_when_stalled = True  # It reads the watchdog's verdict in its brief, and writes the stacks itself.
    stamp: str | None = None  # By which the watchdog knows the attempt's processes.
    _was_ended = False  # The function has unwound without a last result, as the driver had ended its attempt.

    def run(self, config: dict[str, Any]) -> None:
        raise NotImplementedError

    def end_workers(self) -> None:
        raise NotImplementedError

    @property
    def has_workers(self) -> bool:
        raise NotImplementedError

    def _trainable_func(self, config: dict[str, Any]) -> None:
        self._was_ended = False
        try:
            self.run(config)
        except SystemExit:
            self._was_ended = True
            raise
        end_function()

    def step(self) -> dict[str, Any]:
        """Give an ended attempt's step an empty result. Nobody waits for it, so Ray would print an error's trace."""
        try:
            result: dict[str, Any] = super().step()
        except RuntimeError:
            if not self._was_ended:
                raise
            self._was_ended = False
            result = {}
        return result

    def cleanup(self) -> None:
        self.end_workers()
        super().cleanup()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.end_workers()
        return bool(super().reset_config(new_config))


def on_this_node() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


def worker_count(scaling_config: Any) -> int:
    """An elastic range gets its lower end, the one size that a trial can count on again after it loses a node."""
    count = scaling_config.num_workers
    if isinstance(count, tuple):
        return max(1, count[0])
    return count


def _resources_of_a_worker(scaling_config: Any) -> dict[str, float]:
    """Return ``resources_per_worker`` with Train's defaults filled in."""
    resources = {
        "CPU": scaling_config.num_cpus_per_worker,
        "GPU": scaling_config.num_gpus_per_worker,
        **scaling_config.additional_resources_per_worker,
    }
    return {name: amount for name, amount in resources.items() if amount}


def trial_resources(scaling_config: Any) -> PlacementGroupFactory:
    """Ask for a bundle for the trial's actor, then one for each worker."""
    count = worker_count(scaling_config)
    strategy = scaling_config.placement_strategy
    # A strict strategy would bind the head node's bundle too. With an empty bundle, the actor joins a worker.
    actors_bundle = _ON_HEAD_NODE
    if strategy.startswith("STRICT"):
        actors_bundle = {}
    options: dict[str, Any] = {}
    labels = getattr(scaling_config, "label_selector", None)
    if labels:
        if not isinstance(labels, list):
            labels = [labels] * count
        selectors = labels[:count]
        if actors_bundle:
            selectors.insert(0, {})
        options["bundle_label_selector"] = selectors
    bundles = [_resources_of_a_worker(scaling_config)] * count
    return PlacementGroupFactory([actors_bundle, *bundles], strategy, **options)


def _has_room(group: PlacementGroup | None, count: int, resources: dict[str, float]) -> bool:
    """Whether the group ends in a bundle for each of the workers."""
    bundles = []
    if group:
        bundles = group.bundle_specs[-count:]
    if len(bundles) < count:
        return False
    return not any(bundle.get(name, 0) < resources[name] for bundle in bundles for name in resources)


def torch_trainer(
    loop: Callable[[], None],
    scaling_config: Any,
    folder: Folder,
    options: dict[str, Any],
    names: list[str],
) -> Any:
    """A V2 trainer whose workers run in the trial's placement group. Call it in the trial's own process.

    The workers' actors get these ``names``.
    """
    count = worker_count(scaling_config)
    resources = _resources_of_a_worker(scaling_config)
    group = ray.util.get_current_placement_group()
    if not _has_room(group, count, resources):
        raise ValueError(
            f"This trial's resources lack {count} bundles of {resources} for its workers. as_trainable takes its "
            "resources from scaling_config; don't set them with tune.with_resources or a scheduler."
        )

    os.environ["RAY_TRAIN_V2_ENABLED"] = "1"  # V1 is the default on older versions of Ray.
    # The controller notices that its workers have ended only when it polls, every 2 s by default.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    _ray.require("as_trainable")
    from ray.train.v2._internal.constants import get_env_vars_to_propagate
    from ray.train.v2.api.callback import UserCallback
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.torch.torch_trainer import TorchTrainer

    controller_class, reserve_nothing = _controller_in(group, dict(resources), names)

    class WarnOfStrayReports(UserCallback):
        once = Once()

        def after_report(self, *args: Any, **kwargs: Any) -> None:
            self.once.warn("stray", "On this Ray, ray.train.report does not reach Tune. Call raytrack.session.report.")

    class Trainer(TorchTrainer):
        def _initialize_and_run_controller(self, callbacks: list[Any], **arguments: Any) -> Any:
            # The cleaner is a detached actor. Without the dashboard it outlives a killed controller for good.
            callbacks = [
                callback for callback in callbacks if type(callback).__name__ != "PlacementGroupCleanerCallback"
            ]
            variables = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0", **get_env_vars_to_propagate()}
            remote = ray.remote(num_cpus=0, scheduling_strategy=on_this_node(), runtime_env={"env_vars": variables})
            controller = remote(controller_class).remote(callbacks=[*callbacks, reserve_nothing], **arguments)
            ray.get(controller.run.remote())
            return ray.get(controller.get_result.remote())

    # Workers that Train restarted would begin again from the checkpoint that the attempt began with. Tune retries.
    limits = {"max_failures", "max_preemption_failures", "controller_failure_limit"}
    no_retries = FailureConfig(**{field.name: 0 for field in dataclasses.fields(FailureConfig) if field.name in limits})
    run_config = RunConfig(
        # Ray's Lightning callback and the workers' working folder go by this name, so no two trials may share it.
        name=f"train_{ray.tune.get_context().get_trial_id()}",
        storage_path=folder.path,
        storage_filesystem=folder.filesystem,
        failure_config=no_retries,
        callbacks=[WarnOfStrayReports()],
    )
    # A fixed size, so that Train never resizes. The trial's group has already settled where the workers go.
    fixed = ScalingConfig(num_workers=count, use_gpu=scaling_config.use_gpu, resources_per_worker=resources)
    return Trainer(loop, scaling_config=fixed, run_config=run_config, **options)


def _controller_in(group: PlacementGroup, resources: dict[str, float], names: list[str]) -> tuple[type, Any]:
    """Train's controller class, with its workers in the last bundles of ``group``, and a callback that it needs.

    Train cannot be given a placement group. It makes its own, which Tune cannot count, and which Ray keeps until
    the job ends if the controller is killed. So Train's group is shrunk to a token, and removed once it is ready.
    """
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback
    from ray.train.v2._internal.execution.controller.controller import TrainController
    from ray.train.v2._internal.execution.worker_group import Worker, WorkerGroup
    from ray.train.v2._internal.util import bundle_to_remote_args

    class ReserveNothing(WorkerGroupCallback):
        def before_worker_group_start(self, context: Any) -> None:
            context.resources_per_worker.clear()
            context.resources_per_worker.update(_ON_HEAD_NODE)

    class Workers(WorkerGroup):
        def _create_workers(self, count: int, token: PlacementGroup, shrunk: dict[str, float], **_: Any) -> Any:
            ray.util.remove_placement_group(token)
            shrunk.clear()
            shrunk.update(resources)  # The choice between NCCL and gloo reads it.
            actor_class = ray.remote(**bundle_to_remote_args(resources))(self._worker_cls)
            actors = [
                actor_class.options(
                    name=name, scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)
                ).remote()
                for name, bundle in zip(names, range(group.bundle_count)[-count:], strict=True)
            ]
            places = ray.get([actor.get_metadata.remote() for actor in actors])
            return self._assign_worker_ranks([Worker(*pair, resources) for pair in zip(actors, places, strict=True)])

    class Controller(TrainController):
        worker_group_cls = Workers

    Controller.__name__ = TrainController.__name__  # For logs and the dashboard.
    return Controller, ReserveNothing()


def for_tune(error: BaseException) -> BaseException:
    """Tune leaves a preemption out of ``max_failures`` only if it comes as the error of a preempted actor."""
    causes = [*getattr(error, "worker_failures", {}).values(), getattr(error, "controller_failure", None)]
    causes = [getattr(cause, "health_check_failure", cause) for cause in causes]
    preempted = (isinstance(cause, RayActorError) and cause.preempted for cause in causes)
    if hasattr(error, "preemption_info") or any(preempted):
        return RayActorError(error_msg=f"A worker's node was preempted. {error}", preempted=True)
    return error
