"""Where a training loop is running, and how it reports from there."""

from typing import Any

import ray.train
from ray.train._internal.session import get_session
from ray.train.v2._internal.execution.context import get_train_context
from ray.tune import Checkpoint

from raytrack._ray.trials import PLAN


class SessionDestination:
    """A Tune function or a Train V1 worker."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self.has_ranks = session.world_rank is not None
        self.plan = getattr(session.storage, PLAN, None)

    def checkpoint(self) -> Any:
        return self._session.loaded_checkpoint

    def send(self, metrics: dict[str, Any], checkpoint: Any, any_saves: bool) -> None:
        self._session.report(metrics, checkpoint=checkpoint)


class WorkerDestination:
    """A Train V2 worker, where ``ray.tune.report`` and ``ray.air.session.report`` drop the metrics."""

    has_ranks = True
    plan = None

    def __init__(self, context: Any) -> None:
        self._context = context

    def checkpoint(self) -> Any:
        return self._context.get_checkpoint()

    def send(self, metrics: dict[str, Any], checkpoint: Any, any_saves: bool) -> None:
        if checkpoint is not None:
            checkpoint = ray.train.Checkpoint(checkpoint.path, checkpoint.filesystem)
        self._context.report(metrics, checkpoint)


def destination() -> SessionDestination | WorkerDestination | None:
    if (session := get_session()) is not None:
        return SessionDestination(session)
    try:
        return WorkerDestination(get_train_context())
    except RuntimeError:
        return None


def local_checkpoint(path: Any) -> Any:
    return Checkpoint.from_directory(path)
