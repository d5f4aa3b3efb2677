"""What the adapters decide by themselves: the winner, what is kept, and what a resume runs. Ray is not started."""

from types import SimpleNamespace

import numpy as np
import pytest
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import BasicVariantGenerator

import raytrack
from raytrack._ray.manager import TrackedManager
from raytrack.policy.objective import Objective, Objectives
from raytrack.tune import finalists, tasks
from raytrack.tune.resume import grids
from raytrack.tune.resume.modes import settle_score_order
from tests.store.sweeps import Loop, by, describe, local


@pytest.fixture
def tasks_run_here(monkeypatch):
    monkeypatch.setattr(finalists, "ray", SimpleNamespace(is_initialized=lambda: True, get=list))
    monkeypatch.setattr(tasks, "check_feasible", lambda who, resources: None)
    monkeypatch.setattr(tasks, "submit", lambda function, resources, *arguments: (0.0, function(*arguments)))


@pytest.fixture
def three_trials(tmp_path):
    for name, score in {"a": 0.9, "b": 0.8, "c": 0.7}.items():
        Loop(local(tmp_path / name)).start().scores(score).finish()
    describe(tmp_path, by("score"))
    return tmp_path


def test_fresh_rollouts_overturn_the_best_validation(tasks_run_here, three_trials):
    def rollout(checkpoint, n):
        solved = {"a": 10, "b": 5, "c": 30}[checkpoint.trial_id]
        return np.array([[prompt < solved] * n for prompt in range(40)])

    winner = raytrack.revalidate(three_trials, rollout, "score", k=1)
    assert (winner.checkpoint.trial_id, winner.score) == ("c", 0.75)
    assert [other.checkpoint.trial_id for other in winner.others] == ["a", "b"]
    assert str(winner).startswith("c step 1: 0.750 (95% interval ") and str(winner).endswith("), no tie")
    assert raytrack.load(three_trials).best("score").trial_id == "c"


def test_a_rollout_needs_a_row_for_each_prompt_id(tasks_run_here, three_trials):
    with pytest.raises(ValueError, match=r"a row for each of 2 prompt_ids, but returned \[3\] rows"):
        raytrack.revalidate(three_trials, lambda _, n: np.ones((3, n), bool), "score", k=1, prompt_ids=["x", "y"])


def test_ray_is_shown_the_best_checkpoint_as_best_and_the_newest_to_resume_from(tmp_path):
    trial = Loop(local(tmp_path / "a"), by("score")).start().scores(0.5, 0.9, 0.1)
    manager = TrackedManager(tune.CheckpointConfig(), trial.folder, trial.state, Objective("score", "max"), None, {})
    assert manager.best_checkpoint_result.metrics["score"] == 0.9
    assert manager.latest_checkpoint_result.metrics["score"] == 0.1

    manager.resume_from(f"{tmp_path}/b/checkpoint_000004", {"score": 0.7})
    assert manager.latest_checkpoint_result.metrics["score"] == 0.7
    manager.resume_from_own()
    assert manager.latest_checkpoint_result.metrics["score"] == 0.1


def settled_order(order, mode):
    configs = [tune.CheckpointConfig(checkpoint_score_attribute="loss", checkpoint_score_order=order)]
    run = SimpleNamespace(
        controller=SimpleNamespace(checkpoint_config=configs[0], set_checkpoint_config=configs.append),
        objectives=Objectives(("loss", order), ("loss", mode), (None, None)),
        scheduler=FIFOScheduler(),
        search=SimpleNamespace(inner=BasicVariantGenerator()),
    )
    settle_score_order(run, None)
    return configs[-1].checkpoint_score_order


def test_rays_default_order_does_not_delete_the_lowest_loss():
    assert settled_order("max", mode="min") == "min"
    assert settled_order("max", mode="max") == "max"
    with pytest.raises(ValueError, match="best checkpoints would be deleted"):
        settled_order("min", mode="max")


def test_a_resume_takes_a_grid_that_has_gained_values_and_not_one_that_has_lost_any():
    old = {"lr": tune.grid_search([1, 2]), "seed": 0}
    larger = {"lr": tune.grid_search([3, 2, 1]), "seed": tune.grid_search([0, 1])}
    assert grids.grown(old, larger) == larger
    assert grids.grown(old, {"lr": tune.grid_search([2, 3, 4]), "seed": tune.grid_search([1, 2])}) == old
