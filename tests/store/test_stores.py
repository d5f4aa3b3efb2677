"""The same tests on local disk, S3, GCS and Azure."""

import secrets
import time

import pytest

import raytrack
from raytrack.policy.retention import Retention
from raytrack.steering import prune
from raytrack.store import plain_ray, snapshots
from raytrack.store.lease import Lease, LeaseHeld, LeaseLost, is_held
from raytrack.store.probe import require_fit
from raytrack.store.uploads import Upload
from tests.conftest import slow
from tests.store.sweeps import Driver, Loop, by, describe, local
from tests.store.test_faults import write_state
from tests.store.test_lease import Elsewhere


# S3 comes last, as SeaweedFS holds back writes for the first 15 s after it starts.
@pytest.fixture(scope="module", params=["local", "gcs", "azure", *slow("adlfs"), "s3"])
def bucket(request, server):
    return server(request.param).bucket


@pytest.fixture
def experiment(bucket):
    """A new experiment's folder, on each store in turn."""
    return bucket / f"sweep-{secrets.token_hex(4)}"


def load(experiment):
    return raytrack.load(experiment.path, filesystem=experiment.filesystem)


def stored_steps(trial):
    return sorted(int(trial.read(name)) for name in trial.sizes() if name.endswith("/weights"))


def begin(experiment, keep):
    describe(experiment, by("score", per_trial=keep))
    return Loop(experiment / "t", by("score", per_trial=keep)).start()


def test_it_passes_the_probe_which_leaves_no_file(experiment):
    require_fit(experiment)
    assert experiment.sizes() == {}


def test_a_listing_has_one_level_and_every_folder(experiment):
    for name in ("file", "one/file", "one/deep/file", "other/deep/file"):
        (experiment / name.rpartition("/")[0]).create()
        experiment.write(name, b"x")
    assert (experiment.files(), experiment.folders()) == (["file"], ["one", "other"])
    assert ((experiment / "one").files(), (experiment / "one").folders()) == (["file"], ["deep"])


def test_adlfs_lists_one_level_and_shows_what_another_process_has_written(server):
    ours = server("adlfs").bucket / "shared"
    client = ours.filesystem.handler.fs
    another = type(client)(**client.storage_options, skip_instance_cache=True)
    ours.write("file", b"1")
    client.ls(ours.path)
    another.pipe({f"{ours.path}/file": b"1234", f"{ours.path}/new/file": b"1"})
    assert ours.read("file") == b"1234" and ours.has("new")
    assert (ours.files(), ours.folders()) == (["file"], ["new"])


def test_a_saved_folder_arrives_whole(experiment, tmp_path):
    (tmp_path / "shards").mkdir()
    files = {"config": b"", "shards/0.gz": bytes(range(256)) * 1000}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    Upload(local(tmp_path), experiment, local(tmp_path).sizes())()
    assert {name: experiment.read(name) for name in experiment.sizes()} == files


def test_a_saved_state_loads_again(experiment):
    torch = pytest.importorskip("torch")
    from raytrack.state.loading import load

    state, fresh = ({"first": torch.rand(100), "second": torch.rand(100)} for _ in range(2))
    assert write_state(state, experiment) == experiment.sizes()
    load(fresh, experiment.filesystem, experiment.path, 0)
    assert all(torch.equal(fresh[name], state[name]) for name in state)


def test_evicted_checkpoints_go_and_a_finished_sweep_opens_and_prunes(experiment, said):
    begin(experiment, 2).scores(5, 1, 9, 2).finish()
    assert stored_steps(experiment / "t") == [1, 3, 4]
    assert len((experiment / "t/journal").sizes()) == 2
    assert load(experiment).best("score").step == 3
    assert load(experiment).history()["score"].to_pylist() == [5, 1, 9, 2]
    prune.delete(experiment, lambda sweep: prune.holdings(sweep, Retention(by("score").objective, None, 1)))
    assert stored_steps(experiment / "t") == [3] and not load(experiment).verify() and not said()


def test_a_trial_that_fails_at_step_4_resumes_from_step_3(experiment, said):
    loop = begin(experiment, 1).scores(9, 1, 2)
    cut_short = loop.folder / loop.state.next_name
    cut_short.create()
    cut_short.write("weights", b"4")
    loop.engine.attempt_ended("t")
    assert loop.start().step == 3 and stored_steps(loop.folder) == [1, 3] and not said()


def test_a_new_driver_resumes_from_the_newest_checkpoint(experiment, said):
    begin(experiment, 1).scores(9, 1)
    assert snapshots.has_progress(experiment)
    loop = Loop(experiment / "t", by("score", per_trial=1)).start()
    assert loop.step == 2 and stored_steps(loop.scores(2).folder) == [1, 3] and not said()


def test_the_checkpoints_of_plain_ray_are_adopted(experiment):
    trial = experiment / "t"
    for name in ("checkpoint_000000", "checkpoint_000001"):
        (trial / name).create()
        (trial / name).write("weights", b"1")
    trial.write(plain_ray.RESULTS, b'{"training_iteration": 7, "checkpoint_dir_name": "checkpoint_000001"}')
    loop = Loop(trial).start()
    assert loop.step == 7 and len(loop.state.checkpoints) == 2


def test_verify_names_a_damaged_checkpoint_and_a_resume_passes_it_over(experiment):
    begin(experiment, 2).scores(1, 2)
    (experiment / "t/checkpoint_000001").delete_file("optimizer")
    assert [(one.step, one.problem) for one in load(experiment).verify()] == [(2, "optimizer is missing")]
    assert Loop(experiment / "t").start().step == 1


def test_the_lease_refuses_a_second_writer_and_stops_one_that_was_taken_over(experiment):
    clock = [0.0]
    first = Lease(experiment, "a driver", host=Elsewhere("far", clock)).acquire()
    loop = Loop(experiment / "t", by("score", per_trial=1), Driver(experiment, first)).start().scores(1)
    with pytest.raises(LeaseHeld, match="process 7 on far"):
        Lease(experiment, "prune", host=Elsewhere("near", clock, first.renew)).acquire()
    with Lease(experiment, "a driver", host=Elsewhere("near", clock, pause=50)), pytest.raises(LeaseLost):
        loop.scores(2)
    assert stored_steps(loop.folder) == [1, 2]


@pytest.mark.parametrize("ahead", [60, 600, -600])
def test_a_held_lease_reads_as_held_whatever_the_readers_clock(experiment, monkeypatch, ahead):
    lease = Lease(experiment, "a driver", host=Elsewhere("far", [0.0])).acquire()
    files, now = experiment.sizes(), time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now() + ahead)
        assert is_held(experiment) and experiment.sizes() == files
    lease.release()
    assert not is_held(experiment)


def test_a_record_that_is_still_being_written_is_no_damage(experiment, said):
    journal = begin(experiment, 1).scores(1).driver.writer.journal("t")

    class Slow:
        def read(self, size):
            assert not load(experiment).verify()
            return b""

    journal.folder.write(f"{journal.last + 1:08d}.jsonl", Slow())
    assert not said()
