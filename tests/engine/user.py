"""A user who stops, adds and forks trials, whether or not a driver runs, and what must come of that."""

import random

from raytrack.engine.events import Added
from raytrack.scheduling.counted import CountedHalving
from raytrack.scheduling.interventions import ORIGIN_GONE
from raytrack.store.folder import Folder
from raytrack.store.requests import Requests
from tests.engine.audit import Violation
from tests.engine.storage import Connection

MOST_ADDED = 3


class User:
    """Has dice of its own, so that a seed gives the same troubles with and without it."""

    def __init__(self, world):
        self.world, self.rng = world, random.Random(-world.seed - 1)
        self.rate = self.rng.choice([0, 0, 0.05, 0.4]) * bool(world.rates)
        self.connection = Connection(world, faulty=False)
        self.requests = Requests(Folder(self.connection, "sweep"))
        self.added, self.stopped = {}, set()  # The former with each fork's origin.

    def stop(self, trial):
        self.stopped.add(trial)
        self.requests.stop(trial)

    def act(self):
        world, audit = self.world, self.world.audit
        if len(self.added) < MOST_ADDED and self.rng.random() < self.rate:
            saves = [one for own in audit.committed.values() for one in own if one.step < world.steps]
            stale = self.rng.random() < 0.2  # The command read the journal some time ago.
            kept = [one for one in saves if stale or one not in audit.evicted[one.trial] | audit.excused]
            if kept or self.rng.random() < 0.2:
                self.add(self.rng.choice(kept) if kept and self.rng.random() < 0.8 else None)

    def add(self, origin=None):
        world, name = self.world, f"added_{'abc'[len(self.added)] * 6}"
        source = origin and {"trial": origin.trial, "name": origin.name, "metrics": {"training_iteration": origin.step}}
        self.added[name] = origin
        world.trials.append(name)
        world.audit.expect(name, origin.step if origin else 0)
        world.seen["forks" if origin else "additions"] += 1
        self.requests.add(Added(name, "t0", {}, {}, world.now, source))

    def promise(self, name, evicted=False):
        """A driver has seen the request. Its checkpoint must stay, unless it had lost its place before."""
        audit = self.world.audit
        if (origin := self.added[name]) and not (evicted or origin in audit.evicted[origin.trial]):
            audit.origins[name] = origin

    def check(self, name, state):
        """At the end."""
        audit, origin = self.world.audit, self.added.get(name)
        asked = [one for one in state.decisions if one.cause == "user"]
        if len(asked) > 1 or audit.additions[name] != (name in self.added):
            raise Violation(f"a request for {name} was not carried out once")
        if stranded := [one for one in asked if one.reason == ORIGIN_GONE]:
            self.world.seen["stranded forks"] += 1
            if name in audit.origins and not self.world.seen["rot"]:
                raise Violation(f"{name} lost the checkpoint that it was to start from")
        if asked and not stranded and name not in self.stopped:
            raise Violation(f"nobody asked to stop {name}")
        passed = origin.step if origin else 0
        if origin and isinstance(self.world.holder.judge, CountedHalving):
            passed = state.added.t or 0
        if any(one.rung and one.rung <= passed for one in state.decisions):
            raise Violation(f"{name} was judged at a rung that its checkpoint had passed")
