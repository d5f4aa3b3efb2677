"""Sweeps to replay: true pass@4 for each trial at each twentieth of training, and noisy validations of it."""

import csv
import zipfile
from functools import cache, cached_property
from pathlib import Path
from statistics import median

import numpy as np

from raytrack import pass_at_k
from raytrack.passk.intervals import rollout_error

TRIALS, STEPS, K, ROLLOUTS, GAIN = 64, 20, 4, 8, 0.2


def read_csv(path):
    text = Path(path).read_text(encoding="utf-8-sig")
    header, *rows = [row for row in csv.reader(text.splitlines()) if any(cell.strip() for cell in row)] or [[]]
    return [name.strip() for name in header], rows


def read_curves(path):
    """Learning curves from 0 (untrained) to about 1 (the best), stretched to ``STEPS`` steps."""
    header, rows = read_csv(path)
    columns = [at for at, name in enumerate(header) if name.replace(".", "").isdigit()]
    if len(columns) < 2 or not rows:
        raise ValueError(f"{path} needs comma-separated rows under a header with two or more step counts")
    values = np.array(
        [[float(row[at].strip() or "nan") if at < len(row) else np.nan for at in columns] for row in rows]
    )
    values = values[np.isfinite(values).any(axis=1)]
    low, high = np.nanpercentile(values[:, 0], 10), np.nanpercentile(np.nanmax(values, axis=1), 99)
    at = np.array([float(header[column]) for column in columns])
    steps = np.arange(1, STEPS + 1) * at[-1] / STEPS
    curves = [np.interp(steps, [0, *at[np.isfinite(row)]], [low, *row[np.isfinite(row)]]) for row in values]
    return np.clip((np.array(curves) - low) / (high - low), -0.5, 1.25)


def generate_curves(kind, count=2000):
    rng, t = np.random.default_rng(len(kind)), np.arange(1, STEPS + 1) / STEPS
    height, draw = rng.beta(2, 3, (count, 1)) / 0.86, rng.random((count, 1))
    if kind == "slow starters":
        curves = height / (1 + np.exp(-10 * (t - 0.1 - 0.5 * draw)))
    elif kind == "crossings":  # The better a run ends, the slower it tends to rise.
        curves = height * (1 - np.exp(-t * (2 + 10 * draw * (1.2 - height))))
    else:
        curves = height * (1 - np.exp(-5 * t)) * np.where(t > 0.2 + 1.6 * draw, -0.3, 1)
    return curves + rng.normal(0, 0.015, curves.shape).cumsum(axis=1)


def read_difficulties(path):
    """For each model, its chance of solving each prompt."""
    header, rows = read_csv(path)
    columns = [at for at, name in enumerate(header) if name[:1] == "c" and name[1:].isdigit()]
    if "n" not in header or not columns or not rows:
        raise ValueError(f"{path} needs comma-separated rows under a header with n, c0, c1 and so on")
    n = header.index("n")
    return np.array([[(int(row[at]) + 0.25) / (int(row[n]) + 0.5) for at in columns] for row in rows])


def generate_difficulties():
    return np.random.default_rng(0).beta(0.4, 0.6, (50, 800)).clip(0.02, 0.98)


@cache
def _estimates(n):
    return pass_at_k(n, np.arange(n + 1), K)


class Table:
    """Real GRPO runs, in the layout that ``grpo_tables`` describes."""

    def __init__(self, arrays, name):
        self.chances = {kind: (arrays[kind][:, 1:] / 255) ** 2 for kind in ("usual", "hard") if kind in arrays}
        columns = [arrays[key] for key in arrays if key.startswith("config_")]
        shapes = {one.shape[:2] for one in self.chances.values()}
        if not columns or shapes != {(len(columns[0]), STEPS)} or len(columns[0]) < 24:
            raise ValueError(
                f"{name} needs config_ arrays, and usual or hard with 24 or more rows of {STEPS + 1} steps"
            )
        # The search space is the one that the rows were drawn from: a quantile of each number, or one of two levels.
        self.levels = [2 if len(set(column)) == 2 else 0 for column in columns]
        places = [((column[:, None] > column).mean(1) + (column[:, None] >= column).mean(1)) / 2 for column in columns]
        self.points = np.array([one > 0.5 if n else one for one, n in zip(places, self.levels, strict=True)], float).T

    @classmethod
    def read(cls, path):
        try:
            with np.load(path) as file:
                arrays = dict(file)
        except (ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is not an .npz file of arrays") from error
        return cls(arrays, path)


class World:
    """One sweep's trials and prompts. Every method sees the same rollouts wherever it asks for the same."""

    def __init__(self, chances, seed, table=None, rows=None):
        self.seed, self.size, self._chances = seed, len(chances), chances
        self.truth = (1 - (1 - chances) ** K).mean(-1)
        self.levels, self.points = (table.levels, table.points[rows]) if table else ([], np.zeros((self.size, 0)))
        self._fresh, self._errors = {}, {}

    @classmethod
    def from_table(cls, table, prompts, seed):
        rows = np.random.default_rng(seed).permutation(len(table.points))[: min(TRIALS, 2 * len(table.points) // 3)]
        return cls(table.chances[prompts][rows], seed, table, rows)

    @classmethod
    def from_curves(cls, curves, difficulties, prompts, seed):
        """Training shifts every prompt's log-odds alike, by as much as gives the curve's pass@k."""
        rng = np.random.default_rng(seed)
        model = difficulties[rng.integers(len(difficulties))]
        chances = rng.choice(model, prompts, replace=prompts > len(model))

        def shifted(shifts):
            return 1 / (1 + np.exp(-np.log(chances / (1 - chances)) - shifts[..., None]))

        shifts = np.linspace(-8, 8, 161)
        levels = (1 - (1 - shifted(shifts)) ** K).mean(axis=-1)
        truth = np.clip(levels[80], 0.15, 0.7) + GAIN * curves[rng.integers(len(curves), size=TRIALS)]
        return cls(shifted(np.interp(truth, levels, shifts)), seed)

    @cached_property
    def _passes(self):
        return np.random.default_rng([*self.seed, ROLLOUTS]).binomial(ROLLOUTS, self._chances)

    @cached_property
    def scores(self):
        """The validation of every trial and step."""
        return _estimates(ROLLOUTS)[self._passes].mean(axis=-1)

    def error(self, rows, step):
        """The median ``pass_k_se`` of these trials' validations."""
        for row in rows:
            if (row, step) not in self._errors:
                passes = self._passes[row, step - 1]
                self._errors[row, step] = rollout_error(
                    _estimates(ROLLOUTS)[passes], np.full(len(passes), ROLLOUTS), passes, K
                )
        return median(self._errors[row, step] for row in rows)

    def fresh_score(self, checkpoint, rounds):
        """Over that many rounds of ``revalidate``."""
        if checkpoint not in self._fresh:
            rng = np.random.default_rng([*self.seed, *checkpoint])
            passes = rng.binomial(8 * K, self._chances[checkpoint], (2, self._chances.shape[-1])).cumsum(0)
            self._fresh[checkpoint] = [_estimates(8 * K * (at + 1))[passes[at]].mean() for at in (0, 1)]
        return self._fresh[checkpoint][rounds - 1]

    def nearest(self, point, used):
        """The unused row that serves a proposal. Each hyperparameter counts in its own standard deviations."""
        distances = (((self.points - point) / (self.points.std(0) + 1e-9)) ** 2).sum(1)
        distances[used] = np.inf
        return int(distances.argmin())

    def regret(self, checkpoint):
        return 100 * (self.truth.max() - self.truth[checkpoint])
