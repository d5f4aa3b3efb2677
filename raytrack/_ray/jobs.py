"""Choose the id of a driver's job. This is the one patch of Ray, made only in a verl that raytrack has started.

verl names vLLM's socket ``/tmp/rl-colocate-zmq-<job id>-...``, and takes no other name or folder. Every new Ray gives
its first job the id 1, and ``ray.init`` takes none. So two trials on one node would share that socket.
"""

import ray

from raytrack import _ray


def number_next_job(number: int) -> None:
    """Give this id to the job of the next ``ray.init`` in this process."""
    _ray.require("verl")
    ray._private.state.next_job_id = lambda: ray.JobID.from_int(number)
