"""Real gloo ranks in processes of their own, with no Ray. Each has a stand-in GPU."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from raytrack import Timer, _ranks, reduce, session
from raytrack.session import loop
from tests.timing.fake_gpu import FakeGpu


def lagging(rank):
    """Rank 0's GPU is one step behind, and rank 1's three. Only rank 0 saves."""
    gpu, rows, counts = FakeGpu(pytest.MonkeyPatch().setattr), [], []
    loop.current().hand_over = lambda metrics, *_: rows.append(metrics)
    for step in range(1, 11):
        gpu.clock.now = step
        gpu.streams[0].busy_until = step + [1, 3][rank]
        metrics = {f"step{rank}": gpu.tensor(step), "sum": reduce.sum(gpu.tensor(step))}
        session.report(metrics, "." if (rank, step) == (0, 6) else None, wait=False)
        counts.append(len(rows))
        assert step >= 6 or not gpu.waits
    dist.destroy_process_group()
    loop.current().backlog.flush()
    return counts, rows


def dying(rank):
    session.report({})
    if rank:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(_ranks.RankLost) as raised:
        session.report({})
    return str(raised.value)


def cut_off(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(_ranks.RankLost) as raised:
        session.report({})
    return str(raised.value)


def skipping(rank):
    with pytest.raises(_ranks.RanksApart) as raised:
        session.report({}, step=3 + rank)
    return str(raised.value)


def slow(rank):
    """Rank 1 stays away from an exchange until rank 0 has been told that it is slow."""
    told = []
    connected = False
    was_told = Path(sys.argv[2]).with_name("told")

    def on_slow(seconds):
        if connected:
            told.append(seconds)
            was_told.touch()

    ranks = _ranks.current(0.5).another(on_slow)
    connected = True
    while rank == 1 and not was_told.exists():
        time.sleep(0.05)
    return ranks.exchange(rank), ranks.exchange(told)


def distributed(rank):
    import torch
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    def spread(values, placement):
        return DTensor.from_local(torch.tensor(values), mesh, [placement])

    mesh, timer = init_device_mesh("cpu", (2,)), Timer()
    timer.count("tokens", spread(5.0, Partial()))
    metrics = {
        "same": spread(3.0, Replicate()),
        "part": spread(rank + 1.0, Partial()),
        "shards": spread([rank], Shard(0)),
    }
    sent = session.report(metrics | {"mean": reduce.mean(spread(rank + 1.0, Partial()))})
    return sent, timer.collect().counts


def on_two_ranks(scenario, folder):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"GLOO_SOCKET_IFNAME": loopback}}
    command = [sys.executable, "-m", __name__, scenario.__name__, folder / "store"]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, **options) for rank in "01"]
    try:
        return [json.loads(rank.communicate(timeout=120)[0].rpartition(b"=>")[2] or "null") for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_ranks_whose_gpus_lag_differently_merge_the_same_steps(tmp_path):
    expected = [{"step0": step, "step1": step, "sum": 2 * step} for step in range(1, 11)]
    assert on_two_ranks(lagging, tmp_path) == [[[0, 0, 0, 1, 2, 6, 6, 6, 6, 7], expected]] * 2


def test_a_dtensor_is_reported_as_its_whole_value(tmp_path):
    expected = [{"same": 3, "part": 3, "shards": [0, 1], "mean": 3}, {"tokens": 10}]
    assert on_two_ranks(distributed, tmp_path) == [expected] * 2


def test_a_dead_rank_is_not_told_as_one_that_skipped_a_report(tmp_path):
    message, _ = on_two_ranks(dying, tmp_path)
    assert "rank 1" in message and "died" in message and "same number of times" not in message


@pytest.mark.slow
def test_ranks_that_never_connected_are_not_told_as_dead(tmp_path):
    assert all("cannot reach" in message and "absent0" in message for message in on_two_ranks(cut_off, tmp_path))


def test_ranks_that_report_different_steps_are_told_both(tmp_path):
    assert all("step 3" in message and "step 4" in message for message in on_two_ranks(skipping, tmp_path))


def test_the_ranks_of_saves_stay_in_step_after_one_was_too_slow(tmp_path):
    assert on_two_ranks(slow, tmp_path) == [[[0, 1], [[0.5], []]]] * 2


if __name__ == "__main__":
    name, store, own = sys.argv[1:]
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(own), world_size=2)
    print("=>", json.dumps(globals()[name](int(own))))
