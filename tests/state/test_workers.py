"""DDP and FSDP2 over gloo. Three processes are started once, and form a group of each size in turn."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from raytrack.state.fingerprints import ResumeError
from raytrack.state.staging import Stager
from tests.state.saving import DISK, Copies, assert_same, loaded, network, run_of, train, write

KINDS = ["ddp", "fsdp"]


def start(kind, seed):
    model = network(seed)
    if kind == "ddp":
        model = DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return run_of(model, seed + dist.get_rank())


def whole(run):
    """Each parameter and its optimizer state, unsharded."""
    tensors = [(weights, *run["optimizer"].state[weights].values()) for weights in run["model"].parameters()]
    return [[(t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for t in each] for each in tensors]


def exchange(item):
    items = [None] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def save_and_resume(kind, folder, seen):
    run = train(start(kind, 0), 3)
    seen["saved"] = whole(run)
    with Copies() as copies:
        staged = Stager().stage(run)
    seen["staged"] = sum(target.nbytes for target in copies.targets if target.is_floating_point())
    seen["continued"] = whole(train(run, 3))
    staged.write(DISK, f"{folder}/{kind}", dist.get_rank(), 2, exchange)
    seen["resumed"] = whole(train(loaded(start(kind, 10), folder / kind), 3))
    try:
        write(staged, folder / f"{kind}-alone-{dist.get_rank()}")
    except ValueError as error:
        seen["alone"] = str(error)


def load_each(kind, folder, seen):
    for saved_by in KINDS:
        run = loaded(start(kind, 10), folder / saved_by)
        seen[saved_by, dist.get_world_size()] = whole(run)
        train(run, 1)
        spoilt = start(kind, 10)
        spoilt["optimizer"].register_load_state_dict_post_hook(lambda one: one.param_groups[0]["params"][0].mul_(2))
        with pytest.raises(ResumeError) as caught:
            loaded(spoilt, folder / saved_by)
        seen["spoilt", saved_by] = str(caught.value)


def worker(rank, folder):
    torch.set_num_threads(1)
    seen = {kind: {} for kind in KINDS}
    for world, work in [(2, save_and_resume), (3, load_each)]:
        if rank < world:
            address = f"file://{folder}/group-{world}"
            dist.init_process_group("gloo", address, timedelta(seconds=120), world, rank)
            for kind in KINDS:
                work(kind, folder, seen[kind])
            dist.barrier()
            dist.destroy_process_group()
    torch.save(seen, folder / f"seen-{rank}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        torch.multiprocessing.spawn(worker, (folder,), nprocs=3)
    return folder


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def ranks(folder, kind):
    return [torch.load(folder / f"seen-{rank}")[kind] for rank in range(3)]


def test_workers_with_their_own_data_resume_to_the_same_bits(ranks):
    for seen in ranks[:2]:
        assert_same(seen["resumed"], seen["continued"])


def test_each_worker_stages_only_its_share(ranks):
    total = sum(tensor.nbytes for tensors in ranks[0]["saved"] for tensor in tensors)
    assert ranks[0]["staged"] + ranks[1]["staged"] < 1.01 * total
    assert all(0 < seen["staged"] < total for seen in ranks[:2])


def test_one_workers_share_is_not_taken_for_a_checkpoint(ranks):
    assert all("alone" in seen for seen in ranks[:2])


@pytest.mark.parametrize("saved_by", KINDS)
def test_two_workers_state_restores_onto_three(ranks, folder, saved_by):
    saved = torch.load(folder / "seen-0")[saved_by]["saved"]
    for seen in ranks:
        assert_same(seen[saved_by, 3], saved)


@pytest.mark.parametrize("saved_by", KINDS)
def test_each_of_three_workers_checks_its_part_of_what_two_saved(ranks, saved_by):
    assert all("did not restore 'model.0.weight':" in seen["spoilt", saved_by] for seen in ranks)


def test_two_workers_state_restores_onto_a_plain_model(ranks, folder, kind):
    assert_same(whole(loaded(run_of(network(10)), folder / kind)), ranks[0]["saved"])


def test_torch_alone_joins_the_shards(ranks, folder, kind, tmp_path):
    dcp_to_torch_save(folder / kind, tmp_path / "state.pt")
    model = network(10)
    model.load_state_dict(torch.load(tmp_path / "state.pt")["model"])
    assert_same(list(model.parameters()), [tensors[0] for tensors in ranks[0]["saved"]])
