"""One seeded schedule of a small sweep, through the engine, writer, journal and lease that ship.

Drivers crash, stall and come in twos. Storage fails, has outages, takes requests that it reports as failed, drops
files as they are closed, and lets a checkpoint rot. Workers die, also in the middle of a save.
"""

import random
from collections import Counter
from contextlib import suppress

from raytrack.engine.commands import Delete, ListFiles, Store
from raytrack.engine.events import Named, Reported, Started
from raytrack.engine.rows import checkpoint_name
from raytrack.engine.sweep import Engine
from raytrack.results.stored_trial import StoredTrial
from raytrack.store import lease
from raytrack.store.folder import Folder
from raytrack.store.lease import Lease, LeaseHeld, LeaseLost, Process
from raytrack.store.reconcile import reconcile
from raytrack.store.writer import Writer
from tests.engine.audit import FILES, Audit, Save, Violation
from tests.engine.storage import Connection, Crash
from tests.store.sweeps import AtOnce, by

STEPS, TROUBLED_MOVES = 6, 60
MANIFEST = dict.fromkeys(FILES, 1)


class Host:
    def __init__(self, world, name):
        self.world, self.own = world, Process(name, name, len(world.drivers), 0)

    def now(self):
        return self.world.now

    def pause(self):
        self.world.advance(lease.RENEW_SECONDS)

    def process(self):
        return self.own

    def is_alive(self, process, token):
        return not self.world.drivers[process.pid].connection.dead

    def keep_renewing(self, held):
        pass  # World.advance does.


class Worker:
    """One attempt. It saves as session.report does, as tune.report does, or in the background."""

    def __init__(self, driver, key, step, last_index):
        self.driver, self.world, self.key = driver, driver.world, key
        self.step, self.last_index = step, last_index
        self.in_flight = []

    def write(self, save, files):
        for name in files:
            self.world.files[f"sweep/{self.key}/{save.name}/{name}"] = b"x", self.world.now
        save.whole = all(path in self.world.files for path in save.paths)

    def files_that_arrive(self):
        world = self.world
        if not (world.outage or world.chance("drop")):
            return FILES
        world.seen["dropped files"] += 1
        files = tuple(name for name in FILES[1:] if world.rng.random() < 0.5)
        # Without a manifest, a partial folder is told only from a whole one before it, and only the first time.
        if world.style == "plain" and (not self.driver.engine[self.key].latest or (self.key, files) in world.dropped):
            return ()
        world.dropped.add((self.key, files))
        return files

    def train(self):
        world, engine, key = self.world, self.driver.engine, self.key
        self.step += 1
        score, save = None if world.rng.random() < 0.15 else world.rng.random(), None
        if self.step == STEPS or world.rng.random() < 0.7:
            self.last_index += 1
            save = Save(key, checkpoint_name(self.last_index), self.step, score, world.moves)
            world.audit.saves[key, save.name] = save
            self.write(save, FILES[:1] if world.style == "background" else self.files_that_arrive())
            if world.chance("death"):
                return self.driver.end_attempt(key, "queued")
        engine.record(key, Reported({"training_iteration": self.step, "score": score}))
        if save:
            engine.save_began(key, save.name, world.now, world.style == "background")
            if world.style == "background":
                self.in_flight.append(save)
            else:
                engine.save_uploaded(key, save.name, None if world.style == "plain" else MANIFEST)

    def finish_a_save(self):
        save = self.in_flight.pop(0)
        self.write(save, self.files_that_arrive())
        self.driver.engine.save_uploaded(self.key, save.name, MANIFEST)


class Driver:
    """Calls the engine in the order that ``tune/tracker.py`` does."""

    def __init__(self, world, host):
        self.world, self.connection, self.workers = world, Connection(world), {}
        self.folder = Folder(self.connection, "sweep")
        self.lease = world.lease_class(self.folder, "a driver", host=Host(world, host))
        self.engine = world.engine_class()
        self.writer = Writer(self.folder, self.engine, self.lease, lambda: world.now, AtOnce())
        world.drivers.append(self)

    def restore(self):
        for key in self.world.trials:
            reconcile(self.writer, key, Named(key, key), self.world.retention)
            self.prepare(key)
        self.engine.begin_evicting()

    def prepare(self, key):
        self.writer.flush(key)
        if self.engine[key].state != "finished":
            self.engine.attempt_is_near(key)

    def start(self, key):
        state = self.engine[key]
        last_index = state.last_index
        self.engine.check_resume_point(key)
        self.writer.flush(key)
        step, newest = state.latest.step if state.latest else 0, self.world.audit.newest[key]
        if newest and step < newest.step:
            raise Violation(f"{key} resumes from step {step}, although {newest} is committed")
        self.engine.record(key, Started(step, {}, self.world.now))
        self.workers[key] = Worker(self, key, step, last_index)
        self.writer.flush(key)

    def end_attempt(self, key, state):
        self.world.seen["saves cut short"] += bool(self.workers.pop(key).in_flight)
        self.engine.set_state(key, state, self.world.now)
        self.engine.attempt_ended(key)
        self.prepare(key)

    def move(self):
        """Returns whether the sweep is done."""
        world = self.world
        unfinished = [key for key in world.trials if self.engine[key].state != "finished"]
        if not unfinished:
            return self.writer.drain()
        key = world.rng.choice(unfinished)
        worker = self.workers.get(key)
        if worker is None:
            self.start(key)
        elif world.chance("death"):
            self.end_attempt(key, "queued")
        elif worker.in_flight and (len(worker.in_flight) == 2 or worker.step == STEPS or world.rng.random() < 0.4):
            worker.finish_a_save()
        elif worker.step == STEPS:
            self.end_attempt(key, "finished")
        else:
            worker.train()
        self.writer.step()
        return False


class World:
    def __init__(self, seed, engine_class=Engine, lease_class=Lease):
        rng = self.rng = random.Random(seed)
        self.engine_class, self.lease_class = engine_class, lease_class
        self.trials = ["t0", "t1"]
        self.style = rng.choice(["checked", "plain", "background"])
        keep, overall = rng.randint(1, 2), rng.random() < 0.4
        self.retention = by("score", overall=keep) if overall else by("score", per_trial=keep)
        self.now = 4e9  # Ahead of the real clock, which dates adopted folders.
        self.files, self.moves, self.outage = {}, 0, False
        self.audit = Audit(self.files, self.trials, keep, overall)
        rates = {"crash": 0.02, "failure": 0.08, "drop": 0.3, "death": 0.1, "outage": 0.1, "rival": 0.2, "rot": 0.4}
        self.rates = {name: rate * rng.choice([0, 0.3, 1]) for name, rate in rates.items()}
        self.drivers, self.holder, self.stalled = [], None, None
        self.dropped, self.seen = set(), Counter()

    def chance(self, name):
        happens = self.moves < TROUBLED_MOVES and self.rng.random() < self.rates[name]
        self.seen[name] += happens
        return happens

    def advance(self, seconds):
        before, self.now = self.now, self.now + seconds
        renews = self.holder and self.holder is not self.stalled and not self.holder.connection.dead
        if renews and before // lease.RENEW_SECONDS != self.now // lease.RENEW_SECONDS:
            with suppress(Exception, Crash):
                self.holder.lease.renew()

    def written(self, connection, path):
        self._only_the_holder(connection, path)
        self.audit.stored(path)

    def deleted(self, connection, path):
        self._only_the_holder(connection, path)
        if "checkpoint_" in path:
            self.audit.check()

    def _only_the_holder(self, connection, path):
        if "/lease/" not in path and connection is not (self.holder and self.holder.connection):
            raise Violation(f"a driver that does not hold the lease changed {path}")

    def launch(self):
        """A driver that takes over leaves the old one to go on, as far as it gets."""
        driver, old = Driver(self, self.rng.choice("ab")), self.holder
        try:
            driver.lease.acquire()
            self.holder = driver
            driver.restore()
        except LeaseHeld:
            driver.connection.dead = True
            self.seen["drivers refused"] += 1
        except (OSError, LeaseLost, Crash):
            driver.connection.dead = True
        if old and self.holder is not old and not old.connection.dead:
            self.seen["takeovers from a live driver"] += 1
            with suppress(LeaseLost, Crash):
                for key, worker in old.workers.items():
                    old.engine.record(key, Reported({"training_iteration": worker.step + 1}))
                old.writer.drain()
            old.connection.dead = True

    def rot(self):
        trial = self.rng.choice(self.trials)
        if save := self.audit.newest[trial]:
            self.files[save.paths[0]] = b"", self.now
            self.audit.excused |= {save, *(one for group in self.audit.evicted.values() for one in group)}
            for key in self.trials:
                self.audit.fold(key)

    def run(self):
        done = False
        while not done:
            self.moves += 1
            if self.moves > TROUBLED_MOVES + 200:
                raise Violation("the sweep does not end")
            self.advance(self.rng.uniform(0.5, 3))
            self.outage = self.chance("outage") or (
                self.outage and self.moves < TROUBLED_MOVES and self.rng.random() < 0.7
            )
            if self.holder is None or self.holder.connection.dead:
                if self.chance("rot"):
                    self.rot()
                self.launch()
            elif self.chance("rival"):
                self.stalled = self.holder if self.rng.random() < 0.5 else None
                self.launch()
                self.stalled = None
            else:
                try:
                    done = self.holder.move()
                except (Crash, LeaseLost):
                    self.holder.connection.dead = True
            self.audit.check()
        self.check_end()
        return self.seen

    def check_end(self):
        """Through raytrack's reader: each step once, and nothing left but what must stay or is said to be in doubt."""
        wanted = self.audit.must_exist()
        for key in self.trials:
            trial = StoredTrial(Folder(Connection(self, faulty=False), f"sweep/{key}"))
            if trial.history(["score"])["training_iteration"].to_pylist() != list(range(1, STEPS + 1)):
                raise Violation(f"the history of {key} does not have each step once")
            whole = {name for name, one in trial.state.checkpoints.items() if trial.is_whole(one)}
            if whole != {one.name for one in wanted if one.trial == key}:
                raise Violation(f"{key} ends with {sorted(whole)}, and should with {wanted}")
            if left := {name for name in trial.folder.folders() if name != "journal"} - trial.state.checkpoints.keys():
                raise Violation(f"{key} ends with the folders {sorted(left)}, which nothing accounts for")
        for driver in self.drivers:
            with suppress(Crash):
                driver.lease.release()


class DeletesFirst(Engine):
    """Planted: deletes an evicted folder before the journal has the eviction."""

    def next_command(self, key, now=float("inf")):
        command = super().next_command(key, now)
        if isinstance(command, Store) and self[key].discarded:
            return Delete(key, next(iter(self[key].discarded)))
        return command


class TrustsUploads(Engine):
    """Planted: commits a save without looking at storage."""

    def done(self, command, answer=None):
        saving = isinstance(command, ListFiles) and command.name in self[command.trial].saving
        super().done(command, MANIFEST if saving else answer)


class RanksUnstored(Engine):
    """Planted: a checkpoint that a crash could still lose pushes out another trial's."""

    def record(self, key, event):
        super().record(key, event)
        self._trials[key].rank_unstored = False


class NeverLapses(Lease):
    """Planted: a driver goes on writing however long ago it renewed its lease."""

    def check(self):
        pass


PLANTED = {
    "deletes before the journal is stored": {"engine_class": DeletesFirst},
    "commits without listing the files": {"engine_class": TrustsUploads},
    "ranks a checkpoint that is not stored": {"engine_class": RanksUnstored},
    "writes on a lapsed lease": {"lease_class": NeverLapses},
}


def first_violation(seeds, **planted):
    """The first seed that fails, with what went wrong."""
    for seed in seeds:
        try:
            World(seed, **planted).run()
        except Violation as violation:
            return seed, str(violation)
    return None
