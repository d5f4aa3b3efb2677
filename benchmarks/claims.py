"""How often the report's verdicts are wrong or right, and how near its expected score comes to the truth.

A sweep is 12 trials of 20 validations, each of pass@4 from 8 rollouts of 200 prompts, unless its name says otherwise.
The prompts' chances of passing are Beta(1, 3), and a gain raises the log-odds of them all alike. The peer is the plain
paired test, and the winner's own score.

The sweeps go through the functions that the report calls. A few of them are also stored and read back, and must then
give the same results.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.common import table
from raytrack import pass_at_k, score_rollouts
from raytrack.passk.intervals import interval
from raytrack.passk.luck import rollout_noise
from raytrack.results.answer import answer
from raytrack.results.choices import Contest, Pick
from raytrack.results.comparison import paired
from raytrack.results.curves import Point
from raytrack.results.expected import Expected, expected_of
from raytrack.results.leaderboard import leaderboard
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.training_effect import Gains, gains_of
from raytrack.store import outcomes
from tests.store.sweeps import Loop, by, describe, local

GAIN = 0.08


def no_gain(trial, progress):
    return 0 * trial * progress


@dataclass(frozen=True)
class Setting:
    """``gain`` gives the share of ``GAIN`` from a trial's place and its progress, which both run from 0 to 1."""

    gain: Callable = no_gain
    trials: int = 12
    validations: int = 20
    prompts: int = 200
    n: int = 8
    k: int = 4
    difficulty: tuple[float, float] = (1, 3)
    drift: float = 0  # Training swaps this share of the prompts' chances among them at each step, and gains nothing.
    halving: bool = False
    save_every: int = 1
    shared_start: bool = False  # Every trial has the very same first validation.
    runs: np.ndarray | None = None  # Real chances, by config, validation and prompt.


NO_GAIN = {
    "no model changes": Setting(),
    "one first validation for all": Setting(shared_start=True),
    "halving, 27 trials of 10": Setting(trials=27, validations=10, halving=True),
    "every fifth is saved": Setting(save_every=5),
    "2 validations": Setting(validations=2),
    "2 trials of 3": Setting(trials=2, validations=3),
    "30 prompts": Setting(prompts=30),
    "4 rollouts": Setting(n=4),
    "rare passes": Setting(difficulty=(0.3, 50)),
    "models drift, and gain nothing": Setting(drift=0.03),
}
GAINS = {
    "one trial, at once": Setting(lambda trial, progress: (trial == 1) * (progress > 0)),
    "one trial, gradually": Setting(lambda trial, progress: (trial == 1) * progress),
    "all trials, gradually": Setting(lambda trial, progress: progress + 0 * trial),
    "from 0 to 8 points, gradually": Setting(lambda trial, progress: trial * progress),
    "the same, under halving": Setting(lambda trial, progress: trial * progress, 27, 10, halving=True),
    "one trial, at its last validation alone": Setting(lambda trial, progress: (trial == 1) * (progress == 1)),
}


@dataclass
class Sweep:
    setting: Setting
    chances: np.ndarray  # By trial, validation and prompt.
    passes: np.ndarray
    lengths: np.ndarray  # How many validations each trial got to.
    scores: np.ndarray

    def is_saved(self, index):
        return (index + 1) % self.setting.save_every == 0

    def outcomes(self, trial, step):
        prompts = self.passes.shape[-1]
        ids = pa.array(np.arange(prompts))
        return outcomes.of(str(trial), step, ids, np.full(prompts, self.setting.n), self.passes[trial, step - 1])

    def truth(self, pick):
        return true_score(self.chances[int(pick.trial_id), pick.point.step - 1], self.setting.k)

    def is_as_good(self, pick, winner):
        """Models that drift are all equal on unseen prompts."""
        return self.setting.drift > 0 or self.truth(pick) >= self.truth(winner) - 1e-9


@dataclass
class Claims:
    winner: Pick
    expected: Expected
    gains: Gains | None
    beaten: list[Pick]  # The trials that are not marked as ties.
    plainly_gained: bool


def true_score(chances, k):
    return (1 - (1 - chances) ** k).mean(-1)


@cache
def _estimates(n, k):
    return pass_at_k(n, np.arange(n + 1), k)


def draw_chances(setting, rng):
    if setting.runs is not None:
        return setting.runs[rng.permutation(len(setting.runs))[: setting.trials]]
    first = rng.beta(*setting.difficulty, setting.prompts).clip(1e-6, 1 - 1e-6)
    odds = first / (1 - first)
    factors = np.exp(np.linspace(0, 2, 41))
    levels = true_score(1 - 1 / (1 + factors[:, None] * odds), setting.k)
    gains = GAIN * setting.gain(np.linspace(0, 1, setting.trials)[:, None], np.linspace(0, 1, setting.validations))
    chances = 1 - 1 / (1 + np.interp(levels[0] + gains, levels, factors)[..., None] * odds)
    swapped = round(setting.drift * setting.prompts)
    if swapped:
        for trial, step in np.ndindex(setting.trials, setting.validations - 1):
            changed = rng.integers(setting.prompts, size=swapped)
            chances[trial, step + 1 :, changed] = rng.beta(*setting.difficulty, (swapped, 1))
    return chances


def draw(setting, rng):
    chances = draw_chances(setting, rng)
    passes = rng.binomial(setting.n, chances)
    if setting.shared_start:
        passes[:, 0] = passes[0, 0]
    scores = _estimates(setting.n, setting.k)[passes].mean(-1)
    lengths = np.full(setting.trials, chances.shape[1])
    if setting.halving:
        running = np.arange(setting.trials)
        for rung in (2, 4):
            running = running[np.argsort(-scores[running, rung - 1])]
            lengths[running[len(running) // 3 :]] = rung
            running = running[: len(running) // 3]
    return Sweep(setting, chances, passes, lengths, scores)


def claims_of(sweep, all_ties=True):
    """Judge a sweep as the report does, without storing it. Unless ``all_ties``, only a true tie is tested."""
    n = np.full(sweep.passes.shape[-1], sweep.setting.n)
    k = sweep.setting.k
    curves = {}
    picks = []
    for trial, length in enumerate(sweep.lengths):
        curve = [Point(index + 1, None, float(sweep.scores[trial, index]), None, None) for index in range(length)]
        best = max((point for point in curve if sweep.is_saved(point.step - 1)), key=lambda point: point.score)
        best.low, best.high = interval(_estimates(sweep.setting.n, k)[sweep.passes[trial, best.step - 1]], n, k)
        curves[str(trial)] = curve
        picks.append(Pick(str(trial), best))
    picks.sort(key=lambda pick: -pick.point.score)
    contest = Contest({pick.trial_id: curves[pick.trial_id] for pick in picks}, "max")

    winner = picks[0]
    trial = int(winner.trial_id)
    after = sweep.outcomes(trial, winner.point.step)
    expected = expected_of(contest, winner.point, rollout_noise(n, after["passes"].to_numpy(), k))
    claims = Claims(winner, expected, None, [], False)
    if winner.point.step > 1:
        claims.gains = gains_of(contest, winner, after, 1, lambda step: sweep.outcomes(trial, step))
        claims.plainly_gained = any(paired(after, sweep.outcomes(trial, 1), k).low > 0 for k in (1, sweep.setting.n))
    for pick in picks[1:]:
        if not all_ties and not sweep.is_as_good(pick, winner):
            continue
        other = sweep.outcomes(int(pick.trial_id), pick.point.step)
        if not paired(after, other, k, contest.choices_of_pair(winner, pick)).tied:
            claims.beaten.append(pick)
    return claims


def store(sweep, root):
    keep = by("val/pass_k", per_trial=1)
    for trial, length in enumerate(sweep.lengths):
        loop = Loop(local(root / f"{trial:02d}"), keep, config={"trial": trial}).start()
        best = -1.0
        for index in range(length):
            passed = np.arange(sweep.setting.n) < sweep.passes[trial, index][:, None]
            scores = score_rollouts(passed, k=sweep.setting.k, keep_outcomes=True)
            leads = sweep.is_saved(index) and scores["pass_k"] > best
            if leads:
                best = scores["pass_k"]
            loop.report({"val": scores}, save=leads)
        loop.finish()
    describe(root, keep)
    return root


def check_against_storage(sweep, root):
    stored = StoredSweep(local(store(sweep, root)))
    board = leaderboard(stored)
    progress = answer(stored, board).progress
    claims = claims_of(sweep)
    assert abs(board.expected.score - claims.expected.score) < 1e-4
    assert sum(not entry.tied for entry in board.trials[1:]) == len(claims.beaten)
    if claims.gains:
        assert abs(progress.gains.at_most.low - claims.gains.at_most.low) < 1e-9
        assert progress.gains.verdict == claims.gains.verdict


@dataclass
class Rates:
    true_gain: float  # The winner's, in points.
    gain_claimed: float
    plainly_claimed: float
    wrongly_beaten: float  # The share of sweeps in which some trial that is as good as the winner is no tie.
    bias: float  # Of the expected score, in points.
    plain_bias: float
    error: float
    covered: float


def measure(setting, sweeps):
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(sweeps):
        sweep = draw(setting, rng)
        claims = claims_of(sweep, all_ties=False)
        truth = sweep.truth(claims.winner)
        gained = claims.gains is not None and max(claims.gains.at_one.low, claims.gains.at_most.low) > 0
        wrong = bool(claims.beaten)
        miss = 100 * (claims.expected.score - truth)
        plain_miss = 100 * (claims.winner.point.score - truth)
        covered = claims.expected.low <= truth <= claims.expected.high
        true_gain = 100 * (truth - true_score(sweep.chances[int(claims.winner.trial_id), 0], setting.k))
        rows.append([true_gain, gained, claims.plainly_gained, wrong, miss, plain_miss, abs(miss), covered])
    return Rates(*np.mean(rows, axis=0))


def real_settings(folder):
    settings = {}
    for path in sorted(Path(folder).glob("*.npz")):
        with np.load(path) as arrays:
            for kind in ("usual", "hard"):
                settings[f"{path.stem}, {kind} prompts"] = Setting(runs=(arrays[kind] / 255) ** 2)
    return settings


def show(title, settings, sweeps):
    rows = []
    for name, setting in settings.items():
        rates = measure(setting, sweeps)
        verdicts = [f"{rate:.1%}" for rate in (rates.gain_claimed, rates.plainly_claimed, rates.wrongly_beaten)]
        scores = [f"{rates.bias:+.1f}", f"{rates.plain_bias:+.1f}", f"{rates.error:.1f}", f"{rates.covered:.1%}"]
        rows.append([name, f"{rates.true_gain:.1f}", *verdicts, *scores])
    verdicts = [
        "the winner's true gain",
        "a gain is claimed",
        "by the plain test",
        "an equal or better trial is no tie",
    ]
    table(rows, [title, *verdicts, "bias of the expected score", "of the winner's", "its mean error", "covered"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=400)
    parser.add_argument("--tables", help="a folder of the tables that benchmarks.grpo_tables writes")
    args = parser.parse_args()
    for setting in (NO_GAIN["every fifth is saved"], GAINS["the same, under halving"]):
        with tempfile.TemporaryDirectory() as root:
            check_against_storage(draw(setting, np.random.default_rng(0)), Path(root))
    show("no gain", NO_GAIN, args.sweeps)
    show(f"a gain of {100 * GAIN:.0f} points", GAINS, args.sweeps)
    if args.tables:
        show("real runs", real_settings(args.tables), args.sweeps)


if __name__ == "__main__":
    main()
