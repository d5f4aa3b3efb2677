"""The id of a driver's job."""

import ray

from raytrack import _ray


def number_next_job(number: int) -> None:
    """Every new Ray gives its first job the id 1, and ``ray.init`` takes none."""
    _ray.require("verl")
    ray._private.state.next_job_id = lambda: ray.JobID.from_int(number)
