"""The paired interval's coverage and width, and what it costs to store completions."""

import tempfile
import time
from pathlib import Path

import numpy as np

import raytrack
from benchmarks.common import table
from raytrack.passk.completions import unpack
from raytrack.passk.intervals import interval
from raytrack.passk.paired import paired_interval
from tests.store.sweeps import Loop, by, describe, local

N, K = 8, 4
# From a prompt's chance under one model, and a uniform draw, to its chance under the other.
CHANGES = {
    "no difference": lambda chance, draw: chance,
    "a small gain": lambda chance, draw: chance**0.8,
    "gains and losses": lambda chance, draw: chance ** np.exp(3 * draw - 1.7),
    "a few prompts flip": lambda chance, draw: np.where(draw < 0.08, 1.0, chance),
}


def coverage(prompts, change, repeats=4000):
    """The share of intervals that hold the truth, their mean width, and that of the two separate ones added."""
    rng, covered, widths = np.random.default_rng(prompts), 0, []

    def chances(count):
        before = rng.beta(0.4, 0.6, count)
        before = before.round() if change == "a few prompts flip" else before
        return np.array([CHANGES[change](before, rng.random(count)), before])

    truth = np.subtract(*(1 - (1 - chances(400_000)) ** K).mean(1))
    estimates = raytrack.pass_at_k(N, np.arange(N + 1), K)
    for _ in range(repeats):
        a, b = estimates[rng.binomial(N, chances(prompts))]
        low, high = paired_interval(a - b)
        covered += low <= truth <= high
        widths.append([high - low, *(np.ptp(interval(one, np.full(prompts, N), K)) for one in (a, b))])
    paired, first, second = np.mean(widths, axis=0)
    return covered / repeats, paired, first + second


def stored(root, scores, trials, retention):
    """The bytes of a sweep whose trials each report these."""
    for number in range(trials):
        loop = Loop(local(root / f"trial_{number:05d}"), retention).start()
        for one in scores:
            loop.report({"val": dict(one)})
        loop.finish()
    describe(root, retention)
    return sum(file.stat().st_size for file in root.rglob("*") if file.is_file())


def completions(root, characters, trials=100, validations=20, prompts=5000):
    """The texts are pieces of Python's own sources, which compress as code and prose do."""
    rng, retention = np.random.default_rng(0), by("val/pass_k", per_trial=1)
    corpus = "".join(file.read_text("utf-8") for file in sorted(Path(tempfile.__file__).parent.glob("*.py")))
    chances, scores, seconds = rng.beta(0.4, 0.6, prompts)[:, None], [], []
    for _ in range(validations):
        starts = rng.integers(len(corpus) - characters, size=(prompts, N)).tolist()
        texts, passed = (
            [[corpus[at : at + characters] for at in row] for row in starts],
            rng.random((prompts, N)) < chances,
        )
        began = time.perf_counter()
        scores.append(raytrack.score_rollouts(passed, k=K, completions=texts))
        seconds.append(time.perf_counter() - began)
    size = stored(root, scores, trials, retention)
    kept = np.mean([len({place for place, *_ in unpack(one["outcomes"].completions)}) for one in scores])
    return f"{kept:,.0f}", f"{np.median(seconds):.2f} s", f"{size / 1e6:.0f} MB"


def main():
    rows = []
    for change in CHANGES:
        for prompts in (30, 500):
            covered, paired, separate = coverage(prompts, change)
            rows.append(
                [change, prompts, f"{covered:.1%}", f"{paired:.3f}", f"{separate:.3f}", f"{separate / paired:.1f}x"]
            )
    table(rows, ["difference", "prompts", "covered", "paired width", "two separate", "narrower"])
    rows = []
    for characters in (200, 4000):
        with tempfile.TemporaryDirectory() as root:
            rows.append([characters, *completions(Path(root), characters)])
    table(rows, ["characters a completion", "prompts with texts", "score_rollouts", "the experiment"])


if __name__ == "__main__":
    main()
