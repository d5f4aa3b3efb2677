"""``move=True`` deletes the loop's folder, so it must take nothing else and lose nothing. No Ray."""

import tempfile
from types import SimpleNamespace

import pytest
from pyarrow.fs import LocalFileSystem

from raytrack.session.checkpoints import Save, check_movable
from raytrack.session.folders import FolderJob
from raytrack.store.folder import Folder


def local(path):
    return Folder(LocalFileSystem(), str(path))


def checkpoint_in(path):
    path.mkdir(parents=True)
    (path / "weights").write_text("trained")
    return SimpleNamespace(filesystem=LocalFileSystem(), path=str(path))


@pytest.mark.parametrize("kept", ["sweep/a/checkpoint_000001", "sweep/b/checkpoint_000001/actor"])
def test_a_checkpoint_of_this_sweep_is_not_taken(tmp_path, kept):
    with pytest.raises(ValueError, match="that a sweep keeps"):
        check_movable(checkpoint_in(tmp_path / kept), local(tmp_path / "sweep/a"))


@pytest.mark.parametrize("sign_of_a_trial", ["journal", "result.json"])
def test_a_folder_named_like_a_checkpoint_is_taken_unless_it_is_another_sweeps(tmp_path, sign_of_a_trial):
    checkpoint = checkpoint_in(tmp_path / "other/b/checkpoint_000001")
    trial = local(tmp_path / "sweep/a")
    check_movable(checkpoint, trial)
    (tmp_path / "other/b" / sign_of_a_trial).touch()
    with pytest.raises(ValueError, match="that a sweep keeps"):
        check_movable(checkpoint, trial)


def test_a_folder_that_holds_the_sweep_is_not_taken(tmp_path):
    with pytest.raises(ValueError, match="would remove"):
        check_movable(checkpoint_in(tmp_path / "out"), local(tmp_path / "out/sweep/a"))


@pytest.mark.parametrize("stored", [False, True])
def test_moved_files_are_kept_aside_unless_they_were_stored(tmp_path, monkeypatch, stored):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    job = FolderJob(Save(checkpoint_in(tmp_path / "out"), move=True), local(tmp_path / "target"), None)
    job.finish(stored)
    left = list(tmp_path.glob(".raytrack-upload-*/weights"))
    assert not (tmp_path / "out").exists()
    assert bool(left) is not stored
