import pytest

from raytrack.command.room import Cluster, check, default_gpus

HEAD, CPU_NODE, GPU_NODE = {"memory": 1e9}, {"CPU": 8}, {"CPU": 8, "GPU": 4}
NEEDED = {"CPU": 1, "GPU": 4}


def test_a_trial_gets_a_gpu_where_there_is_one_and_none_where_none_can_come():
    assert default_gpus(Cluster([HEAD, GPU_NODE], may_autoscale=True), cpus=1) == 1
    assert default_gpus(Cluster([HEAD, CPU_NODE]), cpus=1) == 0
    assert default_gpus(Cluster([CPU_NODE], is_ours=True), cpus=100) == 0


@pytest.mark.parametrize("cluster", [Cluster([CPU_NODE], may_autoscale=True), Cluster([HEAD])])
def test_the_user_is_asked_for_gpus_while_nodes_are_yet_to_come(cluster):
    with pytest.raises(ValueError, match="Give --gpus 1 or more, or --gpus 0"):
        default_gpus(cluster, cpus=1)


def test_too_few_nodes_are_refused_unless_an_autoscaler_may_add_some():
    nodes = [HEAD, CPU_NODE, GPU_NODE, GPU_NODE]
    assert check(Cluster(nodes), NEEDED, nodes=2) is None
    with pytest.raises(ValueError, match="needs 3 nodes with 1 CPUs and 4 GPUs each, and the cluster has 2"):
        check(Cluster(nodes), NEEDED, nodes=3)
    with pytest.raises(ValueError, match="set RAY_ADDRESS"):
        check(Cluster([GPU_NODE], is_ours=True), NEEDED, nodes=2)
    assert "waits for the autoscaler" in check(Cluster(nodes, may_autoscale=True), NEEDED, nodes=3)
    assert "waits for one to join" in check(Cluster([HEAD]), NEEDED, nodes=1)
