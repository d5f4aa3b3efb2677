"""Run a user's function on a checkpoint as a Ray task, for evaluators and for ``revalidate``."""

import time
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import ray


def check_resources(resources: Mapping[str, float]) -> None:
    for name, amount in resources.items():
        if name in ("cpu", "gpu") or not (isinstance(amount, Real) and amount >= 0):
            raise ValueError(f"resources are amounts by Ray's names, as in {{'CPU': 2, 'GPU': 1}}; got {resources!r}")


def check_feasible(who: str, resources: Mapping[str, float]) -> None:
    """Refuse resources that no live node has. Ray would leave such a task pending for ever."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not any(all(node.get(name, 0) >= amount for name, amount in resources.items()) for node in nodes):
        most = {name: max(node.get(name, 0) for node in nodes) for name in resources}
        raise ValueError(f"{who} needs {dict(resources)} on one node, and no node has more than {most}")


def submit(function: Callable[..., Any], resources: Mapping[str, float], *arguments: Any) -> Any:
    """Start the task. Its result is the time at which it began, and what ``function`` returned."""
    custom = dict(resources)
    cpus = custom.pop("CPU", 1)
    gpus = custom.pop("GPU", 0)
    memory = custom.pop("memory", None)
    task = _on_cpu
    if gpus:
        task = _on_gpu
    return task.options(num_cpus=cpus, num_gpus=gpus, memory=memory, resources=custom).remote(function, arguments)


def _timed(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[float, Any]:
    return time.time(), function(*arguments)


_on_cpu = ray.remote(_timed)
_on_gpu = ray.remote(max_calls=1)(_timed)  # The worker exits after each task, which frees the GPU's memory.
