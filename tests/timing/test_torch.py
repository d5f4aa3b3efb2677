"""The timer beside torch's compiler and profiler."""

import torch

from raytrack import Timer


def test_a_span_inside_a_full_graph_compiles_once_and_says_that_it_is_not_timed(said):
    timer, graphs = Timer(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(fullgraph=True, backend=backend)
    def step(x):
        with timer.wait("data"), timer("evaluate"), timer("forward"):
            return x + 1

    for _ in range(3):
        with timer("step"):
            assert step(torch.ones(1)) == 2
        assert list(timer.collect().spans) == ["step"]
    assert len(graphs) == len(said("'forward'", "torch.compile")) == 1


def test_spans_and_waits_show_in_the_profiler():
    timer = Timer()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with timer("policy/update"):
            torch.ones(2).sum()
        with timer.wait("data"):
            pass
    events = {event.name: event for event in profile.events()}
    assert "wait/data" in events and events["aten::ones"].cpu_parent.name == "policy/update"


def test_a_span_leaves_the_profiler_alone_while_it_is_off(monkeypatch):
    monkeypatch.delattr(torch.autograd.profiler, "record_function")
    with Timer()("train"):
        pass


def test_a_timer_touches_no_device_that_the_process_has_not_used(monkeypatch):
    def touched(*_, **__):
        raise AssertionError("a forked child could no longer use CUDA")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("is_available", "device_count", "current_device", "current_stream", "Event", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, touched)
    timer = Timer()
    with timer("train"):
        pass
    assert timer.collect().spans["train"].runs == 1
