"""Keep the launchers of torch, accelerate, DeepSpeed, TRL and Lightning on their trial's nodes, GPUs and port.

The start-up hook calls these functions in the launcher's own process, once that has read its arguments and its config
file. So they also hold behind a shell script. They need only the standard library.
"""

import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from raytrack.command.process.startup import raytrack_gpus
from raytrack.command.process.startup.raytrack_gpus import VISIBLE, refuse
from raytrack.inside import notes, placement
from raytrack.inside.placement import Placement

# By module: each name in it that is taken over, and the function that is called in its place.
_HOOKS = {
    # torchrun's last step, which accelerate and TRL also take.
    "torch.distributed.launcher.api": {"launch_agent": f"{__name__}.launch_agent"},
    "accelerate.utils.launch": {
        "prepare_multi_gpu_env": f"{__name__}.accelerate_ranks",
        "prepare_deepspeed_cmd_env": f"{__name__}.accelerate_ranks",
        "prepare_simple_launcher_cmd_env": f"{__name__}.accelerate_alone",
    },
    "deepspeed.launcher.runner": {"parse_args": f"{__name__}.deepspeed_arguments"},
}
_LIGHTNING = {"_AcceleratorConnector.__init__": f"{__name__}.lightning_nodes"}
_HOOKS_FOR_SEVERAL_NODES = {
    "trl.cli.commands.training": {"TrainingCommand.run": f"{__name__}.trl_command"},
    "lightning.pytorch.trainer.connectors.accelerator_connector": _LIGHTNING,
    "pytorch_lightning.trainer.connectors.accelerator_connector": _LIGHTNING,
}


def hooks(nodes: int) -> dict[str, dict[str, str]]:
    if nodes == 1:
        return _HOOKS
    return _HOOKS | _HOOKS_FOR_SEVERAL_NODES


class Unconfined(ValueError):
    """The launcher is asked for more than its trial has."""


def require_nodes(setting: str, least: int, most: int, nodes: int) -> None:
    """Check a launcher's count of nodes. A command that is written for one node runs on each of the trial's."""
    if most <= 1 or least <= nodes <= most:
        return
    size = f"{nodes} nodes"
    if nodes == 1:
        size = "one node"
    raise Unconfined(f"The command has {setting}, but a trial runs on {size}. Give --nodes {most}.")


def accelerate_ranks_per_node(processes: int, machines: int, nodes: int, gpus: int) -> int:
    """Read accelerate's ``num_processes``, which counts the ranks of all its ``machines``."""
    require_nodes(f"accelerate's num_machines={machines}", machines, machines, nodes)
    exceeds_one_node = 0 < gpus < processes
    if machines <= 1 and not exceeds_one_node:
        return processes
    if processes % nodes:
        raise Unconfined(f"accelerate's num_processes={processes} cannot be shared evenly among {nodes} nodes.")
    return processes // nodes


def deepspeed_gpus(count: int, include: str, exclude: str, visible: list[str]) -> list[str]:
    """Choose the GPUs that DeepSpeed's ``--num_gpus``, ``--include`` or ``--exclude`` mean on one node.

    A trial without GPUs gets as many made-up ones as it has ranks.
    """
    included = _slots_of_first_host(include)
    if included:
        chosen = raytrack_gpus.translated(included, visible)
        if chosen is None:
            raise Unconfined(_too_many(f"--include {include}", visible))
        return chosen or included
    if count > 0:
        if 0 < len(visible) < count:
            raise Unconfined(_too_many(f"--num_gpus {count}", visible))
        return visible[:count] or [str(index) for index in range(count)]
    excluded = _slots_of_first_host(exclude)
    chosen = [gpu for index, gpu in enumerate(visible) if str(index) not in excluded]
    if visible and not chosen:
        raise Unconfined(f"deepspeed's --exclude {exclude} leaves none of a trial's GPUs. Leave it out.")
    return chosen or ["0"]


def _slots_of_first_host(resource_filter: str) -> list[str]:
    first_host = resource_filter.partition("@")[0]
    return raytrack_gpus.listed(first_host.partition(":")[2])


def _too_many(option: str, visible: list[str]) -> str:
    return (
        f"deepspeed is given {option}, and a trial has {len(visible)} GPUs on a node, which count from 0. Leave that "
        "option out, or change --gpus."
    )


def launch_agent(launch: Callable[..., Any], config: Any, *arguments: Any, **options: Any) -> Any:
    """Have torchrun's agents meet at the trial's address, with one agent on each node."""
    place = placement.current()
    try:
        require_nodes(f"torchrun's nnodes={config.max_nodes}", config.min_nodes, config.max_nodes, place.nodes)
    except Unconfined as error:
        refuse(str(error))
    leader = place.leader
    if ":" in leader:
        leader = f"[{leader}]"
    confined = replace(
        config,
        min_nodes=place.nodes,
        max_nodes=place.nodes,
        rdzv_backend="static",
        rdzv_endpoint=f"{leader}:{_port(place)}",
        rdzv_configs={**config.rdzv_configs, "rank": place.node},
        run_id="raytrack",  # With --standalone, each node would make up its own.
    )
    return launch(confined, *arguments, **options)


def accelerate_ranks(prepare: Callable[[Namespace], Any], args: Namespace) -> Any:
    """Set accelerate up to start several ranks, which it does through torchrun."""
    place = placement.current()
    args.num_processes = _ranks_per_node(args, place) * place.nodes
    args.deepspeed_multinode_launcher = "standard"  # The others log in to the nodes of a host file.
    _confine_accelerate(args, place)
    return prepare(args)


def accelerate_alone(prepare: Callable[[Namespace], Any], args: Namespace) -> Any:
    """Set accelerate up to start one process, which is one rank where there are several nodes."""
    place = placement.current()
    if args.mpirun_hostfile is not None:
        refuse("accelerate's mpirun_hostfile starts processes outside the trial. Leave it out, and give --nodes.")
    _ranks_per_node(args, place)
    _confine_accelerate(args, place)
    words, variables = prepare(args)
    return words, variables | _as_the_nodes_rank(place)


def _ranks_per_node(args: Namespace, place: Placement) -> int:
    gpus = len(raytrack_gpus.of_trial())
    try:
        return accelerate_ranks_per_node(args.num_processes or 1, args.num_machines or 1, place.nodes, gpus)
    except Unconfined as error:
        refuse(str(error))


def _confine_accelerate(args: Namespace, place: Placement) -> None:
    args.num_machines = place.nodes
    args.machine_rank = place.node
    args.main_process_ip = place.leader
    args.main_process_port = _port(place)
    if args.gpu_ids not in (None, "all"):
        os.environ[VISIBLE] = raytrack_gpus.confined(str(args.gpu_ids), "accelerate's gpu_ids")
        args.gpu_ids = "all"


def deepspeed_arguments(parse: Callable[..., Namespace], *arguments: Any, **options: Any) -> Namespace:
    """Give DeepSpeed a host file of the trial's nodes, and have it start this node's ranks without ssh.

    Left to itself, it ignores ``CUDA_VISIBLE_DEVICES`` once it is given a count of GPUs.
    """
    args = parse(*arguments, **options)
    place = placement.current()
    if args.autotuning:
        refuse("deepspeed's --autotuning starts jobs of its own, outside the trial. Leave it out.")
    try:
        require_nodes(f"deepspeed's --num_nodes {args.num_nodes}", args.num_nodes, args.num_nodes, place.nodes)
        included_hosts = args.include.count("@") + 1
        require_nodes(f"deepspeed's --include {args.include}", included_hosts, included_hosts, place.nodes)
        gpus = deepspeed_gpus(args.num_gpus, args.include, args.exclude, raytrack_gpus.listed(os.environ[VISIBLE]))
    except Unconfined as error:
        refuse(str(error))
    slots = [_slot(gpu) for gpu in gpus]
    hosts = [f"node{node}" for node in range(place.nodes)]
    hostfile = notes.scratch() / f"hostfile-{os.getpid()}"
    hostfile.write_text("".join(f"{host} slots={max(slots) + 1}\n" for host in hosts))

    args.hostfile = str(hostfile)
    # Of another node's slots, only their number counts here.
    args.include = "@".join(f"{host}:{','.join(map(str, slots))}" for host in hosts)
    args.exclude = ""
    args.num_gpus = -1
    args.num_nodes = -1
    args.launcher = "pdsh"  # It is not run, but the others reject a list of slots.
    args.no_ssh = True
    args.node_rank = place.node
    args.master_addr = place.leader
    args.master_port = _port(place)
    return args


def _slot(gpu: str) -> int:
    """Return a GPU's number. One that goes by its UUID gets its place in the trial, which each rank translates back."""
    if gpu.isdigit():
        return int(gpu)
    return raytrack_gpus.of_trial().index(gpu)


def trl_command(run: Callable[..., Any], command: Any, *arguments: Any, **options: Any) -> Any:
    """TRL uses no launcher on a node with one GPU. Make the process that it starts there its node's rank."""

    def start(words: list[str], **how: Any) -> Any:
        return subprocess.run(words, env={**os.environ, **_as_the_nodes_rank(placement.current())}, **how)

    vars(sys.modules[run.__module__])["subprocess"] = SimpleNamespace(run=start)
    return run(command, *arguments, **options)


def lightning_nodes(connect: Callable[..., None], *arguments: Any, num_nodes: int = 1, **options: Any) -> None:
    """Give Lightning's trainer the trial's count of nodes. It reads their address and ranks from the environment."""
    nodes = placement.current().nodes
    try:
        require_nodes(f"Lightning's num_nodes={num_nodes}", num_nodes, num_nodes, nodes)
    except Unconfined as error:
        refuse(str(error))
    connect(*arguments, num_nodes=nodes, **options)


def _as_the_nodes_rank(place: Placement) -> dict[str, str]:
    if place.nodes == 1:
        return {}
    return {
        "RANK": str(place.node),
        "WORLD_SIZE": str(place.nodes),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": place.leader,
        "MASTER_PORT": str(place.port),
    }


def _port(place: Placement) -> int:
    """Return the port at which a launcher's ranks meet. On one node, a second launcher of the trial gets another."""
    if place.nodes == 1:
        return placement.free_port(preferred=place.port)
    return place.port
