"""Decide before a sweep starts what each of a trial's nodes needs, and whether the cluster can ever have that."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import ray

_GROUP_LABEL = "ray.io/node-group"  # KubeRay and Ray's second autoscaler give it to their nodes.
_GROUP_VARIABLE = "RAY_NODE_TYPE_NAME"  # The label comes from it. An older Ray has only the variable.
_LAUNCHER_CONFIG = "~/ray_bootstrap_config.yaml"  # ``ray up`` leaves it on the head node.


@dataclass(frozen=True)
class Cluster:
    """The resources of each live node, and whether more nodes may come."""

    nodes: list[dict[str, float]]
    is_ours: bool = False  # The sweep has started it, so no node will join.
    may_autoscale: bool = False

    def count_with(self, needed: dict[str, float]) -> int:
        """Count the nodes that have these resources, whether or not they are in use."""
        return sum(all(node.get(name, 0) >= amount for name, amount in needed.items()) for node in self.nodes)


def look(is_ours: bool = False) -> Cluster:
    """Describe the Ray that this process has joined. Ray does not tell which nodes an autoscaler could add."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    has_groups = any(_GROUP_LABEL in node.get("Labels", {}) for node in alive)
    may_autoscale = has_groups or _GROUP_VARIABLE in os.environ or _has_node_types()
    return Cluster([node["Resources"] for node in alive], is_ours, may_autoscale and not is_ours)


def _has_node_types() -> bool:
    with suppress(OSError):
        return "available_node_types" in Path(_LAUNCHER_CONFIG).expanduser().read_text()
    return False


def default_gpus(cluster: Cluster, cpus: float) -> int:
    """Choose ``--gpus`` for a user who has left it out. A sweep must not run on CPUs while its GPUs are yet to come."""
    if cluster.count_with({"GPU": 1}):
        return 1
    is_waiting_for_nodes = not cluster.is_ours and not cluster.count_with({"CPU": cpus})
    if cluster.may_autoscale or is_waiting_for_nodes:
        raise ValueError(
            "No node has a GPU now, but the cluster may add some. Give --gpus 1 or more, or --gpus 0 to train on CPUs."
        )
    return 0


def check(cluster: Cluster, needed: dict[str, float], nodes: int) -> str | None:
    """Raise if a trial of so many nodes cannot be placed. Return a warning if it must wait for nodes to join."""
    fitting = cluster.count_with(needed)
    if fitting >= nodes:
        return None
    amounts = f"{needed.get('CPU', 0):g} CPUs and {needed.get('GPU', 0):g} GPUs"
    if nodes == 1:
        problem = f"A trial needs {amounts} on one node, and no node has that many."
        if cluster.is_ours:
            raise ValueError(f"{problem} Lower --cpus or --gpus, or set RAY_ADDRESS.")
        return f"{problem} The sweep waits for one to join."

    problem = f"A trial needs {nodes} nodes with {amounts} each, and the cluster has {fitting}."
    if cluster.is_ours:
        raise ValueError(f"{problem} Lower --nodes, or set RAY_ADDRESS to a cluster of several nodes.")
    if not cluster.may_autoscale:
        raise ValueError(f"{problem} Lower --nodes, --cpus or --gpus, or start the sweep once all nodes have joined.")
    return f"{problem} The sweep waits for the autoscaler to add the rest."
