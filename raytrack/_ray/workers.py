"""Ray Train V2 workers under a Tune trial."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.train._internal.session import _TrainingResult, get_session
from ray.train._internal.storage import _pyarrow_fs_copy_files
from ray.tune import Checkpoint
from ray.tune.trainable import FunctionTrainable
from ray.util.placement_group import PlacementGroup

from raytrack._log import Once
from raytrack._ray.trials import PLAN
from raytrack.store.folder import Folder

HEAD_NODE = "node:__internal_head__"


@dataclasses.dataclass
class TrialContext:
    """What a worker needs to know of the trial that it works for."""

    trial_id: str
    folder: Folder
    last_index: int
    checkpoint: Any
    plan: dict[str, Any] | None


class WorkersTrainable(FunctionTrainable):
    """A function trainable that is told when to end its workers. A plain function's thread is only abandoned."""

    _handles_checkpoint_freq = False

    def run(self, config: dict[str, Any], trial: TrialContext) -> None:
        raise NotImplementedError

    def end_workers(self) -> None:
        raise NotImplementedError

    def _trainable_func(self, config: dict[str, Any]) -> None:
        session = get_session()
        storage = session.storage
        folder = Folder(storage.storage_filesystem, storage.trial_fs_path)
        plan = getattr(storage, PLAN, None)
        self.run(
            config,
            TrialContext(self.trial_id, folder, storage.current_checkpoint_index, session.loaded_checkpoint, plan),
        )
        session.report({ray.tune.result.RESULT_DUPLICATE: True})

    def cleanup(self) -> None:
        self.end_workers()
        super().cleanup()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.end_workers()
        return bool(super().reset_config(new_config))


def report_stored(metrics: dict[str, Any], saved: bool) -> None:
    """Report to Tune a checkpoint that is already in the trial's next folder. ``tune.report`` would copy it."""
    session = get_session()
    storage, checkpoint = session.storage, None
    metrics = session._auto_fill_metrics(metrics)
    if saved:
        storage._update_checkpoint_index(metrics)
        checkpoint = Checkpoint(storage.checkpoint_fs_path, storage.storage_filesystem)
    metrics["checkpoint_dir_name"] = storage.checkpoint_dir_name if saved else None
    session._report_training_result(_TrainingResult(checkpoint, metrics))


def upload(checkpoint: Any, folder: Folder) -> None:
    folder.create()
    _pyarrow_fs_copy_files(checkpoint.path, folder.path, checkpoint.filesystem, folder.filesystem)


def torch_trainer(loop: Callable[[], None], scaling_config: Any, folder: Folder, options: dict[str, Any]) -> Any:
    """A V2 trainer, also on the versions of Ray where V1 is the default. Call it in the trial's own process."""
    os.environ["RAY_TRAIN_V2_ENABLED"] = "1"
    # The controller notices that its workers have ended only when it polls, every 2 s by default.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    from ray.train.v2.api.callback import UserCallback
    from ray.train.v2.api.config import RunConfig, ScalingConfig
    from ray.train.v2.torch.torch_trainer import TorchTrainer

    class WarnOfStrayReports(UserCallback):
        once = Once()

        def after_report(self, *args: Any, **kwargs: Any) -> None:
            self.once.warn("stray", "ray.train.report does not reach Tune. Call raytrack.session.report in its place.")

    if not isinstance(scaling_config, ScalingConfig):
        scaling_config = ScalingConfig(**vars(scaling_config))
    run_config = RunConfig(
        name="train", storage_path=folder.path, storage_filesystem=folder.filesystem, callbacks=[WarnOfStrayReports()]
    )
    return TorchTrainer(loop, scaling_config=scaling_config, run_config=run_config, **options)


def _key(trial_id: str) -> str:
    return f"raytrack/{ray.get_runtime_context().get_job_id()}/{trial_id}"


def note_placement_group(trial_id: str) -> None:
    """Called in a worker. Without the dashboard, Ray frees the group of a dead trial only when the job ends."""
    internal_kv._internal_kv_put(_key(trial_id), ray.util.get_current_placement_group().id.binary())


def release_placement_group(trial_id: str) -> None:
    """Free the group of this trial's workers, if it has had any. That also ends them."""
    if group := internal_kv._internal_kv_get(_key(trial_id)):
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group)))
        internal_kv._internal_kv_del(_key(trial_id))
