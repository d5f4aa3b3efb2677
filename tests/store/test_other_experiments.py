"""Folders in the layouts that versions of plain Ray leave. tests/tune/test_plain_ray.py makes some with real Ray."""

import json
import os
import time

import pytest

import raytrack
from raytrack.store import lease
from raytrack.store.lease import Lease
from tests.cli.test_commands import run
from tests.store.sweeps import Loop, by, describe, local


def trial(folder, steps, checkpoints=(), **extras):
    folder.mkdir()
    rows = [
        {"trial_id": folder.name, "training_iteration": step, "acc": step, **extras} for step in range(1, steps + 1)
    ]
    (folder / "result.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name in checkpoints:
        (folder / name).mkdir()
        (folder / name / "weights").write_text("x")


def snapshot(root, entries):
    (root / "experiment_state-2021.json").write_text(json.dumps({"checkpoints": entries}))


@pytest.mark.parametrize(
    ("names", "extras", "steps"),
    [
        (["checkpoint_000005", "checkpoint_000010"], {"timesteps_since_restore": 0}, [5, 10]),
        (["checkpoint_10"], {}, [10]),
        (["checkpoint_000008", "checkpoint_000009"], {"warmup_time": 0, "should_checkpoint": True}, [9, 10]),
        (["checkpoint_0", "checkpoint_1"], {}, [1, 2]),
        (["checkpoint_000000", "checkpoint_000001"], {}, [5, 10]),
    ],
)
def test_a_checkpoint_has_the_step_that_its_era_meant(tmp_path, names, extras, steps):
    trial(tmp_path / "a", 10, names, **extras)
    assert [one.step for one in raytrack.load(tmp_path).checkpoints()] == steps


@pytest.mark.parametrize("form", [json.dumps, dict])
def test_an_older_snapshot_gives_every_trial_and_its_state(tmp_path, form):
    trial(tmp_path / "a", 2)
    trial(tmp_path / "train_b_1", 0)
    (tmp_path / "train_b_1/params.json").write_text('{"lr": 2}')
    entries = [
        {"trial_id": "a", "logdir": "C:\\results\\sweep\\a", "status": "TERMINATED"},
        {"trial_id": "b", "relative_logdir": {"_type": "CLOUDPICKLE_FALLBACK"}, "status": "ERROR"},
        {"trial_id": "c", "relative_logdir": "gone", "status": "ERROR", "config": {"lr": 3}},
    ]
    snapshot(tmp_path, list(map(form, entries)))
    status = run("status", tmp_path, "--metric", "acc", "--json")
    found = [(one["trial_id"], one["state"], one["config"]) for one in status["trials"]]
    assert (
        found == [("a", "finished", {}), ("b", "failed", {"lr": 2}), ("c", "failed", {"lr": 3})] and status["finished"]
    )
    run("report", tmp_path, "--metric", "acc", "-o", tmp_path / "page.html")


def test_a_trial_that_left_only_an_error_is_listed_without_a_snapshot(tmp_path):
    trial(tmp_path / "a", 1)
    (tmp_path / "b").mkdir()
    (tmp_path / "b/error.txt").write_text("Failure # 1")
    (tmp_path / "plots").mkdir()
    assert run("status", tmp_path, "--metric", "acc", "--json")["states"] == {"unknown": 1, "failed": 1}


def test_plain_ray_is_dead_once_its_snapshot_goes_stale(tmp_path):
    trial(tmp_path / "a", 1)
    snapshot(tmp_path, [{"trial_id": "a", "logdir": "a", "status": "RUNNING"}])
    assert "1 running" in run("status", tmp_path, "--metric", "acc")
    os.utime(tmp_path / "experiment_state-2021.json", (time.time() - 90,) * 2)
    assert "1 interrupted. The sweep is dead" in run("status", tmp_path, "--metric", "acc")


def test_a_quiet_sweep_is_running_while_its_lease_is_renewed_and_dead_after(tmp_path):
    class Elsewhere(lease.Host):
        def process(self):
            return lease.Process("other", "other", 1, 0.0)

        def keep_renewing(self, lease):
            pass

    Loop(local(tmp_path / "a")).start().scores(0.5)
    describe(tmp_path, by("score"), finished=False)
    with Lease(local(tmp_path), "a driver"):
        assert "1 running" in run("status", tmp_path)
    assert "fit_or_resume" in run("status", tmp_path)
    with Lease(local(tmp_path), "a driver", host=Elsewhere()) as held:
        assert not run("status", tmp_path, "--json")["dead"]
        os.utime(held.claim, (time.time() - 90,) * 2)
        assert run("status", tmp_path, "--json")["states"] == {"interrupted": 1}
