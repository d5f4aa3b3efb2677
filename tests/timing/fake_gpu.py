"""Stands in for ``torch.cuda`` where there is no GPU, by CUDA's documented rules.

Work queues up on a stream, and an event or a copy completes when the injected clock reaches it.
"""

import threading
from types import SimpleNamespace

import torch

from raytrack.metrics import streams


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class FakeGpu:
    """``patch`` is ``monkeypatch.setattr``. ``waits`` counts the calls that would block the host."""

    def __init__(self, patch):
        self.clock, self.capturing, self.current = Clock(), False, 0
        self.streams = [Stream(self), Stream(self)]
        self.events = self.waits = 0
        self.thread = threading.get_ident()
        patch(streams, "_streams", {})
        patch(torch.cuda, "is_initialized", lambda: True)
        patch(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)
        patch(torch.cuda, "current_stream", lambda index=None: self.streams[self.current])
        patch(torch.cuda, "Event", lambda enable_timing: Event(self))
        patch(torch.cuda, "memory_stats_as_nested_dict", lambda: {"allocated_bytes": {"all": {"peak": 123}}})
        lookups = {"_cuda_getDevice": lambda: 0, "_cuda_getCurrentRawStream": lambda index: self.current}
        for name, lookup in lookups.items():
            patch(torch._C, name, lookup, raising=False)

    def launch(self, seconds):
        stream = self.streams[self.current]
        stream.busy_until = stream.end() + seconds

    def tensor(self, values):
        return Tensor(self, torch.tensor(values))

    def wait_until(self, moment):
        self.waits += 1
        self.clock.now = max(self.clock.now, moment)


class Stream:
    def __init__(self, gpu):
        self.gpu, self.busy_until, self.copies = gpu, 0.0, []

    def end(self):
        return max(self.busy_until, self.gpu.clock.now)

    def record_event(self):
        event = Event(self.gpu)
        event.record(self)
        return event


class Event:
    def __init__(self, gpu):
        self.gpu = gpu
        gpu.events += 1

    def record(self, stream):
        assert not self.gpu.capturing and threading.get_ident() == self.gpu.thread
        assert stream is self.gpu.streams[self.gpu.current]
        self.stream, self.at = stream, stream.end()

    def query(self):
        assert not self.gpu.capturing and threading.get_ident() == self.gpu.thread
        copies = self.stream.copies
        while copies and copies[0][0] <= self.gpu.clock.now:
            _, target, values = copies.pop(0)
            target.copy_(values)
        return self.at <= self.gpu.clock.now

    def synchronize(self):
        self.gpu.wait_until(self.at)
        self.query()

    def elapsed_time(self, end):
        assert self.query() and end.query()
        return 1000 * (end.at - self.at)


class Tensor:
    is_cuda, device = True, SimpleNamespace(type="cuda", index=0)

    def __init__(self, gpu, values):
        self.gpu, self.values = gpu, values
        self.shape, self.ndim, self.nbytes, self.numel = values.shape, values.ndim, values.nbytes, values.numel

    def detach(self):
        return self

    def numpy(self):
        raise TypeError("can't convert a cuda tensor to numpy")

    def cpu(self):
        self.gpu.wait_until(self.gpu.streams[self.gpu.current].end())
        return self.values.clone()

    def __float__(self):
        return float(self.cpu())

    def to(self, device, non_blocking=False):
        if not non_blocking:
            return self.cpu()
        stream, target = self.gpu.streams[self.gpu.current], torch.full_like(self.values, 99)  # Until it arrives.
        stream.copies.append((stream.end(), target, self.values.clone()))
        return target
