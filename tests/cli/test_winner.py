"""Every output names the same winner."""

import math
import re
import time

import click
import pytest

import raytrack
from raytrack import score_rollouts
from raytrack.cli.progress import conclude
from raytrack.engine.events import Named, Revalidated, Started
from raytrack.integrations.wandb.rows import best_of, summary
from raytrack.policy.objective import Objective, OneK
from raytrack.policy.stop_rule import Progress, StopRule
from raytrack.results.leaderboard import leaderboard
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal
from raytrack.store.lease import Lease
from tests.cli.test_commands import run
from tests.store.faults import Faulty
from tests.store.sweeps import Driver, Loop, by, describe, local, steps_on_disk, write_overview

KEEP = by("score", per_trial=2)


def train(root, name, scores, retention=KEEP, unsaved=(), driver=None):
    loop = Loop(local(root / name), retention, driver, config={"lr": name}).start()
    for step, score in enumerate(scores, 1):
        loop.report({"score": score}, save=step not in unsaved)
    return loop


def by_command(root):
    (root / "raytrack/sweep_file.json").write_text("{}")


@pytest.fixture
def closing(capsys):
    def closing_lines(root, needs_winner=True):
        conclude(StoredSweep(local(root)), "", [], needs_winner)
        return capsys.readouterr().out

    return closing_lines


@pytest.fixture
def winner(closing):
    """The trial, step and score on which all outputs agree."""

    def agreed(root):
        best = raytrack.load(root).best("score")
        score = best.score("score")
        first = run("status", root, "--json")["trials"][0]
        assert (first["trial_id"], first["checkpoint"]) == (best.trial_id, best.path)
        assert (first["best"]["step"], first["best"]["score"]) == (best.step, score)
        assert run("best", root, "--json")["path"] == best.path
        lines = closing(root)
        assert f"Winner: trial {best.trial_id}, with score {score:.4g} at step {best.step}." in lines
        assert f"Best checkpoint: {best.path}\n" in lines
        page = (root / "report.html").read_text()
        assert re.search(r"<dt>Checkpoint</dt>\s*<dd><code>(.*?)</code>", page)[1] == best.path
        return best.trial_id, best.step, score

    return agreed


@pytest.mark.parametrize("retention", [KEEP, by("score", overall=1)])
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_tie_goes_to_the_trial_that_was_made_first_whichever_saved_last(tmp_path, winner, retention, order):
    driver = Driver(local(tmp_path))
    for name, number in (("a", 10), ("b", 9)):
        Journal(local(tmp_path / name / "journal")).append([Named(name, name, f"{number}_lr={name}")])
    for name in order:
        train(tmp_path, name, [0.5, 0.5, 0.1], retention, driver=driver).finish()
    describe(tmp_path, retention)
    assert winner(tmp_path) == ("b", 2, 0.5)
    run("prune", tmp_path, "--keep-overall", 1, "--delete")
    assert winner(tmp_path) == ("b", 2, 0.5)


@pytest.mark.parametrize("limit", [{"per_trial": 1}, {"overall": 1}])
def test_of_trials_that_pass_every_prompt_in_k_tries_the_more_accurate_wins(tmp_path, limit):
    retention = by("val/pass_k", **limit)
    driver = Driver(local(tmp_path))
    for name, passes in (("a", [1, 0, 0, 0]), ("b", [1, 1, 1, 0]), ("c", [1, 1, 0, 0])):
        loop = Loop(local(tmp_path / name), retention, driver).start()
        loop.report({"val": score_rollouts([passes, passes], k=4)}).finish()
    describe(tmp_path, retention)
    assert run("status", tmp_path, "--json")["trials"][0]["trial_id"] == "b"
    run("prune", tmp_path, "--keep-overall", 1, "--delete")
    assert raytrack.load(tmp_path).best("val/pass_k").trial_id == "b"


@pytest.mark.parametrize(("mode", "infinite"), [("max", math.inf), ("min", -math.inf)])
def test_an_infinite_score_neither_wins_nor_displaces_a_checkpoint(tmp_path, winner, mode, infinite):
    retention = by("score", mode, per_trial=1)
    train(tmp_path, "a", [infinite], retention).finish()
    train(tmp_path, "b", [0.5, infinite, infinite], retention).finish()
    describe(tmp_path, retention)
    assert winner(tmp_path) == ("b", 1, 0.5)
    assert steps_on_disk(tmp_path / "b") == [1, 3]


def test_an_infinite_score_reaches_no_target():
    score = Objective("score").score({"score": math.inf})
    assert StopRule("max", target=0.9).observe(Progress(), score)[1] is None


def test_a_validation_that_was_not_saved_does_not_win_and_is_named(tmp_path, winner, closing):
    train(tmp_path, "a", [0.9, 0.4], unsaved=[1]).finish()
    train(tmp_path, "b", [0.6, 0.5]).finish()
    train(tmp_path, "c", [0.8], unsaved=[1]).finish()
    describe(tmp_path, KEEP)
    assert winner(tmp_path) == ("b", 1, 0.6)
    assert [trial["best"]["score"] for trial in run("status", tmp_path, "--json")["trials"]] == [0.6, 0.4, 0.8]
    lines = closing(tmp_path)
    assert "A better validation has no checkpoint: 0.9 at step 1 of trial a." in lines
    assert "0.8, no checkpoint" in lines


def test_a_damaged_checkpoint_does_not_win_on_a_bucket_either(tmp_path, winner):
    root = tmp_path / "sweep"
    train(root, "a", [0.9, 0.1]).finish()
    train(root, "b", [0.6]).finish()
    describe(root, KEEP)
    write_overview(root, StoredSweep(local(root)).objectives)
    (root / "a/checkpoint_000000/weights").unlink()
    assert winner(root) == ("b", 1, 0.6)
    remote = StoredSweep.for_leaderboard(Folder(Faulty(tmp_path).filesystem, "sweep"), None)
    assert remote.from_overview and leaderboard(remote).leader.trial_id == "b"


def test_a_checkpoint_that_a_restart_left_behind_can_win(tmp_path, winner):
    loop = train(tmp_path, "a", [0.9])
    loop.record(Started(0, loop.config, time.time()))
    loop.step = 0
    loop.scores(0.2).finish()
    train(tmp_path, "b", [0.6]).finish()
    describe(tmp_path, KEEP)
    assert winner(tmp_path) == ("a", 1, 0.9)


def test_under_one_limit_a_trial_is_not_ranked_by_its_resume_point(tmp_path):
    retention, driver = by("score", overall=1), Driver(local(tmp_path))
    train(tmp_path, "a", [0.9], retention, driver=driver).finish()
    train(tmp_path, "b", [0.5], retention, driver=driver).finish()
    train(tmp_path, "c", [0.8, 0.1], retention, driver=driver)
    describe(tmp_path, retention, finished=False)
    assert [trial["best"]["score"] for trial in run("status", tmp_path, "--json")["trials"]] == [0.9, 0.8, 0.5]


def test_the_winner_of_revalidate_leads_everywhere(tmp_path, winner):
    train(tmp_path, "a", [0.9]).finish()
    train(tmp_path, "b", [0.7, 0.8]).finish()
    describe(tmp_path, KEEP)
    won = Revalidated(1, "score", "b", 1, time.time(), 2, 0.75, 0.7, 0.8, 64, False)
    Journal(local(tmp_path / "raytrack/finalists")).append([won])
    assert winner(tmp_path) == ("b", 1, 0.7)
    assert "winner on fresh rollouts, with 0.75" in run("status", tmp_path)


def test_compare_takes_the_first_two_of_the_leaderboard(tmp_path):
    retention = by("val/pass_k")
    for name in "cba":
        scores = score_rollouts([[1, 0], [0, 0]], k=2, keep_outcomes=True)
        Loop(local(tmp_path / name), retention).start().report({"val": scores}).finish()
    describe(tmp_path, retention)
    compared = run("compare", tmp_path, "--json")
    leaders = run("status", tmp_path, "--json")["trials"][:2]
    assert [compared["a"], compared["b"]] == [trial["checkpoint"] for trial in leaders]


def test_without_checkpoints_the_best_row_wins(tmp_path, closing):
    train(tmp_path, "a", [0.2, math.inf], unsaved=[1, 2]).finish()
    train(tmp_path, "b", [0.6, 0.5], unsaved=[1, 2]).finish()
    describe(tmp_path, KEEP)
    lines = closing(tmp_path)
    assert "Winner: trial b, with score 0.6 at step 1. lr=b" in lines and "Best checkpoint:" not in lines


def test_wandbs_best_score_is_that_of_its_best_checkpoint():
    objective = Objective("score")
    rows = [{"score": score, "training_iteration": step} for step, score in enumerate([0.9, 0.4, math.inf], 1)]
    best = best_of(objective, rows)
    found = summary(objective, best, [("t/checkpoint_000000", rows[1]), ("t/checkpoint_000001", rows[2])], "")
    assert (found["best/score"], found["best/step"], found["best/checkpoint"]) == (0.4, 2, "t/checkpoint_000000")
    found = summary(objective, best, [("t/checkpoint_000001", rows[2])], "")
    assert found["best/score"] == 0.9 and "best/checkpoint" not in found


@pytest.mark.parametrize("needs_winner", [True, False])
def test_a_sweep_in_which_no_trial_finished_has_no_winner(tmp_path, capsys, needs_winner):
    loop = train(tmp_path, "a", [0.9])
    loop.engine.set_state("a", "failed", 0)
    loop.driver.writer.drain()
    describe(tmp_path, KEEP)
    with pytest.raises(click.ClickException, match="no trial finished"):
        conclude(StoredSweep(local(tmp_path)), "", [], needs_winner)
    assert "Winner" not in capsys.readouterr().out
    run("report", tmp_path, "-o", tmp_path / "page.html")
    assert "<h2>No winner</h2>" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("metric", ["val/pass_k", None])
def test_the_trials_of_a_file_without_a_metric_are_listed_and_not_ranked(tmp_path, closing, metric):
    train(tmp_path, "a", [0.9], by(metric)).finish()
    train(tmp_path, "b", [0.95], by(metric), unsaved=[1]).finish()
    describe(tmp_path, by(metric))
    by_command(tmp_path)
    lines = closing(tmp_path, needs_winner=False)
    for text in (lines, run("status", tmp_path), (tmp_path / "report.html").read_text()):
        assert "not ranked" in text and "lr=b" in text
        assert "pass_k" not in text and "Winner" not in text
    assert run("status", tmp_path, "--json")["metric"] is None
    assert "not ranked" in run("best", tmp_path, code=1)
    assert run("status", tmp_path, "--metric", "score", "--json")["trials"][0]["trial_id"] == "a"


def test_a_metric_that_the_file_names_and_no_trial_reports_is_an_error(tmp_path, closing):
    train(tmp_path, "a", [0.9]).finish()
    describe(tmp_path, by("val/pass_k"))
    by_command(tmp_path)
    with pytest.raises(click.ClickException, match="no trial has reported 'val/pass_k'"):
        closing(tmp_path)


def test_advice_to_a_user_of_the_command_names_no_python(tmp_path):
    train(tmp_path, "a", [0.9])
    train(tmp_path, "b", [0.5])
    describe(tmp_path, KEEP, finished=False)
    by_command(tmp_path)
    sweep = StoredSweep(local(tmp_path))
    with Lease(sweep.folder, "a driver"):
        pass
    run("report", tmp_path, "-o", tmp_path / "page.html")
    texts = [run("status", tmp_path), run("prune", tmp_path, "--keep", 1, code=1), (tmp_path / "page.html").read_text()]
    assert all("the same `raytrack sweep` command" in text for text in texts)
    texts += [run("timing", tmp_path), run("compare", tmp_path, "--metric", "score", code=1)]
    for text in texts:
        assert not re.search(r"fit_or_resume|TrackingCallback|keep_outcomes|session\.report|raytrack\.[a-zT]", text)


def test_a_k_that_changes_within_a_trial_is_an_error_unless_the_sweep_began_so():
    def see(watch, k, stored=False):
        watch.see("a", {"val": {"pass_k": 0.5, "k": k}}, ["val/pass_k"], stored)

    fresh, resumed = OneK(), OneK()
    see(fresh, 4)
    with pytest.raises(ValueError, match="had k=4 and now has k=8"):
        see(fresh, 8)
    see(resumed, 4, stored=True)
    see(resumed, 8, stored=True)
    see(resumed, 8)
