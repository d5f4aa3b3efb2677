"""A ``TorchTrainer`` as a Tune trainable."""

import inspect
import sys
import threading
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import ray
from ray.tune import PlacementGroupFactory

from raytrack import _ranks
from raytrack._log import Once
from raytrack._ray import workers
from raytrack.train import worker
from raytrack.train.hub import Hub

_GRACE_SECONDS = 3.0
_once = Once()


def as_trainable(
    train_loop: Callable[..., Any],
    scaling_config: Any,
    *,
    report_timeout: float = _ranks.DEFAULT_TIMEOUT,
    **trainer_options: Any,
) -> Any:
    """Run ``train_loop(config)`` on Ray Train workers for each trial. It reports with ``session.report``.

    Args:
        scaling_config: Ray's ``ScalingConfig``. The backend is NCCL with ``use_gpu=True``, else gloo.
        report_timeout: Seconds that a rank waits in a report for the others before the trial fails.
        trainer_options: For ``TorchTrainer``, such as ``datasets`` and ``torch_config``.
    """
    if not callable(train_loop):
        raise TypeError(f"train_loop must be a function, got {train_loop!r}")
    if not hasattr(scaling_config, "num_workers"):
        raise TypeError(f"scaling_config must be a ray.train.ScalingConfig, got {scaling_config!r}")
    if not report_timeout > 0:
        raise ValueError(f"report_timeout must be a positive number of seconds, got {report_timeout!r}")
    if taken := trainer_options.keys() & {"run_config", "train_loop_config", "train_loop_per_worker"}:
        raise ValueError(f"{min(taken)} comes from Tune; set storage, failures and the config there")

    class Trainable(_TorchTrial):
        def trainer(self, config: dict[str, Any], hub: Any, trial: workers.TrialContext) -> Any:
            arguments = [config] if inspect.signature(train_loop).parameters else []
            loop = partial(train_loop, *arguments, **self.parameters)
            return workers.torch_trainer(
                lambda: worker.run(loop, hub, trial, report_timeout), scaling_config, trial.folder, trainer_options
            )

        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> PlacementGroupFactory:
            return _share_of_head(scaling_config)

    Trainable.__name__ = Trainable._name = getattr(train_loop, "__name__", "train_loop")
    return Trainable


def _share_of_head(scaling_config: Any) -> PlacementGroupFactory:
    """Train reserves the workers' resources itself, so the trial must take none of them.

    It takes a share of the head node instead, sized so that no more trials start than have room for workers.
    """
    cluster = ray.cluster_resources()
    needed = {name: amount for name, amount in scaling_config.total_resources.items() if amount}
    room = min((int(cluster.get(name, 0) / amount + 1e-9) for name, amount in needed.items()), default=1)
    if not room:
        _once.warn("room", f"A trial's workers need {needed}, which the cluster lacks. They wait for it to grow.")
    return PlacementGroupFactory([{workers.HEAD_NODE: (10_000 // (max(1, room) + 1) + 1) / 10_000}])


class _TorchTrial(workers.WorkersTrainable):
    """Runs the trainer on a thread, and hands its workers' reports to Tune one by one."""

    _attempt: tuple[Any, threading.Thread, str] | None = None

    def trainer(self, config: dict[str, Any], hub: Any, trial: workers.TrialContext) -> Any:
        raise NotImplementedError

    def setup(self, config: dict[str, Any], **parameters: Any) -> None:
        self.parameters = parameters  # From tune.with_parameters.
        super().setup(config)

    def run(self, config: dict[str, Any], trial: workers.TrialContext) -> None:
        workers.release_placement_group(trial.trial_id)
        hub = ray.remote(num_cpus=0)(Hub).remote()
        trainer = self.trainer(config, hub, trial)
        errors: list[BaseException] = []

        def fit() -> None:
            try:
                trainer.fit()
            except BaseException as error:
                errors.append(error)
            hub.close.remote()

        thread = threading.Thread(target=fit, daemon=True)
        thread.start()
        attempt = self._attempt = hub, thread, trial.trial_id
        for number in count():
            report = ray.get(hub.take.remote(number))
            if self._attempt is not attempt:
                sys.exit(0)  # As Ray ends the thread of a stopped trial.
            if report is None:
                break
            workers.report_stored(*report)
        if errors:
            raise errors[0]

    def end_workers(self) -> None:
        """Ask the workers to end at their next report, and after a moment end them by force."""
        if self._attempt is None:
            return
        (hub, thread, trial_id), self._attempt = self._attempt, None
        hub.close.remote()
        thread.join(_GRACE_SECONDS)
        # Workers that are still starting have no group to release yet.
        for _ in range(60):
            workers.release_placement_group(trial_id)
            thread.join(0.5)
            if not thread.is_alive():
                return
