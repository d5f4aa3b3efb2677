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
from raytrack._log import logger
from raytrack._ray import workers
from raytrack.train import worker
from raytrack.train.report_queue import ReportQueue

_GRACE_SECONDS = 3.0
_SHUTDOWN_SECONDS = 30.0


def as_trainable(
    train_loop: Callable[..., Any],
    scaling_config: Any,
    *,
    report_timeout: float = _ranks.DEFAULT_TIMEOUT,
    **trainer_options: Any,
) -> Any:
    """Run ``train_loop(config)`` on Ray Train workers for each trial.

    It reports with ``session.report`` or ``ray.train.report``.

    Args:
        train_loop: It runs on every worker, with the trial's config or with no argument.
        scaling_config: Ray's ``ScalingConfig``. The backend is NCCL with ``use_gpu=True``, else gloo. Each trial
            reserves these workers' resources, so Tune starts as many trials as fit and asks for nodes for the rest.
        report_timeout: Seconds that a rank waits in a report for the others before the trial fails.
        trainer_options: For ``TorchTrainer``, such as ``datasets`` and ``torch_config``.
    """
    if not callable(train_loop):
        raise TypeError(f"train_loop must be a function, got {train_loop!r}")
    if not hasattr(scaling_config, "num_workers"):
        raise TypeError(f"scaling_config must be a ray.train.ScalingConfig, got {scaling_config!r}")
    if getattr(scaling_config, "use_tpu", False):
        raise ValueError("as_trainable runs on CPUs and GPUs; scaling_config has use_tpu=True")
    if not report_timeout > 0:
        raise ValueError(f"report_timeout must be a positive number of seconds, got {report_timeout!r}")
    if taken := trainer_options.keys() & {"run_config", "train_loop_config", "train_loop_per_worker"}:
        raise ValueError(f"{min(taken)} comes from Tune; set storage, failures and the config there")
    if isinstance(scaling_config.num_workers, tuple):
        logger.warning(
            f"A resize would restart the loop without Tune knowing, so num_workers={scaling_config.num_workers} "
            f"runs each trial at a fixed size of {workers.worker_count(scaling_config)}."
        )

    class Trainable(_TorchTrial):
        def trainer(self, config: dict[str, Any], queue: Any, trial: workers.TrialContext) -> Any:
            arguments = [config] if inspect.signature(train_loop).parameters else []
            loop = partial(train_loop, *arguments, **self.parameters)
            return workers.torch_trainer(
                lambda: worker.run(loop, queue, trial, report_timeout),
                scaling_config,
                trial.folder,
                trainer_options,
                on_workers=lambda actors: ray.get(queue.add_workers.remote(actors)),
            )

        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> PlacementGroupFactory:
            return workers.trial_resources(scaling_config)

    Trainable.__name__ = Trainable._name = getattr(train_loop, "__name__", "train_loop")
    return Trainable


class _TorchTrial(workers.WorkersTrainable):
    """Runs the trainer on a thread, and hands its workers' reports to Tune one by one."""

    _attempt: tuple[Any, threading.Thread] | None = None

    def trainer(self, config: dict[str, Any], queue: Any, trial: workers.TrialContext) -> Any:
        raise NotImplementedError

    def setup(self, config: dict[str, Any], **parameters: Any) -> None:
        self.parameters = parameters  # From tune.with_parameters.
        super().setup(config)

    def run(self, config: dict[str, Any], trial: workers.TrialContext) -> None:
        # On a worker's node, a preemption would take the reports that Tune has not yet seen.
        queue = ray.remote(num_cpus=0, scheduling_strategy=workers.on_this_node())(ReportQueue).remote()
        trainer = self.trainer(config, queue, trial)
        errors: list[BaseException] = []

        def fit() -> None:
            try:
                trainer.fit()
            except BaseException as error:
                errors.append(error)
            queue.close.remote()

        thread = threading.Thread(target=fit, daemon=True)
        thread.start()
        attempt = self._attempt = queue, thread
        for number in count():
            report = ray.get(queue.take.remote(number))
            if self._attempt is not attempt:
                sys.exit(0)  # As Ray ends the thread of a stopped trial.
            if report is None:
                break
            workers.report_for_workers(*report)
        if errors:
            raise workers.for_tune(errors[0])

    @property
    def has_workers(self) -> bool:
        return self._attempt is not None and self._attempt[1].is_alive()

    def end_workers(self) -> None:
        """Ask the workers to end at their next report, and after a moment end them by force."""
        if self._attempt is None:
            return
        (queue, thread), self._attempt = self._attempt, None
        queue.close.remote()
        thread.join(_GRACE_SECONDS)
        # Not the controller: it has to live to withdraw its request from the autoscaler.
        queue.kill_workers.remote()
        thread.join(_SHUTDOWN_SECONDS)
