"""Actors that a trial starts."""

import logging

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import raytrack
from raytrack import PassKScheduler, session
from tests.loops import eventually, first_time, keeping, note, notes, on_disk, sweep, vals


class Trainer:
    def run(self, handle, root, scores):
        start = handle.get_checkpoint()
        for step in range(1 + (int((root / start.path / "weights").read_text()) if start else 0), len(scores) + 1):
            if step == 3 and first_time(root / "failed"):
                raise RuntimeError("out of memory")
            (folder := root / "output").mkdir()
            (folder / "weights").write_text(str(step))
            note(root / "log", step)
            handle.report({}, folder, move=True, step=step, scored_later=True)
            handle.report(vals(scores[step - 1])[0], step=step)

    def report_without_a_handle(self):
        heard = []
        logging.getLogger("raytrack").addFilter(lambda record: heard.append(record.getMessage()))
        session.report({"lost": 1})
        return heard


@pytest.mark.slow
def test_an_actor_reports_and_resumes_through_a_handle_and_is_warned_without_one(tmp_path, cluster):
    def train(config):
        actor = ray.remote(num_cpus=0)(Trainer).remote()
        note(tmp_path / "heard", *ray.get(actor.report_without_a_handle.remote()))
        ray.get(actor.run.remote(session.handle(), tmp_path, [0.1, 0.9, 0.2, 0.3]))
        session.report({"own": 1})

    analysis = sweep(train, tmp_path, checkpoint_config=keeping(1), max_failures=1)
    assert notes(tmp_path / "log") == [[1], [2], [3], [4]] and on_disk(analysis.trials[0]) == [2, 4]
    assert raytrack.load(analysis).history()["val/pass_k"].to_pylist() == [0.1, 0.9, 0.2, 0.3, None]
    assert "session.handle()" in notes(tmp_path / "heard")[0][0]


def test_a_stopped_trial_frees_its_actors_own_placement_group_for_the_next(tmp_path, cluster):
    def work(handle):
        for _ in range(100):
            handle.report(vals(0.9)[0])

    def train(config):
        handle = session.handle()
        group = handle.own(ray.util.placement_group([{"CPU": 1}]))
        ray.get(ray.remote(work).options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote(handle))

    analysis = sweep(train, tmp_path, 2, scheduler=PassKScheduler(target=0.9), max_concurrent_trials=1)
    assert [trial.last_result["training_iteration"] for trial in analysis.trials] == [1, 1]
    eventually(lambda: ray.available_resources().get("CPU") == 2)


def test_outside_ray_a_handle_is_the_session():
    handle = ray.cloudpickle.loads(ray.cloudpickle.dumps(session.handle()))
    assert (handle.report({"a": 1}), handle.get_checkpoint(), handle.should_save()) == ({"a": 1}, None, False)
    with pytest.raises(TypeError, match="placement_group"):
        handle.own("group")
