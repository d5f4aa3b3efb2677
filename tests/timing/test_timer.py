import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from raytrack import Timer, Timings, session
from raytrack.timing.timings import Total, summarize


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class FakeGpu:
    """Stands in for CUDA, by its documented rules: work queues up, and an event completes when it is reached."""

    def __init__(self, clock):
        self.clock, self.busy_until, self.current = clock, 0.0, 0
        self.made = self.waits = 0

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, self.clock.now) + seconds

    def device(self):
        return self.current

    def peak_memory(self):
        return 123

    def event(self):
        self.made += 1
        return FakeEvent(self)


class FakeEvent:
    def __init__(self, gpu):
        self.gpu, self.device, self.thread = gpu, gpu.current, threading.get_ident()

    def record(self):
        assert (self.device, self.thread) == (self.gpu.current, threading.get_ident())
        self.at = max(self.gpu.busy_until, self.gpu.clock.now)

    def query(self):
        assert self.gpu.current is not None
        return self.at <= self.gpu.clock.now

    def synchronize(self):
        self.gpu.waits += 1
        self.gpu.clock.now = max(self.gpu.clock.now, self.at)

    def elapsed_time(self, end):
        assert self.query() and end.query()
        return 1000 * (end.at - self.at)


@pytest.fixture
def clock():
    return Clock()


def spend(timer, clock, name, seconds):
    with timer(name):
        clock.now += seconds


def test_nested_spans_shares_and_throughput(clock):
    timer = Timer(clock=clock, device=False)
    with timer("policy"):
        spend(timer, clock, "policy/rollout", 1)
        spend(timer, clock, "policy/rollout", 2)
        clock.now += 1
    timer.count("tokens", 400)
    summary = pickle.loads(pickle.dumps(timer.collect())).summary()
    assert [summary[f"timing/policy/rollout/{leaf}"] for leaf in ("mean", "count", "share")] == [3, 2, 0.75]
    assert (summary["timing/policy/max"], summary["throughput/tokens_per_second"]) == (4, 100)
    assert timer.collect().summary() == {}


@pytest.mark.parametrize("name", ["train", "evaluate"])
def test_a_span_that_raises_keeps_its_time(clock, name):
    timer = Timer(clock=clock, device=False)
    with pytest.raises(KeyError), timer(name):
        clock.now += 2
        raise KeyError
    assert timer.collect().spans[name].seconds == 2


def test_a_wait_that_spans_a_report_is_split(clock):
    timer = Timer(clock=clock, device=False)
    with timer.wait("queue"):
        clock.now += 2
        first = timer.collect()
        clock.now += 3
    second = timer.collect()
    assert (first.waits["queue"].seconds, second.waits["queue"].seconds) == (2, 3)
    assert (first + second).waits["queue"] == Total(5, 1)


def test_no_span_is_lost_between_threads():
    timer, total = Timer(device=False), Timings()

    def work():
        for _ in range(5000):
            with timer("shared"):
                pass

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(work) for _ in range(4)]
        while not all(job.done() for job in jobs):
            total += timer.collect()
    assert (total + timer.collect()).spans["shared"].runs == 20000


def test_evaluation_figures(clock):
    timer = Timer(clock=clock, device=False)
    spend(timer, clock, "evaluate", 2)
    assert "eval/wait_time_between_evals" not in timer.collect().summary()
    spend(timer, clock, "train", 10)
    spend(timer, clock, "evaluate", 3)
    summary = timer.collect().summary()
    assert (summary["eval/wait_time_between_evals"], summary["eval/blocked_seconds"]) == (10, 3)


@pytest.mark.parametrize(
    ("totals", "slowest"),
    [
        ([Total(1, 1), Total(1, 1), Total(4, 1)], 2),
        ([Total(0.102, 1, 5.0), Total(0.1, 1, 5.0)], None),
        ([Total(0.3, 1, 5.0), Total(0.1, 1, 5.001)], None),
        ([Total(0.1, 1, 5.0), Total(0.3, 1, 5.2)], 1),
    ],
)
def test_the_slowest_rank_is_named_only_when_no_collective_can_have_hidden_it(totals, slowest):
    summary = summarize({rank: Timings({"x": total}) for rank, total in enumerate(totals)})
    assert summary["timing/x/slowest_rank"] == slowest


def test_a_kernel_counts_where_it_was_launched_and_nothing_waits_for_it(clock):
    gpu = FakeGpu(clock)
    timer = Timer(clock=clock, device=gpu)
    with timer("train"):
        gpu.launch(0.2)
    spend(timer, clock, "load", 0.001)
    assert not timer.collect().spans
    clock.now += 1
    summary = timer.collect().summary()
    assert (summary["timing/train/mean"], summary["timing/load/mean"]) == (pytest.approx(0.2), 0)
    assert (gpu.waits, summary["gpu/peak_memory_bytes"]) == (0, 123)


def test_only_the_final_report_drains(clock):
    gpu = FakeGpu(clock)
    timer, seen = Timer(3, clock=clock, device=gpu), []
    for _ in range(3):
        assert gpu.waits == 0
        with timer("train"):
            gpu.launch(1)
        seen.append(session.report({}, timer=timer).get("timing/train/mean"))
    assert seen == [None, None, 3]


def test_events_are_pooled_for_each_device(clock):
    gpu = FakeGpu(clock)
    timer = Timer(clock=clock, device=gpu)
    for number in range(2000):
        gpu.current = number % 2
        spend(timer, clock, "x", 1)
    assert gpu.made < 200
    assert timer.collect().spans["x"][:2] == (2000, 2000)


def test_graph_capture_and_other_threads_use_the_host_clock(clock):
    gpu = FakeGpu(clock)
    timer = Timer(clock=clock, device=gpu)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(spend, timer, clock, "thread", 1).result()
    gpu.current = None
    spend(timer, clock, "capture", 2)
    assert {name: total.seconds for name, total in timer.collect().spans.items()} == {"thread": 1, "capture": 2}
    assert gpu.made == 0


def test_a_blocking_report_is_a_wait_and_is_in_the_estimate(clock, monkeypatch):
    class Blocking:
        has_ranks, plan = False, None

        def checkpoint(self):
            return None

        def send(self, *_):
            clock.now += 3

    monkeypatch.setattr(session.destinations, "current", Blocking)
    timer, reports = Timer(10, clock=clock, device=False, unit="minutes"), []
    for _ in range(4):
        spend(timer, clock, "work", 1)
        reports.append(session.report({}, timer=timer))
    assert [report["wait/report/mean"] for report in reports] == [0, 3, 3, 3]
    assert reports[-1]["time/remaining_estimate"] == pytest.approx(6 * 4 / 60)


def test_an_evaluation_before_training_is_not_a_step(clock):
    timer = Timer(4, {"evaluate": 2}, clock=clock, device=False)
    spend(timer, clock, "evaluate", 5)
    session.report({}, timer=timer)
    for step in (1, 2):
        spend(timer, clock, "train", 1)
        if step == 2:
            spend(timer, clock, "evaluate", 5)
        report = session.report({}, timer=timer)
    assert report["time/remaining_estimate"] == 2 + 5


def test_a_loop_that_reports_less_often_than_it_evaluates_gives_the_step(clock, said):
    timer = Timer(100, {"evaluate": 5, "misspelt": 5}, clock=clock, device=False)
    for step in np.arange(10, 31, 10):
        clock.now += 10
        spend(timer, clock, "evaluate", 2)
        spend(timer, clock, "evaluate", 2)
        report = session.report({}, timer=timer, step=step)
    assert report["time/remaining_estimate"] == 70 + 14 * 2
    assert json.dumps(timer._estimator.state_dict()) and len(said("'misspelt'")) == 1


def test_another_timers_totals_add_no_elapsed_time(clock):
    timer, other = Timer(clock=clock, device=False), Timer(clock=clock, device=False)
    spend(other, clock, "work", 1)
    timer.add(other.collect())
    assert timer.collect().summary()["timing/work/share"] == 1
