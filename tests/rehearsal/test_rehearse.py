import itertools
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray import tune

import raytrack
from raytrack import session
from raytrack.rehearsal import findings
from raytrack.rehearsal.director import Record, Take
from raytrack.rehearsal.forecast import forecast
from raytrack.scheduling.ladder import NO_END
from raytrack.store.folder import Folder
from tests.loops import Counter, eventually, note, notes
from tests.store.faults import Faulty


def endless(fault=None):
    """Descent with momentum, which stands for an optimizer's state."""

    def train(config):
        import json
        import tempfile

        state = {"weight": 5.0, "momentum": 0.0}
        if fault != "never loads" and (checkpoint := session.get_checkpoint()):
            with checkpoint.as_directory() as folder:
                state |= json.loads(Path(folder, "state").read_text())
        for _ in itertools.count():
            metrics = {"val": {"pass_k": 1 / (1 + state["weight"] ** 2)}, "step_time": time.time() % 1}
            state["momentum"] = 0.9 * state["momentum"] + state["weight"]
            state["weight"] -= config["lr"] * state["momentum"]
            time.sleep(300 if fault == "stuck" else 0.05 * (fault != "never saves"))
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "state").write_text(
                    json.dumps({"weight": state["weight"]} if fault == "optimizer" else state)
                )
                session.report(metrics, folder if fault != "never saves" and session.should_save() else None)

    return train


def tuner(root, trainable, metric="val/pass_k", filesystem=None, callbacks=None, **options):
    return tune.Tuner(
        trainable,
        param_space={"lr": tune.grid_search([0.01, 0.02, 0.03])},
        tune_config=tune.TuneConfig(metric=metric, mode="max", **options),
        run_config=tune.RunConfig(
            "sweep", str(root), filesystem, stop={"training_iteration": 900}, callbacks=callbacks
        ),
    )


def test_a_sound_sweep_is_measured_and_nothing_is_left(tmp_path, cluster, capsys):
    scheduler = raytrack.PassKHalvingScheduler(max_t=90, grace_period=30)
    found = raytrack.rehearse(tuner(tmp_path, endless(), scheduler=scheduler))
    assert found.problems == [] and found.figures["Resume"] == "exact in 1 metrics"
    assert "fits in 30 s" in found.figures["A notice"] and "3 trials and up to 90 steps" in found.figures["The sweep"]
    assert {"A step", "A checkpoint", "A restart", "Its storage"} < found.figures.keys()
    assert str(found) in capsys.readouterr().out and os.listdir(tmp_path) == ["sweep"]
    assert not list(Path(ray.get_runtime_context().worker.node.get_session_dir_path()).glob("artifacts/*/rehearsal-*"))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["optimizer", "never loads", "never saves"])
def test_a_loop_that_would_spoil_the_sweep_is_named(tmp_path, cluster, fault):
    (problem,) = raytrack.rehearse(tuner(tmp_path, endless(fault))).problems
    assert fault in problem


@pytest.mark.slow
def test_a_misspelt_metric_is_named_and_a_class_is_rehearsed_too(tmp_path, cluster):
    found = raytrack.rehearse(tuner(tmp_path, Counter, metric="val/pas_k"))
    (problem,) = found.problems
    assert "'val/pas_k'" in problem and "'val/pass_k'" in problem and found.figures["Resume"].startswith("exact")


@pytest.mark.slow
def test_a_trial_that_is_stuck_or_cannot_store_its_checkpoint_is_named(tmp_path, cluster):
    assert "no report for 8 s" in raytrack.rehearse(tuner(tmp_path, endless("stuck")), timeout=8).problems[0]

    def refuse(path):
        raise PermissionError("denied")

    def train(config):
        raytrack.store.uploads.PATIENCE_SECONDS = 0
        endless()(config)

    disk = Faulty(tmp_path)
    disk.gate = refuse
    (problem,) = raytrack.rehearse(tuner(tmp_path, train, filesystem=disk.filesystem)).problems
    assert "could not be stored" in problem and not list(tmp_path.glob("**/rehearsal-*"))


@pytest.mark.slow
def test_an_error_is_told_whole_and_so_is_a_node_that_cannot_be_asked_for_notices(tmp_path, cluster):
    def ask():
        note(tmp_path / "asked")
        raise OSError("no route")

    def train(config):
        eventually(lambda: len(notes(tmp_path / "asked")) > 1)
        raise RuntimeError("CUDA error: out of memory\nSee the documentation")

    callbacks = [raytrack.TrackingCallback(notices=ask)]
    failed, unwatched = raytrack.rehearse(tuner(tmp_path, train, callbacks=callbacks)).problems
    assert "RuntimeError: CUDA error: out of memory" in failed and "no route" in unwatched


@pytest.mark.slow
def test_resources_that_never_come_and_storage_that_keeps_its_files_are_named(tmp_path, cluster, monkeypatch):
    def refuse(self, name):
        return delete(self, name) if not name.startswith("rehearsal-") else os.rmdir(tmp_path)

    delete = Folder.delete_folder
    monkeypatch.setattr(Folder, "delete_folder", refuse)
    large = tune.with_resources(endless(), {"cpu": 99})
    unplaced, left = raytrack.rehearse(tuner(tmp_path, large), timeout=2).problems
    assert "did not get its resources" in unplaced and "could not be removed" in left


@pytest.mark.ray
def test_noise_that_two_resumes_show_too_is_no_missing_state():
    def rows(*losses):
        return [{"loss": loss} for loss in losses]

    fresh, went_on = rows(9, 8, 7), rows(3, 2, 1)
    assert findings.compare(fresh, went_on, [rows(3, 2.001, 1.002), rows(3, 1.999, 1.001)], True).problem is None
    assert "optimizer" in findings.compare(fresh, went_on, [rows(3, 2.5, 2.001), rows(3, 2.5, 2)], True).problem
    assert "never loads" in findings.compare(fresh, went_on, [fresh, fresh], None).problem
    assert "never loads" in findings.compare(fresh, went_on, [rows(7, 6, 5), rows(11, 9, 8)], False).problem
    assert findings.compare(fresh, went_on, [rows(3.001, 2, 1), rows(2.999, 2, 1)], False).problem is None


@pytest.mark.ray
@pytest.mark.parametrize(
    ("max_t", "left", "expected"),
    [
        (NO_END, 3590, "about 1 hours of a trial's resources, for 1 trials and the trainer's own length"),
        (NO_END, None, "each 1,000 steps"),
        (90, 3590, "up to 90 steps"),
        (9000, 3590, "own length, of about 3,600 s"),
    ],
)
def test_a_forecast_goes_by_the_trainers_own_length_unless_the_sweep_ends_it_sooner(max_t, left, expected):
    rows = [{"training_iteration": step, "time/remaining_estimate": left} for step in range(1, 6)]
    record = Record([Take(0, rows, times=[2, 4, 6, 8, 10])])
    scheduler = raytrack.PassKHalvingScheduler(max_t=max_t, grace_period=30)
    sweep = SimpleNamespace(
        tune_config=tune.TuneConfig(scheduler=scheduler), run_config=tune.RunConfig(), param_space={}
    )
    assert expected in forecast(record, sweep, None)["The sweep"]


@pytest.mark.parametrize("name", ["perf/throughput", "perf/mfu/actor", "profiling/Time taken: generate", "step_ms"])
def test_a_speed_is_no_part_of_the_state(name):
    resumed = [{"loss": 2.0, name: 30.0}]
    finding = findings.compare([{"loss": 3.0}], [{"loss": 2.0, name: 100.0}], [resumed, resumed], True)
    assert finding == findings.Finding("exact in 1 metrics")


def test_an_engines_new_rollouts_are_no_missing_state_but_a_new_start_is():
    def at(step, reward):
        return [{"training/global_step": step, "actor/lr": step / 10, "reward": reward}]

    assert findings.compare(at(1, 0.1), at(3, 0.5), [at(3, 0.2), at(3, 0.2)], True).problem is None
    assert "never loads" in findings.compare(at(1, 0.1), at(3, 0.5), [at(1, 0.1), at(1, 0.1)], True).problem
