"""``trainer=``: programs that know nothing of raytrack, and TRL's own commands among them."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import raytrack
from raytrack.cli import main
from raytrack.command.process.program import ProgramFailed
from tests.command.trial import Trial, installed

pytestmark = pytest.mark.slow

ROWS = {
    "grpo": lambda at: {"prompt": str(at % 8)},
    "dpo": lambda at: {"prompt": str(at % 8), "chosen": " yes", "rejected": " no"},
    "sft": lambda at: {"text": f"{at % 8} yes"},
}
OWN = {
    "grpo": {"reward_funcs": "rewards.says_yes", "num_generations": 4, "max_completion_length": 3},
    "dpo": {},
    "sft": {},
}


def trl_project(root, kind):
    """The flags of a LoRA run of four steps, on a model and data that are written to ``root``."""
    pytest.importorskip("peft")
    from tests.integrations import tiny

    tiny.language_model().save_pretrained(root / "model")
    tiny.tokenizer().save_pretrained(root / "model")
    (root / "data").mkdir()
    for split in ("train", "test"):
        (root / f"data/{split}.jsonl").write_text("".join(json.dumps(ROWS[kind](at)) + "\n" for at in range(8)))
    (root / "rewards.py").write_text("def says_yes(completions, **_): return [float('yes' in x) for x in completions]")
    flags = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "output", "use_peft": True}
    flags |= {"lora_target_modules": "c_attn", "max_steps": 4, "eval_strategy": "steps", "eval_steps": 2}
    flags |= {"save_steps": 2, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    return flags | tiny.QUIET | OWN[kind]


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(("kind", "metric"), [("grpo", "val"), ("dpo", "eval_loss"), ("sft", "eval_loss")])
def test_trls_own_command_reports_and_resumes_to_the_same_adapter(kind, metric, tmp_path):
    config, trial = trl_project(tmp_path, kind) | {"learning_rate": 0.01}, Trial(tmp_path)
    command = [installed("trl"), kind, *["--nproc_per_node", "2"] * (kind == "grpo"), "${args}"]
    rows = trial.run(None, command, config, trainer="trl")
    assert [(row["global_step"], metric in row) for row in rows] == [(1, False), (2, True), (3, False), (4, True)]
    trial.latest = trial.saves[0]
    assert [row["global_step"] for row in trial.run(None, command, config, trainer="trl")[4:]] == [3, 4]
    early, whole, resumed = ((tmp_path / "trial" / name / "adapter_model.safetensors") for name in trial.saves)
    assert early.read_bytes() != whole.read_bytes() == resumed.read_bytes()


def test_a_sweep_file_runs_trl_grpo_to_max_steps(tmp_path, cluster, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parameters = {name: {"value": value} for name, value in trl_project(tmp_path, "grpo").items()}
    parameters |= {"learning_rate": {"values": [0.0, 0.01]}, "max_steps": {"value": 100}}
    file = {"command": ["trl", "grpo", "${args}"], "method": "grid", "parameters": parameters}
    Path("sweep.yaml").write_text(json.dumps(file))
    result = CliRunner().invoke(main, "sweep sweep.yaml --trainer trl --k 2 --max-steps 3 --storage runs")
    assert result.exit_code == 0, result.output
    found = raytrack.load("runs/sweep")
    assert sorted(found.history()["global_step"].to_pylist()) == [1, 1, 2, 2, 3, 3]
    assert Path(found.best("val/pass_k").path, "adapter_model.safetensors").exists()


def test_a_subclass_trains_once_and_a_second_training_is_refused(tmp_path):
    script = """
        import transformers
        from tests.integrations import tiny

        class Own(transformers.Trainer):
            def train(self):
                print("entered", file=open("entries", "a"))
                return super().train(None)

        trainer = tiny.supervised("output", max_steps=2)
        trainer.__class__ = Own
        trainer.train()
        tiny.supervised("output").train()
    """
    trial = Trial(tmp_path)
    with pytest.raises(ProgramFailed):
        trial.run(script, trainer="transformers")
    assert [row["global_step"] for row in trial.rows] == [1, 2] and (tmp_path / "entries").read_text() == "entered\n"
    assert "trains a second time" in trial.letters[-1].reason


@pytest.mark.parametrize(
    "parser", ["from transformers import HfArgumentParser as Parser", "from trl import TrlParser as Parser"]
)
def test_a_swept_null_replaces_the_parsers_default(parser, tmp_path):
    script = f"""
        import dataclasses
        {parser}

        @dataclasses.dataclass
        class Settings:
            max_length: int | None = 1024

        session.report(vars(Parser([Settings]).parse_args_into_dataclasses()[0]))
    """
    assert Trial(tmp_path).run(script, config={"max_length": None}, trainer="trl") == [{"max_length": None}]


def test_no_trial_pushes_and_a_callbacks_log_joins_its_step(tmp_path):
    script = """
        import transformers, wandb
        from tests.integrations import tiny

        class Scores(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **given):
                wandb.log({"score": 10 - state.global_step})

        wandb.init(mode="disabled")
        trainer = tiny.supervised("output", max_steps=3, push_to_hub=True, hub_model_id="nobody/nothing")
        trainer.add_callback(Scores)
        trainer.train()
        trainer.save_model("output")
        trainer.save_model("final")
        trainer.push_to_hub()
        trainer.model.push_to_hub("nobody/nothing")
        wandb.log({"score": 100, "test": 1})
    """
    trial = Trial(tmp_path, metric="score")
    *steps, late = trial.run(script, trainer="transformers")
    assert [(row["global_step"], row["score"]) for row in steps] == [(1, 9), (2, 8), (3, 7)]
    assert trial.notes[0].name and late == {"test": 1} and trial.notes[-1].step == 3
    saved = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("model.safetensors")}
    assert {"output/t1", "output/t1/final", "final"} <= saved
    assert (tmp_path / "raytrack/shared_output.txt").read_text() == "final"


@pytest.mark.parametrize(
    ("call", "ranks"),
    [
        ("trainer.fit(module, *loaders)", 2),
        ("import raytrack; raytrack.integrations.lightning.fit(trainer, module, *loaders)", 1),
    ],
)
def test_lightning_reports_each_step_once(call, ranks, tmp_path):
    script = f"""
        from tests.integrations import tiny
        trainer, module, *loaders = tiny.lightning_run("output", max_steps=4, devices={ranks})
        {call}
    """
    trial = Trial(tmp_path)
    rows = trial.run(script, [installed("torchrun"), f"--nproc-per-node={ranks}", "train.py"], trainer="lightning")
    assert [row["global_step"] for row in rows] == [1, 2, 3, 4]
    assert (tmp_path / "trial" / trial.latest / "checkpoint.ckpt").exists()
