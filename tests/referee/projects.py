"""Writes a mixture as the files of a user's project: the script, its settings, a launcher and the sweep file."""

import importlib.util
import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import yaml

from tests.referee.mixtures import EVAL_STEPS, RUNG_STEP, STEPS, Mixture
from tests.stacks import launchers

SCRIPTS = Path(__file__).with_name("scripts")
FAULT_MESSAGE = "the_data_went_missing"
_PROGRAMS = Path(sys.executable).parent
_FILES = {"wandb": "wandb_only.py", "transformers": "with_transformers.py", "lightning": "with_lightning.py"}
_TRAINERS = {"transformers": "transformers", "lightning": "lightning", "sft": "trl", "grpo": "trl"}

_HUGGING_FACE_SAVINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "steps": {"save_steps": 4},
    "no": {"save_strategy": "no"},
    "best": {"save_strategy": "best", "metric_for_best_model": "eval_loss"},
    "epoch": {"save_strategy": "epoch"},
    "load-best": {"load_best_model_at_end": True, "save_steps": 4},
    "total-limit": {"save_steps": EVAL_STEPS, "save_total_limit": 1},
    "every-validation": {"save_steps": EVAL_STEPS},
}
_LIGHTNING_SAVINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "steps": {"every_n_train_steps": 4},
    "no": {},
    "best": {"monitor": "val_loss", "save_top_k": 1},
    "epoch": {"every_n_epochs": 2, "save_on_train_epoch_end": True},
    "every-validation": {
        "dirpath": "output",
        "monitor": "val_loss",
        "save_top_k": -1,
        "save_on_train_epoch_end": False,
    },
}
_VALIDATIONS_TO_RUNG = RUNG_STEP // EVAL_STEPS
_EARLY_TERMINATE = {
    "min_iter": {"type": "hyperband", "min_iter": _VALIDATIONS_TO_RUNG},
    "max_iter": {"type": "hyperband", "max_iter": 3 * _VALIDATIONS_TO_RUNG, "s": 1},
}


def write_script(mixture: Mixture, folder: Path, **trainer_changes: Any) -> None:
    """Write all that a training needs, but for the model and the data."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(SCRIPTS / "faults.py", folder)
    if mixture.stack:
        shutil.copy(launchers.RIG / "on_cpu.py", folder)
    if mixture.script in _FILES:
        shutil.copy(SCRIPTS / _FILES[mixture.script], folder / "train.py")
        (folder / "settings.json").write_text(json.dumps(_script_settings(mixture), indent=2))
    else:
        shutil.copy(SCRIPTS / "rewards.py", folder)
        (folder / "config.yaml").write_text(yaml.safe_dump(_trl_settings(mixture) | trainer_changes))


def script_words(mixture: Mixture) -> list[str]:
    """The Python file that trains, and its arguments."""
    if mixture.script in _FILES:
        return ["train.py"]
    trl = Path(importlib.util.find_spec("trl").origin).parent
    return [str(trl / "scripts" / f"{mixture.script}.py"), "--config", "config.yaml"]


def with_its_stack(mixture: Mixture, variables: dict[str, str]) -> dict[str, str]:
    """Add the variables that the mixture's stack needs."""
    if mixture.stack and launchers.needs_deepspeed(mixture.stack):
        return variables | launchers.deepspeed_variables(variables["PYTHONPATH"])
    return variables


def write_sweep_file(mixture: Mixture, folder: Path, metric: str) -> None:
    goal = "minimize"
    if mixture.script == "grpo":
        goal = "maximize"
    sweep: dict[str, Any] = {
        "command": [*_launch(mixture, folder), "${args}"],
        "method": "grid",
        "metric": {"name": metric, "goal": goal},
        "parameters": {"learning_rate": {"values": mixture.rates}},
    }
    if mixture.halving in _EARLY_TERMINATE:
        sweep["early_terminate"] = _EARLY_TERMINATE[mixture.halving]
    (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep))


def flags(mixture: Mixture) -> list[str]:
    words = ["--concurrent", str(mixture.concurrent)]
    if mixture.script in _TRAINERS:
        words += ["--trainer", _TRAINERS[mixture.script]]
    if mixture.script == "grpo":
        words += ["--k", "2"]
    if mixture.halving == "first-rung":
        words += ["--first-rung", str(RUNG_STEP)]
    if mixture.fault in ("all-fail", "silent-config"):
        words += ["--retries", "0"]  # Each retry would fail again, at the price of a start.
    return words


def metric(mixture: Mixture) -> str:
    """The name that the sweep file gives the score."""
    if mixture.script == "grpo":
        return "val/pass_k"
    if mixture.metric_source == "callback":
        return "held_out_loss"
    if mixture.metric_source == "wandb-name":
        return "eval/loss"
    if mixture.script in ("transformers", "sft"):
        return "eval_loss"
    if mixture.logs == "nested":
        return "val.loss"
    return "val_loss"


def misspelt_metric(mixture: Mixture) -> str:
    return metric(mixture).replace("ss", "s")


def _launch(mixture: Mixture, folder: Path) -> list[str]:
    """The command's words before the swept values. A launcher that is a shell script is written to the folder."""
    is_trl = mixture.script not in _FILES
    direct = [sys.executable, "train.py"]
    if is_trl:
        direct = [str(_PROGRAMS / "trl"), mixture.script, "--config", "config.yaml"]

    if mixture.stack:
        return _launch_on_a_stack(mixture, folder)
    if mixture.launcher == "direct":
        return direct
    if mixture.launcher == "accelerate":
        return [str(_PROGRAMS / "accelerate"), "launch", "--num_processes", "1", *script_words(mixture)]
    if mixture.launcher.startswith("torchrun"):
        if is_trl:
            return [*direct, "--nproc_per_node", str(mixture.ranks)]  # ``trl`` passes this to torchrun.
        return [str(_PROGRAMS / "torchrun"), "--nproc_per_node", str(mixture.ranks), "train.py"]
    endings = {"shell": ' "$@"', "tee": ' "$@" 2>&1 | tee log', "forgetful": ""}
    (folder / "run.sh").write_text(f"{shlex.join(direct)}{endings[mixture.launcher]}\n")
    return ["bash", "run.sh"]


def _launch_on_a_stack(mixture: Mixture, folder: Path) -> list[str]:
    """A script sets the stack's variables, as a trial has those of the shared Ray, and not the driver's."""
    variables = with_its_stack(mixture, {"PYTHONPATH": "$PYTHONPATH"})
    lines = [f'export {name}="{value}"' for name, value in variables.items()]
    words = [str(_PROGRAMS / "torchrun"), "--nproc_per_node", "2", "on_cpu.py", *script_words(mixture)]
    (folder / "run.sh").write_text("\n".join([*lines, f'{shlex.join(words)} "$@"', ""]))
    return ["bash", "run.sh"]


def _script_settings(mixture: Mixture) -> dict[str, Any]:
    if mixture.script == "wandb":
        return {
            "steps": STEPS,
            "eval_steps": EVAL_STEPS,
            "reads": mixture.reads,
            "logs": mixture.logs,
            "finishes": mixture.finishes,
        }
    settings: dict[str, Any] = {"resumes": mixture.resumes, "logs_from_callback": mixture.metric_source == "callback"}
    if mixture.script == "transformers":
        settings["trainer"] = _training_arguments(mixture)
        settings["saves_model"] = mixture.saves_model
        return settings
    settings["trainer"] = {
        "accelerator": "cpu",
        "max_steps": STEPS,
        "val_check_interval": EVAL_STEPS,
        "enable_checkpointing": mixture.saving != "no",
    }
    settings["model_checkpoint"] = _LIGHTNING_SAVINGS[mixture.saving]
    settings["reports_to_wandb"] = mixture.reports_to_wandb
    return settings


def _training_arguments(mixture: Mixture) -> dict[str, Any]:
    arguments = {
        "output_dir": "output",
        "max_steps": STEPS,
        "eval_strategy": "steps",
        "eval_steps": EVAL_STEPS,
        "per_device_train_batch_size": 4,
        "use_cpu": True,
        "bf16": False,
    }
    if mixture.stack:
        arguments |= launchers.settings_of(mixture.stack) | {"use_cpu": False}
    if mixture.reports_to_wandb:
        arguments["report_to"] = "wandb"
    return arguments | _HUGGING_FACE_SAVINGS[mixture.saving]


def _trl_settings(mixture: Mixture) -> dict[str, Any]:
    settings = _training_arguments(mixture) | {"model_name_or_path": "model", "dataset_name": "data"}
    if mixture.script == "grpo":
        settings |= {
            "reward_funcs": ["rewards.agrees"],
            "use_peft": True,
            "max_completion_length": 1,
            "per_device_train_batch_size": 32,
            "per_device_eval_batch_size": 192,
            "lr_scheduler_type": "constant",
            "adam_beta1": 0.0,  # So that the model soon follows when the reward turns.
        }
    if mixture.script == "sft" and mixture.fault == "all-fail":
        settings["dataset_test_split"] = FAULT_MESSAGE
    return settings
