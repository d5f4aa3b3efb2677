"""Find the loop that is calling."""

import sys
import threading
from contextvars import ContextVar

from raytrack.session import program
from raytrack.session.base_loop import Loop, TrainerLoop
from raytrack.session.links import HomeLink, Machine
from raytrack.session.trial_loop import TrialLoop

of_this_process: Loop | None = None  # In a process that works for one attempt alone.
through_handle: ContextVar[Loop | None] = ContextVar("through_handle", default=None)
_of_thread = threading.local()  # Ray runs each attempt on a new thread, even in a reused actor.
_making = threading.Lock()


def current() -> Loop:
    found = through_handle.get() or of_this_process or program.current() or ("ray.train" in sys.modules and _in_ray())
    return found or vars(_of_thread).get("outside") or vars(_of_thread).setdefault("outside", Loop())


def _in_ray() -> Loop | None:
    from raytrack._ray import sessions

    if kept := sessions.kept_loop() or vars(_of_thread).get("trainer"):
        return kept
    with _making:
        where = sessions.kept_loop() or sessions.current()
        if where is None or isinstance(where, Loop):
            return where
        if not isinstance(where, sessions.TuneFunction):
            return vars(_of_thread).setdefault("trainer", TrainerLoop(where))
        from raytrack._ray.post import KeyValuePost

        loop = TrialLoop(HomeLink(where, KeyValuePost(), Machine()), where.thread)
        where.keep(loop, loop.catch_up, loop.settle, loop.closing.close)
        return loop
