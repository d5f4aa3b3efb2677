"""CUDA as an event source."""

from typing import Any

import torch


class CudaEvents:
    def device(self) -> int | None:
        # A process that has not used the GPU should not get a CUDA context just for being timed.
        if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
            return None
        return torch.cuda.current_device()

    def event(self) -> Any:
        return torch.cuda.Event(enable_timing=True)

    def peak_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None


def cuda_events() -> CudaEvents | None:
    return CudaEvents() if torch.cuda.is_available() else None
