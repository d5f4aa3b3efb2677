"""Real trainers on two nodes that share no disk but the storage. Tune is stood in for."""

import os

import pytest

from raytrack.command.process.program import ProgramFailed
from tests.command.test_launchers import ACCELERATE
from tests.command.test_trainers import own_caches, trl_project  # noqa: F401
from tests.command.trial import Node, Trial, in_a_bucket, on_its_own_disk
from tests.stacks import launchers
from tests.stacks.project import Project, write_model

pytestmark = pytest.mark.slow


def files_of(trial, name):
    return sorted((trial.folder / name).sizes())


@pytest.mark.parametrize("stack", ["fsdp2_sharded", "zero3"])
def test_each_nodes_shards_reach_one_checkpoint_and_resume_to_the_same_weights(stack, tmp_path, monkeypatch):
    launcher = launchers.torchrun(1)
    if launchers.needs_deepspeed(stack):
        if not launchers.has_deepspeed():
            pytest.skip("`make deepspeed` installs DeepSpeed for this test")
        for name, value in launchers.deepspeed_variables(os.environ["PYTHONPATH"]).items():
            monkeypatch.setenv(name, value)
        launcher = ["${interpreter}", "-m", "deepspeed.launcher.runner", "--no_local_rank"]
    write_model(tmp_path / "made")
    launcher = [*on_its_own_disk(tmp_path), *launcher, str(launchers.RIG / "on_cpu.py")]
    project = Project(tmp_path, tmp_path / "made", launcher, [], stack, "transformers", output_dir="disk/output")
    trial = in_a_bucket(Trial(tmp_path, metric=project.metric))
    trial.run(None, project.command, others=[Node()], trainer="transformers")
    whole = project.ended()
    assert len(whole.weights) == 2 and len(trial.saves) == 3
    assert {"rng_state_0.pth", "rng_state_1.pth"} <= set(files_of(trial, trial.saves[0]))

    trial.latest = trial.saves[0]
    rows = trial.run(None, project.command, others=[Node()], trainer="transformers")
    assert [row["global_step"] for row in rows] == [1, 2, 3, 4, 5, 6, 3, 4, 5, 6]
    assert project.ended().weights == whole.weights


def test_trls_command_makes_each_node_of_one_process_a_rank(tmp_path):
    config = trl_project(tmp_path, "sft") | {"output_dir": "disk/output"}
    trial = Trial(tmp_path)
    command = [*on_its_own_disk(tmp_path), "trl", "sft", "${args}"]
    rows = trial.run(None, command, config, others=[Node()], trainer="trl")
    assert [row["global_step"] for row in rows] == [1, 2, 3, 4]
    assert {"rng_state_0.pth", "rng_state_1.pth"} <= set(files_of(trial, trial.latest))


def test_lightning_trains_on_all_nodes_with_no_change(tmp_path):
    script = """
        from tests.integrations import tiny
        trainer, module, *loaders = tiny.lightning_run("disk/output", max_steps=4, devices=1)
        trainer.fit(module, *loaders)
        assert trainer.world_size == 2
    """
    trial = Trial(tmp_path)
    command = [*on_its_own_disk(tmp_path), "${interpreter}", "train.py"]
    rows = trial.run(script, command, others=[Node()], trainer="lightning")
    assert [row["global_step"] for row in rows] == [1, 2, 3, 4] and "checkpoint.ckpt" in files_of(trial, trial.latest)


def test_trl_with_a_config_of_accelerate_stays_on_its_trials_gpus_and_port(tmp_path):
    config = trl_project(tmp_path, "sft")
    trial = Trial(tmp_path).write("launch.yaml", ACCELERATE.format(kind="MULTI_GPU"))
    # In place of the interpreter that torchrun starts for each rank.
    trial.write("rank.sh", '#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES $((MASTER_PORT - PET_MASTER_PORT))" > seen$RANK')
    (tmp_path / "rank.sh").chmod(0o755)
    command = ["env", "PYTHON_EXEC=./rank.sh", "trl", "sft", "--accelerate_config", "launch.yaml", "${args}"]
    with pytest.raises(ProgramFailed, match="ended without a report"):
        trial.run(None, command, config, gpus=[2, 3], trainer="trl")
    assert [path.read_text() for path in tmp_path.glob("seen?")] == ["2,3 0\n"] * 2
