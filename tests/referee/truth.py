"""Each config's score and weights at every validation, from bare trainings that are cached on disk."""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from tests.referee import processes, projects
from tests.referee.mixtures import EVAL_STEPS, RATES, RUNG_STEP, STEPS, Mixture
from tests.referee.weights import Weights

CACHE = Path(tempfile.gettempdir()) / "raytrack-referee-truth"
_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "lightning")
_TRAINING_SECONDS = 600


@dataclass(frozen=True)
class Validation:
    step: int
    score: float
    weights: Weights  # Empty for a script that saves none.


@dataclass(frozen=True)
class Truth:
    curves: dict[float, list[Validation]]  # By learning rate.
    higher_is_better: bool
    tolerance: float  # How far a score that the sweep measures may be from the true one.
    folder: Path  # It has the model and the data, if the script needs any.

    def winner(self) -> tuple[float, Validation]:
        """The best config's learning rate, and its best validation."""
        pairs = [(rate, validation) for rate, curve in self.curves.items() for validation in curve]
        if self.higher_is_better:
            return max(pairs, key=lambda pair: pair[1].score)
        return min(pairs, key=lambda pair: pair[1].score)


def truth_of(mixture: Mixture, variables: dict[str, str]) -> Truth:
    """No setting of a mixture may change what is learnt, so only its script, its ranks and its stack count."""
    ranks = mixture.ranks
    if mixture.script == "wandb":
        ranks = 1  # Its other ranks do nothing.
    words = [mixture.script, str(ranks)]
    stack = None
    if mixture.stack:
        stack = mixture.stack.removesuffix("_sharded")  # It learns the same, and saves whole weights.
        words.append(stack)
    folder = CACHE / "-".join([*words, _fingerprint(mixture.script, stack)])
    if not folder.exists():
        _train(words, folder, projects.with_its_stack(mixture, variables))

    stored = json.loads((folder / "truth.json").read_text())
    curves = {rate: [Validation(**fields) for fields in stored[str(rate)]] for rate in mixture.rates}
    truth = Truth(curves, higher_is_better=False, tolerance=1e-5, folder=folder)
    if mixture.script == "grpo":
        # A validation draws 768 rollouts, so this is about four standard errors.
        truth = Truth(curves, higher_is_better=True, tolerance=0.095, folder=folder)
    _check_is_a_fair_test(mixture, truth)
    return truth


def _check_is_a_fair_test(mixture: Mixture, truth: Truth) -> None:
    """Halving must be able to find the winner, and keeping only the last checkpoint must not be enough."""
    best_rate, best = truth.winner()
    at_rung = {}
    for rate, curve in truth.curves.items():
        at_rung[rate] = [validation for validation in curve if validation.step == RUNG_STEP]
    leader, _ = replace(truth, curves=at_rung).winner()
    if leader != best_rate or best_rate != RATES[mixture.script][0] or best.step == STEPS:
        raise RuntimeError(f"the learning rates of {mixture.script} need tuning again; see {truth.folder}/truth.json")


def _fingerprint(script: str, stack: str | None) -> str:
    """A digest of all that a bare training depends on."""
    digest = hashlib.sha256(repr([RATES[script], STEPS, EVAL_STEPS, *map(version, _LIBRARIES)]).encode())
    with tempfile.TemporaryDirectory() as scratch:
        projects.write_script(Mixture(script, stack=stack, saving="every-validation"), Path(scratch))
        for path in [Path(__file__).with_name("bare.py"), *sorted(Path(scratch).iterdir())]:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _train(words: list[str], folder: Path, variables: dict[str, str]) -> None:
    CACHE.mkdir(exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=CACHE))
    log = scratch / "log.txt"
    command = [sys.executable, "-m", "tests.referee.bare", *words]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=scratch, env=variables | {"WANDB_MODE": "disabled"}, stdout=output, stderr=output
        )
    try:
        code = process.wait(_TRAINING_SECONDS)
    finally:
        processes.end_with_descendants(process)
    if code:
        raise RuntimeError(f"the bare training of {words[0]} failed:\n{log.read_text()[-3000:]}")
    if folder.exists():  # Another referee was quicker.
        shutil.rmtree(scratch)
    else:
        scratch.rename(folder)
