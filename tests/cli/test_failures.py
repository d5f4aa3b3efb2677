"""Errors, crashes and early stops, as the commands tell of them."""

import pytest

from raytrack.cli.progress import error_lines
from raytrack.engine.events import Decided, Failed, Named, Reported, Started, StateChanged
from raytrack.engine.failures import last_failure
from raytrack.store.journal import Journal
from tests.cli.test_commands import NASTY, run
from tests.store.sweeps import Loop, by, describe, local

RAISED = """Failure # 1 (occurred at 2026-01-01_00-00-00)
an earlier one
Failure # 2 (occurred at 2026-01-01_00-00-09)
\x1b[36mray::ImplicitFunc.train()\x1b[39m (pid=7, ip=127.0.0.1, actor_id=ab12, repr=train)
  File "/home/me/venv/ray/tune/trainable.py", line 331, in train
    raise skipped from exception_cause(skipped)
  File "/home/me/code/loop.py", line 9, in train
    allocate()
    ^^^^^^^^^^
{}
"""
DIED = "The actor died unexpectedly.\n\tactor_id: 9fe1\n\tpid: 77\nThe worker was killed.\n"


def test_the_error_is_what_follows_the_last_frame_and_the_trace_has_no_absolute_path():
    failure = last_failure(RAISED.format("ValueError: two\nlines"), 0)
    assert failure.error == "ValueError: two lines"
    assert 'File "code/loop.py", line 9' in failure.trace
    assert not any(part in failure.trace for part in ("/home", "\x1b", "earlier"))
    assert last_failure(DIED, 0).error == "The actor died unexpectedly. The worker was killed."
    long = last_failure(RAISED.format("ValueError: " + "x" * 10**6), 0)
    assert len(long.error) + len(long.trace) < 5000 and "loop.py" in long.trace


@pytest.mark.parametrize("metric", ["val/pass_k", None])
def test_with_no_score_each_command_shows_the_errors_grouped(tmp_path, metric):
    for name, error in (("a", "MemoryError: 2.5 GiB"), ("b", "MemoryError: 10.1 GiB"), ("c", f"KeyError: {NASTY}")):
        loop = Loop(local(tmp_path / name)).start()
        loop.record(last_failure(RAISED.format(error), ord(name)))
        loop.engine.set_state(name, "failed", 0)
        loop.driver.writer.drain()
    describe(tmp_path, by(metric))
    run("report", tmp_path, "-o", tmp_path / "page.html")
    for text in (run("status", tmp_path), (tmp_path / "page.html").read_text()):
        assert all(part in text for part in ("2 trials (a, b) failed", "MemoryError: 10.1", "Trial c failed", "[bold]"))
    assert [one["trials"] for one in run("status", tmp_path, "--json")["errors"]] == [["a", "b"], ["c"]]
    assert "1 attempt failed: MemoryError: 2.5 GiB" in run("why", tmp_path, "a")
    assert "allocate()" in run("why", tmp_path, "c")


def test_a_trial_whose_journal_has_no_error_shows_that_of_rays_file(tmp_path):
    loop = Loop(local(tmp_path / "a")).start().report({"loss": 1})
    loop.engine.set_state("a", "failed", 0)
    loop.flush()
    (tmp_path / "a/error.txt").write_text(RAISED.format("MemoryError"))
    describe(tmp_path, by("score"))
    assert "Trial a failed: MemoryError" in run("status", tmp_path)


def test_a_program_that_failed_under_an_earlier_release_shows_its_cause_and_not_its_output(tmp_path):
    text = "a.ProgramFailed: /runs/a/output_1.log ends with:\n    loss 0.5\nThe program exited with code 1. KeyError: 1"
    loop = Loop(local(tmp_path / "a")).start()
    loop.record(Failed(" ".join(text.split()), 0, RAISED.format(text)))
    loop.engine.set_state("a", "failed", 0)
    loop.flush()
    describe(tmp_path, by("score"))
    assert "Trial a failed: The program exited with code 1. KeyError: 1" in run("status", tmp_path)
    assert "loss 0.5" in run("why", tmp_path, "a") and "trainable.py" not in run("why", tmp_path, "a")


def test_an_error_that_ends_the_sweep_quotes_the_program_only_if_it_shows_no_cause():
    quote = "5 failed. /my runs/a/output_1.log ends with:\n" + "    hello\n" * 60 + "{}It ended."
    assert (
        error_lines(ValueError(quote.format("    KeyError: 1\n")))
        == "5 failed. It ended. (log: /my runs/a/output_1.log)"
    )
    assert error_lines(ValueError(quote.format(""))).splitlines()[1:] == ["    hello"] * 5


def test_a_trial_that_rays_scheduler_stops_at_max_t_was_not_stopped_early(tmp_path):
    for name, scores in (("long", [1, 2]), ("cut", [1])):
        loop = Loop(local(tmp_path / name)).start().scores(*scores)
        loop.record(Decided("stop", "scheduler", "stopped by AsyncHyperBandScheduler"))
        loop.finish()
    describe(tmp_path, by("score"), scheduler={"max_t": 2, "time_attr": "training_iteration"})
    assert "2 finished (1 stopped early)" in run("status", tmp_path)
    assert "reached max_t=2" in run("why", tmp_path, "long") and "stopped by" in run("why", tmp_path, "cut")


def test_the_bill_has_the_crashes_with_their_restarts_in_a_unit_that_suits_it(tmp_path):
    """Each attempt starts up for 4 s and trains a step in 1 s. A crash comes half a second into the next."""
    events = [Named("a", "a")]
    for attempt in range(4):
        began = 100 * (attempt + 1)
        events += [Started(2 * attempt, {}, began, gpus=1)]
        events += [Reported({"training_iteration": 2 * attempt + at, "x": at}, began + 4 + at) for at in (1, 2)]
        events += [StateChanged("queued" if attempt < 3 else "finished", began + 6.5)]
    Journal(local(tmp_path / "a/journal")).append(events)
    run("report", tmp_path, "--metric", "x", "-o", tmp_path / "page.html")
    for text in (run("cost", tmp_path), (tmp_path / "page.html").read_text()):
        assert "3 crashes cost 13.5 GPU seconds: 12 in restarts" in text
    (trial,) = run("cost", tmp_path, "--json")["trials"]
    assert (trial["crashes"], trial["seconds_lost_to_crashes"], trial["held_seconds"]) == (3, 13.5, 26)
