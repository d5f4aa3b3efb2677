"""The real client, against a stand-in server that is down at first and has runs deleted."""

import os
import subprocess
import sys

import pytest


@pytest.mark.ray
@pytest.mark.slow
def test_every_row_outlasts_an_init_timeout_and_deleted_runs_and_no_checkpoint_stays_on_disk(tmp_path, local_only):
    folders = {name: str(tmp_path / "client" / name) for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"} | folders
    command = [sys.executable, "-m", "tests.integrations.wandb.wandb_faults", str(tmp_path)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("was deleted in W&B") == 2 and "within init_timeout" in done.stderr
    assert [file for file in (tmp_path / "client").rglob("*") if file.is_file() and file.read_bytes() == b"1"] == []
