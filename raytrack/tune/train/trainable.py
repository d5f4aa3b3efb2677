"""A ``TorchTrainer`` as a Tune trainable."""

import inspect
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.tune import PlacementGroupFactory

from raytrack import _ranks
from raytrack._log import logger
from raytrack._ray import train_api, workers
from raytrack.inside import signs
from raytrack.session import loop
from raytrack.session.links import check_shared, when_killed
from raytrack.session.remote import Address, RemoteLink, Server
from raytrack.session.trial_loop import TrialLoop
from raytrack.store.folder import Folder
from raytrack.tune import outputs, watching
from raytrack.tune.train import rays_report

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

    Each trial runs a Train V2 ``TorchTrainer``. Every rank's files go into one checkpoint folder, so give shards
    different names: of files with one name, only the lowest rank's is stored. Workers may be up to 512 reports ahead of
    Tune, but a report with a checkpoint waits for Tune's decision. A stop or a pause ends the workers at their next
    report, or by force after 3 seconds. A dead worker fails the trial, which Tune's ``max_failures`` resumes.

    With a searcher, set ``max_concurrent_trials``, or Tune asks the autoscaler for one trial at a time. With
    ``datasets``, leave Ray Data some CPUs that no trial takes. An elastic ``num_workers=(low, high)`` runs at ``low``,
    and TPUs are refused. The request for ``node:__internal_head__`` in Train's log is a placeholder.

    ``ray.train.report`` refuses ``NO_UPLOAD``, ``checkpoint_upload_fn`` and ``validation``, and does not use
    ``checkpoint_dir_name``. ``ray.train.get_all_reported_checkpoints`` is an error. On Ray 2.44, ``ray.train.report``
    does not reach Tune.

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

    name = getattr(train_loop, "__name__", "train_loop")

    class Trainable(_TorchTrial):
        _name = name  # Ray names the trials by it.

        def trainer(self, config: dict[str, Any], address: Address, folder: Folder) -> Any:
            arguments = []
            if inspect.signature(train_loop).parameters:
                arguments.append(config)
            users_loop = partial(train_loop, *arguments, **self.parameters)
            work = partial(_work, users_loop, address, report_timeout, self.stamp)
            return workers.torch_trainer(lambda: work(), scaling_config, folder, trainer_options, self.worker_names)

        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> PlacementGroupFactory:
            return workers.trial_resources(scaling_config)

        def setup(self, config: dict[str, Any], **parameters: Any) -> None:
            self.parameters = parameters  # From tune.with_parameters.
            self.count = workers.worker_count(scaling_config)
            super().setup(config)

    Trainable.__name__ = name
    return Trainable


def _work(train_loop: Callable[[], Any], address: Address, timeout: float, stamp: str | None) -> None:
    """Run the user's loop on a worker, linked to the trial's own process."""
    link = RemoteLink(address)
    rank = int(os.environ["RANK"])
    if stamp:
        watching.offer_stacks(stamp)
        signs.forward(partial(link.sign, rank))
    check_shared(link, f"A worker on {socket.gethostname()}")
    trial_loop = TrialLoop(link, threading.current_thread(), timeout)
    loop.of_this_process = trial_loop
    train_api.redirect(rays_report.report, trial_loop.checkpoint)
    with outputs.kept(link.folder, f"rank{rank}"):
        trial_loop.run(train_loop)


@dataclass(frozen=True)
class _Fit:
    """One call of the trainer's ``fit``."""

    server: Server
    worker_names: list[str]
    ended: threading.Event
    is_over: threading.Event = field(default_factory=threading.Event)  # Its workers have been told to end.


class _TorchTrial(workers.WorkersTrainable):
    """Serves its link to the workers while the trainer runs."""

    _fit: _Fit | None = None
    count: int
    ends_when_stalled = False

    def trainer(self, config: dict[str, Any], address: Address, folder: Folder) -> Any:
        raise NotImplementedError

    def run(self, config: dict[str, Any]) -> None:
        trial_loop = loop.current()
        assert isinstance(trial_loop, TrialLoop)
        # Only Train's controller has the workers' handles, and it takes no calls while it starts them.
        self.worker_names = [f"raytrack-worker-{rank}-{secrets.token_hex(8)}" for rank in range(self.count)]
        server = Server(trial_loop.link, ray.util.get_node_ip_address())
        ended = threading.Event()
        fit = _Fit(server, self.worker_names, ended)
        self._fit = fit
        when_killed(trial_loop.link, partial(self._end, fit))
        try:
            self.trainer(config, server.address, trial_loop.link.folder).fit()
        except BaseException as error:
            if not fit.is_over.is_set():
                raise workers.for_tune(error) from None
        finally:
            server.close()
            ended.set()
        if fit.is_over.is_set():
            trial_loop.end()

    @property
    def has_workers(self) -> bool:
        return self._fit is not None and not (self._fit.ended.is_set() or self._fit.is_over.is_set())

    def end_workers(self) -> None:
        if self._fit is not None:
            self._end(self._fit)

    def _end(self, fit: _Fit) -> None:
        """Let the workers end at their next report, and after a moment end them by force."""
        fit.is_over.set()
        fit.server.close()
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        patience = _GRACE_SECONDS
        # Not the controller: it has to live to withdraw its request from the autoscaler.
        while not fit.ended.wait(patience) and time.monotonic() < deadline:
            patience = 0.5
            for name in fit.worker_names:
                with suppress(ValueError):  # It has ended, or has yet to be made.
                    ray.kill(ray.get_actor(name))
