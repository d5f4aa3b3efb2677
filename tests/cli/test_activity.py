"""Silence, retries, stalls and waiting requests, as ``status``, ``why`` and ``cost`` tell of them."""

import math
import time

import pytest

from raytrack.engine.events import STALL, Added, Decided, Failed, Named, Reported, Started, StateChanged
from raytrack.policy.silence import Pace, Silence
from raytrack.store import logs
from raytrack.store.journal import Journal
from raytrack.store.lease import Lease
from raytrack.store.requests import Requests
from raytrack.store.silences import WatchFile
from tests.cli.test_commands import run
from tests.store.sweeps import by, describe, local


def journal(root, name, *events):
    Journal(local(root / name / "journal")).append([Named(name, name), *events])


def steps(began, first, last):
    """An attempt on one GPU that takes a second for each step."""
    events = [Started(first - 1, {}, began, gpus=1)]
    for step in range(first, last + 1):
        row = {"training_iteration": step, "score": step, "time_total_s": step, "time/remaining_estimate": 8}
        events.append(Reported(row, began + 1 + step - first))
    return events


def out_of_memory(size, moment, **details):
    return Failed(f"CUDA out of memory. Tried to allocate {size}.", moment, step=3, **details)


def test_one_line_gives_the_cause_step_and_log_for_all_trials_that_share_an_error(tmp_path):
    for name, size, moment in (("a", "2.00 GiB", 104), ("b", "512.00 MiB", 105)):
        failure = out_of_memory(size, moment, log="output_1.log", final="it had the same error twice")
        journal(tmp_path, name, *steps(100, 1, 3), failure, StateChanged("failed", moment))
    describe(tmp_path, by("score"))
    (line,) = [line for line in run("status", tmp_path).splitlines() if "out of memory" in line]
    assert line.startswith("2 trials (a, b) failed after step 3: CUDA") and f"{tmp_path}/b/output_1.log" in line
    assert "It is not retried: it had the same error twice." in run("why", tmp_path, "a")
    bill = run("cost", tmp_path)
    assert "Every trial failed, so all the time was lost: 9 GPU seconds." in bill and "crashes cost" not in bill


def test_a_trial_that_recovered_was_retried_and_did_not_fail(tmp_path):
    recovery = [out_of_memory("1 GiB", 104), StateChanged("queued", 104), *steps(110, 4, 5)]
    journal(tmp_path, "a", *steps(100, 1, 3), *recovery, StateChanged("finished", 112))
    describe(tmp_path, by("score"))
    status = run("status", tmp_path)
    assert "Trial a was retried after step 3: CUDA" in status and "finished, retried" in status
    assert "failed" not in status and run("status", tmp_path, "--json")["trials"][0]["retries"] == 1
    journal(tmp_path, "b", *steps(100, 1, 3), out_of_memory("1 GiB", 104), StateChanged("failed", 104))
    assert "Trial b failed after step 3, and a was retried: CUDA" in run("status", tmp_path)


def test_a_stall_is_shown_with_its_stacks_and_its_cost(tmp_path):
    logs.write(local(tmp_path / "a"), "stacks", "in sleep")
    now = time.time()
    stall = [Failed("No progress for 10m 00s.", now, kind=STALL, step=3, silent=600), StateChanged("queued", now)]
    journal(tmp_path, "a", *steps(now - 603, 1, 3), *stall, *steps(now, 4, 5), StateChanged("finished", now + 2))
    describe(tmp_path, by("score"))
    assert "Trial a stalled after step 3, and was retried: No progress" in run("status", tmp_path)
    why = run("why", tmp_path, "a")
    assert "1 attempt stalled after step 3" in why and ".stacks.log" in why and "1 stall cost 10m 00s of 1 GPU" in why
    bill = run("cost", tmp_path, "--price", 6)
    assert "1 stall cost 600 GPU seconds, or 1.00 at your price" in bill and "crash" not in bill


@pytest.fixture
def driver(tmp_path):
    describe(tmp_path, by("score"), finished=False)
    with Lease(local(tmp_path), "a driver") as lease:
        yield lease


def silence_of(root):
    return run("status", root, "--json")["trials"][0]["silent_seconds"]


def test_a_silent_trial_is_shown_and_takes_the_time_left_away(tmp_path, driver):
    journal(tmp_path, "a", *steps(time.time() - 23, 1, 3))
    status = run("status", tmp_path)
    assert "Time left: not known, as a trial has been silent for 0m 2" in status and silence_of(tmp_path) >= 20


def test_a_sweep_that_has_lost_its_nodes_says_so_and_has_no_time_left(tmp_path, driver):
    lost_at = time.time() - 100
    lost = Failed("The actor 087a is unavailable: The actor is temporarily unavailable: RpcError", lost_at)
    journal(tmp_path, "a", *steps(lost_at - 3, 1, 3), lost, StateChanged("queued", lost_at))
    status = " ".join(run("status", tmp_path).split())
    assert "Time left: not known, as no trial has run for 1m 4" in status and "The trial's node was lost" in status


def test_the_drivers_word_on_a_silence_counts_unless_the_trial_has_reported_since(tmp_path, driver):
    now = time.time()
    journal(tmp_path, "a", *steps(now - 903, 1, 3))
    assert silence_of(tmp_path) is None and "Time left: 0m 08s" in run("status", tmp_path)  # It gives other signs.
    WatchFile(local(tmp_path)).write(Pace(), {"a": Silence(now - 600, 1800, "validation")})
    status = run("status", tmp_path)
    assert "in a validation. It is restarted after 30m 00s." in status and 600 <= silence_of(tmp_path) < 660
    WatchFile(local(tmp_path)).write(Pace(), {"a": Silence(now - 600, math.inf, "step")})
    assert "silent for 10m" in run("status", tmp_path) and "restarted" not in run("status", tmp_path)
    WatchFile(local(tmp_path)).write(Pace(), {"a": Silence(now - 2000, 1800, "step")})
    assert silence_of(tmp_path) is None


def test_a_trial_that_waits_at_a_rung_is_not_silent(tmp_path, driver):
    now = time.time()
    journal(tmp_path, "a", *steps(now - 33, 1, 3), Decided("wait", "rung", "for its peers", time=now - 30))
    assert silence_of(tmp_path) is None and "silent" not in run("status", tmp_path).replace(str(tmp_path), "")


def test_requests_are_listed_until_they_are_taken(tmp_path, driver):
    addition = Added("added_abcdef", "a", {"lr": 2}, {"lr": 2}, 0.0)
    journal(tmp_path, "a", *steps(time.time(), 1, 1))
    journal(tmp_path, "b", *steps(time.time(), 1, 1), Decided("stop", "user", "asked"))
    requests = Requests(local(tmp_path))
    requests.add(addition)
    requests.stop("a")
    requests.stop("b")
    assert [line for line in run("status", tmp_path).splitlines() if line.startswith("Request")] == [
        "Request not yet taken: add trial added_abcdef, with lr=2.",
        "Request not yet taken: stop trial a.",
    ]
    journal(tmp_path, "added_abcdef", addition)
    assert [request["action"] for request in run("status", tmp_path, "--json")["requests"]] == ["stop"]


def test_a_sweep_whose_driver_left_in_good_order_is_interrupted_and_not_dead(tmp_path, driver):
    journal(tmp_path, "a", *steps(100, 1, 3))
    driver.release()
    status = run("status", tmp_path)
    assert "The sweep was interrupted. To resume it" in status and "dead" not in status
    assert not run("status", tmp_path, "--json")["dead"]


def test_a_diverged_trial_is_called_so(tmp_path):
    stop = Decided("stop", "diverged", "loss has not been finite since step 3")
    journal(tmp_path, "a", *steps(100, 1, 3), stop, StateChanged("finished", 104))
    describe(tmp_path, by("score"))
    assert "diverged" in run("status", tmp_path) and "not been finite" in run("why", tmp_path, "a")
