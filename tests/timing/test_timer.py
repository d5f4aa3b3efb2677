import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from raytrack import Timer, Timings, session
from raytrack.session.trainer_loop import TrainerLoop
from raytrack.timing.timings import Total, summarize
from tests.timing.fake_gpu import Clock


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


def test_a_blocking_report_is_a_wait_and_is_in_the_estimate(clock, monkeypatch):
    class Blocking:
        plan = None

        def checkpoint(self):
            return None

        def send(self, *_):
            clock.now += 3

    own = TrainerLoop(Blocking())
    monkeypatch.setattr(session.loop, "current", lambda: own)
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
    assert json.dumps(timer.estimator.state_dict()) and len(said("'misspelt'")) == 1


def test_another_timers_totals_add_no_elapsed_time(clock):
    timer, other = Timer(clock=clock, device=False), Timer(clock=clock, device=False)
    spend(other, clock, "work", 1)
    timer.add(other.collect())
    assert timer.collect().summary()["timing/work/share"] == 1


def test_a_span_that_ends_while_another_task_is_in_it_keeps_its_own_length(clock):
    timer = Timer(clock=clock, device=False)

    async def task(leave):
        with timer("generate"):
            await leave.wait()

    async def both():
        leaves = asyncio.Event(), asyncio.Event()
        tasks = []
        for leave, clock.now in zip(leaves, (0, 8), strict=True):
            tasks.append(asyncio.create_task(task(leave)))
            await asyncio.sleep(0)
        seen = []
        for leave, one, clock.now in zip(leaves, tasks, (10, 11), strict=True):
            leave.set()
            await one
            seen.append(timer.collect().summary()["timing/generate/mean"])
        return seen

    assert asyncio.run(both()) == [10, 3]


@pytest.mark.parametrize("kind", ["timing", "wait"])
def test_two_threads_in_one_span_share_its_time(clock, kind):
    timer = Timer(clock=clock, device=False)
    own, other = ((timer if kind == "timing" else timer.wait)("x") for _ in range(2))
    with ThreadPoolExecutor(1) as pool, own:
        pool.submit(other.__enter__).result()
        clock.now = 6
        pool.submit(other.__exit__, None, None, None).result()
    clock.now = 10
    timings = timer.collect()
    assert [timings.summary()[f"{kind}/x/{leaf}"] for leaf in ("mean", "share")] == [12, 0.6]
    assert (timings + timings).summary()[f"{kind}/x/share"] == 0.6


def test_one_span_object_can_be_nested_and_can_decorate(clock):
    timer = Timer(clock=clock, device=False)
    span = timer("x")

    @span
    def work():
        clock.now += 1

    with span:
        clock.now += 2
        work()
    assert timer.collect().spans["x"][:2] == (4, 2)


@pytest.mark.parametrize("every", [5, 0, "evaluate", [("evaluate", 5)]])
def test_every_must_map_names_to_periods(every):
    with pytest.raises(TypeError, match="every must"):
        Timer(10, every=every)
