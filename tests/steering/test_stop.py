"""``raytrack stop``. tests/tune/test_telling.py has it with a real driver."""

import pytest

from raytrack.engine.events import Decided
from raytrack.results.experiment import open_sweep
from raytrack.steering.stopping import stop
from raytrack.store.lease import Lease
from raytrack.store.requests import Requests
from tests.cli.test_commands import run
from tests.store.sweeps import Loop, by, describe, local


class Clock:
    def __init__(self, meanwhile=lambda: None):
        self.now, self.meanwhile = 0.0, meanwhile

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.meanwhile()


@pytest.fixture
def loop(tmp_path):
    describe(tmp_path, by("score"), finished=False)
    Loop(local(tmp_path / "done")).start().scores(1).finish()
    return Loop(local(tmp_path / "t_1")).start().scores(1)


def test_with_no_driver_the_request_waits_for_a_resume(tmp_path, loop):
    with Lease(local(tmp_path), "the driver of a sweep"):
        pass
    assert "already finished" in run("stop", tmp_path, "done")
    assert "names no trials" in run("stop", tmp_path, "t_2", code=1)
    assert "The next resume stops trial t_1" in run("stop", tmp_path, "1")
    assert Requests(local(tmp_path)).look().stops == ["t_1"]


def test_the_command_says_when_the_driver_has_taken_it_and_gives_up_on_one_that_does_not(tmp_path, loop):
    def take():
        loop.record(Decided("stop", "user", "asked"))
        loop.flush()

    clock = Clock()
    requests = Requests(local(tmp_path), clock.monotonic)
    requests.poll()
    assert requests.stops == []
    with Lease(local(tmp_path), "the driver of a sweep"):
        with pytest.raises(TimeoutError, match="stays in storage"):
            stop(open_sweep(tmp_path), "t_1", clock)
        requests.poll()
        assert requests.stops == ["t_1"]
        assert "has taken the request" in stop(open_sweep(tmp_path), "t_1", Clock(take))
