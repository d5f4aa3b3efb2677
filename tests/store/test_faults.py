"""Storage that is full, slow, read-only, away for a while, or unfit."""

import errno
import io
import os
import shutil
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner
from pyarrow.fs import FileType, LocalFileSystem

import raytrack
from raytrack.cli import main
from raytrack.cli.commands import kept
from raytrack.results.experiment import open_sweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.store import uploads
from raytrack.store.folder import Folder
from raytrack.store.lease import Lease, LeaseLost, is_held
from raytrack.store.probe import require_fit
from tests.store.faults import Faulty
from tests.store.sweeps import Loop, by, describe, local, steps_on_disk
from tests.store.test_lease import Elsewhere


class Small(LocalFileSystem):
    """A disk with ``room`` bytes more than it holds now. A write that does not fit takes what is left."""

    def __init__(self, root, room):
        super().__init__()
        self.root = root
        self.size = self.used() + room

    def used(self):
        return sum(file.stat().st_size for file in self.root.rglob("*") if file.is_file())

    def open_output_stream(self, path, compression=None):
        disk = self

        class File(io.FileIO):
            def write(self, data):
                if super().write(bytes(data)[: max(0, disk.size - disk.used())]) < len(data):
                    raise OSError(errno.ENOSPC, "No space left on device")

        return File(path, "w")


def job(source, target, move=False, **sizes):
    folders = pytest.importorskip("raytrack.session.folders")
    source.mkdir()
    for name, size in sizes.items():
        with open(source / name, "wb") as file:
            file.truncate(size)
    checkpoint = SimpleNamespace(filesystem=LocalFileSystem(), path=str(source))
    return folders.FolderJob(SimpleNamespace(checkpoint=checkpoint, move=move), target, None)


def write_state(state, folder):
    from raytrack.state.staging import Stager

    return Stager().stage(state).write(folder.filesystem, folder.path, 0, 1, lambda item: [item])


@pytest.fixture
def small(tmp_path):
    (tmp_path / "disk").mkdir()
    return Folder(Small(tmp_path / "disk", 20_000), str(tmp_path / "disk/sweep"))


@pytest.mark.parametrize("move", [False, True])
def test_a_folder_that_does_not_fit_leaves_no_file_and_loses_none(tmp_path, small, move, said, monkeypatch):
    monkeypatch.setattr(os, "link", Mock(side_effect=OSError(errno.EXDEV, "another disk")))
    save = job(tmp_path / "source", small, move, config=10, weights=32_000)
    with pytest.raises(OSError, match="No space"):
        save.write(small, None)
    save.finish(stored=False)
    kept = said("are kept in")[0].split()[-1][:-1] if move else tmp_path / "source"
    assert small.sizes() == {} and local(kept).sizes() == {"config": 10, "weights": 32_000}
    shutil.rmtree(kept)


def test_a_state_that_does_not_fit_leaves_no_file(small):
    torch = pytest.importorskip("torch")
    with pytest.raises(OSError, match="No space"):
        write_state({"weights": torch.ones(8000)}, small)
    assert small.sizes() == {}


def test_saves_go_on_after_a_worker_that_filled_the_disk_has_died(tmp_path, small):
    loop = Loop(small / "t", by("score", per_trial=1)).start().scores(1)
    (partial := loop.folder / loop.state.next_name).create()
    with pytest.raises(OSError, match="No space"), small.filesystem.open_output_stream(f"{partial.path}/x") as file:
        file.write(bytes(32_000))
    loop.engine.attempt_ended("t")
    loop.flush()
    assert loop.start().scores(2).state.latest.step == 2 and steps_on_disk(tmp_path / "disk/sweep/t") == [2]


def test_prune_frees_a_full_disk_and_a_resume_says_what_to_do(tmp_path, monkeypatch):
    describe(tmp_path / "sweep", by("score"))
    Loop(local(tmp_path / "sweep/t"), by("score")).start().scores(1, 9, 2, 3, 4).finish()
    for folder in tmp_path.glob("sweep/t/checkpoint_*"):
        (folder / "added").write_bytes(bytes(300))
    disk = Small(tmp_path, 0)
    with pytest.raises(OSError, match=r"No space left.*Free a few megabytes"):
        require_fit(Folder(disk, str(tmp_path / "sweep")))
    monkeypatch.setattr(kept, "open_sweep", lambda path: open_sweep(path, disk))
    result = CliRunner().invoke(main, ["prune", str(tmp_path / "sweep"), "--keep", "1", "--delete"])
    assert "Deleted 3 of 5" in result.output and steps_on_disk(tmp_path / "sweep/t") == [2, 5]
    assert not raytrack.load(tmp_path / "sweep").verify()


def test_a_moved_folder_outlasts_an_outage_of_local_storage(tmp_path):
    (tmp_path / "runs").write_text("in the way")
    target = local(tmp_path / "runs/checkpoint_000000")
    save = job(tmp_path / "source", target, move=True, weights=5)
    with pytest.raises(OSError):
        save.write(target, None)
    (tmp_path / "runs").unlink()
    assert save.write(target, None) == {"weights": 5} and not save.can_wait
    save.finish(stored=True)
    assert target.sizes() == {"weights": 5} and (tmp_path / target.path / "weights").stat().st_nlink == 1


@pytest.mark.parametrize("files", [1, 8])
def test_storage_is_never_handed_much_of_a_folder_before_a_flush(tmp_path, monkeypatch, files):
    monkeypatch.setattr(uploads, "FLUSH_BYTES", 800)
    monkeypatch.setattr(uploads, "_CHUNK", 10)
    unflushed = []

    class Stream(io.FileIO):
        flushed = 0

        def flush(self):
            unflushed.append(self.tell() - self.flushed)
            self.flushed = self.tell()

    class Disk(LocalFileSystem):
        def open_output_stream(self, path, compression):
            return Stream(path, "w")

    target = Folder(Disk(), str(tmp_path / "target"))
    job(tmp_path / "source", target, **{f"shard{at}": 4000 for at in range(files)}).write(target, None)
    assert max(unflushed) * files == 800


def test_a_file_that_s3_cannot_take_is_refused_and_stays_where_it_is(tmp_path, server):
    target = server("s3").bucket / "too-large"
    with pytest.raises(ValueError, match=r"weights has 98\.0 GiB.*shards"):
        job(tmp_path / "source", target, move=True, weights=98 * 2**30)
    assert target.sizes() == {}
    (tmp_path / "source/weights").unlink()


def test_a_large_state_is_split_into_files(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    from raytrack.state import streams
    from raytrack.state.loading import load

    monkeypatch.setattr(streams, "FILE_BYTES", 100_000)
    state = {f"layer{at}": torch.rand(10_000) for at in range(5)}
    manifest = write_state(state, local(tmp_path))
    assert manifest == local(tmp_path).sizes() and len(manifest) == 4 and max(manifest.values()) < 100_000
    loaded = {name: torch.zeros(10_000) for name in state}
    load(loaded, LocalFileSystem(), str(tmp_path), 0)
    assert all(torch.equal(loaded[name], state[name]) for name in state)


def test_verify_says_nothing_of_what_a_running_sweep_evicts_meanwhile(tmp_path, monkeypatch, said):
    def files(trial, checkpoint):
        loop.scores(loop.step + 1)
        return listed(trial, checkpoint)

    describe(tmp_path, by("score", per_trial=2), finished=False)
    loop, listed = Loop(local(tmp_path / "t")).start().scores(1, 2), StoredTrial.files
    monkeypatch.setattr(StoredTrial, "files", files)
    assert raytrack.load(tmp_path).verify() == [] and not said()


def test_a_listing_that_misses_a_folder_costs_no_checkpoint(tmp_path, said):
    class Blind(Faulty):
        def get_file_info_selector(self, selector):
            found = super().get_file_info_selector(selector)
            return [one for one in found if "checkpoint" not in one.path.removeprefix(selector.base_dir)]

    trial = Folder(Blind(tmp_path).filesystem, "sweep/t")
    Loop(trial).start().scores(1, 2)
    assert Loop(trial).start().step == 2 and not said()


@pytest.mark.parametrize(("age", "ahead", "held"), [(0, 3600, True), (100, -3600, False), (100, 0, False)])
def test_a_claims_age_is_by_storages_clock(tmp_path, monkeypatch, age, ahead, held):
    now = time.time()
    os.utime(Lease(local(tmp_path), "a driver", host=Elsewhere("far", [0.0])).acquire().claim, (now, now - age))
    monkeypatch.setattr(time, "time", lambda: now + ahead)
    assert is_held(local(tmp_path)) == held


@pytest.mark.parametrize(("ahead", "held"), [(60, True), (3600, False)])
def test_a_reader_that_cannot_write_allows_for_a_clock_that_is_minutes_off(tmp_path, monkeypatch, ahead, held):
    disk, now = Faulty(tmp_path), time.time()
    Lease(Folder(disk.filesystem, "sweep"), "a driver", host=Elsewhere("far", [0.0])).acquire()
    disk.full = "sweep"
    monkeypatch.setattr(time, "time", lambda: now + ahead)
    assert is_held(Folder(disk.filesystem, "sweep")) == held


@pytest.mark.parametrize("change", [("write", "file", b"2"), ("delete_file", "file"), ("delete_folder", "folder")])
def test_nothing_changes_through_a_lease_that_was_lost(tmp_path, change):
    clock = [0.0]
    trial = Lease(local(tmp_path), "a driver", host=Elsewhere("far", clock)).acquire().folder / "t"
    (trial / "folder").create()
    trial.write("file", b"1")
    Lease(local(tmp_path), "a driver", host=Elsewhere("near", clock)).acquire()
    with pytest.raises(LeaseLost):
        getattr(trial, change[0])(*change[1:])
    assert trial.read("file") == b"1" and trial.has("folder")


class NoListing(Faulty):
    def get_file_info_selector(self, selector):
        return []


class WriteOnce(Faulty):
    def open_output_stream(self, path, metadata):
        if self.disk.get_file_info(path).type == FileType.File:
            raise PermissionError("the object is locked")
        return super().open_output_stream(path, metadata)


class NoDeletion(Faulty):
    def delete_dir(self, path):
        pass


@pytest.mark.parametrize(("kind", "need"), [(NoListing, "list"), (WriteOnce, "replace"), (NoDeletion, "delete")])
def test_an_unfit_store_is_refused_by_name(tmp_path, kind, need):
    with pytest.raises(OSError, match=f"the py::faulty store at sweep, which must {need}"):
        require_fit(Folder(kind(tmp_path).filesystem, "sweep"))


def test_a_mount_that_cannot_rename_is_refused(tmp_path):
    class Mount(LocalFileSystem):
        def move(self, source, target):
            raise OSError(errno.ENOSYS, "Function not implemented")

    with pytest.raises(OSError, match=r"rename.*not implemented.*mounted bucket.*s3://"):
        require_fit(Folder(Mount(), str(tmp_path)))
