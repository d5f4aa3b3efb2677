"""Exchange small objects between the ranks of a ``torch.distributed`` job."""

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
_USUAL = 8192


class Ranks:
    """Runs on a gloo group of its own, so it never touches the GPU or the order of the user's collectives."""

    def __init__(self, timeout: float, on_slow: Callable[[float], None] | None = None) -> None:
        import torch
        import torch.distributed as dist

        self._torch, self._dist = torch, dist
        self._timeout, self._on_slow = timeout, on_slow
        self._group: Any = None
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()

    def another(self, on_slow: Callable[[float], None]) -> "Ranks":
        """The same ranks on a group of their own, for another thread. Every rank calls this together.

        A timeout would leave that group useless. So it tells ``on_slow`` instead, and waits on for up to a day.
        """
        other = Ranks(self._timeout, on_slow)
        other.exchange(None)
        return other

    def exchange(self, own: Any) -> list[Any]:
        """Every rank's object, in rank order."""
        data = pickle.dumps(own)
        try:
            if self._group is None:
                _choose_interface()
                self._group = self._dist.new_group(
                    backend="gloo", timeout=timedelta(seconds=self._timeout + 86400 * bool(self._on_slow))
                )
            # One round carries a usual report with its length. all_gather_object always takes two.
            frames = self._gather(len(data).to_bytes(8, "big") + data[:_USUAL], 8 + _USUAL)
            longest = max(int.from_bytes(frame[:8], "big") for frame in frames)
            payloads = [frame[8:] for frame in frames] if longest <= _USUAL else self._gather(data, longest)
        except RuntimeError as error:
            raise self._explained(error) from error
        return [pickle.loads(payload) for payload in payloads]

    def _explained(self, error: RuntimeError) -> RuntimeError:
        """Gloo raises the same type for a silent peer and a dead one, so only its words tell them apart."""
        if re.search("timed out|timeout", str(error), re.IGNORECASE):
            return RanksApart(
                f"rank {self.rank} waited up to {self._timeout:g} s in session.report for a rank that skipped "
                "this report, is stuck or is cut off. Every rank must report the same number of times."
            )
        other = f"rank {1 - self.rank}" if self.size == 2 else "another rank"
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
        own = self._torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=self._torch.uint8)
        gathered = [self._torch.empty_like(own) for _ in range(self.size)]
        # The group's own method still works for the reports held back by a loop that ended in destroy_process_group.
        work = self._group.allgather([gathered], [own])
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
    """Gloo goes by the host's name, which may resolve to loopback. The address that Ray uses is known to work."""
    ray = sys.modules.get("ray")
    if "GLOO_SOCKET_IFNAME" not in os.environ and ray and ray.is_initialized():
        own = ray.util.get_node_ip_address()
        for name in (name for name, found in psutil.net_if_addrs().items() if own in [one.address for one in found]):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def gather(ranks: Ranks | None, own: Any) -> list[Any]:
    return ranks.exchange(own) if ranks else [own]


def current(timeout: float) -> Ranks | None:
    """``None`` unless this process is one of several ranks."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    return _for_world(dist.group.WORLD, timeout)


@lru_cache(maxsize=4)
def _for_world(world: object, timeout: float) -> Ranks:
    return Ranks(timeout)
