"""Write experiments through the engine and its writer, in the order that the callback uses them, without Ray."""

import time
from concurrent.futures import Executor, Future

from pyarrow.fs import LocalFileSystem

from raytrack.engine.bookkeeping import Engine
from raytrack.engine.counting import record_outcomes
from raytrack.engine.events import Named, Reported, SessionBegan, Started, StateChanged
from raytrack.passk.outcomes import take_outcomes
from raytrack.policy.objective import Objective
from raytrack.policy.retention import Retention
from raytrack.results import overview
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal
from raytrack.store.reconcile import reconcile
from raytrack.store.settings import retention_fields
from raytrack.store.writer import Writer


def local(path):
    return Folder(LocalFileSystem(), str(path))


def by(metric=None, mode="max", per_trial=None, overall=None):
    return Retention(Objective(metric, mode), per_trial, overall)


class AtOnce(Executor):
    """So that storage's operations come in one order."""

    def submit(self, work, *arguments):
        future = Future()
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class Unleased:
    """These tests leave drivers behind as a crash does, in one process. test_lease.py has the real lease."""

    def check(self):
        pass


class Driver:
    def __init__(self, experiment, lease=None):
        self.engine = Engine()
        self.writer = Writer(experiment, self.engine, lease or Unleased(), background=AtOnce())


class Loop:
    """One trial, restored from what its folder holds."""

    def __init__(self, folder, retention=None, driver=None, config=None, **found):
        self.folder, self.key, self.config = folder, folder.name, config or {}
        self.driver = driver or Driver(Folder(folder.filesystem, folder.path.rpartition("/")[0]))
        self.engine = self.driver.engine
        identity = Named(self.key, f"train_{self.key}")
        reconcile(self.driver.writer, self.key, identity, retention or by("score", per_trial=2), **found)
        self.state = self.engine[self.key]
        self.engine.begin_evicting()
        self.flush()

    def flush(self):
        self.driver.writer.flush(self.key)
        self.driver.writer.step()

    def record(self, event):
        self.engine.record(self.key, event)

    def start(self):
        self.engine.check_resume_point(self.key)
        self.flush()
        self.step = self.state.latest.step if self.state.latest else 0
        self.record(Started(self.step, self.config, time.time()))
        self.flush()
        return self

    def report(self, metrics, save=True, files=("weights", "optimizer"), manifest=None):
        self.step += 1
        outcomes = take_outcomes(metrics)
        self.record(Reported({**metrics, "training_iteration": self.step}))
        record_outcomes(self.engine, self.key, outcomes)
        if save:
            folder = self.folder / self.state.next_name
            folder.create()
            for name in files:
                folder.write(name, b"%d" % self.step)
            self.engine.save_began(self.key, folder.name, time.time())
            self.engine.save_uploaded(self.key, folder.name, manifest)
            self.flush()
        return self

    def scores(self, *scores):
        for score in scores:
            self.report({"score": score})
        return self

    def finish(self):
        self.engine.set_state(self.key, "finished", time.time())
        self.driver.writer.drain()


def describe(root, retention, finished=True, trials=0, scheduler=None, **session):
    journal = Journal((root if isinstance(root, Folder) else local(root)) / "raytrack" / "journal")
    journal.read()
    began = SessionBegan(0, retention_fields(retention), scheduler or {}, trials=trials, **session)
    journal.append([began, StateChanged("finished", 0)] if finished else [began])


def steps_on_disk(trial):
    return sorted(int(file.read_text()) for file in trial.glob("checkpoint_*/weights"))


def write_overview(root, objectives):
    (local(root) / "raytrack").write(overview.OVERVIEW, overview.build(local(root), objectives))
