"""A tiny project on one of the stacks, run bare or as a trial that needs no Ray."""

import json
import shutil
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

from tests.command.trial import Trial
from tests.stacks.launchers import RIG, settings_of

STEPS = 6
RATE = 0.01
_COMMON = {"output_dir": "output", "max_steps": STEPS, "logging_steps": 1, "bf16": False, "report_to": "none"}
_OF_A_TRAINER = {
    "transformers": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
    "trl": {"max_completion_length": 1, "num_generations": 4, "beta": 0.04},
}
_METRICS = {"transformers": "eval_loss", "trl": "val/pass_k"}
_BARE_SECONDS = 300


def write_model(folder: Path) -> None:
    """Write a Llama that knows three words. vLLM's attention on a CPU needs heads of 32."""
    import tokenizers
    import transformers

    numbers = {word: number for number, word in enumerate(["<end>", "yes", "no", "maybe"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="<end>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=4, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def as_words(settings: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


@dataclass(frozen=True)
class Ended:
    """What the script says of a training that has ended. See ``rig/train.py``."""

    rates: dict[int, float]
    weights: list[str]  # By rank.
    backend: str
    clipping: float | None


class StackTrial(Trial):
    """It knows its checkpoints by their steps, and is paused once that of ``pause_at`` is stored."""

    def __init__(self, root, metric, earlier=None, start=None, pause_at=None, folder=None):
        super().__init__(root, folder, metric=metric)
        self.pause_at = pause_at
        self.by_step = {}
        self._stored = []
        self._committing = threading.Lock()
        if earlier:
            self.saves = earlier.saves
            self.by_step = dict(earlier.by_step)
            self.latest = earlier.by_step[start or max(earlier.by_step)]

    def deliver(self, metrics, note):
        super().deliver(metrics, note)
        self._commit()

    def stored(self, name):
        self._stored.append(name)
        self._commit()

    def _commit(self):
        """Count each checkpoint that has been both reported and stored, in either order."""
        with self._committing:
            for note in self.notes:
                if note.name in self._stored and not self.over.is_set():
                    self.latest = note.name
                    self.by_step[note.step] = note.name
                    (self.root / f"stored-{note.step}").touch()
                    if note.step == self.pause_at:
                        self.over.set()

    def path_of(self, step):
        return Path((self.folder / self.by_step[step]).path)

    @property
    def steps(self):
        return [row["global_step"] for row in self.rows]


class Project:
    """``launcher`` has the words that go before the script, and ``settings`` add to its training arguments."""

    def __init__(self, root, model, launcher, gpus, stack, trainer, **settings):
        shutil.copytree(model, root / "model")
        self.root = root
        self.gpus = gpus
        self.trainer = trainer
        self.metric = _METRICS[trainer]
        settings = _COMMON | _OF_A_TRAINER[trainer] | settings_of(stack) | {"learning_rate": RATE} | settings
        self.words = [*launcher, str(RIG / "train.py"), trainer, *as_words(settings)]
        self.command = [*self.words, "--eval_strategy=steps", "--eval_steps=2", "--save_steps=2", "${args}"]

    def run_bare(self) -> Ended:
        """Train without raytrack, and without evaluations, which would draw random numbers of the training's."""
        subprocess.run([*self.words, "--save_strategy=no"], cwd=self.root, check=True, timeout=_BARE_SECONDS)
        return self.ended()

    def trial(self, earlier=None, start=None, pause_at=None) -> StackTrial:
        """Make an attempt that goes on from an ``earlier`` one's last checkpoint, or from that of step ``start``."""
        return StackTrial(self.root, self.metric, earlier, start, pause_at)

    def run(self, trial: StackTrial, **config) -> StackTrial:
        for mark in self.root.glob("stored-*"):
            mark.unlink()
        trial.run(None, self.command, config, gpus=self.gpus, trainer=self.trainer)
        return trial

    def ended(self, rate: float | str = "*") -> Ended:
        """Take what the training with this rate has left, or else the only one."""
        files = sorted(self.root.glob(f"ended-{rate}-?.txt"))
        ranks = [json.loads(file.read_text()) for file in files]
        for file in files:
            file.unlink()
        rates = {int(step): rate for step, rate in ranks[0]["rates"].items()}
        return Ended(rates, [rank["weights"] for rank in ranks], ranks[0]["backend"], ranks[0]["clipping"])
