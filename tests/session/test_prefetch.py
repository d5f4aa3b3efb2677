"""The download that runs ahead of a trainer."""

import os
import threading
from pathlib import Path

import pytest
from pyarrow.fs import FileInfo, FileType, LocalFileSystem

from raytrack.inside import notes
from raytrack.session import prefetch
from raytrack.session.lazy_checkpoint import LazyCheckpoint
from raytrack.session.prefetch import Prefetch, lent
from raytrack.store.folder import Folder

FILES = {"weights": os.urandom(2500), "rank0/optimizer": os.urandom(1000), "empty": b""}


class Reading:
    """A local filesystem that calls ``before`` at each read."""

    def __init__(self, before):
        self.before = before
        self.get_file_info = LocalFileSystem().get_file_info

    def open_input_file(self, path):
        self.before(Path(path))
        return LocalFileSystem().open_input_file(path)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(prefetch, "PIECE_BYTES", 1000)
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def stored(tmp_path):
    return fill(Folder(LocalFileSystem(), str(tmp_path / "checkpoint_000000")))


def fill(folder):
    (folder / "rank0").create()
    for name, data in FILES.items():
        folder.write(name, data)
    return folder


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def test_a_program_gets_the_checkpoint_from_a_bucket_without_downloading_it_itself(server, scratch, monkeypatch):
    bucket, _ = server("s3")
    checkpoint = fill(bucket / "prefetch")
    monkeypatch.setenv(notes.SCRATCH, str(scratch))
    Prefetch(checkpoint, scratch)
    with LazyCheckpoint(checkpoint.path, checkpoint.filesystem, pickled=b"not to be used").as_directory() as folder:
        assert files_in(folder) == FILES


def test_a_rank_keeps_its_files_after_another_is_done_and_the_last_frees_the_disk(stored, scratch):
    Prefetch(stored, scratch)
    with lent(stored.path, scratch) as slow_ranks:
        with lent(stored.path, scratch) as quick_ranks:
            assert Path(quick_ranks, "weights").samefile(Path(slow_ranks, "weights"))
        assert files_in(slow_ranks) == FILES
    assert files_in(scratch) == {"prefetch.lock": b""}


def test_a_later_checkpoint_is_not_taken_for_the_one_that_was_downloaded(stored, scratch):
    Prefetch(stored, scratch)
    with lent(stored.path.replace("000000", "000001"), scratch) as folder:
        assert folder is None


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"short")])
def test_a_download_that_fails_gives_nothing(stored, scratch, harm, said):
    def harm_the_optimizer(path):
        if path.name == "optimizer":
            harm(path)

    Prefetch(Folder(Reading(harm_the_optimizer), stored.path), scratch)
    with lent(stored.path, scratch) as folder:
        assert folder is None
    assert said("could not be downloaded") and files_in(scratch) == {"prefetch.lock": b""}


def test_a_key_with_two_dots_writes_nothing_outside_the_download(stored, scratch, said):
    bucket = Reading(lambda path: None)
    bucket.get_file_info = lambda selector: [FileInfo(f"{stored.path}/../config.json", FileType.File, size=0)]
    Prefetch(Folder(bucket, stored.path), scratch)
    with lent(stored.path, scratch) as folder:
        assert folder is None
    assert said("outside the folder") and files_in(scratch) == {"prefetch.lock": b""}


def test_a_stop_ends_the_download_and_leaves_nothing(stored, scratch, monkeypatch, said):
    monkeypatch.setattr(prefetch, "_THREADS", 1)
    monkeypatch.setattr(prefetch, "_STOP_SECONDS", 0)
    is_reading, may_go_on, reads = threading.Event(), threading.Event(), []

    def hold(path):
        reads.append(path)
        is_reading.set()
        may_go_on.wait(60)

    download = Prefetch(Folder(Reading(hold), stored.path), scratch)
    is_reading.wait(60)
    download.stop()
    may_go_on.set()
    with lent(stored.path, scratch) as folder:
        assert folder is None
    assert len(reads) == 1 and not said("downloaded") and files_in(scratch) == {"prefetch.lock": b""}
