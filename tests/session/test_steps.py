"""``step=``, and metrics that come after their step's checkpoint."""

import pytest
from click.testing import CliRunner

import raytrack
from raytrack import PassKHalvingScheduler, PassKScheduler, TrackingCallback, WandbCallback, session
from raytrack.cli import main
from tests.conftest import slow
from tests.integrations.wandb.wandb_files import stored
from tests.loops import eventually, first_time, keeping, on_disk, report, resumed_step, sweep, vals


def test_a_step_needs_no_timer_and_a_bad_one_is_named(tmp_path):
    assert session.report({"a": 1}, step=7) == {"global_step": 7, "a": 1}
    assert session.report({}, step=0) == {"global_step": 0, "before_training": True}
    with pytest.raises(ValueError, match="step must be"):
        session.report({}, step=1.5)
    with pytest.raises(ValueError, match="scored_later is for"):
        session.report({}, tmp_path, scored_later=True)


@pytest.mark.parametrize("time_attr", ["training_iteration", "global_step"])
def test_a_validation_before_training_does_not_shorten_the_run(tmp_path, cluster, time_attr):
    def train(config):
        if not (start := resumed_step()):
            session.report(vals(0.1)[0], step=0)
        for step in range(start + 1, 31):
            if step == 19 and first_time(tmp_path / "failed"):
                raise RuntimeError("preempted")
            report(step, vals(step / 40)[0], session.should_save(), step=step)

    scheduler = PassKHalvingScheduler(max_t=20, grace_period=6, time_attr=time_attr)
    analysis = sweep(train, tmp_path, scheduler=scheduler, max_failures=1)
    assert [(one.global_step, one.step) for one in raytrack.load(analysis).checkpoints()] == [
        (6, 7),
        (18, 19),
        (20, 21),
    ]
    assert analysis.trials[0].last_result["global_step"] == 20


def test_the_commands_and_wandb_show_the_real_step(tmp_path, cluster):
    def train(config):
        for step in (1300, 2600):
            report(step, vals(step / 3000)[0], step=step)

    sweep(train, tmp_path, 1, [TrackingCallback(), WandbCallback("p")], scheduler=PassKScheduler(target=0.8))
    path, page = str(tmp_path / "sweep"), tmp_path / "page.html"
    status, why, _ = (
        CliRunner().invoke(main, words).output
        for words in (["status", path], ["why", path, "00000"], ["report", path, "-o", str(page)])
    )
    assert status.count(" 2600") == page.read_text().count(">2600</td>") == 2 and "at global step 2600" in why
    (run,) = stored(tmp_path)
    assert run.step_metrics["*"] == "global_step" and [row["global_step"] for row in run.rows] == [1300, 2600]


@pytest.mark.parametrize("lag", [2, *slow(0)])
def test_a_later_score_joins_its_checkpoint_which_waits_for_it(tmp_path, cluster, said, lag):
    def train(config):
        for step in range(1, 6 + lag):
            if step < 6:
                report(step, {"loss": step}, step=step, scored_later=lag > 0)
            if step > lag:
                session.report(vals(scores[step - lag - 1])[0], step=step - lag)

    scores = [0.2, 0.9, 0.1, 0.3, 0.4]
    analysis = sweep(train, tmp_path, checkpoint_config=keeping(1), metric="val/pass_k", mode="max")
    history = raytrack.load(analysis).history()
    assert (history["val/pass_k"].to_pylist(), history["loss"].to_pylist()) == (scores, [1, 2, 3, 4, 5])
    assert on_disk(analysis.trials[0]) == [2, 5] and not said()


def test_a_score_that_never_comes_or_comes_too_late_is_said(tmp_path, cluster, said):
    def train(config):
        report(1, {}, step=1, scored_later=True)
        report(2, {}, step=2)
        report(3, vals(0.5)[0], step=3)
        eventually(lambda: not list(tmp_path.glob("sweep/*/checkpoint_000001")))
        session.report(vals(0.4)[0], step=2)

    analysis = sweep(train, tmp_path, checkpoint_config=keeping(1))
    assert on_disk(analysis.trials[0]) == [1, 3] and said("without the later score of step 1")
    assert raytrack.load(analysis).history()["val/pass_k"].to_pylist() == [None, 0.4, 0.5]
    assert said("step 2", "after its checkpoint was deleted")


def test_a_trial_at_max_t_ends_once_its_last_checkpoint_is_scored(tmp_path, cluster):
    def train(config):
        for step in range(1, 9):
            report(step, {}, step % 2 == 0, step=step, scored_later=step % 2 == 0)
            if step % 2 == 0:
                session.report(vals(step / 10)[0], step=step)

    analysis = sweep(train, tmp_path, scheduler=PassKHalvingScheduler(max_t=4, grace_period=2))
    best = raytrack.load(analysis).best("val/pass_k")
    assert best.global_step == 4 and analysis.trials[0].last_result["global_step"] <= 6
