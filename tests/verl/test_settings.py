"""What becomes of verl's own config, as Hydra composes it. The programs here import no verl and start no Ray."""

import json
from pathlib import Path

import pytest

from raytrack.command.process.program import ProgramFailed
from tests.command.trial import Trial
from tests.verl.conftest import INSTALLED

COMPOSE = f"""
import json, os, sys, hydra, omegaconf
from raytrack.integrations.common.steps import Steps
from raytrack.integrations.verl import launch, saving

def composed(*overrides):
    with hydra.initialize_config_dir("{INSTALLED}/verl/trainer/config", version_base=None):
        return hydra.compose("ppo_trainer", list(overrides))
"""


@pytest.fixture
def trial(importable, tmp_path):
    return Trial(tmp_path)


def test_what_cannot_be_swept_is_refused_by_name(trial):
    cases = {
        "trainer.n_gpus_per_node=2": "asks for 2 GPUs, with trainer.n_gpus_per_node=2, and the trial has 8",
        "reward.reward_model.enable_resource_pool=True": "asks for 16 GPUs",
        "trainer.nnodes=2": "runs on one node",
        "trainer.use_v1=False": "deprecated trainer",
        "trainer.val_only=True": "trains nothing",
        "+ray_kwargs.ray_init.address=auto": "a Ray of its own",
        "~trainer.test_freq": "needs trainer.test_freq, which verl 0.9.1 does not have",
        "trainer.test_freq=5": "fine",
    }
    script = f"session.report({{one: next(launch.problems(composed(one), 8), 'fine') for one in {[*cases]}}})"
    [row] = trial.run(COMPOSE + script)
    assert [row[one] for one, message in cases.items() if message not in row[one]] == []


def test_verls_ray_gets_the_trials_gpus_and_nothing_of_the_sweeps_ray(trial, monkeypatch):
    inherited = ["RAY_OVERRIDE_RESOURCES", "RAY_REDIS_ADDRESS", "RAY_external_storage_namespace", "RAY_DEDUP_LOGS"]
    for name in inherited:
        monkeypatch.setenv(name, "0")
    script = f"""
launch.prepare(composed('trainer.n_gpus_per_node=2'))
session.report({{"gpus": os.environ["CUDA_VISIBLE_DEVICES"], "has": " ".join(set({inherited}) & set(os.environ))}})
"""
    command = ["env", "CUDA_VISIBLE_DEVICES=0", "${interpreter}", "train.py"]
    assert trial.run(COMPOSE + script, command, gpus=[4, 5], trainer="verl") == [
        {"gpus": "4,5", "has": "RAY_DEDUP_LOGS"}
    ]


def test_a_save_that_ends_at_an_unknown_time_stops_the_sweep(trial):
    with pytest.raises(ProgramFailed):
        trial.run(COMPOSE + "saving.Saving(composed('critic.checkpoint.async_save=True'), Steps(None), True)")
    assert "critic.checkpoint.async_save=True" in trial.letters[0].reason


MEGATRON = """
config = composed("model_engine=megatron", *sys.argv[1:])
own = saving.Saving(config, Steps(None), False)
actor = config.actor_rollout_ref.actor
row = {"loads": len(actor.checkpoint.load_contents), "schedule": actor.optim.use_checkpoint_opt_param_scheduler}
step = 2 if config.trainer.resume_from_path else 1
os.makedirs(f"{config.trainer.default_local_dir}/global_step_{step}")
session.report(row, own.saved(step), move=True)
"""


@pytest.mark.slow
def test_megatron_resumes_with_its_schedule_and_refuses_to_load_weights_alone(trial):
    command = ["${interpreter}", "train.py", "${args_no_hyphens}"]
    for _ in range(2):
        trial.run(COMPOSE + MEGATRON, command)
    assert [(row["loads"], row["schedule"]) for row in trial.rows] == [(3, False), (3, True)]

    with pytest.raises(ProgramFailed, match="Megatron, a trial cannot start from a checkpoint with another"):
        trial.run(None, command, {"actor_rollout_ref.actor.optim.lr": 0.1})
    with pytest.raises(ProgramFailed, match=r"Megatron, a trial cannot start from trainer\.resume_from_path"):
        Trial(trial.root).run(None, command, {"trainer.resume_mode": "resume_path"})


def test_a_resume_loads_everything_but_an_optimizer_whose_settings_changed(trial):
    script = """
config = composed(*sys.argv[1:], "trainer.max_actor_ckpt_to_keep=1", "critic.checkpoint.load_contents=[model]")
own = saving.Saving(config, Steps(None), True)
start, actor = config.trainer.resume_from_path, config.actor_rollout_ref.actor
row = {"from": start and [os.path.basename(start), sorted(os.listdir(start))]}
row["loads"] = [len(one.checkpoint.load_contents) for one in (actor, config.critic)]
row["keeps"] = config.trainer.max_actor_ckpt_to_keep
step = 2 if start else 1
for at in (step, step + 1):  # The second is cut short.
    os.makedirs(f"{config.trainer.default_local_dir}/global_step_{at}")
    open(f"{config.trainer.default_local_dir}/global_step_{at}/data.pt", "w").write("0")
session.report({"row": json.dumps(row)}, own.saved(step), move=True)
if start:  # The first attempt is as if killed.
    own.close()
"""
    command = ["${interpreter}", "train.py", "${args_no_hyphens}"]
    for rate in (0.1, 0.2):
        trial.run(COMPOSE + script, command, {"actor_rollout_ref.actor.optim.lr": rate})
    assert [json.loads(row["row"]) for row in trial.rows] == [
        {"from": None, "loads": [3, 1], "keeps": None},
        {"from": ["global_step_1", ["data.pt", "raytrack.json"]], "loads": [1, 3], "keeps": None},
    ]
    assert len([*Path(trial.folder.path).glob("checkpoint_*/data.pt")]) == 2
    assert not [*trial.root.glob("checkpoints/*/*/*")]
