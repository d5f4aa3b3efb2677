"""``session.handle``."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from raytrack.session import checkpoints, destinations, reporting, validation


def _for_its_trial(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def method(handle: "Handle", *arguments: Any, **options: Any) -> Any:
        token = destinations.through_handle.set(handle._destination)
        try:
            return function(*arguments, **options)
        finally:
            destinations.through_handle.reset(token)

    return method


class Handle:
    """The functions of ``session``, for the trial that made it.

    It has ``report``, ``get_checkpoint``, ``load_state``, ``should_save`` and ``validation_rollouts``.
    """

    def __init__(self, destination: Any) -> None:
        self._destination = destination

    report = _for_its_trial(reporting.report)
    should_save = _for_its_trial(reporting.should_save)
    get_checkpoint = _for_its_trial(checkpoints.get_checkpoint)
    load_state = _for_its_trial(checkpoints.load_state)
    validation_rollouts = _for_its_trial(validation.validation_rollouts)

    def own(self, placement_group: Any) -> Any:
        """Have the driver remove this placement group when the trial's attempt ends, however it ends. Returns it.

        Args:
            placement_group: What ``ray.util.placement_group`` returned.
        """
        if not hasattr(placement_group, "bundle_specs"):
            raise TypeError(f"own takes what ray.util.placement_group returned, got {placement_group!r:.80}")
        if self._destination is not None:
            if self._destination.brief is None:
                raise ValueError("handle.own needs TrackingCallback, which is what removes the group")
            self._destination.own(placement_group)
        return placement_group


def handle() -> Handle:
    """A picklable stand-in for ``session``, to pass to the actors and tasks that a Tune function starts.

    Outside Ray, its methods do what ``session`` does there.
    """
    destination = destinations.current()
    if destination is None:
        return Handle(None)
    if not hasattr(destination, "handle"):
        raise ValueError("session.handle() is for a Tune function. Ray Train's workers call session.report themselves.")
    if destination.handle is None:
        from raytrack._ray.relay import RemoteDestination

        destination.handle = Handle(RemoteDestination(destination))
    made: Handle = destination.handle
    return made
