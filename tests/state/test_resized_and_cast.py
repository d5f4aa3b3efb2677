"""State that a fresh object holds in another shape or precision than the saved one."""

import copy

import pytest
import torch
from transformers.optimization import Adafactor

from raytrack.state import fingerprints, precision
from raytrack.state.loading import StateMismatchError
from tests.state.saving import assert_same, loaded, save


class Remembering(torch.nn.Linear):
    def __init__(self, seen):
        super().__init__(2, 2)
        self.seen = seen

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


@pytest.mark.parametrize(
    ("fresh", "grown"),
    [
        (torch.empty(0), torch.arange(5)),
        (torch.zeros(2), torch.arange(2)),
        ({"seen": torch.empty(0, 2), "spare": torch.ones(1)}, {"seen": torch.ones(3, 2)}),
        ([torch.empty(0)], [torch.ones(3), torch.ones(1)]),
    ],
)
def test_extra_state_is_restored_whatever_its_shape_when_fresh(tmp_path, fresh, grown):
    save({"model": torch.nn.Sequential(Remembering(grown))}, tmp_path)
    model = loaded({"model": torch.nn.Sequential(Remembering(fresh))}, tmp_path)["model"]
    torch.testing.assert_close(model[0].seen, grown)


def test_an_empty_buffer_that_its_module_grows_at_a_load_is_restored(tmp_path):
    class Growing(torch.nn.Module):
        def __init__(self, size):
            super().__init__()
            self.register_buffer("seen", torch.arange(size))

        def _load_from_state_dict(self, state, prefix, *arguments):
            self.seen.resize_(state[f"{prefix}seen"].shape)
            super()._load_from_state_dict(state, prefix, *arguments)

    save({"model": torch.nn.Sequential(Growing(4))}, tmp_path)
    assert loaded({"model": torch.nn.Sequential(Growing(0))}, tmp_path)["model"][0].seen.tolist() == [0, 1, 2, 3]


def test_a_weight_of_another_shape_is_still_refused(tmp_path):
    saved = Remembering(torch.ones(3))
    saved.weight = torch.nn.Parameter(torch.ones(3, 3))
    save({"model": saved}, tmp_path)
    with pytest.raises(StateMismatchError, match="weight"):
        loaded({"model": Remembering(torch.empty(0))}, tmp_path)


def run_in_bf16(kind, seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(5, 3).bfloat16()
    return {"model": model, "optimizer": kind(model.parameters())}


def trained(run, steps):
    for _ in range(steps):
        run["optimizer"].zero_grad()
        run["model"](torch.linspace(-1, 2, 10).reshape(2, 5).bfloat16()).square().sum().backward()
        run["optimizer"].step()
    return run


@pytest.mark.parametrize("kind", [Adafactor, torch.optim.Adafactor])
def test_adafactor_in_bf16_goes_on_as_if_never_stopped(tmp_path, kind):
    run = trained(run_in_bf16(kind, 0), 3)
    save(run, tmp_path)
    resumed = loaded(run_in_bf16(kind, 1), tmp_path)
    assert_same(trained(resumed, 2)["optimizer"].state_dict(), trained(run, 2)["optimizer"].state_dict())


def test_a_trainers_own_load_keeps_adafactors_precision_and_passes_the_check():
    run = trained(run_in_bf16(Adafactor, 0), 3)
    saved = fingerprints.take({"optimizer": run["optimizer"]})
    rounded, kept = (run_in_bf16(Adafactor, 1)["optimizer"] for _ in range(2))
    precision.keep_through_next_load(kept, saved["optimizer"])
    for optimizer in (rounded, kept):
        optimizer.load_state_dict(copy.deepcopy(run["optimizer"].state_dict()))
    assert fingerprints.differences({"optimizer": rounded}, saved, [])
    assert not fingerprints.differences({"optimizer": kept}, saved, [])
