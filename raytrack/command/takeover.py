"""``trainer=``: in the program, a trainer's own ``train`` or ``fit`` becomes raytrack's."""

import inspect
import json
import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from raytrack.metrics.checks import whole_number
from raytrack.session import loop

_VARIABLE = "RAYTRACK_TRAINER"  # startup/sitecustomize.py reads it too.
_HUGGING_FACE, _FIT = {"transformers.trainer": ("Trainer.train", "train")}, ("Trainer.fit", "train")
_METHODS = {  # By module: the name in it that is taken over, and the function below that is called in its place.
    "trl": _HUGGING_FACE,
    "transformers": _HUGGING_FACE,
    "lightning": {"lightning.pytorch.trainer.trainer": _FIT, "pytorch_lightning.trainer.trainer": _FIT},
    "verl": {
        "verl.trainer.constants_ppo": ("get_ppo_ray_runtime_env", "launch_verl"),
        "verl.trainer.ppo.v1": ("get_trainer_cls", "verl_trainer"),
    },
}
_has_trained = False


def settings(trainer: str | None, **options: Any) -> dict[str, Any] | None:
    """``options`` are those of TRL's ``fit``."""
    given = {name: value for name, value in options.items() if value is not None}
    if trainer is not None and trainer not in _METHODS:
        raise ValueError(f"the trainer must be trl, verl, transformers or lightning, got {trainer!r}")
    if given and trainer not in ("trl", "verl"):
        raise ValueError(f"{min(given)} is for scoring rollouts, so it needs the trainer trl or verl")
    if isinstance(k := given.get("k"), list | tuple):
        given["k"] = [whole_number("k", one) for one in k]
    elif k is not None:
        given["k"] = whole_number("k", k)
    if not isinstance(given.get("reward", ""), str):
        raise TypeError(f"reward must be the name of one of the program's reward functions, got {given['reward']!r}")
    return None if trainer is None else {"trainer": trainer, "methods": _METHODS[trainer], "options": given}


def variables(own: dict[str, Any], scratch: str) -> dict[str, str]:
    path = filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
    # verl starts a Ray. It must not join the sweep's, nor leave its files among that one's.
    own_ray = {"RAY_ADDRESS": "local", "RAY_TMPDIR": scratch} if own["trainer"] == "verl" else {}
    return {_VARIABLE: json.dumps(own), "PYTHONPATH": os.pathsep.join(path)} | own_ray


def launch_verl(runtime_env: Callable[..., Any], config: Any = None) -> Any:
    """verl asks for its runtime environment just before it starts Ray."""
    from raytrack.integrations.verl import launch

    launch.prepare(config)
    return runtime_env(config)


def verl_trainer(registered: Callable[[str], type], name: str) -> type:
    from raytrack.integrations.verl import trainer

    return trainer.reporting(registered(name), json.loads(os.environ[_VARIABLE])["options"])


def train(method: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
    """Called in place of ``method``, which is the library's own."""
    global _has_trained
    own = json.loads(os.environ[_VARIABLE])
    callbacks = getattr(trainer, "callback_handler", trainer).callbacks
    if any(type(one).__module__.startswith("raytrack.integrations.") for one in callbacks):
        return method(trainer, *arguments, **options)  # The program has called our ``fit`` itself.
    if _has_trained:
        loop.current().refuse(
            "The program trains a second time, and that would resume from the checkpoints of the first. Leave the "
            "trainer option out, and call raytrack's fit for the training that is the trial."
        )
    _has_trained = True
    fit = import_module(f"raytrack.integrations.{own['trainer']}").fit
    _, *named = inspect.signature(method).bind(trainer, *arguments, **options).arguments.items()
    given = dict(named)
    module = [given.pop("model")] if own["trainer"] == "lightning" else []
    # A subclass's method is running already, and must not be entered again.
    setattr(trainer, method.__name__, partial(method, trainer))
    try:
        return fit(trainer, *module, **given, **own["options"])
    finally:
        delattr(trainer, method.__name__)
