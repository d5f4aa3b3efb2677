"""Programs that hang, with a trial that stands in for the watchdog."""

import textwrap
from dataclasses import replace

import psutil
import pytest

from raytrack.command.process.program import ProgramFailed
from raytrack.inside import signs
from tests.command.trial import Trial

STALL = "Stalled: no progress for 30m 00s in a step."
HELPERS = """
import ctypes, os, pathlib, signal, subprocess, sys, time

def ready():
    pathlib.Path("ready").write_text(str(os.getpid()))

def hang():
    ready()
    time.sleep(1e6)
"""


class StalledTrial(Trial):
    """It finds a stall once the program has made the file ``ready``, and is ``doing`` what the test expects."""

    def __init__(self, root, doing=None, **options):
        super().__init__(root, **options)
        self.doing = doing
        signs.pulse.activities.clear()

    def run(self, script, **options):
        self.write("train.py", HELPERS + textwrap.dedent(script))
        return super().run(**options)

    def news(self):
        if (self.root / "ready").exists() and self.doing in (None, signs.pulse.doing()):
            return replace(self.brief, stall=STALL)
        return self.brief

    def log(self):
        return "".join(path.read_text() for path in (self.root / "trial").glob("output_*"))


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")


def test_every_process_gives_its_stack_and_is_killed_however_it_hangs(tmp_path):
    trial = StalledTrial(tmp_path)
    script = """
        def holds_the_gil():
            ctypes.PyDLL(None).sleep(10**6)

        def is_stopped():
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(1e6)

        def has_left_its_group():
            time.sleep(1e6)

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for way in (holds_the_gil, is_stopped, has_left_its_group):
            if not os.fork():
                os.setsid()
                if not os.fork():
                    pathlib.Path(f"{os.getpid()}.pid").touch()
                    way()
                os._exit(0)
        subprocess.Popen(["sleep", "1000"])
        while len(list(pathlib.Path().glob("*.pid"))) < 3:
            time.sleep(0.01)
        hang()
    """
    with pytest.raises(ProgramFailed, match=STALL):
        trial.run(script)
    for function in ("holds_the_gil", "is_stopped", "has_left_its_group", "hang"):
        assert f" in {function}\n" in trial.log()
    assert "(sleep), which is sleeping, gave no Python stack" in trial.log()
    assert not [path for path in tmp_path.glob("*.pid") if psutil.pid_exists(int(path.stem))]
    assert trial.letters == []  # A stall before the first report does not count towards ending the sweep.


@pytest.mark.parametrize(
    ("ending", "doing"),
    [
        ("import atexit; atexit.register(hang)", signs.EXIT),
        ("import threading; threading.Thread(target=hang).start()", signs.EXIT),
        ("subprocess.Popen(['sleep', '1000']); ready()", signs.END),
    ],
)
def test_a_program_that_hangs_after_its_work_keeps_its_result(tmp_path, ending, doing):
    trial = StalledTrial(tmp_path, doing, metric="score")
    script = f"""
        import wandb
        run = wandb.init()
        run.log({{"loss": 1.0}})
        run.summary["score"] = 0.5
        {ending}
    """
    rows = trial.run(script, command=["bash", "-c", "python train.py | cat"])
    assert rows == [{"loss": 1.0}, {"score": 0.5}]


def test_a_program_that_hangs_in_wandbs_finish_keeps_its_open_row(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    script = """
        import wandb
        wandb.Run._finish = lambda *arguments, **options: hang()
        with wandb.init() as run:
            run.log({"score": 0.5}, step=3)
    """
    rows = StalledTrial(tmp_path, signs.EXIT, metric="score").run(script)
    assert [row["score"] for row in rows] == [0.5]


@pytest.mark.parametrize("ending", ["sys.exit(1)", "raise MemoryError", "hang()"])
def test_a_program_that_hangs_with_its_work_undone_is_not_finished(tmp_path, ending):
    script = f"""
        import atexit
        from raytrack import session
        session.report({{"score": 0.5}})
        atexit.register(hang)
        {ending}
    """
    with pytest.raises(ProgramFailed, match=STALL):
        StalledTrial(tmp_path, metric="score").run(script)


def test_a_command_whose_second_script_hangs_is_not_finished_by_the_score_of_its_first(tmp_path):
    trial = StalledTrial(tmp_path, signs.END, metric="score")
    trial.write("baseline.py", "from raytrack import session; session.report({'score': 0.1})")
    with pytest.raises(ProgramFailed, match=STALL):
        trial.run("hang()", command=["bash", "-c", "python baseline.py && python train.py"])


def test_a_timer_in_a_program_shows_what_it_is_doing(tmp_path):
    script = """
        import raytrack
        with raytrack.Timer(device=False)("evaluate"):
            hang()
    """
    with pytest.raises(ProgramFailed, match=STALL):
        StalledTrial(tmp_path, signs.VALIDATION).run(script)
