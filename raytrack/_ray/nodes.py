"""Nodes that are about to go. ``ray.nodes()`` does not show a drain, and only Ray's command line can begin one."""

import math
import socket
import time
from collections.abc import Collection
from typing import Any

import ray

_CONNECT_SECONDS = 2.0


def draining() -> dict[str, float]:
    """Give the seconds that each draining node has left."""
    from ray._private.state import state

    seconds_left = {}
    for node, deadline_ms in state.get_draining_nodes().items():
        if deadline_ms:
            seconds_left[node] = deadline_ms / 1000 - time.time()
        else:
            seconds_left[node] = math.inf
    return seconds_left


def drain(node: str, seconds: float) -> None:
    """Drain a node. Ray then places nothing new on it, and counts no failure there towards ``max_failures``."""
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    gcs = ray._raylet.GcsClient(address=ray.get_runtime_context().gcs_address)
    gcs.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "a preemption notice", int(1000 * (time.time() + seconds)))


def of_group(group: Any) -> set[str]:
    return set(ray.util.placement_group_table(group).get("bundles_to_node_id", {}).values())


def alive() -> dict[str, dict[str, float]]:
    """Give the resources of each node that is alive, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def unreachable(node_ids: Collection[str]) -> set[str]:
    """Find those of these nodes whose raylet takes no connection. Ray lists a dead node as alive for many seconds."""
    found = set()
    for node in ray.nodes():
        if node["Alive"] and node["NodeID"] in node_ids:
            try:
                socket.create_connection(
                    (node["NodeManagerAddress"], node["NodeManagerPort"]), _CONNECT_SECONDS
                ).close()
            except OSError:
                found.add(node["NodeID"])
    return found


def name_of(node_id: str) -> str:
    """Name a node for a person."""
    hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
    return f"the node {hosts[node_id]} ({node_id[:8]})"
