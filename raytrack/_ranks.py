"""Exchange small objects between the ranks of a ``torch.distributed`` job, for ``session`` and the integrations."""

import os
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any

import psutil

DEFAULT_TIMEOUT = 1800.0
_DAY_SECONDS = 86400
_LENGTH_BYTES = 8
_USUAL_BYTES = 8192  # An object of up to this size takes one round.


class Ranks:
    """This process's line to the other ranks.

    It has a gloo group of its own, so it never touches the GPU or the order of the user's collectives.
    """

    def __init__(self, timeout: float, on_slow: Callable[[float], None] | None = None) -> None:
        import torch
        import torch.distributed as dist

        self._torch = torch
        self._dist = dist
        self._timeout = timeout
        self._on_slow = on_slow
        self._group: Any = None
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()

    def another(self, on_slow: Callable[[float], None]) -> "Ranks":
        """Return the same ranks on a group of their own, for another thread. Every rank calls this together.

        A timeout would leave that group useless. So it tells ``on_slow`` instead, and waits on for up to a day.
        """
        other = Ranks(self._timeout, on_slow)
        other.exchange(None)
        return other

    def exchange(self, message: Any) -> list[Any]:
        """Send this rank's message, and return every rank's, in rank order."""
        data = pickle.dumps(message)
        try:
            if self._group is None:
                self._group = self._new_group()
            # One round carries a usual report with its length. all_gather_object always takes two.
            length = len(data).to_bytes(_LENGTH_BYTES, "big")
            frames = self._gather(length + data[:_USUAL_BYTES], _LENGTH_BYTES + _USUAL_BYTES)
            longest = max(int.from_bytes(frame[:_LENGTH_BYTES], "big") for frame in frames)
            if longest <= _USUAL_BYTES:
                payloads = [frame[_LENGTH_BYTES:] for frame in frames]
            else:
                payloads = self._gather(data, longest)
        except RuntimeError as error:
            raise self._explained(error) from error
        return [pickle.loads(payload) for payload in payloads]

    def _new_group(self) -> Any:
        _choose_interface()
        seconds = self._timeout
        if self._on_slow:
            seconds += _DAY_SECONDS
        return self._dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))

    def _explained(self, error: RuntimeError) -> RuntimeError:
        """Turn gloo's error into one that says what to do. Only its words tell a silent peer from a dead one."""
        if re.search("timed out|timeout", str(error), re.IGNORECASE):
            return RanksApart(
                f"rank {self.rank} waited up to {self._timeout:g} s in session.report for a rank that skipped "
                "this report, is stuck or is cut off. Every rank must report the same number of times."
            )
        other = "another rank"
        if self.size == 2:
            other = f"rank {1 - self.rank}"
        if self._group is None:
            return RankLost(
                f"rank {self.rank} cannot reach {other} for session.report, which needs TCP between them even beside "
                f"NCCL. Check the firewall and GLOO_SOCKET_IFNAME, and that no rank has died. Gloo said: {error}"
            )
        return RankLost(
            f"rank {self.rank} lost its connection to {other} in session.report, because that process died or "
            f"exited. Look for its own error, an out-of-memory kill or a lost node. Gloo said: {error}"
        )

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        """Return every rank's ``data``, padded to ``size`` bytes."""
        sent = self._torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=self._torch.uint8)
        gathered = [self._torch.empty_like(sent) for _ in range(self.size)]
        # The group's own method still works for the reports held back by a loop that ended in destroy_process_group.
        work = self._group.allgather([gathered], [sent])
        if self._on_slow:
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=self._timeout))
            if not work.is_completed():
                self._on_slow(self._timeout)
        work.wait()
        return [frame.numpy().tobytes() for frame in gathered]


class RanksApart(RuntimeError):
    """The ranks did not all make the same report."""


class RankLost(RanksApart):
    """The process of another rank is gone."""


def _choose_interface() -> None:
    """Point gloo at the interface that Ray uses. Gloo would go by the host's name, which may resolve to loopback."""
    ray = sys.modules.get("ray")
    if "GLOO_SOCKET_IFNAME" in os.environ or ray is None or not ray.is_initialized():
        return
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == node_address for entry in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def gather(ranks: Ranks | None, message: Any) -> list[Any]:
    """Return every rank's message, in rank order. A process that is alone gets only its own."""
    if ranks is None:
        return [message]
    return ranks.exchange(message)


def rank_of(ranks: Ranks | None) -> int:
    """Return this process's rank, which is 0 if it is alone."""
    if ranks is None:
        return 0
    return ranks.rank


def current(timeout: float) -> Ranks | None:
    """Return this process's ``Ranks``, or ``None`` unless it is one of several."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    return _for_world(dist.group.WORLD, timeout)


@lru_cache(maxsize=4)
def _for_world(world: object, timeout: float) -> Ranks:
    """``world`` is only the cache's key, so that a new process group gets new ``Ranks``."""
    return Ranks(timeout)
