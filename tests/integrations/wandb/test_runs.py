"""What ``Runs`` sends and remembers. A stand-in takes the place of W&B's client, so this starts neither it nor Ray."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest

wandb = pytest.importorskip("wandb")

from raytrack.integrations.wandb import client  # noqa: E402
from raytrack.integrations.wandb.open_run import Subject  # noqa: E402
from raytrack.integrations.wandb.records import RunRecord, awaiting_upload  # noqa: E402
from raytrack.integrations.wandb.runs import Runs  # noqa: E402
from tests.store.sweeps import local  # noqa: E402

OPTIONS = {"project": "tests", "group": "sweep", "mode": "online", "settings": {"api_key": "unused"}}
JOURNAL = [{"x": number} for number in range(5)]


class Project:
    """Keeps each run's rows by its id, and refuses an id that is taken."""

    def __init__(self):
        self.rows = {}
        self.deleted = set()

    def init(self, id, resume, **options):
        if resume == "never" and id in self.rows:
            raise wandb.Error("it already exists")
        rows = self.rows.setdefault(id, [])
        run = mock.Mock(id=id, entity="team", step=len(rows), dir="files")
        run.log = lambda row, step, commit: rows.append((step, row["x"]))
        run.config.as_dict = dict
        return run


@pytest.fixture
def project(monkeypatch):
    project = Project()
    monkeypatch.setattr(wandb, "init", project.init)
    monkeypatch.setattr(wandb, "Artifact", mock.Mock())
    monkeypatch.setattr(client, "wait_until_stored", lambda artifact: None)
    monkeypatch.setattr(client, "is_deleted", lambda folder, run_id: run_id in project.deleted)
    return project


def send(folder, rows, checkpoints=()):
    runs = Runs(OPTIONS | {"dir": folder.path}, {}, {})
    runs.open(Subject("t1", "trial", folder, JOURNAL.copy), earlier=0)
    runs.log("t1", rows - 1, JOURNAL[rows - 1], {})
    for checkpoint in checkpoints:
        runs.upload("t1", checkpoint)
    runs.close("t1", rows, {}, failed=False)
    runs.join(lambda: 60, lambda: 60)
    return runs


def numbered(count):
    return [(number, number) for number in range(count)]


def test_a_run_that_is_opened_again_gets_each_row_of_the_journal_once(tmp_path, project):
    send(local(tmp_path), rows=2)
    send(local(tmp_path), rows=5)
    assert project.rows == {"t1": numbered(5)}


def test_another_sweeps_run_of_the_same_id_is_left_alone(tmp_path, project):
    send(local(tmp_path / "first"), rows=2)
    send(local(tmp_path / "second"), rows=3)
    assert list(project.rows.values()) == [numbered(2), numbered(3)]


def test_a_deleted_run_is_replaced_by_one_with_all_the_rows(tmp_path, project):
    send(local(tmp_path), rows=2)
    project.deleted.add("t1")
    assert not send(local(tmp_path), rows=4).failed
    assert project.rows[RunRecord.of(local(tmp_path), OPTIONS).run_id] == numbered(4)


def test_a_checkpoint_whose_upload_failed_is_still_owed_and_its_run_is_not_complete(tmp_path, project):
    sent = SimpleNamespace(path="t1/checkpoint_000000", as_directory=lambda: nullcontext("folder"))
    lost = SimpleNamespace(path="t1/checkpoint_000001", as_directory=mock.Mock(side_effect=OSError))
    assert send(local(tmp_path), rows=2, checkpoints=[sent, lost]).failed
    assert awaiting_upload(local(tmp_path), ["checkpoint_000000", "checkpoint_000001"]) == {"checkpoint_000001"}
    assert not RunRecord.of(local(tmp_path), OPTIONS).finished


def test_a_trial_without_an_online_run_owes_no_checkpoint(tmp_path):
    assert awaiting_upload(local(tmp_path), ["checkpoint_000000"]) == set()
