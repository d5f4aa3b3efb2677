"""Real trainers with models of a few thousand weights, and a trial that needs no Ray to run them in."""

import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from pyarrow.fs import LocalFileSystem

from raytrack.engine.mailbox import Brief
from raytrack.policy.objective import Objective
from raytrack.policy.retention import Keeping
from raytrack.session import loop
from raytrack.session.trial_loop import TrialLoop
from raytrack.store.folder import Folder

WORDS = ["<pad>", "<eos>", "yes", "no", *map(str, range(8))]
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 1, "bf16": False, "seed": 0}


def tokenizer():
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", padding_side="left")


def language_model(kind="GPT2LMHeadModel", **options):
    import transformers

    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1, "vocab_size": len(WORDS)}
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=16, **ids, **options)
    return getattr(transformers, kind)(config)


def supervised(folder, **options):
    from transformers import Trainer, TrainingArguments

    rows = [dict.fromkeys(["input_ids", "labels"], (4 + at % 8, 2 + at % 2, 1)) for at in range(12)]
    options = {"max_steps": 8, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, **options}
    arguments = TrainingArguments(str(folder), **{"learning_rate": 0.01, **QUIET, **options})
    return Trainer(language_model(), arguments, train_dataset=rows, eval_dataset=rows[:4])


def says_yes(completions, **columns):
    return [float("yes" in text) for text in completions]


def prompts(count):
    from datasets import Dataset

    return Dataset.from_list([{"prompt": str(at % 2), "number": at} for at in range(count)])


def reinforced(folder, rewards=says_yes, kind="GRPO", validation=None, model=language_model, data=None, **options):
    """Prompts share their texts, so that only their place in the data tells them apart."""
    import trl

    sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "num_generations": 4}
    options = {"max_steps": 6, "max_completion_length": 3, "learning_rate": 0.01, "beta": 0.0, **sizes, **options}
    arguments = getattr(trl, f"{kind}Config")(str(folder), **QUIET | options)
    data = {
        "train_dataset": data() if data else prompts(6),
        "eval_dataset": validation or prompts(5),
        "processing_class": tokenizer(),
    }
    return getattr(trl, f"{kind}Trainer")(model=model(), reward_funcs=rewards, args=arguments, **data)


def lightning_run(folder, package="lightning.pytorch", plateau=False, **options):
    """A trainer, a module with dropout, and shuffled data of three optimizer steps an epoch."""
    from importlib import import_module

    lightning = import_module(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"folder": Path("data")})
            self.layers = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

        def training_step(self, batch):
            loss = (self.layers(batch) - batch[:, :1]).square().mean()
            self.log("loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("val/loss", self.layers(batch).square().mean(), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            if plateau:
                scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
                return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val/loss"}
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    torch.manual_seed(0)
    data = torch.randn(12, 2)
    loaders = torch.utils.data.DataLoader(data, 2, shuffle=True), torch.utils.data.DataLoader(data, 12)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "accelerator": "cpu", **quiet, **options}
    return lightning.Trainer(default_root_dir=folder, **options), Module(), *loaders


def outside_the_sweep():
    return mock.patch.object(loop, "current", loop.Loop)


def weights(model):
    return torch.cat([one.detach().flatten() for one in model.parameters()]).tolist()


class OneTrial:
    """Stands in for Tune, so that a resume can be tried from every step. test_through_ray.py has the real one."""

    brief = None

    def __init__(self, folder, plan=None):
        self.folder, self.plan = Folder(LocalFileSystem(), str(folder)), plan
        self.rows, self.saves = [], {}

    @contextmanager
    def attempt_from(self, step=None):
        self._resumes, self.rows = self.saves.get(step), []
        token = loop.through_handle.set(self.make_loop())
        try:
            yield
        finally:
            loop.through_handle.reset(token)

    def make_loop(self):
        return TrialLoop(self, threading.current_thread())

    def checkpoint(self):
        from ray.tune import Checkpoint

        return self._resumes and Checkpoint.from_directory(self._resumes)

    def reserve(self):
        return f"checkpoint_{len(list(Path(self.folder.path).glob('checkpoint_*'))):06d}"

    def deliver(self, metrics, note):
        self.rows.append(metrics)
        if note.name:
            self.saves.setdefault(note.step, (self.folder / note.name).path)

    def goes_on(self, timeout):
        return True

    def stored(self, *arguments):
        pass

    post = flush = news = stored

    def steps_with(self, name):
        return [row["global_step"] for row in self.rows if name in row]


class RankedTrial(OneTrial):
    """A trial of a sweep that keeps its best checkpoint by ``metric``. With a ``command``, it is a command's trial.

    The test then puts in ``logged`` what the program gives ``wandb.log``, and sets ``signalled``.
    """

    def __init__(self, folder, metric, mode="max", command=False, run="first run"):
        super().__init__(folder, {"metric": metric})
        self.brief = Brief("stamp", claim=run, keeping=Keeping(Objective(metric, mode), 1), foreground=True)
        self.command, self.logged, self.signalled = command, {}, False
        self.settings, self.letters = [], []
        self.post = self.letters.append

    def make_loop(self):
        made = super().make_loop()
        if self.command:
            made.command_trial = self.folder.name
            made.take_logged, made.check_settings = self._take_logged, self.settings.append
            made.was_signalled = lambda: self.signalled
        return made

    def _take_logged(self):
        logged, self.logged = self.logged, {}
        return logged

    def run(self, fit, *arguments, start=None, **options):
        with self.attempt_from(start):
            fit(*arguments, **options)
        return self
