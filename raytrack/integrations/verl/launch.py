"""Give each attempt a Ray of its own, on the trial's GPUs.

verl's actors, placement groups and queue have fixed names, and it takes GPUs wherever it finds them. In a Ray of their
own they meet no other trial's, Tune's count of GPUs stays right, and they all end with the program's process tree.
"""

import os
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf, open_dict

from raytrack._ray import jobs
from raytrack.integrations.verl import lacks
from raytrack.session import loop
from raytrack.session.program import GPUS

LAUNCHED = "RAYTRACK_VERL_LAUNCHED"
# Ray only counts them. With too few, verl's actors wait for ever.
_CPUS = 1024
_REQUIRED_SETTINGS = (
    "trainer.use_v1",
    "trainer.nnodes",
    "trainer.n_gpus_per_node",
    "trainer.val_only",
    "trainer.val_before_train",
    "trainer.save_freq",
    "trainer.test_freq",
    "trainer.total_epochs",
    "trainer.default_local_dir",
    "trainer.resume_mode",
    "trainer.resume_from_path",
    "trainer.v1.trainer_mode",
    "ray_kwargs.ray_init",
    "actor_rollout_ref.rollout.val_kwargs.n",
    "actor_rollout_ref.rollout.val_kwargs.temperature",
    "actor_rollout_ref.actor.checkpoint.load_contents",
)
_MISSING = object()


def prepare(config: Any) -> None:
    """Check the config, and change its ``ray_kwargs.ray_init``, with which verl is about to call ``ray.init``."""
    assigned = os.environ[GPUS]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible != assigned:
        loop.current().refuse(
            f"The command sets CUDA_VISIBLE_DEVICES={visible}, and Tune has given the trial the GPUs "
            f"{assigned or 'none'}. Trials would share GPUs, so leave that out."
        )
    gpus = len([device for device in assigned.split(",") if device])
    problem = next(problems(config, gpus), None)
    if problem:
        loop.current().refuse(problem)
    options = config.ray_kwargs.ray_init
    with open_dict(options):
        options.update(address="local", num_gpus=gpus, num_cpus=options.get("num_cpus") or _CPUS)
        options.setdefault("include_dashboard", False)
    path = OmegaConf.select(options, "runtime_env.env_vars.PYTHONPATH")
    if path:  # It would hide our startup folder.
        options.runtime_env.env_vars.PYTHONPATH = os.pathsep.join([path, os.environ["PYTHONPATH"]])
    os.environ.update({LAUNCHED: "1", "RAY_enable_worker_prestart": "0"})
    # verl names vLLM's socket in /tmp by the job's id, which must therefore be the only one on this node.
    jobs.number_next_job(os.getpid())


def problems(config: Any, gpus: int) -> Iterator[str]:
    """Yield the reasons why this config cannot be a trial. Take only the first, as a check needs those before."""
    for setting in _REQUIRED_SETTINGS:
        if config is None or OmegaConf.select(config, setting, default=_MISSING) is _MISSING:
            yield lacks(setting)
    trainer = config.trainer
    if not trainer.use_v1:
        yield "trainer.use_v1=False chooses verl's deprecated trainer, which raytrack cannot follow. Leave it out."
    if trainer.val_only:
        yield "trainer.val_only=True trains nothing, so there is nothing to sweep. Leave it out."
    if config.ray_kwargs.ray_init.get("address") not in (None, "local"):
        yield "Each trial starts a Ray of its own for verl. Leave ray_kwargs.ray_init.address out."
    pools = _pools(config)
    for name, pool in pools.items():
        if pool.nnodes > 1:
            yield f"The command has {name}.nnodes={pool.nnodes}, but a trial of verl runs on one node."
    wanted = sum(pool.n_gpus_per_node for pool in pools.values())
    if wanted != gpus:
        asked = " and ".join(f"{name}.n_gpus_per_node={pool.n_gpus_per_node}" for name, pool in pools.items())
        yield f"verl asks for {wanted} GPUs, with {asked}, and the trial has {gpus}. Change that, or --gpus."


def _pools(config: Any) -> dict[str, Any]:
    """Return the parts of the config that take GPUs of their own."""
    used = {
        "trainer": True,
        "reward.reward_model": OmegaConf.select(config, "reward.reward_model.enable_resource_pool"),
        "distillation": OmegaConf.select(config, "distillation.enabled"),
        "actor_rollout_ref.rollout": config.trainer.v1.trainer_mode == "separate_async",
    }
    return {name: OmegaConf.select(config, name) for name, is_used in used.items() if is_used}
