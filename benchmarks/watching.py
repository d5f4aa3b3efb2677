"""What hangs, failures and divergence waste, what the watchdog costs healthy sweeps, and what it adds to a step.

The sweeps are simulated around the shipped ``Watchdog`` with its defaults, ``why_final`` and the rule for divergence.
Stock Ray is modelled: it retries every error up to the same limit, and a trial's time limit ends a hang.
"""

import argparse
import heapq
import math
import random
import time
from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace

from benchmarks.common import table
from raytrack.engine.events import ERROR, STALL, Failed
from raytrack.engine.mailbox import Sign
from raytrack.engine.retrying import stalls_at, why_final
from raytrack.engine.watchdog import Watchdog
from raytrack.inside import signs
from raytrack.policy import divergence
from raytrack.policy.silence import FLOOR_SECONDS, Pace

RETRIES = 3  # The default of ``--retries``.
TICK = 100.0  # Seconds between the driver's looks here.
KILL_SECONDS = 30.0
TAILS = {  # Each has a median of 1.
    "lognormal, sigma 0.5": lambda rng: rng.lognormvariate(0, 0.5),
    "lognormal, sigma 1": lambda rng: rng.lognormvariate(0, 1),
    "Pareto, alpha 2": lambda rng: rng.paretovariate(2) / 2 ** (1 / 2),
    "Pareto, alpha 1.5": lambda rng: rng.paretovariate(1.5) / 2 ** (1 / 1.5),
}


@dataclass
class Trial:
    """How long each part takes, in every attempt. A validation and a save follow each step that ``validations`` has."""

    start: float
    steps: list[float]
    validations: dict[int, float]
    save: float
    hangs_at: int | None = None
    hangs_again: bool = False
    fails_at: int | None = None
    diverges_at: int | None = None

    @property
    def length(self):
        return self.start + sum(self.steps) + sum(self.validations.values()) + self.save * len(self.validations)


class Stalled(Exception):
    pass


class OutOfTime(Exception):
    pass


class Sweep:
    """Runs trials on so many places. With a ``time_limit`` it is stock Ray. It is the watchdog's clock and post."""

    def __init__(self, trials, places, announces, time_limit=None):
        self.now, self.queue, self.places = 0.0, list(trials), places
        self.announces, self.time_limit = announces, time_limit  # A trainer announces its validations and saves.
        self.watchdog = Watchdog(None, "", self, None, SimpleNamespace(pace=Pace), self)
        self.counts = Counter()

    def monotonic(self):
        return self.now

    time = monotonic

    def get(self, address):
        return None

    def run(self):
        events = [(0.0, number, self._place()) for number in range(self.places)]
        while events:
            self.now, number, place = heapq.heappop(events)
            seconds = next(place, None)
            if seconds is not None:
                self.counts["held"] += seconds
                heapq.heappush(events, (self.now + seconds, number, place))
        self.counts["hours"] = self.now / 3600
        return self.counts

    def _place(self):
        while self.queue:
            run = SimpleNamespace(began=self.now, failures=[], saved=0, step=0, has_hung=False, useful={})
            yield from self._trial(self.queue.pop(0), run)
            self.counts["useful"] += sum(run.useful.values())

    def _trial(self, trial, run):
        while True:
            run.step, run.watch = run.saved, self.watchdog.begin(is_resumed=run.saved > 0)
            try:
                yield from self._attempt(trial, run)
                return
            except OutOfTime:
                self.counts["cut short"] += 1
                return
            except MemoryError:
                failure = Failed("CUDA out of memory", self.now, kind=ERROR)
            except Stalled:
                self.counts["stalls"] += 1
                failure = Failed(run.watch.stall, self.now, kind=STALL, silent=run.watch.silent)
                yield KILL_SECONDS
            failure = replace(failure, step=run.step, global_step=run.step, saved=run.saved or None)
            if self.time_limit:
                is_final = len(run.failures) >= RETRIES
            else:
                is_final = why_final(run.failures, failure, RETRIES) is not None
            run.failures.append(failure)
            if is_final:
                self.counts["failed"] += 1
                return

    def _attempt(self, trial, run):
        """Each part is useful once, unless the weights have diverged. A failed trial's last steps count as useful."""
        streak = divergence.Streak()
        yield from self._work(run, trial.start)
        run.useful["start"] = trial.start
        for step in range(run.saved + 1, len(trial.steps) + 1):
            began = self.now
            if step == trial.hangs_at and (trial.hangs_again or not run.has_hung):
                run.has_hung = True
                yield from self._work(run, math.inf)
            yield from self._work(run, trial.steps[step - 1])
            if step == trial.fails_at:
                raise MemoryError
            validates = step in trial.validations
            if validates:
                yield from self._work(run, trial.validations[step], signs.VALIDATION)
                yield from self._work(run, trial.save, signs.SAVE)
                self._sign(run, signs.STEP)
            self.watchdog.progress(run.watch)
            self.watchdog.reported(run.watch, step == len(trial.steps), validates)
            run.step = step
            if validates:
                run.saved = step
                self.watchdog.saved(run.watch)

            has_diverged = trial.diverges_at is not None and step >= trial.diverges_at
            if not has_diverged:
                run.useful[step] = self.now - began
            if trial.diverges_at and not self.time_limit:
                streak = divergence.observe(streak, {"loss": math.nan if has_diverged else 1 / step}, step)
                if streak.verdict:
                    return
        self.watchdog.validated()

    def _sign(self, run, doing):
        if self.announces:
            self.watchdog.progress(run.watch)
            run.watch.sign = Sign(0, doing)

    def _work(self, run, seconds, doing=None):
        if doing:
            self._sign(run, doing)
        while seconds > 0:
            yield min(seconds, TICK)
            seconds -= TICK
            if self.time_limit:
                if self.now - run.began > self.time_limit:
                    raise OutOfTime
                continue
            run.watch.count(self.now)
            may_have_stalled = run.watch.silent >= FLOOR_SECONDS
            if may_have_stalled and self.watchdog.has_stalled(run.watch, False, stalls_at(run.failures, run.step)):
                raise Stalled


def make_trials(rng, count, steps, median, tail, period, validation_steps, spread):
    """Configs differ in speed by up to ``spread`` either way. A validation varies by 20%, and a start by half."""
    start, save = rng.uniform(60, 1200), rng.uniform(5, 180)
    trials = []
    for _ in range(count):
        own = median * spread ** rng.uniform(-1, 1)
        validations = {at: own * validation_steps * rng.uniform(0.8, 1) for at in range(period, steps + 1, period)}
        lengths = [own * TAILS[tail](rng) for _ in range(steps)]
        trials.append(Trial(start * rng.uniform(0.5, 1.5), lengths, validations, save))
    return trials


def healthy(schedules):
    """The last tail shows the limit. There one step in 100,000 is over 1,000 times the median, and is so again."""
    *tails, extreme = TAILS
    counts = {tail: Counter() for tail in TAILS}
    for seed in range(schedules):
        tail = tails[seed % len(tails)]
        counts[tail].update(_healthy_sweep(seed, tail))
    for seed in range(schedules // 4):
        counts[extreme].update(_healthy_sweep(seed, extreme))
    rows = [_healthy_row(tail, counts[tail]) for tail in tails]
    rows.append(_healthy_row("these together", sum((counts[tail] for tail in tails), Counter())))
    rows.append(_healthy_row(extreme, counts[extreme]))
    table(rows, ["healthy steps", "schedules", "attempts killed", "trials failed", "time lost"])


def _healthy_sweep(seed, tail):
    """6 trials of 100 steps, with a median of 5 s to 5 min. Each validation is as long as 1 to 100 steps."""
    rng = random.Random(f"{tail} {seed}")
    median = 5 * 60 ** rng.random()
    trials = make_trials(rng, 6, 100, median, tail, rng.choice([10, 25, 50, 100]), rng.uniform(1, 100), 2)
    return Sweep(trials, rng.choice([1, 2, 3, 6]), rng.random() < 0.5).run() + Counter(schedules=1)


def _healthy_row(name, counts):
    return [name, f"{counts['schedules']:,}", counts["stalls"], counts["failed"], f"{max(0, _waste(counts)):.3%}"]


def _waste(counts):
    return 1 - counts["useful"] / counts["held"]


def troubled_day(rng, hangs, lasting_hangs, failures, divergences):
    """24 trials of about 7 hours, on 8 places. A hang can come in the start, and half of the failures come at once."""
    steps = 250
    trials = make_trials(rng, 24, steps, 70, "lognormal, sigma 0.5", 25, rng.uniform(2, 15), 1.3)
    troubled = iter(rng.sample(trials, len(trials)))
    for number in range(hangs + lasting_hangs):
        trial = next(troubled)
        trial.hangs_at, trial.hangs_again = rng.randint(1, steps), number >= hangs
    for _ in range(failures):
        next(troubled).fails_at = rng.choice([1, rng.randint(1, steps)])
    for _ in range(divergences):
        next(troubled).diverges_at = rng.randint(2, steps)
    return trials


def waste(days):
    mixes = {
        "4 hangs, 3 certain failures, 3 divergences": (4, 0, 3, 3),
        "the same, and 1 trial that always hangs at one step": (4, 1, 3, 3),
        "only 4 hangs": (4, 0, 0, 0),
        "only 1 trial that always hangs at one step": (0, 1, 0, 0),
        "only 3 certain failures": (0, 0, 3, 0),
        "only 3 divergences": (0, 0, 0, 3),
    }
    rows = []
    for name, mix in mixes.items():
        ours, tight, loose = Counter(), Counter(), Counter()
        for seed in range(days):
            trials = troubled_day(random.Random(seed), *mix)
            longest = max(trial.length for trial in trials)
            ours.update(Sweep(trials, 8, announces=seed % 2 == 0).run())
            tight.update(Sweep(trials, 8, False, time_limit=1.1 * longest).run())
            loose.update(Sweep(trials, 8, False, time_limit=2 * longest).run())
        row = [name, f"{ours['hours'] / days:.0f} h", f"{_waste(ours):.1%}"]
        for stock in (tight, loose):
            row += [f"{_waste(stock):.1%}", f"{_waste(ours) / _waste(stock):.2f}"]
        rows.append(row)
    limits = ["stock, limit 1.1x the longest trial", "ratio", "stock, limit 2x", "ratio"]
    table(rows, ["GPU time wasted, of 24 trials", "sweep", "raytrack", *limits])


def cost_of_a_step(steps=200_000):
    """In CPU time: the signs of a step with 5 spans and a report, and what the driver does for that report."""
    watchdog = Watchdog(None, "", SimpleNamespace(get=lambda address: None), None, SimpleNamespace(pace=Pace), time)
    watch = watchdog.begin()

    def in_the_loop():
        for _ in range(11):
            signs.give()
        signs.end(watch)

    def in_the_driver():
        watchdog.progress(watch)
        watchdog.reported(watch, False, False)
        if watchdog.is_due():
            watchdog.has_stalled(watch, False, 0)

    rows = []
    for name, work in [("in the training loop", in_the_loop), ("in the driver", in_the_driver)]:
        began = time.process_time()
        for _ in range(steps):
            work()
        rows.append([name, f"{1000 * (time.process_time() - began) / steps:.4f} ms"])
    table(rows, ["the watchdog adds to a step", "CPU time"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=100)
    parser.add_argument("--schedules", type=int, default=10_000)
    arguments = parser.parse_args()
    cost_of_a_step()
    waste(arguments.days)
    healthy(arguments.schedules)


if __name__ == "__main__":
    main()
