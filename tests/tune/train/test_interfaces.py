"""Two hosts in network namespaces of this test's own, whose name resolves to loopback, on one Ray cluster."""

import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
# The namespaces belong to a new one, and end with it. Each rank's host is called "localhost".
HOSTS = """
set -e
mount -t tmpfs none /run
hostname localhost
ip link add end0 type veth peer name end1
for rank in 0 1; do
    ip netns add host$rank
    ip link set end$rank netns host$rank
    ip -n host$rank address add 10.77.0.$((rank + 1))/24 dev end$rank
    ip -n host$rank link set end$rank up
    ip -n host$rank link set lo up
done
ip netns exec host1 "$@" 1 &
ip netns exec host0 "$@" 0
wait $!
"""


def be_a_rank(folder, rank):
    import ray
    import torch.distributed as dist

    from raytrack import reduce, session

    options = (
        ["--head", "--port=6399", "--include-dashboard=false"] if rank == 0 else [f"--address={ADDRESSES[0]}:6399"]
    )
    start = [
        sys.executable,
        "-m",
        "ray.scripts.scripts",
        "start",
        f"--node-ip-address={ADDRESSES[rank]}",
        "--num-cpus=0",
    ]
    while rank and not os.path.exists(f"{folder}/head"):
        time.sleep(0.1)
    subprocess.run([*start, *options], check=True)
    open(f"{folder}/head", "w").close()
    ray.init(address=f"{ADDRESSES[0]}:6399", _node_ip_address=ADDRESSES[rank])
    # The trainer's own group finds its way, as NCCL's does.
    os.environ["GLOO_SOCKET_IFNAME"] = f"end{rank}"
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2, timeout=timedelta(seconds=40)
    )
    del os.environ["GLOO_SOCKET_IFNAME"]
    assert session.report({"ranks": reduce.sum(1)}, timeout=20) == {"ranks": 2}
    dist.barrier()


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="making network namespaces needs root on Linux"
)
def test_ranks_on_hosts_whose_name_is_loopback_report_together(tmp_path, own_cluster):
    isolated = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    variables = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    command = [*isolated, "sh", "-c", HOSTS, "hosts", sys.executable, "-m", __name__, tmp_path]
    assert (
        subprocess.run(
            command,
            cwd=Path(__file__).parents[3],
            env=variables | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"},
            timeout=200,
        ).returncode
        == 0
    )


if __name__ == "__main__":
    be_a_rank(sys.argv[1], int(sys.argv[2]))
