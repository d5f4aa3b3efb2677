"""One simulated attempt, with the shipped loop, link and saves. Ray, gloo and torch are stand-ins."""

import math
from collections import defaultdict
from contextlib import suppress

from raytrack._ranks import RanksApart
from raytrack.engine.mailbox import Brief
from raytrack.engine.rows import checkpoint_name
from raytrack.session.checkpoints import Save as Saving
from raytrack.session.links import HomeLink, Machine
from raytrack.session.program import ProgramLoop
from raytrack.session.trial_loop import TrialEnded, TrialLoop
from raytrack.store.folder import Folder
from tests.engine.audit import FILES, Save
from tests.engine.fibers import Executor
from tests.engine.storage import Connection

RANK_TIMEOUT = 300


class Post:
    """Loses mail, delivers it late, and fails. Only an attempt's first brief always arrives."""

    def __init__(self, world):
        self.world, self.messages, self.late = world, {}, []

    def put(self, address, message):
        is_brief = isinstance(message, Brief)
        if (not is_brief or getattr(self.messages.get(address), "stamp", None) == message.stamp) and self._fails():
            raise OSError("the post is down")
        if is_brief or not self.world.chance("lost mail"):
            if is_brief or not self.world.chance("late mail"):
                self.messages[address] = message
            else:
                self.late.append((address, message))

    def get(self, address):
        if self.late and self.world.rng.random() < 0.2:
            self.messages.update([self.late.pop(0)])
        if self._fails():
            raise OSError("the post is down")
        return self.messages.get(address)

    def delete(self, address):
        self.messages.pop(address, None)

    def _fails(self):
        return self.world.chance("post failure")


class Ranks:
    def __init__(self, fibers, rank, groups, name="loop", on_slow=None):
        self.fibers, self.rank, self.size, self.groups, self.on_slow = fibers, rank, 2, groups, on_slow
        self._rounds, self._count = groups[name], 0

    def another(self, on_slow):
        return Ranks(self.fibers, self.rank, self.groups, "saves", on_slow)

    def exchange(self, own):
        self._count += 1
        given = self._rounds.setdefault(self._count, {})
        given[self.rank] = own
        if "broken" in self._rounds or not self.fibers.wait(lambda: len(given) == 2, RANK_TIMEOUT):
            if self.on_slow is None:
                self._rounds["broken"] = True
                raise RanksApart("timed out")
            self.on_slow(RANK_TIMEOUT)
            self.fibers.wait(lambda: len(given) == 2)
        return [given[0], given[1]]


class Staged:
    """A rank's share of a checkpoint."""

    not_finite = None

    def __init__(self, actor, step, score):
        self.actor, self.step, self.score, self.slowness = actor, step, score, actor.world.upload_seconds()

    def write(self, filesystem, path, rank, size, exchange):
        actor, own = self.actor, FILES[rank::size]
        save = actor.save(path.rpartition("/")[2], self.step, self.score)
        actor.write(save, own[:1])
        actor.uploads += 1
        actor.world.fibers.sleep(self.slowness)
        actor.uploads, self.slowness = actor.uploads - 1, 0.1
        actor.write(save, [name for name in actor.files_that_arrive() if name in own])
        return dict.fromkeys(own, 1)

    def release(self):
        pass


class Program(TrialLoop):
    """It ends as a program's loop does. The rest of that loop is about its real process."""

    finish = ProgramLoop.finish

    def run(self, loop):
        """As Python runs a script, and then what waits for its exit."""
        with suppress(TrialEnded):
            loop()
        self.finish()


class Actor:
    """A trial's process. It is the ``Function`` of its link, as Ray's session is."""

    def __init__(self, trial, step):
        self.trial, self.world, self.step, self.first = trial, trial.tune.world, step, step
        self.folder = Folder(Connection(self.world, faulty=False), f"sweep/{trial.key}")
        self.plan, self._index = trial.tune.plan, trial.last_index
        self.result, self.goes_on, self.error, self.uploads, self.running = None, True, False, 0, self.world.ranks
        self.uploaded_at, self.is_slow = 0.0, False
        self.writers = object()  # The owner of the fibers that may outlive the attempt.
        self.world.fibers.spawn(self._start, self)

    def checkpoint(self):
        return None

    def reserve(self):
        self._index += 1
        return checkpoint_name(self._index)

    def stored(self, name):
        pass

    def send(self, metrics, note, stored):
        self.step += 1
        own = {"training_iteration": self.step, "iterations_since_restore": self.step - self.first}
        own |= {"time_this_iter_s": 1.0, "should_checkpoint": bool(stored), "checkpoint_dir_name": stored}
        self.result, self.goes_on = (metrics | own, note), self.goes_on and None

    def answer(self, timeout):
        if timeout != 0:
            self.world.fibers.wait(lambda: self.goes_on is not None, timeout)
        return self.goes_on

    def kill(self, writers_too=True):
        self.world.fibers.kill(self)
        if writers_too:
            self.world.fibers.kill(self.writers)
            self.world.seen["saves cut short"] += bool(self.uploads)
            self.uploads = 0

    def save(self, name, step, score):
        saves = self.world.audit.saves
        if getattr(saves.get((self.trial.key, name)), "writer", None) is not self:
            saves[self.trial.key, name] = Save(self.trial.key, name, step, score, self.world.fibers.now, self)
        return saves[self.trial.key, name]

    def write(self, save, files):
        for name in () if self.world.disk_is_full else files:
            self.world.files[f"sweep/{save.trial}/{save.name}/{name}"] = b"x", self.world.fibers.now
        save.whole = all(path in self.world.files for path in save.paths)
        save.stray |= self.trial.actor is not self or self.world.is_abandoned(save)

    def files_that_arrive(self):
        world = self.world
        if not (world.outage or world.chance("drop")):
            return FILES
        world.seen["dropped files"] += 1
        files = tuple(name for name in FILES[1:] if world.rng.random() < 0.5)
        # Without a manifest, a partial folder is told only from a whole one before it, and only the first time.
        known = self.trial.tune.ledger[self.trial].latest
        if world.style == "plain" and (not known or (self.trial.key, files) in world.dropped):
            return ()
        world.dropped.add((self.trial.key, files))
        return files

    def _start(self):
        fibers, groups = self.world.fibers, defaultdict(dict)
        machine = Machine(fibers, lambda work: fibers.spawn(work, self.writers), lambda: Executor(fibers, self.writers))
        try:
            link = HomeLink(self, self.trial.tune.post, machine)
        except OSError:
            self.error = True
            return
        is_program, several = self.world.seed % 5 == 4 and self.world.style != "plain", self.world.ranks > 1
        self.world.seen["programs"] += is_program
        for rank in range(self.world.ranks):
            kind = Program if is_program else TrialLoop
            loop = kind(link, True, RANK_TIMEOUT if several or is_program else None, machine)
            ranks = Ranks(fibers, rank, groups) if several else None
            loop.ranks = lambda timeout=None, ranks=ranks: ranks
            fibers.spawn(lambda loop=loop: self._run(loop), self)

    def _run(self, loop):
        try:
            with suppress(TrialEnded):
                loop.run(lambda: self._train(loop))
                self.running -= 1
                if not self.running:
                    loop.catch_up()
                    loop.settle()
                    self.result = None, None
        except (RanksApart, TimeoutError):
            self.error = True

    def _dawdle(self, step):
        """Take as much longer as the world says. If it ``gives_signs``, one comes every minute meanwhile."""
        world, processes = self.world, self.trial.tune.processes
        ends_at = world.now + world.hangs.seconds(self.trial.id, step)
        while world.now < ends_at:
            self.is_slow = True
            if world.gives_signs and ends_at < math.inf:
                processes.sign(processes.stamps[self.trial.id], "validation")
            world.fibers.sleep(60)
            self.is_slow = False

    def _train(self, loop):
        world, owed = self.world, None
        for step in range(self.first + 1, world.steps + 1):
            world.fibers.sleep(world.rng.uniform(0.2, 2))
            self._dawdle(step)
            score = world.score(self.trial.id, step) if step % world.stride == 0 else None
            metrics = {"score": score, "score_se": 0.02} if score and world.scoring == "loop" else {}
            saves = loop.prompts.ask(None, loop.ranks()) or step == world.steps or world.saves_at(self.trial.id, step)
            saves &= step % world.stride == 0 and world.can_save
            if step == world.steps and world.runs_on:
                loop.last_step()
            if saves and world.style == "plain":
                loop.catch_up()
                save = self.save(self.reserve(), step, metrics.get("score"))
                self.write(save, self.files_that_arrive())
                self.send(metrics, None, save.name)
                if not self.answer(None):
                    loop.end()
                continue
            later = bool(saves and score) and world.scoring == "later"
            staged = Staged(self, step, metrics.get("score"))
            loop.report(metrics, step, Saving(is_state=True, scored_later=later, staged=staged) if saves else None)
            if owed:
                loop.report({"score": owed[1]}, owed[0], None)
            owed = (step, score) if later else None
        if owed:
            loop.report({"score": owed[1]}, owed[0], None)
        self._dawdle("end")
