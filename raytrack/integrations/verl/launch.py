"""Give each attempt a Ray of its own, on the trial's GPUs. ``nodes.py`` brings the trial's other nodes into it.

verl's actors, placement groups and queue have fixed names, and it takes GPUs wherever it finds them. In a Ray of their
own they meet no other trial's, Tune's count of GPUs stays right, and they all end with the program's process tree.
"""

import os
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf, open_dict

from raytrack.inside import placement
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
    """Check the config, and change its ``ray_kwargs.ray_init``, with which verl is about to call ``ray.init``.

    On any node but the first it does not return.
    """
    place = placement.current()
    assigned = os.environ[GPUS]
    os.environ["CUDA_VISIBLE_DEVICES"] = assigned  # A script may have named only some.
    gpus = len([device for device in assigned.split(",") if device])
    problem = next(problems(config, gpus, place.nodes), None)
    if problem:
        loop.current().refuse(problem)
    options = config.ray_kwargs.ray_init
    cpus = options.get("num_cpus") or _CPUS
    os.environ.update({LAUNCHED: "1", "RAY_enable_worker_prestart": "0"})
    if place.node > 0:
        from raytrack.integrations.verl import nodes

        nodes.follow(gpus, cpus)

    with open_dict(options):
        options.update(address="local", num_gpus=gpus, num_cpus=cpus)
        options.setdefault("include_dashboard", False)
        if place.nodes > 1:
            options.update(_node_ip_address=place.address)
    path = OmegaConf.select(options, "runtime_env.env_vars.PYTHONPATH")
    if path:  # It would hide our startup folder.
        options.runtime_env.env_vars.PYTHONPATH = os.pathsep.join([path, os.environ["PYTHONPATH"]])


def problems(config: Any, gpus: int, nodes: int = 1) -> Iterator[str]:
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
        if pool.nnodes > nodes:
            yield f"The command has {name}.nnodes={pool.nnodes}, but {_size(nodes)}. Give --nodes {pool.nnodes}."
    wanted = sum(pool.n_gpus_per_node * max(1, pool.nnodes) for pool in pools.values())
    if wanted != gpus * nodes or any(pool.n_gpus_per_node > gpus for pool in pools.values()):
        settings = [f"{name}.n_gpus_per_node={pool.n_gpus_per_node}" for name, pool in pools.items()]
        held = f"{gpus}. Change that, or --gpus."
        if nodes > 1:
            settings += [f"{name}.nnodes={pool.nnodes}" for name, pool in pools.items()]
            held = f"{gpus} on each of {nodes} nodes. Change that, or --gpus and --nodes."
        yield f"verl asks for {wanted} GPUs, with {' and '.join(settings)}, and the trial has {held}"


def _size(nodes: int) -> str:
    if nodes == 1:
        return "a trial runs on one node"
    return f"a trial runs on {nodes} nodes"


def _pools(config: Any) -> dict[str, Any]:
    """Return the parts of the config that take GPUs of their own."""
    used = {
        "trainer": True,
        "reward.reward_model": OmegaConf.select(config, "reward.reward_model.enable_resource_pool"),
        "distillation": OmegaConf.select(config, "distillation.enabled"),
        "actor_rollout_ref.rollout": config.trainer.v1.trainer_mode == "separate_async",
    }
    return {name: OmegaConf.select(config, name) for name, is_used in used.items() if is_used}
