from collections import defaultdict
from math import comb
from statistics import fmean

import pytest

import raytrack
from raytrack.engine.mailbox import Brief
from raytrack.passk.completions import unpack
from tests.conftest import slow
from tests.integrations.tiny import OneTrial, language_model, prompts, reinforced, says_yes, tokenizer, weights

pytest.importorskip("trl")
fit = raytrack.integrations.trl.fit
EVERY_THIRD = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3}


def counted(passes, k):
    """pass@k by its definition, from each prompt's passes."""
    return fmean(1 - comb(len(one) - sum(one), k) / comb(len(one), k) for one in passes)


class Witness:
    """A reward function that notes what it was shown."""

    __name__ = "right"

    def __init__(self):
        self.calls = defaultdict(lambda: defaultdict(list))

    def __call__(self, prompts, completions, completion_ids, number, trainer_state, log_extra, log_metric):
        for at, text in zip(number, completions, strict=True):
            self.calls[self.trainer.model.training, trainer_state.global_step][at].append("yes" in text)
        return says_yes(completions)


def run(tmp_path, trainer, plan=None, **options):
    trial = OneTrial(tmp_path / "trial", plan)
    with trial.attempt_from():
        fit(trainer, **options)
    return trial


@pytest.mark.parametrize("kind", ["GRPO", *slow("RLOO")])
def test_pass_k_is_that_of_the_completions_and_a_resume_is_exact(tmp_path, kind):
    def trainer():
        witness = Witness()
        options = EVERY_THIRD | {"save_steps": 2, "reward_weights": [0.5, 2.0], "max_steps": 7}
        witness.trainer = reinforced(tmp_path, [lambda prompts, **_: [0.25] * len(prompts), witness], kind, **options)
        return witness.trainer, witness.calls

    bare, _ = trainer()
    fit(bare, reward="right")
    whole, calls = trainer()
    trial = run(tmp_path, whole, k=[2, 4], reward="right")
    assert weights(whole.model) == weights(bare.model) and trial.steps_with("val") == [3, 6, 7]
    for step, row in enumerate(trial.rows, 1):
        assert row["train"]["pass@2"] == pytest.approx(counted(calls[True, step - 1].values(), 2))
        assert row["train"]["prompts"] == 2 and row["timing/train_step/generate/mean"] > 0
        if "val" in row:
            assert row["val"]["pass@2"] == pytest.approx(counted(calls[False, step].values(), 2))
            assert (row["val"]["prompts"], row["val"]["rollouts"], row["val"]["k"]) == (5, 20, 4)
            assert row["eval_rewards/right/mean"] is not None
    again, _ = trainer()
    with trial.attempt_from(4):
        fit(again, reward="right")
    assert weights(again.model) == weights(bare.model)


@pytest.mark.parametrize("option", ["steps_per_generation", *slow("num_iterations")])
def test_a_save_in_the_middle_of_a_generation_is_put_off_with_its_evaluation(tmp_path, said, option):
    whole = reinforced(tmp_path, **{option: 2}, **EVERY_THIRD, max_steps=7)
    trial = run(tmp_path, whole)
    assert list(trial.saves) == trial.steps_with("val") == [4, 6, 7] and trial.steps_with("train") == [1, 3, 5, 7]
    assert said("Step 3", "wait for the end") and said("Step 7", "as it is the last")
    again = reinforced(tmp_path, **{option: 2}, **EVERY_THIRD, max_steps=7)
    with trial.attempt_from(4):
        fit(again)
    assert weights(again.model) == weights(whole.model)


def test_the_plan_sets_the_rollouts_of_each_dataset_and_k_stays(tmp_path):
    plan = {"metric": "val/pass_k", "at": (1, 3), "early_factor": 0.5, "late_factor": 3, "late_from": 2}
    trainer = reinforced(tmp_path, validation={"a": prompts(3), "b": prompts(2)}, max_steps=3)
    scores = [row["val"] for row in run(tmp_path, trainer, plan, k=2).rows if "val" in row]
    assert [(one["k"], one["rollouts"], one["datasets"]["b"]["rollouts"]) for one in scores] == [
        (2, 10, 4),
        (2, 60, 24),
    ]
    assert trainer.num_generations_eval == 4 and len(trainer.eval_dataset["a"]) == 3


def test_an_evaluations_completions_are_kept_with_their_prompts_and_verdicts(tmp_path, monkeypatch):
    def odd_or_yes(completions, number, **_):
        rewards = [float(at % 2 or "yes" in text) for at, text in zip(number, completions, strict=True)]
        seen.update(zip([at % 2 for at in number], map(bool, rewards), completions, strict=True))
        return rewards

    seen = set()
    monkeypatch.setattr(OneTrial, "brief", Brief("stamp"))
    row = run(tmp_path, reinforced(tmp_path, odd_or_yes, max_steps=1, **EVERY_THIRD)).rows[0]
    outcomes = row["val"]["outcomes"]
    kept = unpack(outcomes.completions)
    assert {place for place, *_ in kept} == set(range(5)) and "outcomes" not in row["train"]
    assert {(int(outcomes.prompt_ids[place][0]), passed, text) for place, passed, text in kept} <= seen
    turns = [{"reasoning_content": "hm", "content": None, "tool_calls": ["add"]}, {"content": [{"text": "4"}]}]
    assert raytrack.integrations.huggingface.rollouts.completion_text(turns) == "hm\n['add']\n4"


def test_a_threshold_judges_the_weighted_sum_of_async_and_partly_missing_rewards(tmp_path):
    async def odd(number, **_):
        return [None if at == 4 else at % 2 for at in number]

    def always(number, **_):
        return [None if at == 4 else 1 for at in number]

    trainer = reinforced(tmp_path, [odd, always], reward_weights=[0.7, 0.2], max_steps=1, **EVERY_THIRD)
    scores = run(tmp_path, trainer, threshold=0.9).rows[0]["val"]
    assert (scores["prompts"], scores["pass_k"], scores["accuracy"]) == (5, 0.4, pytest.approx(0.44))


def test_a_reward_model_alone_is_scored(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: tokenizer())
    trainer = reinforced(
        tmp_path, language_model("GPT2ForSequenceClassification", num_labels=1), max_steps=1, **EVERY_THIRD
    )
    row = run(tmp_path, trainer, threshold=-100).rows[0]
    assert (row["val"]["pass_k"], row["val"]["prompts"], len(trainer.reward_funcs)) == (1, 5, 1)
    assert row["train"]["accuracy"] == pytest.approx(row["reward"], abs=1e-5)


@pytest.mark.parametrize(
    ("rewards", "options", "message"),
    [
        ([says_yes, says_yes], {}, "Say which one decides"),
        ([says_yes], {"reward": "other"}, "exactly one of the trainer's: says_yes"),
        ([says_yes], {"threshold": "high"}, "threshold must be a number"),
        ([says_yes], {"k": 0}, "k must be"),
        ([says_yes], {"save_every": "often"}, "save_every must be"),
        ([lambda prompts, **_: [0.5] * len(prompts)], {}, "threshold=0.8"),
    ],
)
def test_what_cannot_be_scored_is_named(tmp_path, rewards, options, message):
    with pytest.raises(ValueError, match=message):
        run(tmp_path, reinforced(tmp_path, rewards), **options)


def test_outside_ray_it_only_trains(tmp_path):
    assert fit(reinforced(tmp_path, max_steps=1), k=2).global_step == 1 and (tmp_path / "checkpoint-1").is_dir()


def test_an_environment_is_shown_only_the_datasets_own_columns_and_completions_are_stored(tmp_path):
    class Environment:
        def reset(self, prompt, number):
            seen.append(number)

    seen, trainer = [], reinforced(tmp_path / "output", max_steps=1, log_completions=True, **EVERY_THIRD)
    # The constructor would ask for a chat template that can call tools.
    trainer.environment_factories, trainer._environment_pool = {None: Environment}, {None: []}
    trainer._env_tools = {None: []}
    assert run(tmp_path, trainer).rows[0]["val"]["prompts"] == 5 and set(seen) >= set(range(5))
    assert (tmp_path / "trial/trainer_output/completions/completions_00001.parquet").is_file()
    assert not list((tmp_path / "output").rglob("*.parquet"))


def test_validation_samples_as_it_is_told_and_training_as_configured(tmp_path):
    def reward(completions, **_):
        seen.add((trainer.model.training, trainer.generation_config.temperature))
        return says_yes(completions)

    seen, trainer = set(), reinforced(tmp_path, reward, temperature=0.5, max_steps=2, eval_strategy="steps")
    with pytest.raises(ValueError, match="validation_sampling must be"):
        fit(trainer, validation_sampling={"heat": 1})
    row = run(tmp_path, trainer, validation_sampling={"temperature": 2}).rows[0]
    assert seen == {(True, 0.5), (False, 2)} and row["val"]["sampling"].startswith("temperature=2, top_p=1")
