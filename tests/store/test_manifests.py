import pytest
from pyarrow.fs import FSSpecHandler, PyFileSystem

import raytrack
from raytrack.store import uploads
from raytrack.store.folder import Folder
from tests.store.faults import Faulty
from tests.store.sweeps import Loop, by, local, steps_on_disk

ONE = by("score", per_trial=1)


def listed(root):
    return [one.step for one in raytrack.load(root).checkpoints()]


@pytest.mark.parametrize("files", [(), ("optimizer",)])
@pytest.mark.parametrize("manifest", [None, {"weights": 1, "optimizer": 1}])
def test_a_folder_that_lacks_files_is_not_listed_and_evicts_nothing(tmp_path, said, files, manifest):
    loop = Loop(local(tmp_path / "t"), ONE).start().scores(0.5).report({"score": 0.9}, files=files, manifest=manifest)
    assert listed(tmp_path) == [1] and loop.state.latest.step == 1
    assert len(said("checkpoint_000001", "step 2")) == 1
    assert (tmp_path / "t/checkpoint_000001").exists() == bool(files)


def test_a_loop_that_saves_less_on_purpose_is_believed_and_its_last_full_checkpoint_stays(tmp_path, said):
    loop = Loop(local(tmp_path / "t"), ONE).start().scores(0.1)
    for score in (0.2, 0.3, 0.4, 0.5):
        loop.report({"score": score}, files=["weights"])
    assert (listed(tmp_path), steps_on_disk(tmp_path / "t")) == ([1, 5], [1, 2, 5])
    assert [one.step for one in raytrack.load(tmp_path).verify()] == [2, 5] and len(said("may be incomplete")) == 2
    assert raytrack.load(tmp_path).best("score").step == 5 and said("The best checkpoint", "lacks optimizer")
    loop.start().engine.attempt_failed("t")
    assert loop.start().step == 1


def test_a_trials_partial_first_checkpoint_displaces_no_other_trials(tmp_path, said):
    first = Loop(local(tmp_path / "a"), by("score", overall=1)).start().scores(0.5)
    first.finish()
    second = Loop(local(tmp_path / "b"), by("score", overall=1), first.driver).start()
    second.report({"score": 0.9}, files=["weights"])
    assert steps_on_disk(tmp_path / "a") == [1] and said("lacks optimizer", "another trial")
    second.scores(0.6)
    assert steps_on_disk(tmp_path / "a") == []


@pytest.mark.parametrize("spelling", ["{}/up/../runs", "{}//runs", "{}/./runs", "up/../runs", "../{name}/runs"])
@pytest.mark.parametrize("through_fsspec", [False, True])
def test_a_path_is_the_same_however_it_is_spelt(tmp_path, monkeypatch, spelling, through_fsspec):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "up").mkdir()
    (tmp_path / "runs/deep").mkdir(parents=True)
    (tmp_path / "runs/deep/weights").write_text("abc")
    folder = local(spelling.format(tmp_path, name=tmp_path.name))
    if through_fsspec:
        folder = Folder(PyFileSystem(FSSpecHandler(pytest.importorskip("fsspec").filesystem("file"))), folder.path)
    assert folder.sizes() == {"deep/weights": 3}


def test_files_named_for_their_step_are_no_cause_for_doubt(tmp_path, said):
    loop = Loop(local(tmp_path / "t"), ONE).start()
    for step in (9, 10, 11):
        loop.report({"score": step}, files=["weights", f"optimizer-{step}.pt"])
    assert steps_on_disk(tmp_path / "t") == [3] and not said()


@pytest.mark.parametrize("retention", [by("score", per_trial=2), by()])
def test_a_restore_falls_back_from_a_damaged_checkpoint_and_keeps_it(tmp_path, said, retention):
    Loop(local(tmp_path / "t"), retention).start().scores(1, 2, 9)
    (tmp_path / "t/checkpoint_000002/optimizer").write_text("")
    loop = Loop(local(tmp_path / "t"), retention).start()
    assert loop.step == 2 and len(said("checkpoint_000002", "optimizer has 0 bytes, not 1")) == 1
    loop.scores(3, 4).finish()
    assert (tmp_path / "t/checkpoint_000002/weights").exists()
    experiment = raytrack.load(tmp_path)
    assert listed(tmp_path)[-2:] == [3, 4] and experiment.best("score").step == 4
    assert [(one.step, one.path[-6:]) for one in experiment.verify()] == [(3, "000002")]


def test_metadata_and_further_files_may_change_after_the_commit(tmp_path):
    Loop(local(tmp_path / "t")).start().report({"score": 1}, files=["weights", ".metadata.json"])
    for name in (".metadata.json", "notes.txt"):
        (tmp_path / "t/checkpoint_000000" / name).write_text("longer")
    assert raytrack.load(tmp_path).verify() == []


def test_an_upload_sends_again_only_what_did_not_arrive(tmp_path, monkeypatch, said):
    def storage_is_back(seconds):
        disk.refused = None

    monkeypatch.setattr(uploads.time, "sleep", storage_is_back)
    (tmp_path / "source/deep/empty").mkdir(parents=True)
    for name in ("a", "deep/b"):
        (tmp_path / "source" / name).write_text(name)
    disk, source = Faulty(tmp_path), local(tmp_path / "source")
    disk.refused = "deep/b"
    uploads.Patience().keep_trying("it", uploads.Upload(source, Folder(disk.filesystem, "target"), source.sizes()))
    assert sorted(path for what, path in disk.operations if what == "write") == ["target/a", *["target/deep/b"] * 2]
    assert (tmp_path / "target/deep/b").read_text() == "deep/b" and (tmp_path / "target/deep/empty").is_dir()
    assert said("ACCESS_DENIED", "retried")
