"""Which failures are retried, and which nodes are avoided."""

import itertools
import traceback

import pytest

import raytrack
from raytrack.engine import retrying
from raytrack.engine.costs import attempts_in, cost_of
from raytrack.engine.events import ERROR, KILLED, LOST, REFUSAL, STALL, Failed, Reported, Started, StateChanged
from raytrack.engine.failures import last_failure
from tests.engine.lone import Books

WORDS = ["".join(letters) for letters in itertools.product("ghijklmnop", repeat=3)]  # Each is another error.


def attempts(books, steps=0, save=False, kind=ERROR, errors=None, crashes=False):
    """Count the attempts of a trial that fails in each, after so many steps."""
    for count, error in enumerate(errors or ["MemoryError"] * 1000, 1):
        if books["t"].start().train(steps, save).fail(error, kind):
            return count
        if crashes:
            books.crash()
    return None


@pytest.mark.parametrize("retries", [1, 3, 100, -1])
@pytest.mark.parametrize("crashes", [False, True])
def test_the_same_error_at_the_same_step_twice_is_final(tmp_path, retries, crashes):
    assert attempts(Books(tmp_path, retries), steps=2, crashes=crashes) == 2


@pytest.mark.parametrize(
    "template",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {}.50 GiB.",
        "RuntimeError: <Engine object at 0x7f{}ab90> died (pid={}, ip=10.0.0.{})",
        "RuntimeError: rank {} timed out after {}00 ms at 2026-01-0{} 10:00:0{}",
        "FileNotFoundError: /tmp/raytrack-abcdefg{}/config.json",
    ],
)
def test_figures_do_not_make_an_error_another(tmp_path, template):
    assert attempts(Books(tmp_path), errors=[template.replace("{}", digit) for digit in "1234"]) == 2


def test_a_buckets_outage_is_not_the_trials_own_error(tmp_path):
    outage = "OSError: When initiating multiple part upload: AWS Error NETWORK_CONNECTION during CreateMultipartUpload"
    assert attempts(Books(tmp_path, retries=5), errors=[outage] * 9) == 6


def test_an_error_right_after_a_checkpoint_is_at_the_same_step_when_resumed(tmp_path):
    trial = Books(tmp_path)["t"]
    assert trial.start().train(3, save=True).fail() is None
    assert "same error" in trial.start().fail()


@pytest.mark.parametrize(("retries", "expected"), [(0, 1), (1, 2), (3, 4), (40, 41), (-1, 31)])
def test_different_errors_and_bare_kills_use_the_users_retries(tmp_path, retries, expected):
    assert attempts(Books(tmp_path / "errors", retries), errors=WORDS) == expected
    assert attempts(Books(tmp_path / "kills", retries), kind=KILLED) == expected


def test_a_trial_that_gets_on_keeps_its_retries(tmp_path):
    trial = Books(tmp_path, retries=1)["t"]
    for step in range(1, 30):
        trial.start().report(save=True, global_step=step)
        assert trial.fail() is None
    assert trial.start().fail("KeyError") is not None


def test_a_loop_that_starts_afresh_each_time_is_not_getting_on(tmp_path):
    trial = Books(tmp_path / "counted", retries=1)["t"]
    finals = []
    for error in WORDS[:2]:
        trial.start().report(save=True, global_step=1)
        finals.append(trial.fail(error))
    assert finals[0] is None and finals[1]
    assert attempts(Books(tmp_path / "uncounted"), steps=1, save=True) == 21


def test_no_retries_means_none_even_after_a_checkpoint(tmp_path):
    assert attempts(Books(tmp_path, retries=0), steps=1, save=True) == 1


@pytest.mark.parametrize(("kind", "expected"), [(REFUSAL, 1), (STALL, 3), (LOST, 30)])
@pytest.mark.parametrize("retries", [0, -1])
def test_each_other_kind_has_a_limit_of_its_own(tmp_path, kind, expected, retries):
    assert attempts(Books(tmp_path, retries), kind=kind) == expected


def test_lost_nodes_and_stalls_leave_the_retries_whole(tmp_path):
    books = Books(tmp_path, retries=2)
    for kind in (LOST, STALL, LOST, STALL):
        assert books["t"].start().fail(kind=kind) is None
    assert attempts(books, errors=WORDS) == 3


def test_a_rerun_has_fresh_retries_but_not_for_the_error_that_ended_it(tmp_path):
    books = Books(tmp_path)
    assert attempts(books) == 2
    books.crash()
    assert attempts(books) == 1
    assert attempts(books, errors=WORDS) == 4


def test_a_kill_by_the_watchdog_is_a_stall_and_the_next_failure_is_not(tmp_path):
    books = Books(tmp_path)
    trial = books["t"].start().train(2)
    books.ledger.stalled(trial, 600)
    trial.fail("The actor died unexpectedly", KILLED)
    books.ledger.stalled(trial.start(), 600)
    trial.end("paused")
    trial.start().fail()
    stall, error = trial.journal.failures
    assert (stall.kind, stall.silent, stall.step, error.kind) == (STALL, 600, 2, ERROR) and "600 s" in stall.error
    assert retrying.stalls_at(trial.journal.failures, 2) == 1


def test_a_second_stall_of_hours_at_one_step_is_final():
    stall = Failed("", 0, kind=STALL, step=2, silent=9000)
    assert retrying.why_final([], stall, 3) is None
    assert retrying.why_final([stall], stall, 3) == "it stalled 2 times at the same step"


def test_a_stall_is_billed_apart_from_crashes():
    def row(step, time):
        return Reported({"training_iteration": step}, time)

    events = [Started(0, {}, 0, gpus=1), row(1, 30), row(2, 40), Failed("", 645, kind=STALL, silent=600)]
    events += [StateChanged("queued", 645), Started(1, {}, 700, gpus=1), row(2, 730), StateChanged("finished", 730)]
    cost = cost_of(attempts_in(events))
    assert (cost.stalls, cost.stalled, cost.lost_to_stalls, cost.held) == (1, 600, 600 + 15 + 20, 675)
    assert (cost.crashes, cost.lost_to_crashes) == (0, 0)


def text_of(call):
    try:
        call()
    except Exception:
        return traceback.format_exc()
    raise AssertionError("it did not raise")


def of_a_program(output, summary, prefix=""):
    lines = "".join(f"    {prefix}{line}\n" for line in output.splitlines())
    return f"ProgramFailed: /data/sweep/t/output_1.log ends with:\n{lines}The program exited with code 1. {summary}"


@pytest.mark.parametrize("prefix", ["", "[rank1]: "])
def test_raytracks_own_refusal_is_known_in_a_function_and_in_a_programs_output(prefix):
    ours = text_of(lambda: raytrack.session.report({"x": 1}, checkpoint="no such folder"))
    theirs = text_of(lambda: int("x"))
    assert (last_failure(ours, 0).kind, last_failure(theirs, 0).kind) == (REFUSAL, ERROR)
    refused = last_failure(of_a_program(ours, ours.splitlines()[-1], prefix), 0)
    assert (refused.kind, refused.log) == (REFUSAL, "output_1.log") and "/data" not in refused.trace
    assert last_failure(of_a_program(ours + theirs, theirs.splitlines()[-1], prefix), 0).kind == ERROR


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("ProgramFailed: The program was ended by SIGKILL.", KILLED),
        ("ProgramFailed: The program exited with code 1. One of its processes was ended by SIGKILL.", KILLED),
        ("ProgramFailed: train.py ended early, as it got SIGTERM.", KILLED),
        ("The actor died unexpectedly before finishing this task.", KILLED),
        ("ProgramFailed: The program was ended by SIGSEGV.", ERROR),
        ("ProgramFailed: The program ended without a report. Give --trainer if it trains with TRL.", REFUSAL),
        ("ProgramFailed: The program ended without a report. OSError: the hub is away", ERROR),
        ('  File "/me/raytrack/train.py", line 1, in f\n    raise ValueError("no")\nValueError: no', ERROR),
    ],
)
def test_the_kind_of_a_failure_is_read_from_its_text(text, kind):
    assert last_failure(text, 0).kind == kind


# Nodes.


@pytest.fixture
def books(tmp_path):
    """A sweep with a trial that is doing well on the node "good"."""
    books = Books(tmp_path, nodes=("good", "bad"))
    books["fine"].start("good").train(5)
    return books


def suspects(books):
    return retrying.suspects(books.engine.states, books.alive)


def test_a_node_on_which_two_trials_fail_is_rested_and_longer_for_a_third(books):
    books["t1"].start("bad").fail()
    assert not suspects(books)
    books["t2"].start("bad").train(1).fail("KeyError")
    books.crash()
    rest = suspects(books)["bad"].until - books.clock.now
    books["t3"].start("bad").fail()
    assert suspects(books)["bad"].until - books.clock.now > 1.9 * rest > 1000


def test_failures_on_a_bad_node_are_not_held_against_the_trial(books):
    books["t1"].start("bad").fail()
    assert [books["t2"].start("bad").fail() for _ in range(5)] == [None] * 5


@pytest.mark.parametrize("how", ["same error elsewhere", "success there", "no other node"])
def test_a_node_is_cleared(books, how):
    books["t1"].start("bad").fail()
    books["t2"].start("bad").fail()
    assert suspects(books)
    if how == "same error elsewhere":
        assert "same error" in books["t1"].start("good").fail()
    elif how == "success there":
        books["t3"].start("bad").train(1)
    else:
        books.alive.remove("good")
    assert not suspects(books)


def test_no_node_is_suspect_while_no_trial_gets_further(books):
    for name in ("t1", "t2"):
        books[name].start("bad").train(5).fail()
    assert not suspects(books)


def test_a_cluster_of_one_node_ends_doomed_trials_as_usual(tmp_path):
    books = Books(tmp_path)
    books["fine"].start().train(5)
    books["other"].start().fail()
    assert attempts(books) == 2 and not suspects(books)


def test_a_trial_gets_one_try_elsewhere_if_its_node_is_unproven(books):
    trial = books["t"]
    assert [trial.start("bad").fail() for _ in range(2)] == [None, None]
    assert retrying.nodes_to_leave(trial.journal.failures) == ["bad"]
    assert trial.start("good").fail() is not None


def test_a_proven_node_earns_no_such_try_unless_the_trial_can_no_longer_start_on_it(books):
    books["earlier"].start("bad").train(5).end()
    assert [bool(books["doomed"].start("bad").train(2).fail()) for _ in range(2)] == [False, True]
    books["later"].start("bad").train(5).end()
    trial = books["t"]
    trial.start("bad").train(3, save=True).train(1).fail("RuntimeError: the GPU has fallen off the bus")
    assert [trial.start("bad").fail("RuntimeError: no CUDA device") for _ in range(2)] == [None, None]
