import os
import subprocess
import sys

import pytest

import raytrack
from raytrack.store import lease
from raytrack.store.lease import Host, Lease, LeaseHeld, LeaseLost, Process
from tests.store.sweeps import Driver, Loop, by, describe, local, steps_on_disk

HOLD = """
import sys
from raytrack.store.lease import Lease
from raytrack.store.location import locate
Lease(locate(sys.argv[1]), "the first driver").acquire()
print(flush=True)
input()
"""


class Elsewhere(Host):
    """Another host, whose waits take no time."""

    def __init__(self, name, clock, meanwhile=lambda: None, pause=1):
        self.name, self.clock, self.meanwhile, self.seconds = name, clock, meanwhile, pause

    def now(self):
        return self.clock[0]

    def pause(self):
        self.clock[0] += self.seconds
        self.meanwhile()

    def process(self):
        return Process(self.name, self.name, 7, 0)

    def keep_renewing(self, held):
        pass


def test_a_live_holder_is_named_and_a_killed_one_is_taken_over_at_once(tmp_path):
    class Impatient(Host):
        def pause(self):
            raise AssertionError("it waited")

    describe(tmp_path, by())
    command = [sys.executable, "-c", HOLD, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(LeaseHeld, match=rf"the first driver \(process {first.pid} on "):
            raytrack.recover(tmp_path)
        first.kill()
        os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)  # Dead, but not yet reaped by its parent.
        with Lease(local(tmp_path), "the second", host=Impatient()):
            assert len(list(tmp_path.glob("raytrack/lease/*.json"))) == 1
    assert not list(tmp_path.glob("raytrack/lease/*.json"))


def test_a_holder_on_another_host_is_watched_until_it_renews_or_expires(tmp_path):
    clock = [0.0]
    first = Lease(local(tmp_path), "a driver", host=Elsewhere("far", clock)).acquire()
    with pytest.raises(LeaseHeld, match="process 7 on far"):
        Lease(local(tmp_path), "prune", host=Elsewhere("near", clock, first.renew)).acquire()
    clock[0] = 0
    Lease(local(tmp_path), "a driver", host=Elsewhere("near", clock)).acquire()
    assert lease.VALID_SECONDS < clock[0] < 60


def test_a_claim_that_storage_shows_to_be_old_costs_no_wait(tmp_path):
    clock = [0.0]
    os.utime(Lease(local(tmp_path), "a driver", host=Elsewhere("far", clock)).acquire().claim, (1, 1))
    Lease(local(tmp_path), "a driver", host=Elsewhere("near", clock)).acquire()
    assert clock == [0]


def test_a_driver_that_was_taken_over_stores_and_deletes_nothing(tmp_path):
    clock = [0.0]
    driver = Driver(local(tmp_path), Lease(local(tmp_path), "a driver", host=Elsewhere("far", clock)).acquire())
    loop = Loop(local(tmp_path / "t"), by("score", per_trial=1), driver).start().scores(1)
    clock[0] = 1000  # A long stall, with no rival, loses nothing.
    loop.scores(2)
    Lease(local(tmp_path), "a driver", host=Elsewhere("near", clock)).acquire().release()
    with pytest.raises(LeaseLost, match="taken over"):
        loop.scores(3)
    assert steps_on_disk(tmp_path / "t") == [2, 3] and len(raytrack.load(tmp_path).history()) == 2


def test_a_lease_whose_run_has_ended_without_releasing_it_is_free(tmp_path):
    running = [True]
    Lease(local(tmp_path), "an earlier call", in_use=lambda: running[0]).acquire()
    with pytest.raises(LeaseHeld, match="an earlier call"):
        Lease(local(tmp_path), "a later call").acquire()
    running[0] = False
    with Lease(local(tmp_path), "a later call") as later:
        later.check()
