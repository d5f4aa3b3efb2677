"""Point ``ray.train.report`` and ``ray.train.get_checkpoint`` at raytrack, in a worker of ``as_trainable``."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_UTILS = "ray.train.v2._internal.execution.train_fn_utils"


def redirect(report: Callable[..., None], get_checkpoint: Callable[[], Any]) -> None:
    """Ray 2.44 has no such hook. There ``ray.train.report`` goes to Train's controller, which warns of it."""
    if find_spec(_UTILS) is None:
        return
    utils = import_module(_UTILS)

    def all_reported(*arguments: Any, **options: Any) -> None:
        raise ValueError(
            "ray.train.get_all_reported_checkpoints knows nothing of a sweep's checkpoints. Use raytrack.load."
        )

    methods = {"report": report, "get_checkpoint": get_checkpoint, "get_all_reported_checkpoints": all_reported}
    static_methods = {name: staticmethod(method) for name, method in methods.items()}
    subclass = type("TrainFnUtils", (utils.DistributedTrainFnUtils,), static_methods)
    utils.set_train_fn_utils(subclass())
