"""Keep the processes of a Ray that this driver starts out of the driver's process group.

``timeout`` and many job runners send SIGTERM to a whole group. Ray's own processes end at once on that, and no trial
could save. On Linux the kernel ends them with the driver, whichever group they are in.
"""

import inspect
import os
import sys
from functools import cache


@cache
def start_apart() -> None:
    """Give each process that a later ``ray.init`` starts a group of its own. Other children are left as they are."""
    if sys.platform == "linux":
        # Ray starts them with a ``preexec_fn``, and so Python calls this hook in each.
        os.register_at_fork(after_in_child=_leave_group_if_rays)


def _leave_group_if_rays() -> None:
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "ray" and frame.f_code.co_name == "init":
            os.setpgid(0, 0)
            return
        frame = frame.f_back
