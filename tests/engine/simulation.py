"""One seeded schedule of a small sweep, through the driver, judges, mailbox, workers' side and storage that ship.

Drivers crash, stall and come in twos. Storage fails, fills up, takes requests that it reports as failed, drops files
and lets a checkpoint rot. Workers and evaluators hang. Workers die, get notices, and upload slowly or never.
Mail is lost, and comes late. A user stops, adds and forks trials.
"""

import math
import random
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from raytrack.engine.bookkeeping import Engine
from raytrack.engine.commands import Delete, ListFiles, Store
from raytrack.engine.driver import Driver
from raytrack.engine.events import Reported
from raytrack.engine.mailbox import Outbox
from raytrack.results.stored_trial import StoredTrial
from raytrack.scheduling.budget import spend
from raytrack.scheduling.counted import CountedHalving
from raytrack.scheduling.halving import Halving
from raytrack.scheduling.interventions import Steering
from raytrack.scheduling.judge import Judge
from raytrack.scheduling.planned import Planned
from raytrack.store import lease
from raytrack.store.folder import Folder
from raytrack.store.lease import Lease, LeaseHeld, LeaseLost
from tests.engine import tune, workers
from tests.engine.audit import FILES, Audit, Violation
from tests.engine.fibers import Fibers
from tests.engine.hangs import Hangs
from tests.engine.storage import Connection, Crash
from tests.engine.user import User
from tests.store.sweeps import by

TROUBLED_MOVES, MOST_MOVES = 40, 1500
LONGEST_MOVE = 120  # Seconds. While nothing is reported, time passes ever faster.
LONGEST_HOLD, LONGEST_UPLOAD = 600, 7200  # As the manual has them.
PLAN = spend(3.3, 6, finalists=0)
RATES = {
    **{"crash": 0.004, "failure": 0.05, "drop": 0.3, "outage": 0.1, "full disk": 0.05, "rival": 0.05, "rot": 0.4},
    **{"death": 0.1, "notice": 0.1, "request": 0.03, "slow upload": 0.1, "stuck upload": 0.02},
    **{"lost mail": 0.4, "late mail": 0.4, "post failure": 0.1},
}


class PlannedInASpace(Planned):
    """It has one hyperparameter, which rises with a trial's number. So it gives allowances."""

    def points_of(self, trial_ids):
        return [0], np.array([[int(key[1:]) / self.trials] for key in trial_ids])


class World:
    """``choices`` fix what the seed would choose."""

    def __init__(self, seed, **choices):
        rng = self.rng = random.Random(seed)
        self.seed, self.fibers = seed, Fibers(rng, self.advance)
        self.scheduler = rng.choice(["none", "patience", "halving", "halving", "plan"])
        self.style = rng.choice(["checked", "plain", "background", "background"])
        self.scoring = rng.choice(["loop", "evaluator", "loop" if self.style == "plain" else "later"])
        self.ranks = 1 if self.style == "plain" else rng.choice([1, 1, 2])
        self.places, self.stride, self.runs_on = rng.randint(1, 3), rng.choice([1, 1, 2]), rng.random() < 0.3
        self.keep, self.overall = rng.randint(1, 2), rng.random() < 0.4
        self.rates = {name: rate * rng.choice([0, 0, 0.3, 1]) for name, rate in RATES.items()}
        scheduler = choices.get("scheduler", self.scheduler)
        self.can_save, self.gives_signs, self.longest_move = True, False, LONGEST_MOVE
        self.counts_validations = seed % 3 == 1  # Not by the dice, which would change what every seed gives.
        self.count, self.steps = {"plan": (PLAN.trials, 6), "halving": (3, 4)}.get(scheduler, (2, 4))
        vars(self).update(choices)
        self.trials = [f"t{at}" for at in range(self.count)]
        self.retention = by("score", overall=self.keep) if self.overall else by("score", per_trial=self.keep)
        self.files, self.snapshot, self.moves, self.idle = {}, {}, 0, 0
        self.outage = self.disk_is_full = False
        self.audit = Audit(self.files, self.trials, self.keep, self.overall)
        self.drivers, self.holder, self.stalled = [], None, None
        self.dropped, self.seen = set(), Counter([self.scheduler, self.style, self.scoring, f"{self.ranks} ranks"])
        self.user, self.hangs = User(self), Hangs(self)

    @property
    def now(self):
        return self.fibers.now

    def make_judge(self):
        if self.scheduler == "halving" and self.counts_validations:
            self.seen["counted"] += 1
            return CountedHalving("score", [1, 2], max_t=4, reduction_factor=2)
        return {
            "none": lambda: None,
            "patience": partial(Judge, "score", patience=1),
            "halving": partial(Halving, "score", max_t=4, grace_period=1, reduction_factor=2),
            "plan": partial(PlannedInASpace if self.seed % 2 else Planned, PLAN, "score"),
        }[self.scheduler]()

    def score(self, trial, step):
        """The same for every rank and attempt. Some validations give none."""
        draw = hash((self.seed, self.trials.index(trial), step, 7.3)) % 1009 / 1009
        return draw + 0.01 if draw > 0.1 or self.scheduler == "plan" else None

    def saves_at(self, trial, step):
        return self.stride > 1 or hash((self.seed, step, self.trials.index(trial), 1.7)) % 10 < 6

    def upload_seconds(self):
        return 1e9 if self.chance("stuck upload") else 400 if self.chance("slow upload") else self.rng.uniform(0.1, 4)

    def is_abandoned(self, save):
        return self.holder is not None and save.name in self.holder.engine[save.trial].abandoned

    def chance(self, name):
        happens = self.moves < TROUBLED_MOVES and self.rng.random() < self.rates.get(name, 0)
        if happens:
            self.seen[name] += 1
        return happens

    def advance(self, seconds):
        before, self.fibers.now = self.now, self.now + seconds
        renews = self.holder and self.holder is not self.stalled and not self.holder.connection.dead
        if renews and before // lease.RENEW_SECONDS != self.now // lease.RENEW_SECONDS:
            with suppress(Exception, Crash):
                self.holder.lease.renew()
        if self.stalled is None:
            self.fibers.run()

    def written(self, connection, path):
        self._only_the_holder(connection, path)
        self.audit.stored(path)

    def deleted(self, connection, path):
        self._only_the_holder(connection, path)
        if "checkpoint_" in path:
            self.audit.check()

    def _only_the_holder(self, connection, path):
        if "/lease/" not in path and connection not in (self.user.connection, self.holder and self.holder.connection):
            raise Violation(f"a driver that does not hold the lease changed {path}")

    def launch(self):
        """A driver that takes over leaves the old one to go on, as far as it gets."""
        driver, old = tune.Tune(self, self.rng.choice("ab")), self.holder
        try:
            driver.lease.acquire()
            self.holder = driver
            self.bury(old)
            driver.restore()
        except LeaseHeld:
            driver.connection.dead = True
            self.seen["drivers refused"] += 1
        except (OSError, LeaseLost, Crash):
            driver.connection.dead = True
        if old and self.holder is not old and not old.connection.dead:
            self.seen["takeovers from a live driver"] += 1
            with suppress(LeaseLost, Crash):
                for key in old.driver.attempts:
                    old.engine.record(key, Reported({"training_iteration": 99}))
                old.writer.drain()
            old.connection.dead = True

    def bury(self, driver):
        """A driver's actors end with it."""
        for actor in {save.writer: None for save in self.audit.saves.values()}:
            actor.kill()
        for trial in driver.trials.values() if driver else ():
            trial.leave("queued")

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
            self.moves, self.idle = self.moves + 1, self.idle + 1
            if self.moves > MOST_MOVES:
                raise Violation("the sweep does not end")
            self.advance(min(self.longest_move, self.rng.uniform(0.5, 3) * 2 ** min(9, max(0, self.idle - 6))))
            lasts = self.moves < TROUBLED_MOVES and self.rng.random() < 0.7
            self.outage = self.chance("outage") or (self.outage and lasts)
            self.disk_is_full = self.chance("full disk") or (self.disk_is_full and lasts)
            if self.moves < TROUBLED_MOVES:
                self.user.act()
            if self.holder is None or self.holder.connection.dead:
                self.bury(self.holder)
                if self.chance("rot"):
                    self.rot()
                self.launch()
            elif self.chance("rival"):
                self.stalled = self.holder if self.rng.random() < 0.5 else None
                self.launch()
                self.stalled = None
            else:
                try:
                    self.disturb(self.holder)
                    done = self.holder.step()
                    self.check_holds(self.holder)
                    if done and self.user.added.keys() - self.holder.trials.keys():
                        self.seen["requests left for a resume"] += 1
                        done, self.holder.connection.dead = False, True
                except (Crash, LeaseLost):
                    self.holder.connection.dead = True
        self.audit.check()
        self.check_end()
        return self.seen

    def disturb(self, sweep):
        if running := [trial for trial in sweep.trials.values() if trial.actor]:
            trial = self.rng.choice(running)
            if self.chance("death"):
                trial.actor.kill()
                trial.actor.error = True
            elif self.chance("notice") and not sweep.driver.attempts[trial.id].notice:
                sweep.driver.notice(trial, "its node was drained")
        if sweep.trials and self.chance("request"):
            self.user.stop(self.rng.choice(list(sweep.trials)))

    def check_holds(self, sweep):
        for trial in sweep.trials.values():
            if trial.actor and trial.held_since is not None:
                trial.unattended = trial.unattended + 1 if trial.actor.error else 0
                trial.actor.uploaded_at = self.now if trial.actor.uploads else trial.actor.uploaded_at
                idle, held = self.now - max(trial.held_since, trial.actor.uploaded_at), self.now - trial.held_since
                if trial.unattended > 3 or max(idle, held - LONGEST_UPLOAD) > LONGEST_HOLD + 8 * LONGEST_MOVE:
                    raise Violation(f"{trial.id} holds its resources for nothing")

    def check_end(self):
        """Through raytrack's reader: each step once, and nothing left but what must stay or is said to be in doubt."""
        wanted, reached = self.audit.must_exist(), {}
        if self.holder.processes.lingering:
            raise Violation("an actor that hangs outlives the sweep")
        for key in self.holder.trials:
            trial = StoredTrial(Folder(Connection(self, faulty=False), f"sweep/{key}"))
            steps = [row["training_iteration"] for row in trial.rows]
            short = self.audit.begins[key] + len(steps) < self.steps
            if not self.audit.is_in_order(key, steps) or (
                short and not (trial.state.stop or trial.state.state in ("halted", "failed"))
            ):
                raise Violation(f"the history of {key} is {steps}")
            if trial.state.state == "failed" and self.rates:
                raise Violation(f"{key} has failed for good, though its troubles pass")
            self.user.check(key, trial.state)
            self.check_count(key, trial.state)
            reached[key], kept = len(steps), trial.state.checkpoints
            whole = {name for name, one in kept.items() if trial.is_whole(one)}
            owed = {name for name in whole if kept[name].awaits_its_loop}
            if whole != {one.name for one in wanted if one.trial == key} | owed:
                raise Violation(f"{key} ends with {sorted(whole)}, and should with {wanted}")
            stray = {save.name for save in self.audit.saves.values() if save.trial == key and save.stray}
            if left := {name for name in trial.folder.folders() if name != "journal"} - kept.keys() - stray:
                raise Violation(f"{key} ends with the folders {sorted(left)}, which nothing accounts for")
        if self.scheduler == "plan":
            self.check_plan([steps for key, steps in reached.items() if key not in self.user.added])
        for driver in self.drivers:
            with suppress(Crash):
                driver.lease.release()

    def check_count(self, key, state):
        """A trial is ranked at rung n by its n-th score. Late scores can be lost, and a fork has its parent's too."""
        if isinstance(self.holder.judge, CountedHalving) and self.scoring == "loop" and not self.user.added.get(key):
            scores = [self.score(key, step) for step in range(self.stride, self.steps + 1, self.stride)]
            valid = [score for score in scores if score is not None and math.isfinite(score)]
            for decision in state.decisions:
                if decision.cause == "rung" and [decision.score] != valid[int(decision.rung) - 1 : int(decision.rung)]:
                    raise Violation(f"{key} has the scores {valid}, and was judged by {decision}")

    def check_plan(self, reached):
        """A trial whose checkpoint was lost cannot pause, and is stopped only at its next report."""
        unsaved = any(
            self.seen[name]
            for name in ("dropped files", "full disk", "failure", "slow upload", "stuck upload", "death", "hangs")
        )
        if sum(reached) > PLAN.most_t + self.places * unsaved:
            raise Violation(f"the plan's trials took {reached} steps, of {PLAN.most_t:g}")
        if reached.count(self.steps) + self.seen["request"] < PLAN.stages[-1].trials:
            raise Violation(f"the plan's trials ended at {reached}")


def _deletes_first(self, key, now=float("inf"), next_command=Engine.next_command):
    command = next_command(self, key, now)
    return (
        Delete(key, next(iter(self[key].discarded))) if isinstance(command, Store) and self[key].discarded else command
    )


def _trusts_uploads(self, command, answer=None, done=Engine.done):
    saving = isinstance(command, ListFiles) and command.name in self[command.trial].saving
    done(self, command, dict.fromkeys(FILES, 1) if saving else answer)


def _ranks_unstored(self, key, event, record=Engine.record):
    record(self, key, event)
    self._trials[key].rank_unstored = False


def _sends_once(self, letter, add=Outbox.add):
    add(self, letter)
    self.mail = replace(self.mail, first=self.mail.first + 1, letters=())


def _times_out(self, on_slow):
    return workers.Ranks(self.fibers, self.rank, self.groups, "saves")


def _stops_all_at_the_budget(self, reporting, result, keep_to_budget=Planned._keep_to_budget):
    with patch.object(type(PLAN), "stages", [replace(PLAN.stages[-1], trials=0)]):
        keep_to_budget(self, reporting, result)


def _pins_until_the_commit(self, origins=Steering.origins):
    with patch.object(Engine, "unstored", lambda self, key: ()):
        return origins(self)


PLANTED = {
    "lets a fork's checkpoint go before its own is stored": (Steering, "origins", _pins_until_the_commit),
    "starts a fork from nothing": (Steering, "stop_if_stranded", lambda self, trial: None),
    "judges a fork at a rung behind it": (Steering, "_time_of", lambda self, source: None),
    "deletes before the journal is stored": (Engine, "next_command", _deletes_first),
    "commits without listing the files": (Engine, "done", _trusts_uploads),
    "ranks a checkpoint that is not stored": (Engine, "record", _ranks_unstored),
    "writes on a lapsed lease": (Lease, "check", lambda self: None),
    "waits at a rung for a worker that is dead": (tune.Trial, "has_workers", lambda self: True),
    "leaves it to Tune to end an actor that hangs": (Driver, "_may_hang", lambda self, attempt: False),
    "sends a letter only once": (Outbox, "add", _sends_once),
    "sends no receipt once a rank has been slow": (workers.Ranks, "another", _times_out),
    "lets overruns spend the finalists' budget": (Planned, "_keep_to_budget", _stops_all_at_the_budget),
}


def first_violation(seeds, planted=None):
    """The first seed that fails, with what went wrong."""
    with patch.object(*PLANTED[planted]) if planted else nullcontext():
        for seed in seeds:
            try:
                World(seed).run()
            except Violation as violation:
                return seed, str(violation)
    return None
