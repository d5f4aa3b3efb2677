"""Exchange small objects between the ranks of a ``torch.distributed`` job."""

import sys
from datetime import timedelta
from functools import lru_cache
from typing import Any

DEFAULT_TIMEOUT = 1800.0


class Ranks:
    """Runs on a gloo group of its own, so it never touches the GPU or the order of the user's collectives."""

    def __init__(self, timeout: float) -> None:
        import torch.distributed as dist

        self._dist = dist
        self._timeout = timeout
        self._group: Any = None
        self.rank: int = dist.get_rank()

    def exchange(self, own: Any) -> list[Any]:
        """Every rank's object, in rank order."""
        gathered = [None] * self._dist.get_world_size()
        try:
            if self._group is None:
                self._group = self._dist.new_group(backend="gloo", timeout=timedelta(seconds=self._timeout))
            self._dist.all_gather_object(gathered, own, group=self._group)
        except RuntimeError as error:
            raise RanksApart(
                f"rank {self.rank} waited up to {self._timeout:g} s in session.report for a rank that skipped "
                "this report, is stuck or has died. Every rank must report the same number of times."
            ) from error
        return gathered


class RanksApart(RuntimeError):
    """The ranks did not all make the same report."""


def current(timeout: float) -> Ranks | None:
    """``None`` unless this process is one of several ranks."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    return _for_world(dist.group.WORLD, timeout)


@lru_cache(maxsize=4)
def _for_world(world: object, timeout: float) -> Ranks:
    return Ranks(timeout)
