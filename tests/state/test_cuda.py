"""Needs a GPU, and no Ray."""

import pytest
import torch

from raytrack.state.staging import Stager
from tests.state.saving import Copies, assert_same, loaded, network, run_of, save, train, write

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


def test_only_a_gpus_tensors_get_pinned_buffers():
    state = {"device": torch.ones(2**20, device="cuda"), "host": torch.ones(2**20)}
    with Copies() as copies:
        Stager().stage(state)
    assert [target.is_pinned() for target in copies.targets] == [True, False]


def test_pinning_takes_nothing_from_torchs_allocator_which_rounds_up():
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    state = {"weights": torch.ones(2**22 + 1, device="cuda")}
    stager = Stager()
    stager.prepare(state)
    with Copies() as copies:
        stager.stage(state)
    (buffer,) = copies.targets
    assert buffer.is_pinned() and buffer.untyped_storage().nbytes() == state["weights"].nbytes
    assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) - before < 2**20


def test_a_tensor_that_the_fresh_state_lacks_comes_back_on_the_gpu(tmp_path):
    save({"baseline": torch.ones(2, device="cuda"), "host": torch.ones(2)}, tmp_path)
    assert [one.device.type for one in loaded({"baseline": None}, tmp_path).values()] == ["cuda", "cpu"]


def test_staging_waits_for_the_work_queued_before_it(tmp_path):
    stager, state = Stager(), {"weights": torch.zeros(2**20, device="cuda")}
    # Pinning memory may synchronise by itself, so the buffers are made first.
    stager.stage(state).release()
    torch.cuda._sleep(10**9)
    state["weights"].fill_(1)
    staged = stager.stage(state)
    assert torch.cuda.current_stream().query()
    state["weights"].fill_(2)
    write(staged, tmp_path)
    assert_same(loaded({}, tmp_path)["weights"].cpu(), torch.ones(2**20))


def test_a_staged_state_holds_no_memory_on_the_gpu():
    before = torch.cuda.memory_allocated()
    staged = Stager().stage({"weights": torch.ones(2**20, device="cuda")})
    assert torch.cuda.memory_allocated() <= before
    staged.release()


def test_a_run_on_a_gpu_resumes_to_the_same_bits(tmp_path):
    run = train(run_of(network(0).cuda()), 3)
    save(run, tmp_path)
    resumed = loaded(run_of(network(1).cuda()), tmp_path)
    assert_same(train(resumed, 3)["model"].state_dict(), train(run, 3)["model"].state_dict())
