"""Saves that are written while the loop goes on, through real Tune."""

import shutil
from pathlib import Path

import pytest
import torch
from ray import tune
from ray.train import ScalingConfig
from ray.tune.schedulers import FIFOScheduler, PopulationBasedTraining

import raytrack
from raytrack import PassKHalvingScheduler, PassKScheduler, TrackingCallback, session
from raytrack.state.loading import load
from raytrack.store import uploads
from tests.conftest import slow
from tests.loops import eventually, first_time, keeping, last_steps, note, notes, sweep, vals
from tests.store.faults import Faulty

pytestmark = pytest.mark.usefixtures("cluster")


def counting(scores, log, saves=lambda step: True, after=lambda step: None):
    """Trial ``i`` reports ``scores[i]``. Its weights are its step."""

    def train(config):
        state, timer = {"weights": torch.zeros(3), "step": 0}, raytrack.Timer()
        session.load_state(state)
        for step in range(state["step"] + 1, len(scores[config["i"]]) + 1):
            state["weights"] += 1
            state["step"] = step
            note(log, config["i"], step)
            session.report(vals(scores[config["i"]][step - 1])[0], state=state if saves(step) else None, timer=timer)
            after(step)

    return train


def kept(analysis):
    """The step and score of each checkpoint, once its weights are found to be that step's."""
    found = raytrack.load(analysis).checkpoints()
    for one in found:
        state = {"weights": torch.zeros(3), "step": 0}
        load(state, one.filesystem, one.path)
        assert (state["weights"].tolist(), state["step"]) == ([one.step] * 3, one.step)
    return [(one.step, one.score("val/pass_k")) for one in found]


def opens_at(root, marker):
    """Storage that takes no checkpoint's file until the marker exists."""
    disk = Faulty(root)
    disk.gate = lambda path: eventually((root / marker).exists)
    return {"storage_filesystem": disk.filesystem}


class Mark(tune.Callback):
    def __init__(self, path, step):
        self.path, self.step = path, step

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if result["training_iteration"] == self.step:
            self.path.touch()


def test_two_saves_overlap_a_third_waits_and_each_keeps_its_own_report(tmp_path):
    def train(config):
        import threading

        def open_late(step):
            if step == 4:
                threading.Timer(0.3, (tmp_path / "open").touch).start()
            elif step == 5:
                note(tmp_path / "was open", (tmp_path / "open").exists())

        counting([[0.9, 0.8, 0.1, 0.1, 0.2]], tmp_path / "log", lambda step: step in (1, 2, 5), open_late)(config)

    analysis = sweep(train, "runs", **opens_at(tmp_path, "open"))
    assert kept(analysis) == [(1, 0.9), (2, 0.8), (5, 0.2)] and notes(tmp_path / "was open") == [[True]]
    waits = raytrack.load(analysis).history()["wait/save/count"].to_pylist()
    assert waits == [1, 1, None, None, 1]


@pytest.mark.parametrize("end", ["stop", *slow("stop_all", "error", "stop_trial")])
def test_a_save_in_flight_is_kept_however_the_attempt_ends(tmp_path, end):
    class StopAll(tune.Stopper):
        def __call__(self, trial_id, result):
            return False

        def stop_all(self):
            return (tmp_path / "open").exists()

    class StopFromOutside(FIFOScheduler):
        def choose_trial_to_run(self, controller):
            if (tmp_path / "open").exists():
                controller.stop_trial(controller.get_trials()[0])
            return super().choose_trial_to_run(controller)

    def fail(step):
        if end == "error" and step == 2:
            raise RuntimeError("out of memory")

    train = counting([[0.1, 0.9, *[0.1] * 50]], tmp_path / "log", lambda step: step == 1, fail)
    schedulers = {"stop": PassKScheduler(target=0.9), "stop_trial": StopFromOutside()}
    options = {"scheduler": schedulers.get(end), "stop": StopAll() if end == "stop_all" else None}
    callbacks = [TrackingCallback(), Mark(tmp_path / "open", 2)]
    analysis = sweep(train, "runs", 1, callbacks, raise_on_failed_trial=False, **options, **opens_at(tmp_path, "open"))
    assert kept(analysis) == [(1, 0.1)] and last_steps(analysis)[0] <= 3


@pytest.mark.slow
def test_a_sweep_that_halts_waits_for_a_stuck_save_only_for_the_grace_period(tmp_path, said):
    class StopAll(tune.stopper.NoopStopper):
        def stop_all(self):
            return (tmp_path / "reported").exists()

    train = counting([[0.1] * 50], tmp_path / "log", lambda step: step == 1)
    callbacks = [TrackingCallback(grace_seconds=0.2), Mark(tmp_path / "reported", 2)]
    analysis = sweep(train, "runs", 1, callbacks, stop=StopAll(), **opens_at(tmp_path, "never"))
    assert kept(analysis) == [] and said("ended before checkpoint_000000") and not said("no checkpoint for step")


def test_a_save_that_fails_is_said_and_evicts_nothing(tmp_path, said):
    def train(config):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(uploads, "PATIENCE_SECONDS", 0)
            counting([[0.5, 0.9, 0.1, 0.2]], tmp_path / "log")(config)

    disk = Faulty(tmp_path)
    disk.refused = "checkpoint_000001"
    analysis = sweep(train, "runs", storage_filesystem=disk.filesystem, checkpoint_config=keeping(1))
    assert kept(analysis) == [(1, 0.5), (4, 0.2)] and said("no checkpoint for step 2", "ACCESS_DENIED")
    assert len(list(tmp_path.glob("runs/sweep/*/checkpoint_*"))) == 2


def test_halving_asks_for_a_save_at_each_rung_and_redoes_no_step(tmp_path):
    train = counting([[score] * 4 for score in (0.1, 0.9, 0.8)], tmp_path / "log", lambda _: session.should_save())
    scheduler = PassKHalvingScheduler(max_t=4, grace_period=2)
    analysis = sweep(train, tmp_path, 3, scheduler=scheduler, max_concurrent_trials=1)
    assert last_steps(analysis) == [2, 4, 4] and len(notes(tmp_path / "log")) == 10
    assert [step for step, _ in kept(analysis)] == [2, 2, 4, 2, 4]
    costs = raytrack.load(analysis).costs().to_pylist()
    assert [(row["redone_seconds"], row["estimated_seconds_saved"] > 0) for row in costs] == [
        (0, True),
        (0, False),
        (0, False),
    ]
    assert all(row["saving_seconds"] > 0 for row in costs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using `CheckpointConfig.num_to_keep")
def test_pbt_clones_a_state(tmp_path):
    scheduler = PopulationBasedTraining("training_iteration", "val/pass_k", "max", 2, 0, {"x": [1, 2]}, synch=True)
    config = {"i": tune.grid_search([0, 1]), "x": 1}
    analysis = sweep(counting([[0.1] * 3, [0.9] * 3], tmp_path / "log"), tmp_path, config=config, scheduler=scheduler)
    assert scheduler._num_perturbations == 1 and kept(analysis).count((3, 0.9)) == 2


@pytest.mark.parametrize("same_disk", [True, False])
def test_move_takes_the_folder_and_leaves_no_copy(tmp_path, same_disk):
    def train(config):
        for step in (1, 2):
            (folder := tmp_path / "output/last").mkdir(parents=True)
            (folder / "weights").write_text(str(step))
            (folder / "base").symlink_to(tmp_path / "base")
            note(tmp_path / "inodes", (folder / "weights").stat().st_ino)
            session.report({}, folder, move=True)
            shutil.rmtree(tmp_path / "output")
        (tmp_path / "open").touch()
        if same_disk:
            with pytest.raises(ValueError, match="a sweep keeps"):
                session.report({}, session.get_checkpoint(), move=True)

    (tmp_path / "base").write_text("not ours")
    sweep(train, tmp_path / "runs") if same_disk else sweep(train, "runs", **opens_at(tmp_path, "open"))
    files = sorted(tmp_path.glob("runs/sweep/*/checkpoint_*/weights"))
    assert [(file.read_text(), file.with_name("base").read_text()) for file in files] == [
        ("1", "not ours"),
        ("2", "not ours"),
    ]
    assert (tmp_path / "base").exists()
    assert not same_disk or [[file.stat().st_ino] for file in files] == notes(tmp_path / "inodes")


def test_ranks_save_together_and_resume_after_a_failure(tmp_path):
    def train(config):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1), "step": 0}
        session.load_state(state)
        rank = torch.distributed.get_rank()
        for step in range(state["step"] + 1, 5):
            state["optimizer"].zero_grad()
            model(torch.full((1, 2), step + rank + 0.0)).square().sum().backward()
            state["optimizer"].step()
            state["step"] = step
            save = session.should_save(every=0 if rank == 0 else 1000)
            note(tmp_path / f"log{rank}", step, save)
            session.report({"w": model.module.weight[0, 0]}, state=state if save else None, wait=False)
            if step == 2 and first_time(tmp_path / f"failed{rank}"):
                raise RuntimeError("out of memory")
        (folder := tmp_path / f"export{rank}").mkdir()
        for name in ("shared", f"shard{rank}"):
            (folder / name).write_text(name)
        session.report({}, folder, move=True)

    analysis = sweep(raytrack.as_trainable(train, ScalingConfig(num_workers=2)), tmp_path, max_failures=1)
    assert notes(tmp_path / "log0") == notes(tmp_path / "log1") == [[step, True] for step in (1, 2, 3, 4)]
    experiment = raytrack.load(analysis)
    *states, export = experiment.checkpoints()
    for one in states:
        model = torch.nn.Linear(2, 1)
        load({"model": model}, one.filesystem, one.path)
        assert model.weight[0, 0].item() == one.metrics["w"]
    assert len(states) == 4 and not experiment.verify()
    assert sorted(file.name for file in Path(export.path).iterdir()) == ["shard0", "shard1", "shared"]
