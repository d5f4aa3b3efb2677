"""Threads and a clock for the simulation. A fiber runs until it waits, so a seed fixes the whole order."""

import math
from concurrent.futures import TimeoutError

from greenlet import GreenletExit, getcurrent, greenlet


class Fibers:
    """``pass_time`` is how the driver, which is no fiber, sleeps."""

    def __init__(self, rng, pass_time):
        self._rng, self._pass_time, self._waiting = rng, pass_time, {}
        self.now = 4e9  # Ahead of the real clock, which dates adopted folders.

    def monotonic(self):
        return self.now

    def time(self):
        """No two events have the same, as on a real clock."""
        self.now += 1e-5
        return self.now

    def sleep(self, seconds):
        self.wait(bool, seconds) if getcurrent().parent else self._pass_time(max(seconds, 1))

    def wait(self, until, timeout=None):
        """Whether ``until`` came true in time."""
        if getcurrent().killed:  # Its ``finally`` blocks get no further than their first wait.
            raise GreenletExit
        if not until():
            self._waiting[getcurrent()] = until, self.now + (math.inf if timeout is None else timeout)
            getcurrent().parent.switch()
        return bool(until())

    def spawn(self, work, owner):
        main = getcurrent().parent or getcurrent()
        fiber = greenlet(work, main)
        fiber.owner, fiber.killed, self._waiting[fiber] = owner, False, (bool, self.now)

    def kill(self, owner):
        """As by SIGKILL: what it has in hand is never finished."""
        for fiber in [fiber for fiber in self._waiting if fiber.owner is owner]:
            fiber.killed = True
            del self._waiting[fiber]

    def run(self):
        """Until every fiber waits."""
        while ready := [one for one, (until, at) in self._waiting.items() if at <= self.now or until()]:
            self._rng.shuffle(ready)
            for fiber in ready:
                if self._waiting.pop(fiber, None):
                    fiber.switch()


class Executor:
    """One task at a time, as ``ThreadPoolExecutor(1)``."""

    def __init__(self, fibers, owner):
        self._fibers, self._owner, self.last = fibers, owner, None

    def submit(self, work, *arguments):
        before, task = self.last, Task(self._fibers)

        def run():
            self._fibers.wait(before.done if before else lambda: True)
            try:
                task.value = work(*arguments)
            except Exception as error:
                task.error = error
            task.ended = True

        self.last = task
        self._fibers.spawn(run, self._owner)
        return task


class Task:
    def __init__(self, fibers):
        self._fibers, self.ended, self.value, self.error = fibers, False, None, None

    def done(self):
        return self.ended

    def result(self, timeout=None):
        if not self._fibers.wait(self.done, timeout):
            raise TimeoutError
        if self.error:
            raise self.error
        return self.value
