"""Nothing is deleted before what replaces it is synced. These record the real calls, on real files."""

import errno
import os
import threading
from pathlib import Path

import pytest
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

from raytrack.engine.bookkeeping import Engine
from raytrack.steering import prune
from raytrack.store import snapshots
from raytrack.store.folder import Folder
from raytrack.store.writer import Writer
from tests.store.sweeps import Driver, Loop, Unleased, by, describe, local, steps_on_disk


class Calls:
    """Each fsync and deletion in order, as its name and its path below ``root``."""

    def __init__(self, root, monkeypatch):
        self.root, self.made, self.threads = root, [], set()
        self.before_sync = lambda path: None
        self._fsync = os.fsync
        monkeypatch.setattr(os, "fsync", self._sync)
        for method in ("delete_file", "delete_folder"):
            monkeypatch.setattr(Folder, method, self._recording(getattr(Folder, method)))

    def synced_before_deleting(self, path):
        earlier = self.made[: self.made.index(("delete", path))]
        return {path for call, path in earlier if call == "sync"}

    def _sync(self, descriptor):
        path = os.path.relpath(os.readlink(f"/proc/self/fd/{descriptor}"), self.root)
        self.threads.add(threading.current_thread())
        self.before_sync(path)
        self._fsync(descriptor)
        self.made.append(("sync", path))

    def _recording(self, delete):
        def recorded(folder, name):
            self.made.append(("delete", os.path.relpath(f"{folder.path}/{name}", self.root)))
            delete(folder, name)

        return recorded


@pytest.fixture
def calls(tmp_path, monkeypatch):
    if not Path("/proc/self/fd").is_dir():
        pytest.skip("the path of an open file is read from /proc")
    return Calls(tmp_path, monkeypatch)


def tree(root, folder):
    """The folder, all that is in it, and the folders that lead to it."""
    inside = {str(path.relative_to(root)) for path in (root / folder).rglob("*")}
    return {folder, *inside, *map(str, Path(folder).parents)}


def threaded_driver(root):
    driver = Driver(local(root))
    driver.engine = Engine()
    driver.writer = Writer(local(root), driver.engine, Unleased())
    return driver


def test_the_new_checkpoint_and_the_journal_are_synced_before_the_old_one_goes(tmp_path, calls):
    loop = Loop(local(tmp_path / "t"), by("score", per_trial=1)).start().scores(1)
    shard = tmp_path / "t/checkpoint_000001/rank1/shard"  # As another node writes it: the driver is told nothing.
    shard.parent.mkdir(parents=True)
    shard.write_text("x")
    loop.scores(2)
    needed = tree(tmp_path, "t/checkpoint_000001") | tree(tmp_path, "t/journal")
    assert needed <= calls.synced_before_deleting("t/checkpoint_000000")


def test_so_are_those_of_another_trial_that_takes_its_place(tmp_path, calls):
    driver = Driver(local(tmp_path))
    first, second = (Loop(local(tmp_path / name), by("score", overall=1), driver).start() for name in "ab")
    first.scores(1, 0)
    second.scores(2)
    needed = tree(tmp_path, "b/checkpoint_000000") | tree(tmp_path, "a/journal") | tree(tmp_path, "b/journal")
    assert needed <= calls.synced_before_deleting("a/checkpoint_000000")


def test_a_slow_sync_holds_up_only_the_eviction(tmp_path, calls):
    driver, disk_is_ready = threaded_driver(tmp_path), threading.Event()
    calls.before_sync = lambda path: disk_is_ready.wait(30)
    loop = Loop(local(tmp_path / "t"), by("score", per_trial=1), driver).start().scores(1, 2, 3)
    stored = [type(event).__name__ for event in driver.writer.journal("t").read().events]
    assert stored.count("Committed") == 3 and "Evicted" not in stored
    assert steps_on_disk(tmp_path / "t") == [1, 2, 3]
    disk_is_ready.set()
    loop.finish()
    assert steps_on_disk(tmp_path / "t") == [3]
    assert threading.current_thread() not in calls.threads


def test_a_power_cut_that_empties_the_new_checkpoint_leaves_the_old_to_resume_from(tmp_path, calls):
    driver, power_is_back = threaded_driver(tmp_path), threading.Event()
    loop = Loop(local(tmp_path / "t"), by("score", per_trial=1), driver).start().scores(1)
    driver.writer.drain()
    calls.before_sync = lambda path: threading.current_thread() is threading.main_thread() or power_is_back.wait(30)
    loop.scores(2)
    (tmp_path / "t/checkpoint_000001/weights").write_bytes(b"")
    assert Loop(local(tmp_path / "t"), by("score", per_trial=1)).start().step == 1
    power_is_back.set()
    driver.writer.close()


@pytest.mark.parametrize("failing", ["checkpoint_000001", "journal"])
def test_a_sync_that_fails_deletes_nothing_and_is_tried_again(tmp_path, calls, said, failing):
    def fail(path):
        if failing in path:
            raise OSError(errno.EIO, "Input/output error")

    loop = Loop(local(tmp_path / "t"), by("score", per_trial=1), threaded_driver(tmp_path)).start().scores(1)
    calls.before_sync = fail
    loop.scores(2)
    assert not loop.driver.writer.drain()
    assert steps_on_disk(tmp_path / "t") == [1, 2] and said("Input/output error")
    calls.before_sync = lambda path: None
    loop.driver.writer.drain()
    assert steps_on_disk(tmp_path / "t") == [2]


def test_a_mount_that_cannot_sync_still_has_its_old_checkpoints_deleted(tmp_path, calls):
    def refuse(path):
        raise OSError(errno.EINVAL, "Invalid argument")

    calls.before_sync = refuse
    Loop(local(tmp_path / "t"), by("score", per_trial=1)).start().scores(1, 2)
    assert steps_on_disk(tmp_path / "t") == [2]


def test_a_resume_syncs_what_it_finds_before_it_applies_a_smaller_limit(tmp_path, calls):
    Loop(local(tmp_path / "t"), by("score")).start().scores(1, 2)
    assert not calls.made
    Loop(local(tmp_path / "t"), by("score", per_trial=1))
    needed = tree(tmp_path, "t/checkpoint_000001") | tree(tmp_path, "t/journal")
    assert needed <= calls.synced_before_deleting("t/checkpoint_000000")


def test_the_archive_is_synced_before_its_records_go(tmp_path, calls):
    Loop(local(tmp_path / "t"), by("score")).start().scores(1, 2).finish()
    first = next(path for call, path in calls.made if call == "delete")
    assert tree(tmp_path, "t/journal") - {"."} | {"t/history.parquet"} <= calls.synced_before_deleting(first)


def test_a_snapshot_is_synced_before_the_older_copy_goes(tmp_path, calls):
    for state in (b"1", b"2"):
        snapshots.save(local(tmp_path), {"experiment_state-a.json": state})
    needed = {"raytrack/snapshot-00000002.zip", "raytrack", "experiment_state-a.json", "."}
    assert needed <= calls.synced_before_deleting("raytrack/snapshot-00000001.zip")


def test_prune_syncs_what_stays_and_its_record_first(tmp_path, calls):
    Loop(local(tmp_path / "t"), by("score")).start().scores(1, 2).finish()
    describe(tmp_path, by("score"))
    calls.made.clear()
    prune.delete(local(tmp_path), lambda sweep: prune.holdings(sweep, by("score", per_trial=1)))
    needed = tree(tmp_path, "t/checkpoint_000001") | tree(tmp_path, "t/journal")
    assert needed <= calls.synced_before_deleting("t/checkpoint_000000")


def test_a_users_own_view_of_a_disk_is_synced_too(tmp_path, calls):
    folder = Folder(SubTreeFileSystem(str(tmp_path), LocalFileSystem()), "sweep")
    folder.create()
    folder.write("file", b"x")
    folder.sync(["file"])
    assert calls.made == [("sync", "sweep/file"), ("sync", "sweep"), ("sync", ".")]
