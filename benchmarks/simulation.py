"""Simulated sweeps: true pass@4 for each trial and step, and the noisy validations of it."""

import csv
from functools import cache
from pathlib import Path

import numpy as np

from raytrack import pass_at_k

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


class World:
    """One sweep's trials and prompts. Every method sees the same rollouts wherever it asks for the same."""

    def __init__(self, curves, difficulties, prompts, seed):
        rng = np.random.default_rng(seed)
        self.seed = seed
        chances = rng.choice(
            difficulties[rng.integers(len(difficulties))], prompts, replace=prompts > difficulties.shape[1]
        )
        self._logits = np.log(chances / (1 - chances))
        # Training shifts every prompt's log-odds alike, by as much as gives the curve's pass@k.
        shifts = np.linspace(-8, 8, 161)
        levels = (1 - (1 - self._chances(shifts)) ** K).mean(axis=-1)
        self.truth = np.clip(levels[80], 0.15, 0.7) + GAIN * curves[rng.integers(len(curves), size=TRIALS)]
        self._shifts = np.interp(self.truth, levels, shifts)
        self._scores, self._fresh, self.memo = {}, {}, {}

    def _chances(self, shifts):
        return 1 / (1 + np.exp(-self._logits - np.asarray(shifts)[..., None]))

    def scores(self, n):
        """The validation of every trial and step with ``n`` rollouts a prompt."""
        if n not in self._scores:
            passes = np.random.default_rng([*self.seed, n]).binomial(n, self._chances(self._shifts))
            self._scores[n] = _estimates(n)[passes].mean(axis=-1)
        return self._scores[n]

    def fresh_passes(self, checkpoint, n, round_):
        key = (*checkpoint, n, round_)
        if key not in self._fresh:
            self._fresh[key] = np.random.default_rng([*self.seed, *key]).binomial(
                n, self._chances(self._shifts[checkpoint])
            )
        return self._fresh[key]

    def regret(self, checkpoint):
        return 100 * (self.truth.max() - self.truth[checkpoint])
