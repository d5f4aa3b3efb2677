"""What stock Ray does that ``raytrack/_ray`` answers. When one of these fails, a workaround may be due to go."""

import inspect
import os
import signal
import time

import pytest
from ray import tune
from ray.air._internal.util import RunnerThread
from ray.train._internal.checkpoint_manager import _CheckpointManager
from ray.train._internal.session import _TrainSession
from ray.tune.execution.tune_controller import TuneController
from ray.tune.schedulers import FIFOScheduler, PopulationBasedTraining

from tests.loops import keeping, logged_steps, on_disk, scripted, sweep, vals

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_report_without_the_metric_ends_the_experiment(tmp_path):
    with pytest.raises(tune.TuneError, match="did not include"):
        sweep(scripted([[{"loss": 1}]]), tmp_path, callbacks=[], metric="val/pass_k", mode="max")


def test_a_torn_snapshot_restarts_the_experiment_and_a_score_in_a_list_is_not_read(tmp_path):
    train = scripted([[{"by_k": [0, score]} for score in (0.9, 0.1)]])
    first = sweep(train, tmp_path, callbacks=[], checkpoint_config=keeping(1, "by_k/1")).trials[0]
    assert 1 not in on_disk(first)
    next((tmp_path / "sweep").glob("experiment_state*")).write_text("{")
    assert sweep(train, tmp_path, callbacks=[], resume=True).trials[0].trial_id != first.trial_id


def test_a_retry_leaves_result_json_wrong(tmp_path):
    train = scripted([vals(1, 2, 3, 4)], lambda step: step == 1, fail_at=4, log=tmp_path / "log")
    assert logged_steps(sweep(train, tmp_path, callbacks=[], max_failures=1).trials[0]) != [1, 2, 3, 4]


def test_pbt_assigns_the_managers_latest_and_the_manager_reads_these_attributes():
    assert "_latest_checkpoint_result" in inspect.getsource(PopulationBasedTraining._exploit)
    assert {"_checkpoint_config", "_checkpoint_results", "_latest_checkpoint_result"} <= vars(
        _CheckpointManager(None)
    ).keys()


def test_the_stopper_sees_a_result_first_and_the_scheduler_not_one_that_meets_the_stop_criteria(tmp_path):
    calls = []

    class Stopper(tune.Stopper):
        def __call__(self, trial_id, result):
            calls.append("stopper" if "val" in result else "flattened")

        def stop_all(self):
            return False

    class Scheduler(FIFOScheduler):
        def on_trial_result(self, controller, trial, result):
            calls.append("scheduler")
            return self.CONTINUE

    class Callback(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            calls.append("done" if result["done"] else "callback")

    reports = [[*vals(1), {**vals(2)[0], "done": True}]]
    sweep(scripted(reports), tmp_path, callbacks=[Callback()], scheduler=Scheduler(), stop=Stopper())
    assert calls == ["stopper", "scheduler", "callback", "stopper", "done"]


def test_a_trial_that_is_told_noop_keeps_its_actor_and_nothing_notices_that_die(tmp_path):
    class Holds(FIFOScheduler):
        def on_trial_result(self, controller, trial, result):
            os.kill(result["pid"], signal.SIGKILL)
            return self.NOOP

    class Watch(tune.Stopper):
        since = None

        def __call__(self, trial_id, result):
            self.since = time.monotonic()

        def stop_all(self):
            return self.since is not None and time.monotonic() - self.since > 1

    analysis = sweep(scripted([vals(1)], lambda step: False), tmp_path, callbacks=[], scheduler=Holds(), stop=Watch())
    assert analysis.trials[0].num_failures == 0


@pytest.mark.parametrize(
    ("owner", "first", "then"),
    [
        # A decision is kept back while a trial is saving.
        (TuneController._process_trial_result, "if trial.is_saving", "_cached_trial_decisions[trial.trial_id] = "),
        # A trial is terminated on its way to a pause, and its actor is kept only while the search is unfinished.
        (TuneController._schedule_trial_pause, "_schedule_trial_stop(", "Trial.PAUSED"),
        (TuneController._maybe_cache_trial_actor, "_reuse_actors", "_search_alg.is_finished()"),
        # The answer to a ping never reaches the next trial of that actor.
        (TuneController._schedule_trial_stop, "clear_actor_task_futures", "_maybe_cache_trial_actor"),
        # The stopper is asked at every step, after that step's event.
        (TuneController.step, "_actor_manager.next(", "_stop_experiment_if_needed"),
        # A callback hears of a start before the actor restores.
        (TuneController._actor_started, "on_trial_start", "_schedule_trial_restore"),
        # Only trials that exist are moved with their sweep.
        (TuneController._restore_trials, "trial_data", "storage_fs_path"),
        # A report is a result on a queue, and then a wait for Tune. A reused session gets new ones of both.
        (_TrainSession._report_training_result, "result_queue.put", "continue_lock.acquire"),
        (_TrainSession.reset, "self.continue_lock = ", "self.result_queue = "),
        (RunnerThread._propagate_exception, "try", "_error_queue.put"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_rays_source_does_the_one_before_the_other(owner, first, then):
    assert then in inspect.getsource(owner).partition(first)[2]
