"""What must hold of a simulated sweep. It reads the records as plain JSON, and shares no code with the engine."""

import re
from dataclasses import dataclass, field

import orjson

FILES = ("weights", "optimizer", "rng")
_RECORD = re.compile(r"sweep/(t\d+|added_\w+)/journal/(?:\d+/)?(\d+)\.jsonl")


class Violation(BaseException):
    """Not an Exception, which the writer would take for a storage fault."""


@dataclass(eq=False)
class Save:
    """The truth about one checkpoint's folder."""

    trial: str
    name: str
    step: int
    score: float | None
    order: float
    writer: object = field(repr=False)
    whole: bool = False
    stray: bool = False  # It was written to after raytrack had given it up.

    @property
    def paths(self):
        return [f"sweep/{self.trial}/{self.name}/{file}" for file in FILES]


class Audit:
    def __init__(self, files, trials, keep, overall):
        self.files, self.keep, self.overall = files, keep, overall
        self.saves = {}
        self.excused = set()  # Evicted, rightly, for a checkpoint that has rotted since.
        self._records, self.steps, self.committed, self.evicted, self.newest = {}, {}, {}, {}, {}
        self.begins, self.additions = {}, {}
        self.origins = {}  # By fork: the checkpoint that a driver has undertaken to keep for it.
        self.finished, self.stopped = set(), set()
        for trial in trials:
            self.expect(trial, 0)

    def expect(self, trial, after):
        self._records[trial], self.evicted[trial], self.begins[trial] = {}, set(), after
        self.fold(trial)

    def is_in_order(self, trial, steps):
        return steps == list(range(self.begins[trial] + 1, self.begins[trial] + len(steps) + 1))

    def stored(self, path):
        if match := _RECORD.fullmatch(path):
            self._records[match[1]][int(match[2])] = [
                orjson.loads(line) for line in self.files[path][0].splitlines()[1:]
            ]
            self.fold(match[1])

    def fold(self, trial):
        steps, committed, standing, additions = [], [], set(), 0
        for event in (event for _, record in sorted(self._records[trial].items()) for event in record):
            kind, save = event["event"], self.saves.get((trial, event.get("name")))
            if kind == "start":
                steps = [step for step in steps if step <= event["step"]]
                standing = {one for one in standing if one.step <= event["step"]}
            elif kind == "row":
                steps.append(event["metrics"]["training_iteration"])
            elif kind == "saving" and save:
                save.order = event["time"]
                standing.add(save)
            elif kind == "checkpoint" and event["resumable"]:
                committed.append(save)
                if save and save.score is None:  # At a rung, a late score comes in the checkpoint's own report.
                    save.score = event["metrics"].get("score")
            elif kind == "evaluation" and save:
                save.score = event["metrics"].get("score", save.score)
            elif kind == "added":
                additions += 1
            elif kind == "decision" and event["cause"] == "user":
                self.stopped.add(trial)
            elif kind == "evict":
                self.evicted[trial].add(save)
            elif kind == "state" and event["state"] == "finished":
                self.finished.add(trial)
        self.steps[trial], self.committed[trial], self.additions[trial] = steps, committed, additions
        self.newest[trial] = max(self._sound(standing.intersection(committed)), key=lambda one: one.order, default=None)

    def must_exist(self):
        everything = [one for group in self.committed.values() for one in group]
        groups = [everything] if self.overall else self.committed.values()
        best = [one for group in groups for one in sorted(self._sound(group), key=_rank)[-self.keep :]]
        newest = [one for trial, one in self.newest.items() if one and not (self.overall and trial in self.finished)]
        forks = [fork for fork in self.origins if not (self.committed[fork] or fork in self.finished)]
        return {*best, *newest, *self._sound(self.origins[fork] for fork in forks)}

    def check(self):
        for trial, steps in self.steps.items():
            if not self.is_in_order(trial, steps):
                raise Violation(f"the history of {trial} is {steps}")
            if partial := [one for one in self.committed[trial] if not (one.whole or one in self.excused)]:
                raise Violation(f"{partial[0]} is committed, and was never whole")
        for one in self.must_exist():
            if not all(path in self.files for path in one.paths):
                raise Violation(f"{one} is among the best, the newest or the forks' origins, and is gone")

    def _sound(self, saves):
        return [one for one in saves if one.whole and one not in self.excused]


def _rank(save):
    """Of equal scores, the trial that was made first wins, and then its newer checkpoint."""
    if save.score is None:
        return False, 0, [], save.order
    return True, save.score, [-ord(letter) for letter in save.trial], save.order
