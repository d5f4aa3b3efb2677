"""verl on two nodes that share no disk but the storage."""

import threading
from multiprocessing import Pipe

import pytest
from pyarrow.fs import LocalFileSystem
from ray.tune import Checkpoint

from raytrack.integrations.verl import nodes
from raytrack.store.folder import Folder
from tests.command.trial import Node, Trial, in_a_bucket, on_its_own_disk
from tests.verl.test_through_ray import COMMAND, left_over


@pytest.mark.parametrize("answers", [0, 1])
def test_a_save_has_no_manifest_if_a_node_goes_before_its_shards_are_stored(tmp_path, answers):
    def node_that_goes():
        with its_end:
            for _ in range(answers):
                its_end.recv()
                its_end.send(({"rank_1.pt": 4}, None))

    (tmp_path / "global_step_1").mkdir()
    (tmp_path / "global_step_1/rank_0.pt").write_text("half")
    line, its_end = Pipe()
    threading.Thread(target=node_that_goes).start()
    job = nodes.ShardsJob(str(tmp_path / "global_step_1"), nodes.OtherNodes({1: line}))
    with pytest.raises(OSError, match="node 1 of the trial is gone"):
        job.write(Folder(LocalFileSystem(), str(tmp_path / "checkpoint")), None)


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.timeout(900)
def test_verls_ray_spans_the_nodes_and_each_stores_and_resumes_its_shard(verl, tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "verl_cpu,local_node")
    command = [*on_its_own_disk(tmp_path), *COMMAND, "trainer.nnodes=2", "trainer.default_local_dir=disk/checkpoints"]
    command += ["trainer.val_before_train=False", "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4"]
    command += ["actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4"]
    trial = in_a_bucket(Trial(tmp_path))
    for steps in (1, 2):
        config = {"trainer.total_training_steps": steps}
        rows = trial.run(None, command, config, gpus=[3], others=[Node(gpus=[5])], trainer="verl")
        files = (trial.folder / trial.latest).sizes()
        assert {f"actor/optim_world_size_2_rank_{rank}.pt" for rank in (0, 1)} <= set(files) and "data.pt" in files
        assert [row["global_step"] for row in rows] == list(range(1, steps + 1)) and not left_over()


def test_a_node_deletes_its_own_download_and_never_the_stored_checkpoint(tmp_path):
    stored = tmp_path / "stored"
    stored.mkdir()
    (stored / "rank_1.pt").write_text("shard")
    disk = nodes.Disk()
    for folder in (stored, tmp_path / "download"):
        link = tmp_path / "attempt/own/global_step_1"
        disk.borrow(Checkpoint.from_directory(str(stored)), link, folder)
        assert (link / "rank_1.pt").read_text() == "shard"
        disk.clear()
        assert sorted(path.name for path in tmp_path.rglob("*")) == ["rank_1.pt", "stored"]
