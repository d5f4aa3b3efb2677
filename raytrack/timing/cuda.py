"""CUDA as the ``EventSource`` of a ``Timer``. It touches no device until the process itself has."""

import sys
from functools import partial
from typing import Any

from raytrack.metrics.streams import current_stream


class CudaEvents:
    def device(self) -> Any:
        torch: Any = sys.modules.get("torch")
        # Even asking whether there is a GPU would make CUDA fail in a child that is forked later.
        if not _initialised(torch) or torch.cuda.is_current_stream_capturing():
            return None
        return current_stream()

    def event(self) -> Any:
        import torch

        return _Event(torch.cuda.Event(enable_timing=True), current_stream())

    def peak_memory(self) -> int | None:
        torch: Any = sys.modules.get("torch")
        if not _initialised(torch):
            return None
        # max_memory_allocated flattens and sorts every statistic to read this one.
        return torch.cuda.memory_stats_as_nested_dict().get("allocated_bytes", {}).get("all", {}).get("peak")


class _Event:
    """A CUDA event that is bound to its stream. One that is given none looks it up the slow way at each record."""

    __slots__ = ("query", "raw", "record", "synchronize")

    def __init__(self, raw: Any, stream: Any) -> None:
        self.raw = raw
        self.query = raw.query
        self.synchronize = raw.synchronize
        self.record = partial(raw.record, stream)

    def elapsed_time(self, end: "_Event") -> float:
        return self.raw.elapsed_time(end.raw)


def _initialised(torch: Any) -> bool:
    try:
        return torch is not None and torch.cuda.is_initialized()
    except AttributeError:  # Another thread is still importing it.
        return False
