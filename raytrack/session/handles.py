"""``session.handle``: the functions of ``session``, for an actor or a task that a trial has started."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from raytrack.session import loop, reporting
from raytrack.session.links import check_shared
from raytrack.session.remote import Address, RemoteLink
from raytrack.session.trial_loop import TrialLoop


@lru_cache(maxsize=8)
def _loop_at(address: Address) -> TrialLoop:
    """Connect to a trial. A process gets one loop for it, however often it is passed the handle."""
    link = RemoteLink(address)
    check_shared(link, "The node of an actor that uses session.handle()")
    return TrialLoop(link, None)


def _for_its_trial(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of ``session`` into a method, which runs it with the handle's loop as the current one."""

    @wraps(function)
    def method(handle: "Handle", *arguments: Any, **options: Any) -> Any:
        trial_loop = None
        if handle._address is not None:
            trial_loop = _loop_at(handle._address)
        token = loop.through_handle.set(trial_loop)
        try:
            return function(*arguments, **options)
        finally:
            loop.through_handle.reset(token)

    return method


class Handle:
    """The functions of ``session``, for the trial that made it.

    It has ``report``, ``get_checkpoint``, ``load_state``, ``should_save`` and ``validation_rollouts``.

    Each call of ``report`` is a row of its own, and waits for its upload. Once the trial is stopped or paused, it
    raises a ``RuntimeError``, which should end the function. The trial's process is not reused, so its actors end with
    it.
    """

    def __init__(self, address: Address | None) -> None:
        self._address = address

    report = _for_its_trial(reporting.report)
    should_save = _for_its_trial(reporting.should_save)
    get_checkpoint = _for_its_trial(reporting.get_checkpoint)
    load_state = _for_its_trial(reporting.load_state)
    validation_rollouts = _for_its_trial(reporting.validation_rollouts)

    def own(self, placement_group: Any) -> Any:
        """Have the driver remove this placement group when the trial's attempt ends, however it ends. Returns it.

        Args:
            placement_group: What ``ray.util.placement_group`` returned.
        """
        if not hasattr(placement_group, "bundle_specs"):
            raise TypeError(f"own takes what ray.util.placement_group returned, got {placement_group!r:.80}")
        if self._address is not None:
            _loop_at(self._address).own(placement_group)
        return placement_group


def handle() -> Handle:
    """A picklable stand-in for ``session``, to pass to the actors and tasks that a Tune function starts.

    Outside Ray, its methods do what ``session`` does there.
    """
    return Handle(loop.current().serve())
