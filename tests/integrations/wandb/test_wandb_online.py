"""The real client against ``wandb_server``, which stands in for W&B's server."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from raytrack import TrackingCallback, WandbCallback, session
from raytrack.results.experiment import open_sweep
from tests.integrations.wandb import wandb_server
from tests.loops import KillDriver, eventually, in_another_driver, keeping, report, resumed_step, scripted, sweep, vals
from tests.store.sweeps import Loop, by, describe, local

pytestmark = pytest.mark.usefixtures("cluster")
QUICK = {"x_file_stream_transmit_interval": 0.2}


@pytest.fixture
def server():
    with wandb_server.WandbServer(name_limit=128) as made:
        yield made


def steps(run):
    return [row["training_iteration"] for row in run.rows]


def sync(server, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"} | server.env
    command = [sys.executable, "-m", "raytrack", "sync", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.slow  # W&B's client looks at the button only now and then.
def test_the_stop_button_stops_one_trial(tmp_path, server):
    def train(config):
        for step in range(1, 10_000):
            report(step, {"x": step})
            time.sleep(0.2)
            if config["i"] and (tmp_path / "stopped").exists():
                return

    callbacks = [TrackingCallback(), WandbCallback("tests", settings=QUICK)]
    driver = in_another_driver(lambda: sweep(train, tmp_path, 2, callbacks), server.env)
    eventually(lambda: len(server.runs) == 2 and all(run.rows for run in server.runs.values()), 120)
    stopped, other = (server.runs[key] for key in sorted(server.runs))
    stopped.stopped = True
    eventually(lambda: stopped.exit_code is not None)
    (tmp_path / "stopped").touch()
    assert driver.wait(60) == 0
    assert (stopped.summary["stop_reason"], other.summary["stop_reason"]) == ("Stop was pressed in W&B", "finished")
    sweep_ = open_sweep(tmp_path / "sweep")
    assert sweep_.finished and sweep_.trials[0].state.stop.cause == "user"


def test_after_an_outage_at_the_start_every_row_and_checkpoint_arrives_under_a_short_name(tmp_path, server):
    def run():
        callbacks = [TrackingCallback(), WandbCallback("tests", upload_checkpoints=True, upload_timeout=20)]
        options = {"trial_name_creator": lambda trial: "é" * 200, "trial_dirname_creator": lambda trial: trial.trial_id}
        train = scripted([vals(0.1, 0.2, 0.3, 0.4)], log=tmp_path / "log")
        sweep(train, tmp_path, 1, callbacks, checkpoint_config=keeping(1), **options)

    server.down = True
    driver = in_another_driver(run, server.env)
    eventually(lambda: len(list(tmp_path.glob("sweep/*/checkpoint_*"))) == 4, 120)
    time.sleep(2)
    server.down = False
    assert driver.wait(100) == 0
    (found,) = server.runs.values()
    assert steps(found) == [1, 2, 3, 4] and not server.refused and len(found.name) == 128
    assert [files["weights"] for files in server.artifacts] == [b"1", b"2", b"3", b"4"]
    assert len(list(tmp_path.glob("sweep/*/checkpoint_*"))) == 1


@pytest.mark.slow
def test_what_an_outage_and_a_crash_kept_back_is_sent_once_by_the_resume(tmp_path, server):
    def train(config):
        for step in range(resumed_step() + 1, 9 if config["i"] else 5):
            if (config["i"], step) in ((0, 3), (1, 7)):
                eventually((tmp_path / f"go{config['i']}").exists, 200)
            report(step, {"x": step})

    def run():
        sweep(train, tmp_path, 2, [WandbCallback("tests", settings=QUICK), TrackingCallback()], resume="AUTO")

    driver = in_another_driver(run, server.env, start_new_session=True)
    eventually(lambda: sorted(len(run.rows) for run in list(server.runs.values())) == [2, 6], 120)
    server.down = True
    (tmp_path / "go0").touch()
    eventually(lambda: list(tmp_path.glob("sweep/*/history.parquet")))
    os.killpg(driver.pid, signal.SIGKILL)
    driver.wait()
    server.down = False
    (tmp_path / "go1").touch()
    assert in_another_driver(run, server.env).wait(120) == 0
    assert [steps(server.runs[key]) for key in sorted(server.runs)] == [[1, 2, 3, 4], [1, 2, 3, 4, 5, 6, 7, 8]]


@pytest.mark.slow
def test_a_resume_evicts_no_checkpoint_that_an_outage_kept_from_its_upload(tmp_path, server):
    def run():
        callbacks = [
            TrackingCallback(),
            WandbCallback("tests", upload_checkpoints=True),
            KillDriver(tmp_path / "k", 0, 3),
        ]
        sweep(scripted([vals(0.1, 0.2, 0.3, 0.4)]), tmp_path, 1, callbacks, checkpoint_config=keeping(1), resume="AUTO")

    server.down = True
    driver = in_another_driver(run, server.env, start_new_session=True)
    assert driver.wait(120) == -signal.SIGKILL
    with suppress(ProcessLookupError):
        os.killpg(driver.pid, signal.SIGKILL)
    server.down = False
    assert in_another_driver(run, server.env).wait(120) == 0
    assert [files["weights"] for files in server.artifacts] == [b"1", b"2", b"3", b"4"]
    assert len(list(tmp_path.glob("sweep/*/checkpoint_*"))) == 1


def test_sync_sends_a_sweep_once_and_keeps_colliding_ids_apart(tmp_path, server):
    for name, scores in (("one", [0.1, 0.2]), ("two", [0.3])):
        Loop(local(tmp_path / name / "same_id")).start().scores(*scores).finish()
        describe(tmp_path / name, by("score"))
    assert "give --project" in sync(server, tmp_path / "one").stderr
    for name, behind in (("one", 1), ("two", 1), ("one", 0)):
        assert f"{behind} were brought up to date" in sync(server, tmp_path / name, "--project", "tests").stdout
    Loop(local(tmp_path / "two/same_id")).start().scores(0.4).finish()
    entity = json.loads((tmp_path / "two/same_id/wandb.json").read_text())["/tests"]["entity"]
    assert sync(server, tmp_path / "two", "--project", "tests", "--entity", entity).returncode == 0
    assert [[row["score"] for row in run.rows] for run in server.runs.values()] == [[0.1, 0.2], [0.3, 0.4]]
    assert server.runs["same_id"].summary["best/score"] == 0.2


@pytest.mark.slow
def test_sync_keeps_the_sweeps_excludes_and_fails_when_the_server_is_down(tmp_path, server):
    logger = WandbCallback("tests", excludes=["secret"], mode="offline", settings={"base_url": server.url})
    callbacks = [TrackingCallback(), logger]
    sweep(lambda config: session.report({"x": 1, "secret": 2}) and None, tmp_path, 1, callbacks)
    server.down = True
    failed = sync(server, tmp_path / "sweep", "--timeout", 2)
    assert failed.returncode == 1 and "again" in failed.stderr
    server.down = False
    with wandb_server.WandbServer() as other:
        assert sync(other, tmp_path / "sweep").returncode == 0 and not other.runs
    (run,) = server.runs.values()
    assert run.rows[0]["x"] == 1 and "secret" not in run.rows[0]


@pytest.mark.slow
def test_an_upload_that_makes_progress_outlasts_the_timeout(tmp_path, server, monkeypatch):
    def slowly(handler):
        size, body = int(handler.headers.get("Content-Length", 0)), b""
        while len(body) < size:
            body += handler.rfile.read(min(2**21, size - len(body)))
            time.sleep(0.25)
        handler.rfile = io.BytesIO(body)
        handler.do_POST()

    def train(config):
        (tmp_path / "big").mkdir()
        (tmp_path / "big/weights").write_bytes(bytes(2**27))
        session.report({}, tmp_path / "big")

    monkeypatch.setattr(wandb_server._Handler, "do_PUT", slowly)
    callbacks = [TrackingCallback(), WandbCallback("tests", upload_checkpoints=True, upload_timeout=8)]
    assert in_another_driver(lambda: sweep(train, tmp_path, 1, callbacks), server.env).wait(200) == 0
    assert [len(files["weights"]) for files in server.artifacts] == [2**27]


def test_without_a_key_the_sweep_does_not_start(tmp_path, server):
    logger = WandbCallback("tests", mode="online", settings={"base_url": server.url})
    with pytest.raises(ValueError, match="no W&B API key"):
        sweep(lambda config: None, tmp_path, 1, [logger, TrackingCallback()])
