"""Find the ``Loop`` of whoever calls ``session``, and make it at the first call. ``base_loop.py`` lists the kinds."""

import sys
import threading
from contextvars import ContextVar

from raytrack.session import program
from raytrack.session.base_loop import Loop
from raytrack.session.links import HomeLink, Machine
from raytrack.session.trainer_loop import TrainerLoop
from raytrack.session.trial_loop import TrialLoop


class _ThreadLoops(threading.local):
    """The loops of one thread. Ray runs each attempt on a new thread, even in a reused actor."""

    trainer: Loop | None = None
    outside_ray: Loop | None = None


of_this_process: Loop | None = None  # In a process that works for one attempt alone.
through_handle: ContextVar[Loop | None] = ContextVar("through_handle", default=None)  # During a call of a handle.
_of_thread = _ThreadLoops()
_making = threading.Lock()


def current() -> Loop:
    """Return the caller's loop."""
    loop = through_handle.get() or of_this_process or program.current()
    if loop is None and "ray.train" in sys.modules:
        loop = _in_ray()
    if loop is not None:
        return loop
    if _of_thread.outside_ray is None:
        _of_thread.outside_ray = Loop()
    return _of_thread.outside_ray


def _in_ray() -> Loop | None:
    """Return the loop of a Tune function or of a plain trainer's worker, if the caller is either."""
    from raytrack._ray import sessions

    loop = sessions.kept_loop() or _of_thread.trainer
    if loop:
        return loop
    with _making:
        loop = sessions.kept_loop()  # Another thread of the function may have made it meanwhile.
        if loop:
            return loop
        ray_session = sessions.current()
        if ray_session is None:
            return None
        if not isinstance(ray_session, sessions.TuneFunction):
            _of_thread.trainer = TrainerLoop(ray_session)
            return _of_thread.trainer
        from raytrack._ray.post import KeyValuePost

        loop = TrialLoop(HomeLink(ray_session, KeyValuePost(), Machine()), ray_session.thread)
        ray_session.keep(loop, loop.catch_up, loop.settle, loop.closing.close)
        return loop
