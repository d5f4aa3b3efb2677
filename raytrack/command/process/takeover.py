"""What the start-up hook takes over in a program: W&B, its launcher, and with ``trainer=`` a trainer's ``train``."""

import dataclasses
import inspect
import json
import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from raytrack.command.process import launchers
from raytrack.inside import notes, process
from raytrack.inside.placement import Placement
from raytrack.integrations.verl import sockets
from raytrack.metrics.checks import whole_number
from raytrack.session import loop

STARTUP = str(Path(__file__).with_name("startup"))  # The folder of the hook.
_VARIABLE, _HOOKS = "RAYTRACK_TRAINER", "RAYTRACK_HOOKS"  # startup/sitecustomize.py reads the second.
_TRAIN, _SKIP_PUSH = f"{__name__}.train", "raytrack.integrations.huggingface.hub.skip_push"
# By module: each name in it that is taken over, and the function that is called in its place.
_WANDB = {
    "wandb.sdk.wandb_init": {"init": "raytrack.inside.wandb_hooks.init"},
    "wandb.sdk.wandb_login": {"login": "raytrack.inside.wandb_hooks.login"},
}
_PARSE = {"HfArgumentParser.parse_args_into_dataclasses": f"{__name__}.parse_arguments"}
_HUGGING_FACE = {
    "transformers.trainer": {
        "Trainer.train": _TRAIN,
        "Trainer.init_hf_repo": _SKIP_PUSH,
        "Trainer.push_to_hub": _SKIP_PUSH,
    },
    "transformers.utils.hub": {"PushToHubMixin.push_to_hub": _SKIP_PUSH},
    "transformers.hf_argparser": _PARSE,
    "trl.scripts._hf_argparser": _PARSE,
    "trl.generation.vllm_client": {
        "VLLMClient.init_communicator": "raytrack.integrations.huggingface.vllm_server.connect"
    },
}
_METHODS = {
    "trl": _HUGGING_FACE,
    "transformers": _HUGGING_FACE,
    "lightning": {
        "lightning.pytorch.trainer.trainer": {"Trainer.fit": _TRAIN},
        "pytorch_lightning.trainer.trainer": {"Trainer.fit": _TRAIN},
    },
    "verl": {
        "verl.trainer.constants_ppo": {"get_ppo_ray_runtime_env": f"{__name__}.launch_verl"},
        "verl.trainer.ppo.v1": {"get_trainer_cls": f"{__name__}.verl_trainer"},
        **sockets.HOOKS,
    },
}
# How the variables begin that say which node, job or cluster a Ray is. With the sweep's, verl's Ray would count the
# whole node's GPUs, keep its state in the sweep's Redis, or hold its GPUs for a drain when it is told to end.
_OF_THE_SWEEPS_RAY = (
    "RAY_OVERRIDE_",
    "RAY_REDIS_",
    "RAY_EXTERNAL_STORAGE_",
    "RAY_GCS_STORAGE",
    "RAY_CLOUD_INSTANCE_",
    "RAY_NODE_",
    "RAY_RAYLET_",
    "RAY_JOB_",
    "RAY_CLUSTER_",
    "RAY_API_SERVER_ADDRESS",
    "RAY_DASHBOARD_ADDRESS",
    "RAY_ENABLE_AUTOSCALER_",
    "RAY_ENABLE_K8S_",
    "RAY_GRACEFUL_SHUTDOWN_",
    "RAY_RUNTIME_ENV_HOOK",
)
_TRAINED = "trained"  # A file in the attempt's scratch folder, once a training has run to its end.
_has_trained = False


def settings(trainer: str | None, **options: Any) -> dict[str, Any] | None:
    """Check the trainer's name and the ``options`` of TRL's ``fit``. Without a trainer there are no settings."""
    scoring = {name: value for name, value in options.items() if value is not None}
    if trainer is not None and trainer not in _METHODS:
        raise ValueError(f"the trainer must be trl, verl, transformers or lightning, got {trainer!r}")
    if scoring and trainer not in ("trl", "verl"):
        raise ValueError(f"{min(scoring)} is for scoring rollouts, so it needs the trainer trl or verl")
    if trainer is None:
        return None
    if isinstance(scoring.get("k"), list | tuple):
        scoring["k"] = [whole_number("k", k) for k in scoring["k"]]
    elif "k" in scoring:
        scoring["k"] = whole_number("k", scoring["k"])
    if not isinstance(scoring.get("reward", ""), str):
        raise TypeError(f"reward must be the name of one of the program's reward functions, got {scoring['reward']!r}")
    return {"trainer": trainer, "options": scoring}


def variables(
    takeover: dict[str, Any] | None, scratch: str, unspelt: dict[str, Any], place: Placement
) -> dict[str, str]:
    """Make the environment variables that put the start-up hook in a program.

    ``takeover`` is what ``settings`` gave. ``unspelt`` has the swept values for which the command has no words.
    """
    path = filter(None, [STARTUP, os.environ.get("PYTHONPATH")])
    hooks = _WANDB | launchers.hooks(place.nodes)
    environment = {"PYTHONPATH": os.pathsep.join(path), _HOOKS: json.dumps(hooks)}
    if takeover is None:
        return environment
    environment[_VARIABLE] = json.dumps(takeover | {"unspelt": unspelt})
    environment[_HOOKS] = json.dumps(hooks | _METHODS[takeover["trainer"]])
    if takeover["trainer"] == "verl":  # It starts a Ray, which must not join the sweep's, nor leave its files there.
        environment |= {"RAY_ADDRESS": "local", "RAY_TMPDIR": scratch}
        if place.nodes > 1:  # Each node might make up a token of its own.
            environment["RAY_AUTH_TOKEN"] = place.key
    return environment


def not_inherited(takeover: dict[str, Any] | None) -> list[str]:
    """Name the variables of this node that a program with a Ray of its own must not get."""
    if takeover is None or takeover["trainer"] != "verl":
        return []
    return [name for name in os.environ if name.upper().startswith(_OF_THE_SWEEPS_RAY)]


def parse_arguments(parse: Callable[..., Any], parser: Any, *arguments: Any, **options: Any) -> Any:
    """``HfArgumentParser`` has no word for ``None`` or an empty list, so such a swept value becomes the default."""
    unspelt = json.loads(os.environ[_VARIABLE])["unspelt"]
    known = {field.name for kind in parser.dataclass_types for field in dataclasses.fields(kind)}
    parser.set_defaults(**{name: value for name, value in unspelt.items() if name in known})
    return parse(parser, *arguments, **options)


def launch_verl(runtime_env: Callable[..., Any], config: Any = None) -> Any:
    """verl asks for its runtime environment just before it starts Ray."""
    from raytrack.integrations.verl import launch

    process.join()  # The trainer runs in an actor, whose errors end this process.
    launch.prepare(config)
    return runtime_env(config)


def verl_trainer(registered: Callable[[str], type], name: str) -> type:
    from raytrack.integrations.verl import nodes, trainer

    nodes.gather()
    return trainer.reporting(registered(name), json.loads(os.environ[_VARIABLE])["options"])


def train(method: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
    """Called in place of ``method``, which is the library's own."""
    global _has_trained
    takeover = json.loads(os.environ[_VARIABLE])
    if _is_not_the_training(trainer):
        return method(trainer, *arguments, **options)
    if _has_trained or (notes.scratch() / _TRAINED).exists():
        loop.current().refuse(
            "The program trains a second time, and that would resume from the checkpoints of the first. A trial is one "
            "training, so make what differs between the two a parameter. Or leave --trainer out, and log the score "
            "with wandb.log."
        )
    _has_trained = True
    fit = import_module(f"raytrack.integrations.{takeover['trainer']}").fit
    _, *named = inspect.signature(method).bind(trainer, *arguments, **options).arguments.items()
    given = dict(named)
    module = [given.pop("model")] if takeover["trainer"] == "lightning" else []
    # A subclass's method is running already, and must not be entered again.
    setattr(trainer, method.__name__, partial(method, trainer))
    try:
        result = fit(trainer, *module, **given, **takeover["options"])
    finally:
        delattr(trainer, method.__name__)
    (notes.scratch() / _TRAINED).touch()
    if takeover["trainer"] != "lightning":
        from raytrack.integrations.huggingface import final_model

        final_model.keep_apart(trainer)
    return result


def _is_not_the_training(trainer: Any) -> bool:
    """Whether the program has called our ``fit`` itself, or Lightning's ``Tuner`` is trying rates or batch sizes."""
    for callback in getattr(trainer, "callback_handler", trainer).callbacks:
        if type(callback).__module__.startswith("raytrack.integrations.") or getattr(callback, "_early_exit", False):
            return True
    return False
