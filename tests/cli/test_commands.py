import json
import os
import re
import shutil
import time
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from raytrack.cli import main
from raytrack.engine.events import Decided, Named, Reported, Revalidated, Started, StateChanged
from raytrack.store.journal import Journal
from raytrack.store.lease import Lease
from raytrack.timing.timings import Timings, Total, summarize
from tests.store.sweeps import Loop, by, describe, local, steps_on_disk

KEEP_TWO = by("val/pass_k", per_trial=2)
NASTY = "<script>x</script>[bold]$\\frac$\x1b[2J"


def val(score):
    return {"val": {"pass_k": score, "pass_k_low": score - 0.1, "pass_k_high": score + 0.1}}


@pytest.fixture
def root(tmp_path):
    timing = summarize(
        {rank: Timings({NASTY: Total(1 + 3 * rank, 1)}, {"report": Total(0.5, 1)}, elapsed=5) for rank in (0, 1)}
    )
    for name, scores in {"t_a": [0.5, 0.9, 0.3], "t_b": [0.85, 0.2, 0.1], "t_c": [0.1]}.items():
        config = {"lr": scores[0], "same": 1, NASTY: NASTY + name}
        loop = Loop(local(tmp_path / name), KEEP_TWO, config=config).start()
        for score in scores:
            loop.report({**val(score), **timing})
        if name == "t_c":
            loop.record(Decided("stop", "rung", "ranks 3 of 3", cutoff=0.5, peers={"t_b": 0.85, "t_a": 0.5}, t=1))
        loop.finish()
    describe(tmp_path, KEEP_TWO)
    return tmp_path


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, color=True)
    assert result.exit_code == code, result.output
    assert "\x1b[2J" not in result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_status_ranks_marks_ties_and_shows_only_what_differs(root):
    trials = run("status", root, "--json")["trials"]
    assert [(one["trial_id"], one["tied"]) for one in trials] == [("t_a", False), ("t_b", True), ("t_c", False)]
    assert (trials[0]["best"]["step"], trials[0]["last"]["score"]) == (2, 0.3)
    text = run("status", root)
    assert all(part in text for part in ("0.900 (0.80-1.00)", "lr=0.5", "[bold]", "stopped")) and "same" not in text
    assert "3 finished (1 stopped early)." in text
    assert "t_a" in run("status", root, "--watch")
    Loop(local(root / "t_d")).start().report(val(0.0))
    assert "3 finished (1 stopped early), 1 running" in run("status", root)


def test_time_left_counts_the_queue_and_the_scheduler(tmp_path):
    loop = Loop(local(tmp_path / "a")).start()
    loop.report({"time_total_s": 10, "time/remaining_estimate": 80})
    describe(tmp_path, KEEP_TWO, finished=False, trials=9)
    assert run("status", tmp_path, "--json")["seconds_left"] == 80 + 8 * 90
    halving = {"rungs": [1, 3], "max_t": 9, "reduction_factor": 3, "time_attr": "training_iteration"}
    describe(tmp_path, KEEP_TWO, finished=False, trials=9, scheduler=halving)
    assert "1 running, 8 queued. Time left: 4m 20s" in run("status", tmp_path)


def test_best_checkpoints_why_and_timing(root):
    assert run("best", root) == f"{root}/t_a/checkpoint_000001\n"
    assert run("best", root, "--mode", "min", "--json")["score"] == 0.1
    kept = run("checkpoints", root, "--json")[:3]
    assert [one["why"] for one in kept] == [
        "best of its trial (2 of 2)",
        "best of its trial (1 of 2)",
        "latest of its trial",
    ]
    assert kept[0]["bytes"] == 2 and "7 checkpoints, 14 B" in run("checkpoints", root)
    assert re.search(r"Stop at 1: ranks 3 of 3. Cutoff: 0.5.*t_b +0.85", run("why", root, "c"), re.DOTALL)
    slow, wait = run("timing", root, "--trial", "t_a", "--json")
    assert (slow["seconds"], slow["share"], slow["slow_rank"]) == (7.5, 0.5, 1)
    assert (wait["name"], wait["slow_rank"]) == ("wait/report", None) and "wait/report" in run("timing", root)


def test_prune_is_a_dry_run_unless_told(root):
    assert "Would delete 5 of 7" in run("prune", root, "--keep-overall", 2)
    assert steps_on_disk(root / "t_a") == [1, 2, 3]
    run("prune", root, "--keep", 1, "--delete")
    assert steps_on_disk(root / "t_a") == [2, 3]
    run("prune", root, "--keep-overall", 2, "--delete")
    assert [steps_on_disk(root / name) for name in ("t_a", "t_b", "t_c")] == [[2], [1], []]
    assert run("status", root, "--json")["trials"][0]["last"]["step"] == 3


def test_prune_does_not_guess_the_mode_of_another_metric(root):
    assert "--mode" in run("prune", root, "--keep", 1, "--metric", "val/pass_k_low", "--delete", code=1)


@pytest.mark.parametrize(
    ("metric", "values"),
    [("x/0/acc", [[{"acc": 0.3}], [{"acc": 0.1}]]), ("x/1", [[0.1, 0.3], "n/a"]), ("x", [0.3, "0.9"])],
)
def test_status_reads_a_score_as_best_does(tmp_path, metric, values):
    loop = Loop(local(tmp_path / "a")).start()
    for value in values:
        loop.report({"x": value})
    loop.finish()
    assert run("status", tmp_path, "--metric", metric, "--json")["trials"][0]["best"]["score"] == 0.3


def test_a_finished_plain_ray_experiment_is_finished_and_is_not_pruned(tmp_path):
    (tmp_path / "t").mkdir()
    (tmp_path / "t/result.json").write_text('{"trial_id": "a", "training_iteration": 1, "acc": 0.5, "pid": 3}')
    trial = json.dumps({"relative_logdir": "t", "status": "TERMINATED"})
    (tmp_path / "experiment_state-1.json").write_text(json.dumps({"trial_data": [[trial, ""]]}))
    assert "It has: acc." in run("status", tmp_path, code=1)
    assert "1 finished" in run("status", tmp_path, "--metric", "acc", "--watch")
    assert "is finished" in run("why", tmp_path, "a")
    assert "TrackingCallback" in run("prune", tmp_path, "--keep", 1, code=1)
    assert "not an experiment" in run("recover", tmp_path / "t", code=1)


def test_prune_refuses_a_sweep_that_has_not_finished(root):
    describe(root, KEEP_TWO, finished=False)
    assert "resume it" in run("prune", root, "--keep", 1, "--delete", code=1)


@pytest.mark.parametrize(
    "command", [["status"], ["best"], ["checkpoints"], ["report"], ["prune", "--keep", 1, "--delete"]]
)
def test_a_wrong_path_or_metric_is_one_line(root, command):
    assert re.fullmatch(r"Error: .*not a folder.*\n", run(*command, root / "nothing", code=1))
    assert re.fullmatch(r"Error: .*'val/pass_k'.*\n", run(*command, root, "--metric", "val/passk", code=1))
    assert steps_on_disk(root / "t_a") == [1, 2, 3]


def test_the_report_is_self_contained_and_text_stays_text(root):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            assert all(value.startswith("#") for name, value in attributes if name.endswith(("href", "src")))

        def handle_data(self, data):
            texts.append(data)

    tags, texts = [], []
    run("report", root, "-o", root / "page.html")
    Page().feed((root / "page.html").read_text())
    assert (tags.count("script"), tags.count("svg")) == (1, 6)
    assert sum("<script>x</script>[bold]$\\frac$" in text for text in texts) >= 6


def test_verify_names_each_problem_and_exits_with_1(root):
    assert "whole" in run("verify", root)
    (root / "t_a/checkpoint_000001/weights").unlink()
    shutil.rmtree(root / "t_c/checkpoint_000000")
    problems = run("verify", root, "--json", code=1)
    assert [(one["trial_id"], one["problem"]) for one in problems] == [
        ("t_a", "weights is missing"),
        ("t_c", "it has no files"),
    ]
    assert run("best", root).endswith("t_b/checkpoint_000000\n")
    run("prune", root, "--keep-overall", 1, "--delete")
    assert run("checkpoints", root, "--json")[0]["why"] == "damaged: weights is missing"
    assert steps_on_disk(root / "t_b") == [1]


@pytest.mark.parametrize("twin", [shutil.copytree, os.symlink])
def test_prune_names_a_trial_that_is_there_twice(root, twin):
    twin(root / "t_a", root / "t_a.bak")
    assert "t_a and t_a.bak" in run("prune", root, "--keep", 1, "--delete", code=1)
    assert steps_on_disk(root / "t_a") == [1, 2, 3]


def test_a_checkpoint_wins_on_two_metrics_and_prune_refuses_once_that_record_is_damaged(root):
    rounds = [
        Revalidated(number, metric, "t_a", 1, time.time(), 1, 0.8, 0.7, 0.9, 64, False)
        for number, metric in enumerate(["val/pass_k", "other"])
    ]
    Journal(local(root / "raytrack/finalists")).append(rounds)
    assert run("best", root, "--json")["step"] == 1
    next(root.glob("raytrack/finalists/*")).write_bytes(bytes(99))
    assert "winner of revalidate is unknown" in run("prune", root, "--keep", 1, "--delete", code=1)
    assert steps_on_disk(root / "t_a") == [1, 2, 3]


def test_prune_is_refused_while_another_holds_the_lease(root):
    with Lease(local(root), "raytrack prune"):
        assert f"raytrack prune (process {os.getpid()}" in run("prune", root, "--keep", 1, "--delete", code=1)
        assert "Would delete" in run("prune", root, "--keep", 1)
    assert steps_on_disk(root / "t_a") == [1, 2, 3]


@pytest.mark.parametrize("name", ["checkpoint_000000", None])
def test_the_winner_of_revalidate_is_the_best_and_outlives_a_prune(root, name):
    won = Revalidated(1, "val/pass_k", "t_a", 1, time.time(), 1, 0.8, 0.7, 0.9, 64, False, name=name)
    Journal(local(root / "raytrack/finalists")).append([won])
    run("prune", root, "--keep-overall", 1, "--delete")
    assert steps_on_disk(root / "t_a") == [1, 2]
    assert run("checkpoints", root, "--json")[0]["why"] == "winner of revalidate"
    assert run("best", root, "--json")["step"] == 1 and run("best", root, "--mode", "min", "--json")["step"] == 1
    Loop(local(root / "t_d")).start().report(val(0.95))
    assert run("best", root, "--json")["trial_id"] == "t_d"


def test_cost_is_in_gpu_hours_with_a_price_and_an_estimate(tmp_path):
    for name, steps in (("long", 4), ("cut", 2)):
        events = [Named(name, name), Started(0, {}, 0, gpus=2)]
        events += [Reported({"training_iteration": step}, 900 * (step + 1)) for step in range(1, steps + 1)]
        events += [Decided("stop", "rung", "last")] * (steps == 2) + [StateChanged("finished", 900 * (steps + 1))]
        Journal(local(tmp_path / name / "journal")).append(events)
    total = run("cost", tmp_path, "--price", 3, "--json")["total"]
    assert [total[f"{name}_hours"] for name in ("held", "starting", "training", "estimated_saved")] == [4, 1, 3, 1]
    assert total["cost"] == 12 and "saved about 1 GPU hours, or 3.00 at your price. That is an estimate" in run(
        "cost", tmp_path, "--price", 3
    )
    assert "not a price" in run("cost", tmp_path, "--price", "nan", code=2)
