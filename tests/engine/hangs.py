"""The simulation's hangs, and its stand-in for the tasks that get stacks and kill."""

import copy
import math
import random

from raytrack.engine.mailbox import Sign, sign_address
from raytrack.policy.silence import Pace
from tests.engine.audit import Violation

MOST_HANGS = 2


class Hangs:
    """Has dice of its own, so that a seed gives the same troubles with and without it. It is also the notebook."""

    def __init__(self, world):
        self.world, self.rng = world, random.Random(f"hangs {world.seed}")
        self.rate = self.rng.choice([0, 0, 0, 0.05]) * bool(world.rates)
        self.stall_seconds = self.rng.choice([None, 1500]) if world.rates else None
        self.left = MOST_HANGS
        self.stored_pace, self.silences, self.writes = Pace(), {}, 0

    def seconds(self, trial, step):
        """How much longer than usual this step takes, or the evaluation of a trial's step."""
        if self.left and self.rng.random() < self.rate:
            self.left -= 1
            self.world.seen["hangs"] += 1
            return math.inf
        return 0

    def pace(self):
        return copy.deepcopy(self.stored_pace)

    def write(self, pace, silences):
        self.stored_pace, self.silences, self.writes = copy.deepcopy(pace), dict(silences), self.writes + 1


class Processes:
    """An actor that hangs keeps its place until it is killed. It is also the post of the signs."""

    def __init__(self, tune):
        self.tune, self.world = tune, tune.world
        self.actors, self.stamps, self.stacks_at, self.signs = {}, {}, {}, {}
        self.lingering = set()  # Actors that hang, and that Tune has let go of.

    def sign(self, stamp, doing):
        self.signs[sign_address(stamp)] = Sign(self.world.hangs.rng.getrandbits(60), doing)

    def get(self, address):
        return self.signs.get(address)

    def delete(self, address):
        self.signs.pop(address, None)

    def watch(self, trial, stamp):
        self.stamps[trial.id] = stamp

    def write_stacks(self, trial):
        world = self.world
        if not (trial.actor.is_slow or trial.actor.uploads or world.seen["stuck upload"]):
            raise Violation(f"{trial.id} is taken for stalled while it is healthy")
        world.seen["stalls"] += 1
        self.stacks_at[trial.id] = world.now + world.hangs.rng.choice([2, math.inf])

    def has_stacks(self, trial):
        return self.world.now >= self.stacks_at[trial.id]

    def fail(self, trial, error):
        self.tune.fail(trial, error)

    def kill(self, trial):
        self.lingering.discard(self.actors.get(trial.id))
        return trial.id in self.actors

    def forget(self, trial):
        self.actors.pop(trial.id, None)

    def kill_evaluation(self, trial_key, stamp, node, cancel):
        self.world.seen["stalled evaluations"] += 1
        cancel()
