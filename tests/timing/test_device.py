"""Device timing, on the stand-in GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pytest import approx

from raytrack import Timer, session
from raytrack.session import loop


@pytest.fixture
def timer(gpu):
    return Timer(clock=gpu.clock)


def spend(span, gpu, host=0.0, device=0.0):
    with span:
        gpu.launch(device)
        gpu.clock.now += host


def test_a_kernel_counts_where_it_was_launched_and_collect_does_not_wait_for_it(timer, gpu):
    spend(timer("train"), gpu, device=0.2)
    spend(timer("load"), gpu, host=0.001)
    assert not timer.collect().spans
    gpu.clock.now += 1
    summary = timer.collect().summary()
    assert (summary["timing/train/mean"], summary["timing/load/mean"]) == (approx(0.2), 0)
    assert (gpu.waits, summary["gpu/peak_memory_bytes"]) == (0, 123)


def test_host_work_behind_a_busy_device_keeps_its_host_time(timer, gpu):
    spend(timer("train"), gpu, host=0.01, device=1)
    spend(timer("reward"), gpu, host=0.16)
    summary = timer.collect(drain=True).summary()
    times = [summary[f"timing/{name}/{side}_seconds"] for name in ("train", "reward") for side in ("host", "device")]
    assert times == approx([0.01, 1, 0.16, 0])


@pytest.mark.parametrize(("queued", "idle"), [(1.0, 0.0), (0.1, 0.06), (0.0, 0.16)])
def test_a_wait_says_how_long_it_left_the_gpu_idle(timer, gpu, queued, idle):
    spend(timer("train"), gpu, device=queued)
    spend(timer.wait("data"), gpu, host=0.16)
    summary = timer.collect(drain=True).summary()
    figures = [summary[f"wait/data/{leaf}"] for leaf in ("mean", "gpu_idle_seconds", "gpu_idle_share")]
    assert figures == approx([0.16, idle, idle / max(queued, 0.16)])


@pytest.mark.parametrize("wait", [True, False])
def test_each_rows_figures_belong_to_its_own_step(gpu, rows, wait):
    timer, lengths = Timer(8, clock=gpu.clock), [1, 1, 2, 1, 3, 1, 1, 1]
    for length in lengths:
        spend(timer("train"), gpu, host=0.3, device=length)
        timer.count("tokens", gpu.tensor(100 * length))
        session.report({}, timer=timer, wait=wait)
    assert bool(gpu.waits) == wait
    loop.current().backlog.flush()
    assert [row["timing/train/mean"] for row in rows] == approx(lengths)
    assert [row["throughput/tokens_per_second"] for row in rows] == approx([100] * 8)
    assert [row["timing/train/share"] for row in rows] == approx([1] * 8)
    assert [row["wait/report/gpu_idle_seconds"] for row in rows[1:]] == approx([0] * 7)


def test_waiting_for_one_steps_kernels_is_not_charged_to_the_next(gpu, rows):
    timer = Timer(10, {"evaluate": 1000}, clock=gpu.clock)
    for step in range(1, 5):
        spend(timer("train"), gpu, device=1)
        if step == 3:
            spend(timer("evaluate"), gpu, device=50)
        session.report({}, timer=timer)
    assert rows[-1]["time/remaining_estimate"] == approx(6)


def test_a_report_takes_what_collect_left_unfinished(timer, gpu, rows):
    spend(timer("train"), gpu, device=1)
    timer.collect()
    assert session.report({}, timer=timer)["timing/train/mean"] == 1


def test_events_are_reused_on_each_stream(timer, gpu):
    for number in range(2000):
        gpu.current = number % 2
        spend(timer("x"), gpu, host=1)
    assert gpu.events < 200
    assert timer.collect().spans["x"][:2] == (2000, 2000)


def test_counts_that_have_arrived_are_not_kept_one_by_one(timer, gpu):
    for _ in range(500):
        timer.count("tokens", gpu.tensor(2))
    assert len(timer._amounts) < 100
    assert (timer.collect().counts, gpu.waits) == ({"tokens": 1000}, 0)


def test_graph_capture_and_other_threads_use_the_host_clock(timer, gpu):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(spend, timer("thread"), gpu, 1).result()
    gpu.capturing = True
    spend(timer("capture"), gpu, 2)
    assert {name: total.seconds for name, total in timer.collect().spans.items()} == {"thread": 1, "capture": 2}
    assert gpu.events == 0


def test_collecting_on_another_thread_gives_host_times(timer, gpu):
    spend(timer("train"), gpu, host=1, device=5)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(timer.collect).result().spans["train"].seconds == 1
