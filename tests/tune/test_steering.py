"""``raytrack add`` and a grid that has grown, through real Ray."""

import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ray import tune
from ray.train import ScalingConfig
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search import Searcher

import raytrack
from raytrack import session
from raytrack.results.experiment import open_sweep
from tests.cli.test_commands import run
from tests.loops import (
    Counter,
    eventually,
    first_time,
    keeping,
    note,
    notes,
    report,
    resumed_step,
    run_until_killed,
    sweep,
)

pytestmark = pytest.mark.usefixtures("cluster")


def add(tmp_path, *words, **options):
    return re.findall(r"Trial (added_\w+)", run("add", tmp_path / "sweep", *words, **options))


def stored(tmp_path):
    return {trial.state.trial_id: trial for trial in open_sweep(tmp_path / "sweep").trials}


def steps_of(trial):
    return [row["training_iteration"] for row in trial.rows]


def climb(config):
    for step in range(resumed_step() + 1, 5):
        report(step, {"val": {"pass_k": config["i"] / 10 + step / 100}})


def test_a_running_driver_forks_at_the_new_rate_when_there_is_room_and_keeps_the_checkpoint_until_then(tmp_path):
    def train(config):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
        state = {"model": model, "optimizer": optimizer, "step": 0}
        session.load_state(state)
        for step in range(state["step"] + 1, 5):
            state["step"] = step
            note(tmp_path / "log", step, optimizer.param_groups[0]["lr"], config["drawn"], config["kind"].__name__)
            session.report({"x": step}, state=state, step=step)
            while step == 2 and not (tmp_path / "asked").exists():
                time.sleep(0.1)

    def ask():
        try:
            eventually(lambda: list(tmp_path.glob("sweep/*/journal")) and len(notes(tmp_path / "log")) == 2)
            eventually(lambda: [one.step for _, one in open_sweep(tmp_path / "sweep").committed()] == [2])
            return run("add", tmp_path / "sweep", "lr=0.5", "--from", run("best", tmp_path / "sweep").strip())
        finally:
            (tmp_path / "asked").touch()

    config = {"lr": 0.1, "drawn": tune.sample_from(lambda _: time.time()), "kind": dict}
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask)
        sweep(train, tmp_path, config=config, checkpoint_config=keeping(1, "x"), max_concurrent_trials=1)
        assert "has taken the request" in answer.result()
    log = notes(tmp_path / "log")
    assert [row[:2] for row in log] == [[1, 0.1], [2, 0.1], [3, 0.1], [4, 0.1], [3, 0.5], [4, 0.5]]
    assert len({tuple(row[2:]) for row in log}) == 1
    assert len(list(tmp_path.glob("sweep/*/checkpoint_*"))) == 2
    fork = next(key for key in stored(tmp_path) if key.startswith("added"))
    run("report", tmp_path / "sweep", "-o", tmp_path / "report.html")
    for text in (run("why", tmp_path / "sweep", fork), (tmp_path / "report.html").read_text()):
        assert re.search(r"forked from step 2 of trial \w+_00000 \(checkpoint_000001\), with lr=0.5", text)


@pytest.mark.slow
@pytest.mark.parametrize("loses_snapshot", [False, True])
def test_requests_to_an_ended_sweep_are_carried_out_once_through_a_crash_and_a_move(tmp_path, loses_snapshot):
    class Kill(tune.Callback):
        def on_trial_start(self, iteration, trials, trial, **info):
            if trial.config["i"] == 7 and first_time(tmp_path / "killed"):
                os.kill(os.getpid(), 9)

    def fit(root):
        callbacks = [raytrack.TrackingCallback(), Kill()]
        return sweep(climb, root, 2, callbacks, resume="AUTO", max_concurrent_trials=1, checkpoint_config=keeping(3))

    fit(first := tmp_path / "first")
    (like,), (fork,) = add(first, "i=5"), add(first, "i=7", "--from", "00000/checkpoint_000001")
    assert "a fork starts from it" in run("prune", first / "sweep", "--keep", 1, "--delete")
    run_until_killed(lambda: fit(first))
    shutil.move(first, tmp_path / "moved")
    for path in [*tmp_path.glob("moved/sweep/*-state-*"), *tmp_path.glob("moved/sweep/experiment_state*")]:
        path.unlink() if loses_snapshot else None
    for path in tmp_path.glob("moved/sweep/raytrack/*.zip") if loses_snapshot else ():
        path.unlink()
    assert [len(fit(tmp_path / "moved").trials) for _ in range(2)] == [4, 4]
    trials = stored(tmp_path / "moved")
    assert (steps_of(trials[like]), steps_of(trials[fork])) == ([1, 2, 3, 4], [3, 4]) and len(trials) == 4
    assert len(trials[like].attempts) == 1


@pytest.mark.slow
def test_a_fork_whose_checkpoint_is_gone_is_stopped_and_a_config_that_tune_rejects_is_refused(tmp_path):
    def fit():
        train = tune.with_resources(lambda config: climb(config), lambda config: {"cpu": min(1, 9 / (9 - config["i"]))})
        return sweep(train, tmp_path, resume="AUTO", metric="val/pass_k", mode="max")

    fit()
    (gone,), (torn,) = (add(tmp_path, "--from", f"00000/checkpoint_00000{at}") for at in (0, 1))
    (rejected,) = add(tmp_path, "i=9")
    shutil.rmtree(next(tmp_path.glob("sweep/*/checkpoint_000000")))
    next(tmp_path.glob("sweep/*/checkpoint_000001/weights")).write_text("")
    assert len(fit().trials) == len(fit().trials) == 3
    for fork in (gone, torn):
        assert "deleted or damaged" in run("why", tmp_path / "sweep", fork)
        assert not stored(tmp_path)[fork].state.checkpoints
    assert "ZeroDivisionError" in (tmp_path / f"sweep/raytrack/requests/{rejected}.refused").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_fork_of_trl_goes_on_from_its_step_at_its_own_rate_until_max_t(tmp_path, workers):
    def train(config):
        from tests.integrations import tiny

        options = {"save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "max_steps": 9}
        trainer = tiny.reinforced(
            tmp_path / "output", logging_steps=1, lr_scheduler_type="constant", **options, **config
        )
        raytrack.integrations.trl.fit(trainer, k=2)

    def fit():
        trainable = raytrack.as_trainable(train, ScalingConfig(num_workers=workers)) if workers else train
        scheduler = raytrack.PassKHalvingScheduler(max_t=4, grace_period=2, collapse=None)
        sweep(trainable, tmp_path, config={"learning_rate": 0.01}, scheduler=scheduler, resume="AUTO")

    pytest.importorskip("trl")
    fit()
    (path,) = [one.path for one in raytrack.load(tmp_path / "sweep").checkpoints() if one.global_step == 2]
    (fork,) = add(tmp_path, "learning_rate=0.5", "--from", path)
    fit()
    rows = stored(tmp_path)[fork].history().to_pydict()
    assert rows["global_step"] == [3, 4] and rows["learning_rate"] == [0.5, 0.5]


class Strict(Searcher):
    def __init__(self):
        super().__init__("val/pass_k", "max")
        self.given = {}

    def suggest(self, trial_id):
        return self.given.setdefault(trial_id, {"i": len(self.given)})

    def on_trial_result(self, trial_id, result):
        assert trial_id in self.given

    def on_trial_complete(self, trial_id, result=None, error=False):
        assert trial_id in self.given

    def save(self, path):
        torch.save(self.given, path)

    def restore(self, path):
        self.given = torch.load(path)


@pytest.mark.slow
def test_a_searcher_hears_of_no_added_trial_and_still_makes_all_of_its_own(tmp_path):
    def fit(samples):
        options = {"search_alg": Strict(), "config": {"i": 0}, "num_samples": samples, "max_concurrent_trials": 1}
        return sweep(climb, tmp_path, resume="AUTO", **options)

    fit(2)
    add(tmp_path, "i=8", "i=9", "--like", next(iter(stored(tmp_path))))
    assert sorted(trial.config["i"] for trial in fit(3).trials) == [0, 1, 2, 8, 9]
    assert sorted(trial.config["i"] for trial in fit(4).trials) == [0, 1, 2, 3, 8, 9]


@pytest.mark.slow
def test_a_plan_judges_an_added_trial_at_its_rungs_outside_its_budget(tmp_path):
    def train(config):
        for step in range(resumed_step() + 1, 11):
            report(step, {"val": {"pass_k": config["x"], "k": 4}})

    def fit():
        plan = raytrack.plan_sweep(3, 10, finalists=0)
        return sweep(train, tmp_path, config={"x": tune.uniform(0.2, 0.8)}, resume="AUTO", **plan).trials

    planned = len(fit())
    good, bad = add(tmp_path, "x=0.9", "x=0.1")
    leader = max(stored(tmp_path).values(), key=lambda trial: trial.state.config["x"]).state.trial_id
    (fork,) = add(tmp_path, "x=0.1", "--from", f"{leader}/checkpoint_000000")
    assert len(fit()) == planned + 3
    trials = stored(tmp_path)
    assert steps_of(trials[good])[-1] == 10
    assert [trials[key].state.stop.rung for key in (bad, fork)] == [1, 3]


def grid_sweep(tmp_path, xs, ys, *callbacks, **options):
    def train(config):
        note(tmp_path / "log", config["x"], config["nested"]["y"])
        report(1, {"score": config["x"]})

    config = {"x": tune.grid_search(xs), "nested": {"y": tune.grid_search(ys) if ys[1:] else ys[0]}}
    callbacks = [raytrack.TrackingCallback(), *callbacks]
    return sweep(train, tmp_path, 0, callbacks, config=config, resume="AUTO", max_concurrent_trials=1, **options)


def test_a_resume_whose_grid_has_gained_values_runs_the_new_configs_only(tmp_path):
    grid_sweep(tmp_path, [1, 3], ["a"])
    trials = grid_sweep(tmp_path, [1, 2, 3], ["b", "a"]).trials
    assert sorted(notes(tmp_path / "log")) == [[x, y] for x in (1, 2, 3) for y in "ab"]
    assert len({trial.trial_id for trial in trials}) == 6
    with pytest.raises(ValueError, match="cannot change the search space of 'x'"):
        grid_sweep(tmp_path, [1, 2, 4, 5], ["b", "a"])
    with pytest.raises(ValueError, match="'x' holds more than numbers and text"):
        grid_sweep(tmp_path, [1, 2, 3, dict], ["b", "a"])


@pytest.mark.slow
@pytest.mark.parametrize("loses_snapshot", [False, True])
def test_a_crash_in_a_grid_that_has_grown_neither_skips_nor_repeats_a_config(tmp_path, loses_snapshot):
    class Kill(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            if len(notes(tmp_path / "log")) == 5:
                os.kill(os.getpid(), 9)

    grid_sweep(tmp_path, [2, 3], ["a"], num_samples=2)
    run_until_killed(lambda: grid_sweep(tmp_path, [1, 2, 3, 4], ["a"], Kill(), num_samples=2))
    for pattern in ("*-state-*", "experiment_state*", "raytrack/*.zip") * loses_snapshot:
        for path in (tmp_path / "sweep").glob(pattern):
            path.unlink()
    assert len(grid_sweep(tmp_path, [1, 2, 3, 4], ["a"], num_samples=2).trials) == 8
    assert sorted(x for x, _ in notes(tmp_path / "log")) == [1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["pbt", "asha"])
def test_a_class_is_forked_under_one_of_rays_schedulers(tmp_path, scheduler):
    def fit():
        schedulers = {
            "pbt": PopulationBasedTraining(perturbation_interval=99, hyperparam_mutations={"rate": [1, 2]}),
            "asha": ASHAScheduler(max_t=9),
        }
        options = {
            "scheduler": schedulers[scheduler],
            "metric": "val/pass_k",
            "mode": "max",
            "max_concurrent_trials": 1,
        }
        options |= {"stop": {"training_iteration": 4}, "checkpoint_config": keeping(None, checkpoint_frequency=1)}
        sweep(Counter, tmp_path, config={"rate": 1}, resume="AUTO", **options)

    fit()
    (fork,) = add(tmp_path, "rate=10", "--from", "00000/checkpoint_000001")
    fit()
    assert stored(tmp_path)[fork].history()["val/pass_k"].to_pylist() == [12, 22]


@pytest.mark.slow
def test_a_checkpoint_in_a_bucket_is_forked_by_the_uri_that_best_prints(cluster, server):
    def fit():
        return sweep(climb, uri.format("forks"), resume="AUTO", checkpoint_config=keeping(None))

    uri = server("gcs").uri
    fit()
    best = run("best", uri.format("forks/sweep")).strip()
    run("add", uri.format("forks/sweep"), "i=3", "--from", best.replace("checkpoint_000003", "checkpoint_000001"))
    assert sorted(map(steps_of, open_sweep(fit()).trials)) == [[1, 2, 3, 4], [3, 4]]


@pytest.mark.slow
def test_a_fork_that_fails_keeps_its_checkpoint_and_is_restarted_from_it_once(tmp_path):
    def train(config):
        if config["i"] and first_time(tmp_path / "failed"):
            raise MemoryError
        climb(config)

    def fit(resume, keep):
        return sweep(train, tmp_path, resume=resume, checkpoint_config=keeping(keep), raise_on_failed_trial=False)

    fit("AUTO", None)
    add(tmp_path, "i=1", "--from", "00000/checkpoint_000000")
    assert sorted(trial.status for trial in fit("AUTO", 1).trials) == ["ERROR", "TERMINATED"]
    assert "a fork starts from it" in run("checkpoints", tmp_path / "sweep")
    assert [len(fit("AUTO+RESTART_ERRORED", 1).trials) for _ in range(2)] == [2, 2]
    assert sorted(map(steps_of, stored(tmp_path).values())) == [[], [1, 2, 3, 4], [2, 3, 4]]
    assert len(list(tmp_path.glob("sweep/*/checkpoint_*"))) == 2


@pytest.mark.slow
def test_trials_added_to_a_running_halving_sweep_keep_to_its_limit_and_one_is_stopped_while_it_waits(tmp_path):
    def train(config):
        for step in range(resumed_step() + 1, 5):
            note(tmp_path / "log", config["i"], "begins")
            eventually((tmp_path / "asked").exists)
            note(tmp_path / "log", config["i"], "ends")
            report(step, {"val": {"pass_k": config["i"] / 10, "k": 4}})

    def ask():
        try:
            eventually(lambda: notes(tmp_path / "log"))
            ids = add(tmp_path, "i=9", "i=-1", "i=8")
            return run("stop", tmp_path / "sweep", ids[-1])
        finally:
            (tmp_path / "asked").touch()

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask)
        scheduler = raytrack.PassKHalvingScheduler(max_t=4, grace_period=2, collapse=None)
        trials = sweep(train, tmp_path, 3, scheduler=scheduler, max_concurrent_trials=1).trials
        assert "has taken the request" in answer.result()
    reached = {trial.config["i"]: trial.last_result.get("training_iteration", 0) for trial in trials}
    assert (reached[9], reached[2], reached[8]) == (4, 4, 0) and len(reached) == 6
    assert stored(tmp_path)[next(one.trial_id for one in trials if one.config["i"] == -1)].state.stop.rung == 2
    log = notes(tmp_path / "log")
    assert [row[0] for row in log[::2]] == [row[0] for row in log[1::2]]
