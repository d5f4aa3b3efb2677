"""Write experiments through the storage layer alone, in the order that the callback uses it."""

from dataclasses import asdict

from pyarrow.fs import LocalFileSystem

from raytrack.policy.retention import Retention
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal
from raytrack.store.keeper import Keeper
from raytrack.store.ledger import Ledger
from raytrack.store.trial_log import checkpoint_name


def local(path):
    return Folder(LocalFileSystem(), str(path))


class Writer:
    def __init__(self, folder, retention=None, keeper=None, config=None):
        self.ledger = Ledger(folder, folder.name, f"train_{folder.name}")
        self.keeper = keeper or Keeper()
        self.config = config or {}
        self.ledger.reconcile({})
        self.keeper.watch(self.ledger, retention or Retention("score", per_trial=2))
        self.keeper.prune(self.ledger)

    def start(self):
        latest = self.ledger.log.latest
        self.step = latest.step if latest else 0
        self.ledger.clear_orphans()
        self.ledger.record({"event": "start", "step": self.step, "config": self.config, "source": None, "time": 0})
        self.ledger.commit()
        return self

    def report(self, metrics, save=True):
        self.step += 1
        metrics = {**metrics, "training_iteration": self.step}
        self.ledger.record({"event": "row", "metrics": metrics})
        if save:
            folder = self.ledger.folder / checkpoint_name(self.ledger.log.last_index + 1)
            folder.create()
            for name in ("weights", "optimizer"):
                folder.write(name, b"%d" % self.step)
            self.ledger.add_checkpoint(folder.name, metrics)
            self.keeper.prune(self.ledger)

    def scores(self, *scores):
        for score in scores:
            self.report({"score": score})
        return self

    def finish(self):
        self.ledger.set_state("finished")
        self.keeper.prune(self.ledger)
        self.ledger.compact()


def describe(root, retention, finished=True, trials=0, scheduler=None):
    journal = Journal(local(root) / "raytrack" / "journal")
    session = {"retention": asdict(retention), "scheduler": scheduler or {}, "trials": trials, "time": 0}
    journal.add({"event": "session", **session})
    if finished:
        journal.add({"event": "state", "state": "finished", "time": 0})
    journal.commit()


def steps_on_disk(trial):
    return sorted(int((folder / "weights").read_text()) for folder in trial.glob("checkpoint_*"))
