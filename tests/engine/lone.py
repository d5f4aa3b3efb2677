"""Trials that a test moves by hand, through the shipped ledger, engine and writer, on real files."""

from raytrack.engine.evaluations import Evaluations
from raytrack.engine.events import ERROR, Failed, Named, Started
from raytrack.engine.ledger import Ledger
from raytrack.engine.mailbox import Brief, Note, Receipt
from raytrack.engine.pins import Pins
from raytrack.store.reconcile import reconcile
from tests.store.sweeps import Driver, by, local


class Ticking:
    now = 0.0

    def time(self):
        self.now += 1
        return self.now


class Books:
    """A sweep's ledger. ``crash`` replaces it by one that knows only what was stored."""

    def __init__(self, root, retries=3, keep=2, nodes=("a",), evaluators=()):
        self.root = local(root)
        self.retries = retries
        self.retention = by("score", per_trial=keep)
        self.alive = set(nodes)
        self.evaluators = dict.fromkeys(evaluators, 16)
        self.clock = Ticking()
        self.trials = {}
        self.crash()

    def crash(self):
        driver = Driver(self.root)
        self.engine, self.writer = driver.engine, driver.writer
        self.engine.pins = Pins(self.evaluators)
        evaluations = Evaluations(self.evaluators, self.engine, None)
        self.ledger = Ledger(self.engine, self.writer, evaluations, None, Brief("stamp"), self.clock)
        for name in self.trials:
            reconcile(self.writer, name, Named(name, name), self.retention)
        self.engine.begin_evicting()

    def __getitem__(self, name):
        if name not in self.trials:
            self.trials[name] = Trial(self, name)
            reconcile(self.writer, name, Named(name, name), self.retention)
        return self.trials[name]


class Trial:
    is_class = False

    def __init__(self, books, name):
        self.books = books
        self.id = self.key = name
        self.state = "queued"

    @property
    def journal(self):
        return self.books.ledger[self]

    def number_saves(self, last_index):
        pass

    def start(self, node="a"):
        self.step = 0
        if self.journal.latest:
            self.step = self.journal.latest.step
        self.state = "running"
        self.books.ledger.started(self, Started(self.step, {}, self.books.clock.time(), nodes=[node]), self.step)
        return self

    def report(self, save=False, not_finite=None, **metrics):
        """Return the stop for divergence, if any."""
        ledger = self.books.ledger
        self.step += 1
        result = {"training_iteration": self.step, "score": self.step, **metrics}
        note = Note()
        if save:
            folder = self.books.root / self.key / self.journal.next_name
            folder.create()
            folder.write("weights", b"%d" % self.step)
            note = Note(folder.name, Receipt(folder.name, folder.sizes(), not_finite=not_finite))
        stop = ledger.diverged(self, result)
        ledger.reported(self, result, note, {})
        self.books.writer.flush(self.key)
        self.books.writer.step()
        self.books.engine.commits.clear()
        return stop

    def train(self, steps, save=False):
        for _ in range(steps):
            self.report(save)
        return self

    def fail(self, error="MemoryError", kind=ERROR):
        """Return why the failure is final, if it is."""
        books = self.books
        failure = books.ledger.failed(self, Failed(error, books.clock.time(), kind=kind), books.retries, books.alive)
        self.end("failed" if failure.final else "queued")
        return failure.final

    def end(self, state="finished"):
        self.state = state
        self.books.ledger.ended(self, halted=False)
        self.books.writer.drain()
