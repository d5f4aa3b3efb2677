"""The current CUDA stream, for less than ``torch.cuda.current_stream`` costs. Never starts CUDA."""

import sys
from typing import Any

_streams: dict[tuple[int, int], Any] = {}


def current_stream(index: int | None = None) -> Any:
    """One object for each stream. Call it only once CUDA is initialised."""
    torch = sys.modules["torch"]
    try:
        # The public call builds a Stream through several Python layers. These two are what compiled code uses.
        if index is None:
            index = torch._C._cuda_getDevice()
        key = index, torch._C._cuda_getCurrentRawStream(index)
    except AttributeError:
        return torch.cuda.current_stream(index)
    stream = _streams.get(key)
    if stream is None:
        stream = torch.cuda.current_stream(index)
        _streams[key] = stream
    return stream
