"""The real client, offline. Its files are read back from the experiment's storage."""

import os
import signal
import socket
import time

import numpy as np
import pytest
from ray.tune.schedulers import FIFOScheduler

import raytrack
from raytrack import PassKScheduler, TrackingCallback, WandbCallback, session
from raytrack.results.experiment import open_sweep
from tests.integrations.wandb.wandb_files import stored
from tests.loops import (
    Counter,
    KillDriver,
    eventually,
    first_time,
    in_another_driver,
    keeping,
    last_steps,
    report,
    resumed_step,
    run_until_killed,
    scripted,
    sweep,
    vals,
)

pytestmark = pytest.mark.usefixtures("cluster")


def test_rows_media_rollbacks_late_scores_and_the_summary(tmp_path):
    def train(config):
        import wandb

        attempt = 1 if first_time(tmp_path / "once") else 2
        for step in range(resumed_step() + 1, 9):
            if (step, attempt) == (6, 1):
                raise RuntimeError("preempted")
            extras = {"text": "hi", "list": [1, 2], "ok": np.bool_(True), "secret": {"a": 1}}
            if step == 1:
                extras |= {"image": np.zeros((4, 4, 3), np.uint8), "histogram": wandb.Histogram([1, 2, 3])}
            report(step, {"val": {"pass_k": step / 10}, "attempt": attempt, **extras}, save=step % 3 == 0)

    logger = WandbCallback(
        "tests", excludes=["secret", "hub/token"], log_config=True, upload_checkpoints=True, tags=["a"]
    )
    callbacks = [logger, TrackingCallback(evaluators=[lambda checkpoint: {"late": checkpoint.step}])]
    options = {"scheduler": PassKScheduler(target=0.6), "checkpoint_config": keeping(2), "max_failures": 1}
    options["config"] = {"hub": {"token": "secret", "name": "x"}}
    analysis = sweep(train, tmp_path, 1, callbacks, **options)

    (run,) = stored(tmp_path / "sweep")
    assert (run.id, run.exit_code, run.artifacts) == (analysis.trials[0].trial_id, 0, 2)
    assert run.step_metrics["*"] == "training_iteration"
    rows = [(row["training_iteration"], row["attempt"]) for row in run.rows if "attempt" in row]
    assert rows == [(1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (4, 2), (5, 2), (6, 2)]
    assert [(row["training_iteration"], row["late"]) for row in run.rows if "late" in row] == [(3, 3), (6, 6)]
    first = run.rows[0]
    assert [first[name] for name in ("val/pass_k", "text", "list", "ok")] == [0.1, "hi", [1, 2], True]
    assert "image-file" in str(first) and "secret" not in str(first)
    assert first["histogram._type"] == "histogram"  # The journal has only its repr.
    assert run.configs[0] == {"hub": {"name": "x"}} and first["config/hub/name"] == "x"
    assert list((tmp_path / "sweep").glob("*/wandb/*/files/media/images/*.png"))
    best = raytrack.load(analysis).best("val/pass_k")
    assert [run.summary[f"best/{leaf}"] for leaf in ("score", "step", "checkpoint")] == [0.6, 6, best.path]
    assert "reached the target" in run.summary["stop_reason"]


@pytest.mark.slow
def test_twenty_pauses_with_config_changes_are_one_run(tmp_path):
    class PauseAndChange(FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            trial.set_config({"i": 0, "rate": result["training_iteration"] + 1})
            return self.PAUSE

        def choose_trial_to_run(self, tune_controller):
            # In turns, so that there is always a trial to reuse the actor.
            waiting = [trial for trial in tune_controller.get_trials() if trial.status in ("PENDING", "PAUSED")]
            return min(waiting, key=lambda trial: trial.config["rate"], default=None)

    options = {"config": {"i": 0, "rate": 1}, "scheduler": PauseAndChange(), "stop": {"training_iteration": 21}}
    sweep(Counter, tmp_path, 1, [WandbCallback("tests")], num_samples=3, **options)
    runs = stored(tmp_path / "sweep")
    assert [len(run.rows) for run in runs] == [21] * 3
    assert [change["rate"] for change in runs[0].configs if "rate" in change] == list(range(1, 22))


@pytest.mark.slow
def test_a_killed_offline_run_gets_its_rows_back_under_the_same_id(tmp_path):
    def run():
        callbacks = [TrackingCallback(), WandbCallback("tests"), KillDriver(tmp_path / "killed", 0, 3)]
        return sweep(scripted([vals(0.9, 0.1, 0.1, 0.1)]), tmp_path, 1, callbacks, resume="AUTO", metric="val/pass_k")

    run_until_killed(run)
    trial = run().trials[0]
    (found,) = stored(tmp_path / "sweep")
    assert (found.id, [row["training_iteration"] for row in found.rows]) == (trial.trial_id, [1, 2, 3, 4])
    assert found.summary["best/step"] == 1


@pytest.mark.slow
def test_ctrl_c_flushes_and_closes_both_runs(tmp_path):
    def train(config):
        session.report({"x": 1})
        (tmp_path / f"reported{config['i']}").touch()
        time.sleep(300)

    callbacks = [TrackingCallback(), WandbCallback("tests", upload_timeout=1800)]
    driver = in_another_driver(lambda: sweep(train, tmp_path, 2, callbacks), start_new_session=True)
    eventually(lambda: len(list(tmp_path.glob("reported*"))) == 2)
    os.killpg(driver.pid, signal.SIGINT)  # As a terminal does, so W&B's service gets it too.
    driver.wait(100)
    runs = stored(tmp_path / "sweep")
    assert [(len(run.rows), run.exit_code, run.summary["stop_reason"]) for run in runs] == [(1, 0, "interrupted")] * 2
    assert not open_sweep(tmp_path / "sweep").finished


@pytest.mark.slow
def test_a_server_that_never_answers_does_not_hold_up_the_sweep(tmp_path):
    def run():
        settings = {"base_url": f"http://127.0.0.1:{port}"}
        logger = WandbCallback("tests", api_key="0" * 40, mode="online", settings=settings, upload_timeout=1)
        assert last_steps(sweep(scripted([vals(0.1, 0.2)] * 2), tmp_path, 2, [logger])) == [2, 2]

    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        driver = in_another_driver(run)
        try:
            assert driver.wait(80) == 0
        finally:
            driver.kill()


@pytest.mark.parametrize("options", [{"id": "x"}, {"api_key": "a", "api_key_file": "b"}, {"projekt": "x"}])
def test_options_that_cannot_work_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        WandbCallback("tests", **options)
