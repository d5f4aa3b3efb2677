"""What one run of the referee is made of, and how a seed chooses it."""

import random
from dataclasses import dataclass, fields, replace

from tests.stacks.launchers import STACKS

STEPS = 12
EVAL_STEPS = 2
RUNG_STEP = 4

# Each script's learning rates, the best first. Each best scores highest at step 6, and is worse by the end.
RATES = {
    "wandb": (0.1, 0.04, 0.02),
    "transformers": (0.0075, 0.003, 0.002),
    "lightning": (0.1, 0.04, 0.02),
    "sft": (0.005, 0.002, 0.001),
    "grpo": (0.03, 0.0001, 0.00001),
}

# Seeds walk through the scripts and the faults. The lengths have no common factor, so that the pairs vary.
_SCRIPTS = (
    *("wandb", "transformers", "wandb", "lightning", "grpo", "wandb", "transformers", "wandb", "lightning", "wandb"),
    *("sft", "wandb", "transformers", "wandb", "lightning", "wandb", "grpo", "transformers", "wandb", "lightning"),
)
TRIAL_FAULTS = ("exception", "exit-1", "sigkill", "sigterm")
DRIVER_FAULTS = ("driver-killed", "ctrl-c")
FAULTS = ("none", *TRIAL_FAULTS, "silent-config", *DRIVER_FAULTS, "misspelt-metric", "all-fail")
_FAULT_CYCLE = (*FAULTS, "none")
# ``trl sft`` imports nothing of the user's, so no fault can strike at one of its steps.
_SFT_FAULTS = ("none", "misspelt-metric", "all-fail")

LAUNCHERS = ("direct", "shell", "tee", "torchrun-1", "torchrun-2", "accelerate", "forgetful")
HALVINGS = ("none", "first-rung", "min_iter", "max_iter")
SAVINGS = ("default", "steps", "no", "best", "epoch", "load-best", "total-limit")
METRIC_SOURCES = ("trainer", "wandb-name", "callback")
LOG_STYLES = ("plain", "step", "uncommitted", "nested", "summary")


@dataclass(frozen=True)
class Mixture:
    script: str
    launcher: str = "direct"
    fault: str = "none"
    fault_step: int = 3
    configs: tuple[int, ...] = (1, 0, 2)  # Places in the script's RATES, in the order of the sweep file.
    concurrent: int = 2
    halving: str = "none"
    storage: str = "local"
    own_ray: bool = False  # The command starts a Ray, in place of joining the shared one.
    # For the trainers.
    stack: str | None = None  # One of STACKS, on two ranks.
    saving: str = "default"
    metric_source: str = "trainer"
    resumes: bool = False
    saves_model: bool = False
    reports_to_wandb: bool = False
    # For the script that knows only W&B.
    reads: str = "argparse"
    logs: str = "plain"
    finishes: bool = False

    @property
    def rates(self) -> list[float]:
        return [RATES[self.script][place] for place in self.configs]

    @property
    def silent_rate(self) -> float | None:
        """The config that exits before it reports: the runner-up."""
        if self.fault == "silent-config":
            return RATES[self.script][1]
        return None

    @property
    def ranks(self) -> int:
        if self.launcher == "torchrun-2":
            return 2
        return 1

    @property
    def saves_shards(self) -> bool:
        """Whether its checkpoints hold the weights only in pieces, which ``raytrack export`` must join."""
        return self.stack is not None and self.stack.endswith("_sharded")

    @property
    def loses_its_values(self) -> bool:
        """Whether the swept values never reach the script. ``wandb.config`` needs no arguments."""
        return self.launcher == "forgetful" and self.reads != "config"

    def __str__(self) -> str:
        words = [self.script, self.launcher, self.fault]
        for field in fields(self)[3:]:
            value = getattr(self, field.name)
            if value != field.default:
                words.append(f"{field.name}={value}".replace(" ", ""))
        return " ".join(words)


def draw_on_a_stack(seed: int) -> Mixture:
    """Draw a mixture that trains under DeepSpeed or FSDP2. Ten seeds in a row have each stack with both scripts."""
    script = ("transformers", "grpo")[seed % 2]
    mixture = replace(draw(seed, script), launcher="torchrun-2", stack=STACKS[seed % len(STACKS)])
    if mixture.saves_shards:
        return replace(mixture, saves_model=False)  # The trainer would write no whole model.
    return mixture


def draw(seed: int, script: str | None = None) -> Mixture:
    chance = random.Random(seed)
    script = script or _SCRIPTS[seed % len(_SCRIPTS)]
    fault = _FAULT_CYCLE[seed % len(_FAULT_CYCLE)]
    if script == "sft" and fault not in _SFT_FAULTS:
        fault = "none"

    launcher_weights = [3, 2, 5, 1, 2, 1, 0]
    if script == "wandb":
        launcher_weights = [7, 4, 10, 1, 1, 1, 0]
    if fault == "none":
        launcher_weights[-1] = 10
    mixture = Mixture(
        script,
        launcher=chance.choices(LAUNCHERS, launcher_weights)[0],
        fault=fault,
        fault_step=chance.choice([1, 3, 5, 7]),
        configs=chance.choice([(1, 0, 2), (2, 0, 1), (1, 0, 2), (0, 2, 1), (1, 2, 0)]),
        concurrent=chance.choice([1, 2, 2]),
        halving=chance.choices(HALVINGS, [7, 1, 1, 1])[0],
        storage=chance.choices(["local", "s3"], [14, 1])[0],
        own_ray=fault in DRIVER_FAULTS and chance.random() < 0.35,
    )
    if script == "wandb":
        return _with_wandb_settings(mixture, chance)

    # A trainer takes long to start, so it gets a third config only where that matters, and now and then.
    if mixture.halving == "none" and chance.random() < 0.8:
        mixture = replace(mixture, configs=chance.choice([(0, 1), (1, 0)]))
    return _with_trainer_settings(mixture, chance)


def _with_wandb_settings(mixture: Mixture, chance: random.Random) -> Mixture:
    reads = chance.choice(["argparse", "config"])
    if mixture.launcher == "forgetful":
        reads = "config"  # With argparse and no trainer, nothing shows that the values were lost.
    logs = chance.choice(LOG_STYLES)
    halving = mixture.halving
    if logs == "summary":
        halving = "none"
    return replace(mixture, reads=reads, logs=logs, halving=halving, finishes=chance.random() < 0.5)


def _with_trainer_settings(mixture: Mixture, chance: random.Random) -> Mixture:
    script = mixture.script
    savings = {
        "grpo": ["default"],
        "lightning": ["default", "steps", "no", "best", "epoch"],
    }
    metric_sources = {
        "grpo": ["trainer"],
        "sft": ["trainer", "wandb-name"],
        "lightning": ["trainer", "trainer", "callback"],
    }
    return replace(
        mixture,
        saving=chance.choice(savings.get(script, SAVINGS)),
        metric_source=chance.choice(metric_sources.get(script, METRIC_SOURCES)),
        resumes=script in ("transformers", "lightning") and chance.random() < 0.3,
        saves_model=script == "sft" or (script == "transformers" and chance.random() < 0.5),
        reports_to_wandb=chance.random() < 0.3,
    )
