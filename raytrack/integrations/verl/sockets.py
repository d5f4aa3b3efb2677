"""Give each trial its own sockets between verl and vLLM. The start-up hook calls this at both of their ends.

verl names such a socket in ``/tmp`` by its Ray job's id. Each trial has a Ray of its own, whose first job has the id 1.
"""

from collections.abc import Callable
from typing import Any

from raytrack.inside import notes

_MODULE = "verl.workers.rollout.vllm_rollout.bucketed_weight_transfer"
HOOKS = {_MODULE: {f"BucketedWeight{end}.__init__": f"{__name__}.begin" for end in ("Sender", "Receiver")}}


def begin(initialize: Callable[..., None], end: Any, *arguments: Any, **options: Any) -> None:
    initialize(end, *arguments, **options)
    end.zmq_handle = of_trial(end.zmq_handle)


def of_trial(handle: str) -> str:
    """Move a socket to the attempt's scratch folder on this node. Its name is cut, as the path must stay short."""
    return handle.replace("ipc:///tmp/rl-colocate-zmq-", f"ipc://{notes.scratch()}/")
