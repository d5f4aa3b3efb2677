"""The arguments of a ``transformers.Trainer`` that would fight the sweep. ``Reporting`` has them set aside."""

import os
from contextlib import ExitStack
from typing import Any

from transformers.trainer_utils import SaveStrategy

from raytrack.integrations.common.surroundings import announce_set_aside
from raytrack.integrations.common.wrapping import override
from raytrack.integrations.huggingface.hub import skip_push

# By name: the value that takes its place, and why.
_SET_ASIDE: dict[str, tuple[Any, str]] = {
    "load_best_model_at_end": (False, "the sweep holds the checkpoints, and names the best"),
    "auto_find_batch_size": (False, "it would start again from the first step, with weights that are trained already"),
    "save_total_limit": (None, "the sweep chooses which checkpoints to keep"),
    "save_only_model": (False, "a trial needs its optimizer to resume"),
}


def set_conflicts_aside(trainer: Any, is_trial: bool, undo: ExitStack) -> None:
    args = trainer.args
    for name, (value, why) in _SET_ASIDE.items():
        if getattr(args, name):
            announce_set_aside(name, why)
            override(undo, args, name, value)
    if args.save_strategy == SaveStrategy.BEST:
        announce_set_aside('save_strategy="best"', "each validation that the sweep would keep is saved")
        override(undo, args, "save_strategy", SaveStrategy.NO)
    if args.push_to_hub:
        skip_push()
        if not is_trial:
            undo.callback(setattr, args, "push_to_hub", True)
        args.push_to_hub = False
    if is_trial:  # Its script may save or push once it has trained. That of a plain Ray trainer has no rival.
        trainer.push_to_hub = skip_push


def starting_folder(resume_from_checkpoint: Any) -> str | None:
    """Return the checkpoint that a new trial starts from, if any. A command line gives a boolean as text."""
    if not resume_from_checkpoint:
        return None
    text = str(resume_from_checkpoint)
    if os.path.isdir(text) or text.lower() not in ("true", "false"):
        return text
    if text.lower() == "true":
        announce_set_aside("resume_from_checkpoint=True", "each trial resumes from its own checkpoints")
    return None
