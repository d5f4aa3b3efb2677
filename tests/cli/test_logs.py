"""``raytrack logs``, on logs that are stored as a trial stores them."""

import time
import tracemalloc

import pytest
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

from raytrack._masking import masked, masked_lines
from raytrack.engine.events import STALL, Decided, Failed
from raytrack.results.logs import Printed, TrialOutput, Unattended
from raytrack.store import logs
from raytrack.store.folder import Folder
from raytrack.store.lease import Lease
from raytrack.store.logs import LogCopier, Source
from tests.cli.test_commands import run
from tests.store.sweeps import Loop, by, describe, local


class Process:
    """Prints to a file that is copied to the trial's log."""

    def __init__(self, folder, path, source=""):
        self.path = path
        path.touch()
        self.copier = LogCopier(folder, [Source(path)], source_name=source)

    def prints(self, data, ends=True):
        with self.path.open("ab") as file:
            file.write(data)
        self.copier.copy(to_the_end=ends)


class Script:
    """A clock that does the next thing each time that it is slept on."""

    def __init__(self, *actions):
        self.actions = list(actions)
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 60
        if self.actions:
            self.actions.pop(0)()


@pytest.fixture
def loop(tmp_path):
    describe(tmp_path / "sweep", by("score"), finished=False)
    return Loop(local(tmp_path / "sweep/t_1")).start()


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path, loop):
    if request.param == "disk":
        return loop.folder
    return Folder(SubTreeFileSystem(str(tmp_path), LocalFileSystem()), "sweep/t_1")


def printed(pieces):
    return b"".join(piece.data for piece in pieces if isinstance(piece, Printed))


def test_every_attempt_and_node_is_printed_in_order_with_its_failure(tmp_path, loop):
    Process(loop.folder, tmp_path / "a").prints(b"first\n")
    Process(loop.folder, tmp_path / "b", "node1").prints(b"other node")
    loop.record(Failed("KeyError: 1", time.time(), "Traceback\n  in train", step=3))
    Process(loop.folder, tmp_path / "c").prints(b"second\n")
    logs.write(loop.folder, "stacks", "in sleep\n")
    loop.record(Failed("No progress", time.time(), kind=STALL, step=5))
    loop.finish()
    lines = [line.partition(" (")[0] for line in run("logs", tmp_path / "sweep", "1").splitlines()]
    assert lines == [
        *("==> Attempt 1", "first", "==> Attempt 1, node1", "other node"),
        *("==> Failed after step 3: KeyError: 1", "Traceback", "  in train"),
        *("==> Attempt 2", "second", "==> Attempt 2, stacks", "in sleep", "==> Stalled after step 5: No progress"),
    ]
    assert run("logs", tmp_path / "sweep", "1", "-f") == run("logs", tmp_path / "sweep", "1")


def test_a_trial_without_output_and_one_that_does_not_exist_are_told_apart(tmp_path, loop):
    assert "No output of trial t_1" in run("logs", tmp_path / "sweep", "t_1")
    assert "names no trials" in run("logs", tmp_path / "sweep", "t_2", code=1)


def test_no_control_code_or_secret_reaches_the_terminal(tmp_path, loop, monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "swordfish99")
    data = "\x1b[31mred\x1b[0m \x1b]0;title\x07 \x9b2J \u202e é\t1\r\n10%\r50%\r100%\n".encode() + b"\xff\n"
    data += b"swordfish99 --api_key=abc123xyz s3://me:hunter22@b hf_\x1b[1m" + b"a" * 30 + b" pad_token=eos\n"
    loop.folder.write("output_2026-01-01_00-00-00.000000.log", data)
    assert run("logs", tmp_path / "sweep", "t_1").split("\n")[1:] == [
        "red \\x1b]0;title\\x07 \\x9b2J \\u202e é\t1",
        "100%",
        "\\xff",
        "*** --api_key=*** s3://me:***@b *** pad_token=eos",
        "",
    ]


@pytest.mark.parametrize(
    "line", ["HF_TOKEN=abcdefgh", "GH_PAT: abcdefgh", "MYTOKEN=abcdefgh", '"password": "abcdefgh"', "ghp_" + "a" * 30]
)
def test_the_quick_masking_of_a_long_text_misses_nothing(line):
    assert masked_lines(f"loss 1\n{line}\n") == f"loss 1\n{masked(line)}\n" != f"loss 1\n{line}\n"


def test_a_secret_of_the_environment_is_never_stored_even_if_it_comes_in_two_writes(tmp_path, folder, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/etc/account.json")
    process = Process(folder, tmp_path / "out")
    process.prints(b"/etc/account.json\nusing 01234567", ends=False)
    process.prints(b"89abcdef now")
    assert folder.read(process.copier.name) == b"/etc/account.json\nusing *** now"


def test_a_long_log_is_stored_and_read_in_bounded_pieces(tmp_path, folder):
    process = Process(folder, tmp_path / "out")
    process.path.write_bytes(b"step 1 loss 0.5\n" * 1_500_000 + b"x" * 6_000_000)
    tracemalloc.start()
    process.copier.copy()
    size = sum(len(piece.data) for piece in TrialOutput(folder).so_far())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size == 30_000_000 and peak < 15_000_000


def test_following_gives_each_line_once_through_a_retry_and_ends_with_the_trial(tmp_path, loop, folder, monkeypatch):
    monkeypatch.setattr(logs, "_PART_BYTES", 8)
    first = Process(folder, tmp_path / "a")
    second = Process(folder, tmp_path / "b")
    clock = Script(
        lambda: first.prints(b"one\ntw", ends=False),
        lambda: first.prints(b"o\nsix\n"),
        lambda: second.prints(b"ten\n"),
        loop.finish,
        lambda: second.prints(b"late"),
    )
    with Lease(local(tmp_path / "sweep"), "a driver"):
        pieces = list(TrialOutput(folder, clock).follow())
    assert printed(pieces) == b"one\ntwo\nsix\nten\nlate" and Unattended() not in pieces


def test_following_waits_for_the_last_words_of_a_trial_that_is_stopped(tmp_path, loop):
    def stop():
        loop.record(Decided("stop", "user", "it was asked for", time=time.time()))
        loop.finish()

    process = Process(loop.folder, tmp_path / "a")
    five_seconds = [lambda: None] * 20
    clock = Script(stop, *five_seconds, lambda: process.prints(b"late\n"))
    with Lease(local(tmp_path / "sweep"), "a driver"):
        assert printed(TrialOutput(loop.folder, clock).follow()) == b"late\n"
    assert run("logs", tmp_path / "sweep", "1").endswith("late\n==> Stopped: it was asked for.\n")


def test_following_ends_when_the_driver_does(tmp_path, loop):
    lease = Lease(local(tmp_path / "sweep"), "a driver").acquire()
    assert list(TrialOutput(loop.folder, Script(bool, lease.release)).follow()) == [Unattended()]
    assert "No driver is running" in run("logs", tmp_path / "sweep", "t_1", "-f")


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_a_log_of_several_parts_is_printed_from_a_bucket(tmp_path, server, store):
    bucket, uri = server(store)
    describe(bucket / "logs", by("score"))
    loop = Loop(bucket / "logs/t_1").start()
    process = Process(loop.folder, tmp_path / "out")
    for part in range(3):
        process.prints(b"%d is a line\n" % part * 70_000)
    loop.finish()
    assert run("logs", uri.format("logs"), "t_1").partition("\n")[2] == process.path.read_text()
    assert len(logs.listed(loop.folder)[0].sizes) == 2
