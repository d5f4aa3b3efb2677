"""Needs a GPU, and no Ray."""

import time

import pytest

from raytrack import Timer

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
    assert (x.sum().item(), timings.spans["capture"].runs) == (8, 1)
    assert timings.peak_gpu_bytes > 0
