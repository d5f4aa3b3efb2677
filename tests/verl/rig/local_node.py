"""Stands in for ``ray start --address``, which refuses to run in the tests, as they keep Ray to one machine.

It adds the node on loopback, as Ray's own local cluster of several nodes does.
"""

import os
import sys

import ray


def join_ray(address, place, gpus, cpus):
    parameters = ray._private.parameter.RayParams(
        gcs_address=address,
        node_ip_address=place.address,
        num_gpus=gpus,
        num_cpus=cpus,
        temp_dir=os.path.join(os.environ["RAYTRACK_SCRATCH"], "ray"),
        min_worker_port=0,
        max_worker_port=0,
        object_store_memory=200 * 2**20,
    )
    ray._private.node.Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)


if os.environ["NODE_RANK"] != "0" and "trainer.nnodes=2" in sys.orig_argv:  # The command itself, and no worker.
    from raytrack.integrations.verl import nodes

    nodes._join_ray = join_ray
