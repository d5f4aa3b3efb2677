import tempfile
from pathlib import Path

import numpy as np
import pytest
from ray import tune

import raytrack
from raytrack import TrackingCallback, session
from tests.loops import Counter, KillDriver, report, resumed_step, run_until_killed, sweep

pytestmark = pytest.mark.usefixtures("cluster")


def scores(solved):
    return raytrack.score_rollouts(np.repeat(np.arange(5)[:, None] < solved, 4, 1), k=2, keep_outcomes=True)


def test_outcomes_of_reports_late_scores_evaluators_and_finalists_survive_a_crash(tmp_path):
    def train(config):
        for step in range(resumed_step() + 1, 5):
            if step % 2:
                report(step, {"val": scores(step)}, step=step)
                session.report({"late": scores(1)}, step=step)
                continue
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "weights").write_text(str(step))
                tune.report({"val": scores(step)}, checkpoint=tune.Checkpoint.from_directory(folder))

    def run():
        tracking = TrackingCallback(evaluators=[lambda checkpoint: {"test": scores(checkpoint.step)}])
        callbacks = [tracking, KillDriver(tmp_path / "killed", 0, 2)]
        return sweep(train, tmp_path, 1, callbacks, resume="AUTO", metric="val/pass_k", mode="max")

    run_until_killed(run)
    analysis = run()
    experiment = raytrack.load(analysis)
    expected = [4 * (prompt < step) for step in range(1, 5) for prompt in range(5)]
    assert experiment.outcomes()["passes"].to_pylist() == experiment.outcomes("test")["passes"].to_pylist() == expected
    assert set(experiment.outcomes("late")["training_iteration"].to_pylist()) == {1, 3}
    logs = [file.read_text() for name in ("result.json", "progress.csv") for file in tmp_path.glob(f"sweep/*/{name}")]
    assert "<outcomes" not in str([logs, analysis.trials[0].last_result, experiment.history().to_pylist()])

    def rollout(checkpoint, n):
        return np.repeat(np.arange(5)[:, None] < checkpoint.step, n, 1)

    winner = raytrack.revalidate(experiment, rollout, finalists=3, prompt_ids=list("abcde"))
    assert sorted(set(experiment.outcomes("revalidate")["n"].to_pylist())) == [16, 32]
    assert raytrack.compare(winner.checkpoint, winner.others[0].checkpoint, "revalidate", k=32).gained == ["d"]


def test_a_class_keeps_them_and_without_the_callback_there_is_a_warning(tmp_path, said):
    class Scoring(Counter):
        def step(self):
            return {"val": scores(self.iteration)}

    options = {"stop": {"training_iteration": 2}, "checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1)}
    first, second = raytrack.load(sweep(Scoring, tmp_path, **options)).checkpoints()
    assert raytrack.compare(second, first).gained == [0] and "outcomes" not in second.metrics["val"]
    sweep(Scoring, tmp_path / "untracked", callbacks=[], scheduler=raytrack.PassKScheduler(), **options)
    assert said("keep_outcomes=True needs TrackingCallback")
