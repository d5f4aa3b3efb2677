"""The arguments of a ``transformers.Trainer`` that would fight the sweep. Each is set aside, with one line."""

import os
from contextlib import ExitStack
from typing import Any

from transformers.trainer_utils import SaveStrategy

from raytrack.integrations.common.steps import set_aside
from raytrack.integrations.huggingface.hub import skip_push

_KEEPS = "the sweep chooses which checkpoints to keep"
# By name: the value that takes its place, and why.
_SET_ASIDE: dict[str, tuple[Any, str]] = {
    "load_best_model_at_end": (False, "the sweep holds the checkpoints, and names the best"),
    "auto_find_batch_size": (False, "it would start again from the first step, with weights that are trained already"),
    "save_total_limit": (None, _KEEPS),
    "save_only_model": (False, "a trial needs its optimizer to resume"),
}


def change(args: Any, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(setattr, args, name, getattr(args, name))
    setattr(args, name, value)


def set_conflicts_aside(trainer: Any, is_trial: bool, undo: ExitStack) -> None:
    args = trainer.args
    for name, (value, why) in _SET_ASIDE.items():
        if getattr(args, name):
            set_aside(name, why)
            change(args, name, value, undo)
    if args.save_strategy == SaveStrategy.BEST:
        set_aside('save_strategy="best"', "each validation that the sweep would keep is saved")
        change(args, "save_strategy", SaveStrategy.NO, undo)
    if args.push_to_hub:
        skip_push()
        if not is_trial:
            undo.callback(setattr, args, "push_to_hub", True)
        args.push_to_hub = False
    if is_trial:  # Its script may save or push once it has trained. That of a plain Ray trainer has no rival.
        trainer.push_to_hub = skip_push


def starting_folder(resume_from_checkpoint: Any) -> str | None:
    """The checkpoint that a new trial starts from. A command line gives ``True`` and ``False`` as text."""
    if not resume_from_checkpoint:
        return None
    text = str(resume_from_checkpoint)
    if os.path.isdir(text) or text.lower() not in ("true", "false"):
        return text
    if text.lower() == "true":
        set_aside("resume_from_checkpoint=True", "each trial resumes from its own checkpoints")
    return None
