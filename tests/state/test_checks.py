import threading
import tracemalloc
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from raytrack.state import buffers, layout
from raytrack.state.fingerprints import ResumeError
from raytrack.state.loading import note_config
from raytrack.state.staging import Stager
from tests.state.saving import Copies, assert_same, loaded, network, run_of, save, train, write


class Forgetful(torch.nn.Linear):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.bias.data.zero_()


class ForgetfulAdam(torch.optim.Adam):
    def load_state_dict(self, state):
        pass


class Bundle:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


class Partial(torch.nn.Linear):
    def state_dict(self):
        return {"bias": self.bias.detach()}


class OneWay:
    def state_dict(self):
        return {}


class Unloadable(Exception):
    def __init__(self, a, b):
        super().__init__(a)


@pytest.mark.parametrize(("hold", "name"), [(lambda one: one, "'it.bias'"), (Bundle, "'it.model.bias'")])
def test_weights_that_a_load_loses_are_named(tmp_path, hold, name):
    save({"it": hold(Forgetful(2, 2))}, tmp_path)
    with pytest.raises(ResumeError, match=f"did not restore {name}:"):
        loaded({"it": hold(Forgetful(2, 2))}, tmp_path)


def test_an_optimizer_that_a_load_leaves_fresh_is_named(tmp_path):
    save(train(run_of(network(0), 0, ForgetfulAdam), 1), tmp_path)
    with pytest.raises(ResumeError, match=r"'optimizer\.state\.0\.exp_avg'"):
        loaded(run_of(network(0), 0, ForgetfulAdam), tmp_path)


def test_a_checkpoint_without_a_fingerprint_loads_unchecked(tmp_path, monkeypatch):
    monkeypatch.setattr(layout.Parts, "notes", lambda *_: dict)
    save({"it": (saved := Forgetful(2, 2))}, tmp_path)
    assert_same(loaded({"it": Forgetful(2, 2)}, tmp_path)["it"].weight, saved.weight)


def test_a_run_may_go_on_in_another_precision(tmp_path):
    save(run := train(run_of(network(0)), 1), tmp_path)
    resumed = loaded(run_of(network(1).bfloat16()), tmp_path)
    assert_same(resumed["model"].state_dict(), run["model"].bfloat16().state_dict())


def test_moments_keep_more_precision_than_their_weights(tmp_path):
    run, fresh = (run_of(network(0).bfloat16()) for _ in range(2))
    run["optimizer"].state[run["model"][0].bias] = {"step": torch.tensor(1.0), "exp_avg": (moment := torch.randn(65))}
    save(run, tmp_path)
    assert_same(loaded(fresh, tmp_path)["optimizer"].state[fresh["model"][0].bias]["exp_avg"], moment)


@pytest.mark.parametrize("compiled_first", [True, False])
def test_blocks_that_were_compiled_one_by_one_fit_plain_ones(tmp_path, compiled_first):
    models = [network(0), network(1)]
    models[not compiled_first][2] = torch.compile(models[not compiled_first][2], backend="eager")
    save({"model": models[0]}, tmp_path)
    assert_same(list(loaded({"model": models[1]}, tmp_path)["model"].parameters()), list(network(0).parameters()))


@pytest.mark.parametrize("steps", [0, 2])
def test_a_lazy_module_and_its_optimizer_are_loaded(tmp_path, steps):
    run, fresh = (dict(reversed(run_of(torch.nn.LazyLinear(3)).items())) for _ in range(2))
    save(train(run, steps), tmp_path)
    ends = []
    for each in (run, loaded(fresh, tmp_path)):
        torch.manual_seed(0)
        ends.append(train(each, 2)["model"].state_dict())
    assert_same(*ends)


def zero_3():
    engine = torch.nn.Linear(1, 1)
    engine.weight.data, engine.weight.ds_id = torch.empty(0), 0
    return engine


def half_saved():
    module = Partial(2, 2)
    module(torch.ones(2)).sum().backward()
    return module


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (zero_3, "'it' .* ZeRO-3.*move=True"),
        (half_saved, r"leaves out 'it\.weight'"),
        (OneWay, "'it' .* no load_state_dict"),
        (lambda: [Unloadable(1, 2)], r"'it\.0' .* could not be loaded"),
        (partial(torch.ones, 1, device="meta"), "'it' .* meta device"),
    ],
)
def test_a_state_that_could_never_be_loaded_is_refused_at_its_save(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Stager().stage({"it": make()})


def test_an_optimizer_without_its_model_is_warned_of(said):
    Stager().stage(run := run_of(network(0)))
    assert not said()
    Stager().stage({"optimizer": run["optimizer"]})
    assert said("'optimizer' trains 6 parameters that are not in the state")


@pytest.mark.parametrize(("rate", "expected"), [(0.01, 0.005), (0.04, 0.02)])
def test_a_new_learning_rate_takes_the_old_ones_place_in_the_schedule(tmp_path, rate, expected):
    note_config(run := run_of(network(0)))
    save(train(run, 3), tmp_path)
    note_config(fresh := run_of(network(0), 0, lambda weights, lr: torch.optim.AdamW(weights, rate)))
    assert loaded(fresh, tmp_path)["optimizer"].param_groups[0]["lr"] == expected
    assert train(fresh, 1)["scheduler"].get_last_lr() == [expected / 2]


@pytest.mark.parametrize("hold", [lambda one: one, lambda one: SimpleNamespace(rows=one)])
def test_a_large_array_is_copied_once_for_each_save(tmp_path, hold):
    rows = np.arange(2**20)
    tracemalloc.start()  # It sees Python's and numpy's memory, and not torch's.
    with Copies() as copies:
        staged = Stager().stage({"it": hold(rows)})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < rows.nbytes / 2 and [one.nbytes for one in copies.targets] == [rows.nbytes]
    write(staged, tmp_path)
    loaded({"it": hold(fresh := np.zeros_like(rows))}, tmp_path)
    assert (fresh == rows).all()


def test_buffers_that_were_prepared_before_the_first_step_serve_the_first_save(monkeypatch):
    stager, run, made, empty = Stager(), run_of(network(0)), [], buffers._empty
    stager.prepare(run)
    monkeypatch.setattr(buffers, "_empty", lambda kind: made.append(kind) or empty(kind))
    stager.stage(train(run, 1))
    assert {kind.shape for kind in made if kind.dtype.is_floating_point} == {()}  # Adam's counts of steps.


def use_runtime(monkeypatch, **calls):
    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(**calls))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)


def test_memory_that_cuda_will_not_pin_serves_as_it_is(monkeypatch):
    """The refusal must not be the last error of the loop's thread, where torch would raise it for the next kernel."""
    threads, unpinned = [], []

    def refuse(address, size, flags):
        threads.append(threading.current_thread())
        return 801  # cudaErrorNotSupported

    use_runtime(monkeypatch, cudaHostRegister=refuse, cudaHostUnregister=unpinned.append)
    copies, held = buffers.allocate({0: buffers.Kind(torch.Size([2**18]), torch.float32, torch.device("cuda", 0))}, {})
    assert copies[0].copy_(torch.ones(2**18)).sum() == 2**18
    del copies, held
    assert not unpinned and threads != [] and threading.current_thread() not in threads


def test_little_more_than_the_state_is_pinned_and_only_while_it_is_held(monkeypatch):
    pinned = {}

    def register(address, size, flags):
        pinned[address] = -(-size // 4096) * 4096
        return 0

    use_runtime(monkeypatch, cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    sizes = [2**18 + 1, 2**15 + 1, *[3] * 100]
    kinds = [buffers.Kind(torch.Size([size, 1]), torch.float32, torch.device("cuda", 0)) for size in sizes]
    held = buffers.allocate(dict(enumerate(kinds)), {})
    assert 0.99 < sum(pinned.values()) / (4 * sum(sizes)) < 1.1 and held[0][0].data_ptr() in pinned
    del held
    assert not pinned


def test_a_gpus_tensor_that_the_fresh_state_lacks_is_made_on_the_gpu(tmp_path, monkeypatch):
    add, empty, devices = layout.Parts._add, torch.empty, []
    monkeypatch.setattr(layout.Parts, "_add", lambda *given: (*add(*given)[:3], "cuda"))
    save({"it": torch.ones(2)}, tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "empty", lambda *size, device, **rest: devices.append(device) or empty(*size, **rest))
    assert loaded({"it": None}, tmp_path)["it"].tolist() == [1, 1] and devices[0] == "cuda"
