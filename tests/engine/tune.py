"""A stand-in for Tune's controller, around the shipped driver, ledger, judges, writer and lease. It decides nothing."""

from dataclasses import asdict

from raytrack.engine.attempt import Order, Phase
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.driver import Driver
from raytrack.engine.evaluations import Evaluations
from raytrack.engine.events import LOST, Failed, Named, Started
from raytrack.engine.ledger import Ledger
from raytrack.engine.mailbox import Brief, Note
from raytrack.engine.pins import Pins
from raytrack.engine.ports import is_over
from raytrack.engine.trial import TrialState
from raytrack.engine.watchdog import Watchdog
from raytrack.scheduling.interventions import Steering
from raytrack.scheduling.restoring import Resume, restore
from raytrack.store import lease
from raytrack.store.folder import Folder
from raytrack.store.reconcile import reconcile
from raytrack.store.requests import Requests
from raytrack.store.writer import Writer
from tests.engine.audit import Violation
from tests.engine.hangs import Processes
from tests.engine.storage import Beside, Connection
from tests.engine.workers import Actor, Post
from tests.store.sweeps import AtOnce


class Host:
    def __init__(self, world, name):
        self.world, self.own, self.now = world, lease.Process(name, name, len(world.drivers), 0), world.fibers.monotonic

    def pause(self):
        self.world.advance(lease.RENEW_SECONDS)

    def process(self):
        return self.own

    def is_alive(self, process, token):
        return not self.world.drivers[process.pid].connection.dead

    def keep_renewing(self, held):
        pass  # World.advance does.


class Trial:
    is_class = saving = False

    def __init__(self, tune, name, state="queued"):
        self.tune, self.id, self.key, self.state = tune, name, name, state
        self.last, self.last_index, self.actor = {}, -1, None
        self.request = name if name in tune.world.user.added else None
        self.held_since, self.unattended, self.called = None, 0, False

    @property
    def saved(self):
        latest = self.tune.ledger[self].latest
        return latest is not None and latest.step >= self.last.get("training_iteration", 0)

    def put_in(self, state):
        self.state = state

    def number_saves(self, last_index):
        self.last_index = last_index

    def has_workers(self):
        """The call fails if the actor is dead, and Tune then deals with that."""
        self.called = True
        return not (self.actor.error and self.tune.world.ranks > 1)

    def carry_out(self, order):
        if order is not Order.STOP and self.held_since is None:
            raise Violation(f"{self.id} is told to {order.value} while it is in a step")
        if order is Order.CONTINUE:
            self.held_since, self.actor.goes_on = None, True
            return
        if order is Order.STOP:
            if self.tune.judge:
                self.tune.judge.left(self, completed=self.state == "running")
            self.tune.driver.completed(self, 5)
        self.leave("finished" if order is Order.STOP else "paused")

    def leave(self, state):
        """Tune's call to end an actor waits behind a step that hangs."""
        is_in_a_step = self.held_since is None
        actor, self.actor, self.state, self.held_since = self.actor, None, state, None
        if actor:
            if is_in_a_step and actor.is_slow and not actor.error:
                self.tune.processes.lingering.add(actor)
            actor.kill(writers_too=state == "queued" or self.tune.world.rng.random() < 0.5)


class Tune:
    has_idle = reuses_actors = False

    def __init__(self, world, host):
        self.world, self.connection, self.post = world, Connection(world), Post(world)
        folder, clock = Folder(self.connection, "sweep"), world.fibers
        self.lease = lease.Lease(folder, "a driver", host=Host(world, host))
        backlogs = {"judge": 16} if world.scoring == "evaluator" else {}
        self.engine = Engine(Pins(backlogs, in_use=lambda: self.steering.origins()))
        self.driver, self.judge = Driver(self, clock), world.make_judge()
        self.writer = Writer(folder, self.engine, self.lease, clock.monotonic, AtOnce())
        terms = Brief(f"d{len(world.drivers)}", foreground=world.style == "checked")
        evaluations = Evaluations(backlogs, self.engine, self)
        self.ledger = self.driver.ledger = Ledger(self.engine, self.writer, evaluations, self.post, terms, clock)
        self.processes, hangs = Processes(self), world.hangs
        self.driver.watch_with(Watchdog(hangs.stall_seconds, terms.stamp, self.processes, self.processes, hangs, clock))
        self.trials, self.tasks, self.searching = self.driver.trials, {}, True
        self.requests, self.restoring = Requests(Folder(Beside(self.connection), "sweep"), clock.monotonic), True
        self.steering = Steering(self.driver, self.ledger, self.judge, self.requests, self._make)
        if self.judge:
            self.judge.join(self.driver)
        self.plan = self.judge and asdict(self.judge.plan())
        world.drivers.append(self)

    @property
    def unmade(self):
        return self.searching * (self.world.count - self.made)

    @property
    def made(self):
        return sum(not trial.request for trial in self.trials.values())

    @property
    def unplaced(self):
        return any(trial.state == "queued" for trial in self.trials.values())

    def end_search(self):
        self.searching = False

    def release(self, groups):
        pass

    def submit(self, evaluator, key, checkpoint, stamp):
        task = key, checkpoint.name, checkpoint.step, stamp
        self.tasks[task] = None
        return task

    def cancel(self, task):
        del self.tasks[task]

    def finished(self, tasks, timeout):
        return [task for task in tasks if (self.tasks[task] or 9e9) <= self.world.fibers.now]

    def result(self, task):
        del self.tasks[task]
        score = self.world.score(task[0], task[2])
        return (self.world.fibers.now, {"score": score}) if score else "it failed"

    def restore(self):
        """Tune's snapshot is old, and makes every unfinished trial pending. Tune restores the newest first."""
        for name, state in self.world.snapshot.items():
            self._add(Trial(self, name, "finished" if state == "finished" else "queued"))
        for request in self.requests.look().additions:
            self.world.user.promise(request.trial_id)
        for trial in reversed(self.trials.values()):
            self._resume(trial)
        self.steering.step()
        self.restoring = False
        self.engine.begin_evicting()

    def _resume(self, trial):
        rows = reconcile(self.writer, trial.key, Named(trial.id, trial.id), self.world.retention)
        trial.last = rows[-1] if rows else {}
        restore(self.driver, self.judge, trial, rows, Resume(), self.world.fibers.now)
        self.steering.restored(trial)

    def _make(self, request):
        """Tune's snapshot may never hear of it."""
        name, source = request.trial_id, request.source
        trial = self._add(Trial(self, name))
        if self.restoring:
            self._resume(trial)
        else:
            self.engine.add(name, TrialState(), self.world.retention, Named(name, name))
            self.world.user.promise(name, source and source["name"] not in self.engine[source["trial"]].checkpoints)
        return trial

    def step(self):
        """Returns whether the sweep is done."""
        world = self.world
        if self.unmade and not self.unplaced:
            name = world.trials[self.made]
            self.engine.add(name, TrialState(), world.retention, Named(name, name))
            world.snapshot[name] = self._add(Trial(self, name)).state
        if self.judge:
            self.judge.review()
        self.driver.stop_idle()
        self._place()
        for trial in [trial for trial in self.trials.values() if trial.actor]:
            self._attend(trial)
        self.requests.poll()
        self.steering.step()
        self.driver.step()
        if world.rng.random() < 0.2:
            world.snapshot = {name: trial.state for name, trial in self.trials.items()}
        if self.unmade or self.ledger.evaluations or not all(map(is_over, self.trials.values())):
            return False
        self.driver.close()
        return self.writer.drain() and not self.engine.commits

    def fail(self, trial, error="its node died"):
        failure = self.driver.failed(trial, Failed(error, self.world.now, kind=LOST))
        trial.leave("failed" if failure.final else "queued")
        if self.judge:
            self.judge.left(trial, completed=False)

    def _add(self, trial):
        self.trials[trial.id] = trial
        if self.judge:
            self.judge.added(trial)
        return trial

    def _place(self):
        now, rungs = self.world.fibers.now, self.driver.rungs
        free = self.world.places - sum(map(bool, [*self.tasks.values(), *(one.actor for one in self.trials.values())]))
        free -= len(self.processes.lingering)
        waiting = [task for task, done in self.tasks.items() if done is None][: max(free, 0)]
        for task in waiting:
            self.tasks[task] = now + self.world.rng.uniform(0.5, 4) + self.world.hangs.seconds(task[0], "evaluation")
            self.processes.sign(task[3], "step")
        ready = [*(rungs.promoted() if rungs else ()), *(one for one in self.trials.values() if one.state == "queued")]
        for trial in [one for one in ready if one.id not in self.driver.attempts][: max(0, free - len(waiting))]:
            last_index = trial.last_index
            self.ledger.check_resume_point(trial)
            latest, newest = self.ledger[trial].latest, self.world.audit.newest[trial.key]
            source = self.steering.starting_point(trial)
            metrics = dict(latest.metrics if latest else source["metrics"] if source else {})
            step = metrics.get("training_iteration", 0)
            if trial.key in self.world.audit.stopped:
                raise Violation(f"{trial.key} starts again after a user stopped it")
            if newest and step < newest.step:
                raise Violation(f"{trial.key} resumes from step {step}, although {newest} is committed")
            self.driver.started(trial, Started(step, {}, now, source), step, f"sweep/{trial.key}")
            self.steering.stop_if_stranded(trial)
            trial.last_index, trial.last = last_index, metrics
            trial.state, trial.actor, trial.unattended = "running", Actor(trial, step), 0
            self.processes.actors[trial.id] = trial.actor

    def _attend(self, trial):
        """Tune hears of a death only through a call, and it has none with a trial that is held."""
        actor, driver = trial.actor, self.driver
        called, trial.called = trial.called, False
        if trial.held_since is not None and not (called and actor.error and self.world.ranks == 1):
            return
        if actor.error:
            return self.fail(trial)
        if actor.result is None:
            return
        (result, note), actor.result, trial.held_since = actor.result, None, self.world.fibers.now
        self.world.idle = 0
        if result is None:
            return trial.carry_out(Order.STOP)
        driver.heard(trial, note or Note(), result["should_checkpoint"])
        order = driver.answer(trial, self.judge and self.judge.judge(trial, result), result)
        result["done"] = driver.attempts[trial.id].phase in (Phase.STOPPING, Phase.STOPPED)
        driver.reported(trial, result, note or Note(), {})
        trial.last = result
        if result["should_checkpoint"]:
            self.writer.flush(trial.key)
            driver.take_commits()
        if order is not Order.HOLD:
            trial.carry_out(order)
