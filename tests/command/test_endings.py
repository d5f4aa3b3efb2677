"""A trial is finished only if the processes that worked for it ended well."""

import pytest

from raytrack.command.process.program import ProgramFailed, Unfit
from tests.command.trial import Trial

BEHIND_TEE = ["sh", "-c", "python train.py | tee log"]
HANDLES_SIGTERM = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)); os.kill(os.getpid(), signal.SIGTERM)"


def reporting_then(ending):
    return f"import os, signal, sys\nsession.report({{'a': 1}})\n{ending}"


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("1 / 0", "train.py exited with code 1, though the command around it returned 0. ZeroDivisionError"),
        ("raise SystemExit(3)", "exited with code 3"),
        ("os._exit(2)", "exited with code 2"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "train.py was killed"),
        (HANDLES_SIGTERM, "train.py ended early, as it got SIGTERM"),
    ],
)
def test_a_shell_hides_no_failure(ending, message, tmp_path):
    with pytest.raises(ProgramFailed, match=message):
        Trial(tmp_path).run(reporting_then(ending), BEHIND_TEE)


@pytest.mark.parametrize("ending", ["sys.exit()", "os._exit(0)"])
def test_an_exit_with_zero_is_finished(ending, tmp_path):
    assert Trial(tmp_path).run(reporting_then(ending), BEHIND_TEE) == [{"a": 1}]


def test_a_pool_that_ends_its_reporting_worker_is_no_failure(tmp_path):
    script = """
        import multiprocessing, signal, sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        session.report({"by": "parent"})
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(session.report, [{"by": "worker"}])
    """
    assert len(Trial(tmp_path).run(script)) == 2


def test_a_resumed_program_that_fails_before_it_loads_is_not_finished(tmp_path):
    trial = Trial(tmp_path)
    trial.latest = "checkpoint_000000"
    with pytest.raises(ProgramFailed, match=r"without a report\. MemoryError"):
        trial.run("raise MemoryError", BEHIND_TEE)
    assert trial.run("session.get_checkpoint()", BEHIND_TEE) == []


def test_a_silent_exit_fails_the_trial_and_a_silent_training_ends_the_sweep(tmp_path, monkeypatch):
    trial = Trial(tmp_path)
    with pytest.raises(ProgramFailed, match=r"ended without a report\. Give --trainer"):
        trial.run(command=["true"])
    monkeypatch.setattr("raytrack.command.process.program._TRAINING_SECONDS", 0)
    with pytest.raises(ProgramFailed):
        trial.run(command=["true"])
    assert [letter.after_trials for letter in trial.letters] == [5, 1]


def test_a_second_run_that_only_resumes_the_first_is_refused(tmp_path):
    script = """
        import os
        if session.get_checkpoint() is None:
            os.mkdir("save")
            open("save/weights", "w").write("1")
            session.report({"a": 1}, "save")
    """
    with pytest.raises(Unfit, match=r"runs train\.py twice"):
        Trial(tmp_path).run(script, ["sh", "-c", "python train.py; python train.py"])


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_stopped_program_closes_in_good_order_and_its_shell_goes_no_further(tmp_path, shell):
    script = """
        import atexit, pathlib, time
        atexit.register(pathlib.Path("closed").touch)
        atexit.register(time.sleep, 0.3)
        while True:
            session.report({"score": 1})
            time.sleep(0.05)
    """
    trial = Trial(tmp_path, stop_at=2).write("run.sh", "python train.py && touch uploaded")
    trial.run(script, command=[shell, "run.sh"])
    assert (tmp_path / "closed").exists() and not (tmp_path / "uploaded").exists()


def test_a_rank_that_ends_a_moment_after_the_command_is_no_failure(tmp_path):
    script = """
        import pathlib, subprocess, sys, time
        session.get_checkpoint()
        if sys.argv[1:]:
            print("joined", flush=True)
            time.sleep(0.5)
            pathlib.Path("ended").touch()
        else:
            subprocess.Popen([sys.executable, "train.py", "child"], stdout=subprocess.PIPE).stdout.readline()
            session.report({"a": 1})
    """
    assert Trial(tmp_path).run(script) == [{"a": 1}] and (tmp_path / "ended").exists()
