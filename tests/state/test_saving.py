import io
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from raytrack.state import streams
from raytrack.state.staging import Stager
from raytrack.state.writing import OtherRankError
from tests.state.saving import DISK, Copies, assert_same, failing, loaded, network, run_of, save, train, write


def write_as_ranks(staged, filesystems, path):
    """The finished future of each rank's write."""
    world = len(staged)
    barrier, items = threading.Barrier(world, timeout=60), [None] * world

    def work(rank):
        def exchange(item):
            items[rank] = item
            barrier.wait()
            gathered = list(items)
            barrier.wait()
            return gathered

        return staged[rank].write(filesystems[rank], str(path), rank, world, exchange)

    with ThreadPoolExecutor(world) as pool:
        return [pool.submit(work, rank) for rank in range(world)]


def test_the_loop_may_change_everything_once_it_is_staged(tmp_path):
    run = {**train(run_of(network(0)), 1), "losses": [[1.0]]}
    staged = Stager().stage(run)
    train(run, 2)["losses"][0].append(2.0)
    write(staged, tmp_path)
    resumed = loaded(run_of(network(1)), tmp_path)
    assert resumed["losses"] == [[1.0]]
    assert_same(train(resumed, 2)["model"].state_dict(), run["model"].state_dict())


def test_saves_that_are_alive_at_once_keep_their_own_values(tmp_path):
    stager = Stager()
    earlier = stager.stage({"weights": torch.zeros(3)})
    earlier.release()
    earlier.release()
    saves = [stager.stage({"weights": torch.full((3,), value)}) for value in (1.0, 2.0)]
    for value, staged in enumerate(saves, 1):
        write(staged, tmp_path / str(value))
        assert loaded({}, tmp_path / str(value))["weights"].tolist() == [value] * 3


def test_released_buffers_are_used_again_where_they_fit(tmp_path):
    stager, state = Stager(), {"same": torch.ones(3), "grows": torch.ones(4)}
    with Copies() as first, torch.inference_mode():
        stager.stage(state).release()
    state["grows"] = torch.ones(5)
    with Copies() as second:
        staged = stager.stage(state)
    reused = [old.data_ptr() == new.data_ptr() for old, new in zip(first.targets, second.targets, strict=True)]
    assert reused == [True, False]
    write(staged, tmp_path)
    assert_same(loaded({}, tmp_path), state)


def test_tied_weights_are_copied_and_stored_once(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(256, 256), torch.nn.Linear(256, 256, bias=False))
    model[1].weight = model[0].weight
    with Copies() as copies:
        staged = Stager().stage({"model": model})
    assert len(copies.targets) == 1
    assert sum(write(staged, tmp_path).values()) < 1.1 * model[0].weight.nbytes
    assert_same(loaded({"model": None}, tmp_path)["model"], model.state_dict())


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"reward": lambda: 0}, "'reward' in the state"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "both be stored as 'a.b'"),
        ({"_raytrack": 1}, "raytrack's own"),
        (torch.nn.Linear(1, 1), "must be a dict"),
    ],
)
def test_a_state_that_cannot_be_saved_is_refused_at_once(state, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Stager().stage(state)


def test_a_released_save_cannot_be_written(tmp_path):
    staged = Stager().stage({"weights": torch.ones(1)})
    staged.release()
    with pytest.raises(RuntimeError, match="released"):
        write(staged, tmp_path)


def test_storage_is_never_handed_much_before_a_flush(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "FLUSH_BYTES", 2**19)
    unflushed = [0]

    # A stream made by a Python handler is not told of a flush, so this stands in for the filesystem itself.
    class Stream(io.FileIO):
        def write(self, data):
            unflushed.append(unflushed[-1] + len(data))
            return super().write(data)

        def flush(self):
            unflushed.append(0)

    filesystem = Mock(wraps=DISK, open_output_stream=lambda path, compression: Stream(path, "w"))
    state = {"weights": torch.randn(2**20)}
    save(state, tmp_path, filesystem)
    assert max(unflushed) == 2**19
    assert_same(loaded({}, tmp_path), state)


@pytest.mark.parametrize("at", ["write", "close"])
@pytest.mark.parametrize(("rank", "file"), [(0, ".distcp"), (1, ".distcp"), (0, ".metadata")])
def test_a_failure_reaches_every_rank_and_a_retry_succeeds(tmp_path, at, rank, file):
    states = [{"weights": torch.randn(2**17)} for _ in range(2)]
    staged = [Stager().stage(state) for state in states]
    outcomes = write_as_ranks(staged, [failing(at, file) if each == rank else DISK for each in range(2)], tmp_path)
    with pytest.raises(OSError, match="the bucket is gone"):
        outcomes[rank].result()
    with pytest.raises(OtherRankError, match=f"rank {rank}: OSError: the bucket is gone"):
        outcomes[1 - rank].result()
    assert not (tmp_path / ".metadata").exists()

    first, second = (outcome.result() for outcome in write_as_ranks(staged, [DISK, DISK], tmp_path))
    assert first | second == {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    assert_same(loaded({}, tmp_path, rank=1), states[1])


def test_a_failed_rewrite_does_not_look_whole(tmp_path):
    staged = Stager().stage({"step": 1})
    write(staged, tmp_path)
    with pytest.raises(OSError):
        write(staged, tmp_path, failing("write", ".distcp"))
    assert not (tmp_path / ".metadata").exists()


def test_ranks_keep_what_differs_and_store_once_what_does_not(tmp_path):
    same = torch.randn(2**18)
    states = [{"same": same, "seen": rank, "noise": torch.full((2,), rank)} for rank in range(2)]
    outcomes = write_as_ranks([Stager().stage(state) for state in states], [DISK, DISK], tmp_path)
    assert sum(sum(outcome.result().values()) for outcome in outcomes) < 1.1 * same.nbytes
    assert_same([loaded({}, tmp_path, rank=rank) for rank in range(3)], [*states, states[0]])
