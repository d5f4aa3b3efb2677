"""A made-up halving sweep, with something for each section of the report."""

import numpy as np

from raytrack import score_rollouts
from raytrack.engine.events import Decided, Failed
from raytrack.timing.timings import Timings, Total, summarize
from tests.cli.test_commands import NASTY
from tests.store.sweeps import Loop, by, describe, local

KEEP = by("val/pass_k", per_trial=1)
_RANKS = {rank: Timings({"rollout": Total(2 + rank, 1)}, {"report": Total(0.5, 1)}, elapsed=5) for rank in (0, 1)}


def made_up(root, trials):
    """Rates near 1e-3 do best, and adam beats sgd. Each config has two seeds."""
    rng, ease = np.random.default_rng(0), np.linspace(0.05, 1, 40)[:, None] ** 2
    for number, rate in enumerate(np.geomspace(1e-5, 2e-2, trials // 2).repeat(2).tolist()):
        config = {"lr": rate, "optimizer": ["adam", "sgd"][number // 2 % 2], "seed": number % 2}
        config["kl"] = [0.0, 0.01, 0.1][number // 2 % 3]
        gain = np.exp(-((np.log10(rate) + 3) ** 2)) * (1 if config["optimizer"] == "adam" else 0.7)
        loop = Loop(local(root / f"t_{number:05d}"), KEEP, config=config).start()
        for step in range(1, 6 if gain > 0.2 else 3):
            passed = rng.random((40, 8)) < ease * (0.1 + 0.15 * gain * step)
            texts = [[f"{NASTY}\nstep {step}: {'right' if one else 'wrong'}" for one in row] for row in passed]
            scores = score_rollouts(passed, k=4, completions=texts)
            loop.report({"val": scores, "train": {"reward": passed.mean().item()}, **summarize(_RANKS)})
        if gain <= 0.2:
            loop.record(Decided("stop", "rung", "", score=scores["pass_k"], rung=2))
        if number < 2:
            loop.record(Failed(f"MemoryError: {NASTY}", 0.0, f"Traceback\n  {NASTY}"))
        loop.finish()
    describe(root, KEEP)
    return root
