"""Needs a GPU, and no Ray."""

import subprocess
import sys
import time

import pytest

from raytrack import Timer, reduce, session
from raytrack.metrics.streams import current_stream
from raytrack.session import loop

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


@pytest.fixture
def kernel():
    """Launches about 200 ms of work."""
    torch.cuda._sleep(1000)
    torch.cuda.synchronize()
    start = time.perf_counter()
    torch.cuda._sleep(10**8)
    torch.cuda.synchronize()
    cycles = int(0.2 * 10**8 / (time.perf_counter() - start))
    return lambda: torch.cuda._sleep(cycles)


def test_a_kernel_counts_in_the_span_that_launched_it(kernel):
    timer = Timer()
    with timer("train"):
        kernel()
    with timer("load"):
        pass
    spans = timer.collect(drain=True).spans
    assert spans["train"].seconds > 10 * spans["load"].seconds
    assert spans["train"].seconds == pytest.approx(0.2, rel=0.5)


def test_a_report_leaves_the_device_running(kernel):
    timer = Timer()
    with timer("train"):
        for _ in range(10):
            kernel()
    assert "train" not in timer.collect().spans
    assert not torch.cuda.current_stream().query()
    assert timer.collect(drain=True).spans["train"].runs == 1


def test_a_span_does_not_break_graph_capture():
    timer, graph, x = Timer(), torch.cuda.CUDAGraph(), torch.zeros(8, device="cuda")
    with torch.cuda.graph(graph), timer("capture"):
        x += 1
    graph.replay()
    timings = timer.collect(drain=True)
    assert timings.peak_gpu_bytes == torch.cuda.max_memory_allocated()  # Before the sum, which may raise the peak.
    assert (x.sum().item(), timings.spans["capture"].runs) == (8, 1)


def test_reports_of_tensors_leave_the_device_running_and_keep_their_values(kernel, rows):
    timer, loss, tokens = Timer(), torch.zeros((), device="cuda"), torch.ones((), dtype=torch.long, device="cuda")

    def steps():
        for _ in range(5):
            with timer("train"):
                kernel()
                loss.add_(1)
            timer.count("tokens", tokens)
            session.report({"loss": loss, "mean": reduce.mean(loss, tokens)}, timer=timer, wait=False)
        running = not torch.cuda.current_stream().query()
        loop.current().backlog.flush()
        return running

    steps()  # Loading a kernel or pinning memory for the first time may wait.
    assert steps()
    assert [(row["loss"], row["mean"]) for row in rows] == [(step, step) for step in range(1, 11)]
    for row in rows[6:]:
        assert row["timing/train/count"] == 1
        assert row["throughput/tokens_per_second"] * row["timing/train/mean"] == pytest.approx(1, rel=0.2)


def test_host_work_and_waits_behind_a_kernel_are_told_from_device_time(kernel):
    timer = Timer()
    with timer("train"):
        for _ in range(10):
            kernel()
    with timer("reward"), timer.wait("hidden"):
        time.sleep(0.05)
    torch.cuda.synchronize()
    with timer.wait("idle"):
        time.sleep(0.05)
    summary = timer.collect(drain=True).summary()
    assert summary["timing/reward/host_seconds"] > 10 * summary["timing/reward/device_seconds"]
    assert summary["wait/idle/gpu_idle_seconds"] > 10 * summary["wait/hidden/gpu_idle_seconds"]


def test_the_quick_lookup_follows_the_current_stream():
    assert current_stream() is current_stream() == torch.cuda.current_stream()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert current_stream() == side


def test_a_child_forked_after_a_timer_was_made_can_use_cuda():
    code = (
        "import os, sys, torch, raytrack; raytrack.Timer().collect()\n"
        "if not os.fork(): torch.ones(1, device='cuda').item(); os._exit(0)\n"
        "sys.exit(bool(os.wait()[1]))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
