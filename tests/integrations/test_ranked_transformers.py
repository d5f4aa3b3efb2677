"""transformers and TRL in a sweep that ranks them: what is saved, what is set aside and what is refused."""

import json
import os
import signal
from pathlib import Path

import pytest

import raytrack
from raytrack.integrations.common.steps import CutShort
from tests.integrations.tiny import RankedTrial, prompts, reinforced, says_yes, supervised, weights

transformers = pytest.importorskip("transformers")
pytest.importorskip("trl")
fit, fit_trl = raytrack.integrations.transformers.fit, raytrack.integrations.trl.fit
EACH_STEP = {"eval_strategy": "steps", "eval_steps": 1.0}  # A command line gives a float.
SCORES = {1: 0.1, 2: 0.9, 3: 0.2, 4: 0.3}


def calling(hook, function):
    """A user's callback, which calls ``function(state, control)`` in one hook."""

    def method(self, args, state, control, **given):
        function(state, control)

    return type("Own", (transformers.TrainerCallback,), {hook: method})()


def test_only_the_validations_that_would_be_kept_are_saved_and_resume_exactly(tmp_path):
    def make():
        def reward(number, trainer_state, **_):
            return [float(at < {0: 5, 1: 1, 2: 4}.get(trainer_state.global_step, 2)) for at in number]

        return reinforced(tmp_path, reward, max_steps=4, eval_on_start=True, save_total_limit=1, **EACH_STEP)

    whole, resumed = make(), make()
    trial = RankedTrial(tmp_path / "trial", "val/pass_k").run(fit_trl, whole)
    assert [row["val"]["pass_k"] for row in trial.rows] == [1, 0.2, 0.8, 0.4, 0.4]
    assert list(trial.saves) == [1, 2, 4]
    trial.run(fit_trl, resumed, start=2)
    assert weights(resumed.model) == weights(whole.model)


@pytest.mark.parametrize("hook", ["on_step_end", "on_log", "on_evaluate"])
def test_a_score_that_a_callback_gives_wandb_joins_its_step_and_earns_a_save(tmp_path, hook, monkeypatch):
    monkeypatch.setattr("raytrack.integrations.common.steps.active_wandb_run", lambda: "a run")
    trial = RankedTrial(tmp_path / "t1", "bleu", command=True)
    trial.logged = {"bleu": 1.0}
    trainer = supervised(tmp_path / "output", max_steps=4, **EACH_STEP)
    log = {"train/loss": -1, "global_step": -1}
    trainer.add_callback(calling(hook, lambda state, _: trial.logged.update(log, bleu=SCORES[state.global_step])))
    trial.run(fit, trainer)
    assert {row["global_step"]: row["bleu"] for row in trial.rows} == {0: 1.0, **SCORES}
    assert list(trial.saves) == [1, 2, 4]
    assert all((row["train/loss"], row["eval/loss"]) == (row["loss"], row["eval_loss"]) for row in trial.rows[1:])


def test_the_last_step_is_validated_when_the_trainer_ends_before_max_t(tmp_path):
    trial = RankedTrial(tmp_path / "trial", "eval_loss", "min")
    trial.plan |= {"at": (100,), "every": 10}
    trial.run(fit, supervised(tmp_path, max_steps=2))
    assert trial.steps_with("eval_loss") == list(trial.saves) == [2]


def test_ordinary_options_are_set_aside_and_the_trial_has_its_own_folder(tmp_path, said):
    options = {"load_best_model_at_end": True, "auto_find_batch_size": True, "save_only_model": True}
    options |= {"save_strategy": "best", "metric_for_best_model": "loss", "max_steps": 2}
    trainer = supervised(tmp_path / "output", **options, **EACH_STEP)
    trainer.args.push_to_hub = True
    trial = RankedTrial(tmp_path / "t1", "eval/loss", "min", command=True)
    trial.run(fit, trainer, resume_from_checkpoint=True)
    trainer.save_model()
    assert trainer.push_to_hub() is None and len(said("is set aside in a trial")) == 5
    assert Path(trial.saves[2], "optimizer.pt").exists() and (tmp_path / "output/t1/model.safetensors").exists()
    [settings] = trial.settings
    assert (settings["learning_rate"], settings["save_only_model"], settings["train_dataset.length"]) == (
        0.01,
        True,
        12,
    )
    assert str(tmp_path) not in json.dumps(settings)


def test_the_save_that_an_earlier_attempt_was_killed_in_is_removed_and_nothing_else(tmp_path):
    killed = "t1/raytrack-0123abcd/checkpoint-15"
    others = ["t1/raytrack-0123abcd/completions", "t1/checkpoint-15", "t2/raytrack-0123abcd/checkpoint-15"]
    for folder in (killed, *others):
        (tmp_path / "output" / folder).mkdir(parents=True)
    trainer = supervised(tmp_path / "output", max_steps=2, **EACH_STEP)
    RankedTrial(tmp_path / "t1", "eval/loss", "min", command=True).run(fit, trainer)
    assert [folder for folder in (killed, *others) if (tmp_path / "output" / folder).exists()] == others


def test_a_trial_that_starts_from_the_scripts_checkpoint_trains_at_its_own_rate(tmp_path):
    supervised(tmp_path / "base", max_steps=2).train()
    trainer = supervised(tmp_path / "output", max_steps=4, learning_rate=0.4, weight_decay=0.5)
    trial = RankedTrial(tmp_path / "trial", "loss", "min")
    trial.run(fit, trainer, resume_from_checkpoint=str(tmp_path / "base/checkpoint-2"))
    assert [row["learning_rate"] for row in trial.rows] == [0.2, 0.1]
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize("hook", ["on_step_begin", "on_step_end", "on_log", "jit"])
def test_a_trainer_that_a_signal_stops_fails_and_resumes_to_the_same_weights(tmp_path, hook):
    def stop(state, control):
        if state.global_step == 2 and hook == "jit":
            manager.is_checkpoint_requested = True
        elif state.global_step == 2:
            trial.signalled = control.should_training_stop = True

    handler = signal.getsignal(signal.SIGTERM)
    whole, resumed = supervised(tmp_path, max_steps=4), supervised(tmp_path, max_steps=4)
    whole.train()
    trainer = supervised(tmp_path, max_steps=4, enable_jit_checkpoint=hook == "jit")
    manager = getattr(trainer.callback_handler.callbacks[1], "jit_manager", None)
    trainer.add_callback(calling(hook.replace("jit", "on_step_end"), stop))
    trial = RankedTrial(tmp_path / "t1", None, command=True)
    with pytest.raises(CutShort):
        trial.run(fit, trainer)
    [step] = trial.saves
    trial.signalled = False
    trial.run(fit, resumed, start=step)
    assert weights(resumed.model) == weights(whole.model) and signal.getsignal(signal.SIGTERM) == handler


def test_a_wrong_metric_is_refused_at_the_first_validation_but_not_one_that_is_logged_later(tmp_path):
    trial = RankedTrial(tmp_path / "t1", "eval/accuracy", command=True)
    with pytest.raises(ValueError, match=r"'eval/accuracy'.*Nearest names: 'eval/"):
        trial.run(fit, supervised(tmp_path, **EACH_STEP))
    assert not trial.rows and len(trial.letters) == 1
    later = RankedTrial(tmp_path / "t2", "train/loss", "min", command=True)
    later.run(fit, supervised(tmp_path, max_steps=3, logging_steps=3, **EACH_STEP))
    assert later.steps_with("train/loss") == [3]
    unranked = RankedTrial(tmp_path / "t3", "val/pass_k", command=True)
    unranked.plan = {"metric": None}
    assert list(unranked.run(fit, supervised(tmp_path, max_steps=2, **EACH_STEP)).saves) == [1, 2]


def test_trials_validate_alike_and_each_trains_as_configured(tmp_path):
    def run(name, validation=None, **options):
        def reward(completions, **_):
            seen.add((name, trainer.model.training, trainer.generation_config.temperature))
            return says_yes(completions)

        trainer = reinforced(tmp_path, reward, validation=validation, max_steps=1, **options, **EACH_STEP)
        return RankedTrial(tmp_path / name, "val/pass_k").run(fit_trl, trainer).rows[0]["val"]

    seen = set()
    first = run("first", temperature=0.7)
    other = run("other", temperature=2.0, min_p=0.5, num_generations=2, dataloader_drop_last=True)
    assert seen == {("first", True, 0.7), ("first", False, 0.7), ("other", True, 2.0), ("other", False, 0.7)}
    assert all(first[name] == other[name] for name in ("sampling", "k", "prompts"))
    with pytest.raises(ValueError, match="on 3 prompts and the sweep's first on 5"):
        run("fewer", prompts(3))
    with pytest.raises(ValueError, match="validate with different sampling"):
        trial = RankedTrial(tmp_path / "fixed", "val/pass_k")
        trial.run(fit_trl, reinforced(tmp_path), validation_sampling={"temperature": 3})


def partly(prompts, **_):
    return [0.5] * len(prompts)


@pytest.mark.parametrize(("rewards", "flag"), [([says_yes, partly], "--reward says_yes"), (partly, "--threshold 0.8")])
def test_rewards_with_no_rule_for_a_pass_are_refused_only_if_the_sweep_needs_one(tmp_path, rewards, flag):
    trial = RankedTrial(tmp_path / "t1", "eval/reward", command=True)
    [row] = trial.run(fit_trl, reinforced(tmp_path, rewards, max_steps=1, **EACH_STEP)).rows
    assert row["eval/reward"] >= 0.5 and row["train/reward"] >= 0.5 and "val" not in row
    trial = RankedTrial(tmp_path / "t2", "val/pass_k", command=True)
    with pytest.raises(ValueError, match=flag):
        trial.run(fit_trl, reinforced(tmp_path, rewards, max_steps=1, **EACH_STEP))
    assert flag in trial.letters[0].reason


def test_trls_default_eval_strategy_is_named(tmp_path):
    trainer = reinforced(tmp_path)
    trainer.eval_dataset = None
    with pytest.raises(ValueError, match="Set eval_strategy"):
        RankedTrial(tmp_path / "t1", "val/pass_k", command=True).run(fit_trl, trainer)


def test_a_stream_with_its_unused_columns_removed_is_scored_on_rewards_of_minus_one_zero_and_one(tmp_path):
    def reward(prompts, **_):
        return [(-1, 0, 1, None)[at % 4] for at in range(len(prompts))]

    stream = prompts(5).to_iterable_dataset()
    trainer = reinforced(tmp_path, reward, validation=stream, remove_unused_columns=True, max_steps=1, **EACH_STEP)
    scores = RankedTrial(tmp_path / "trial", "val/pass_k").run(fit_trl, trainer).rows[0]["val"]
    assert (scores["prompts"], scores["pass@1"]) == (5, 0.25)


@pytest.mark.slow
def test_a_reference_model_that_training_changes_is_resumed(tmp_path):
    from tests.integrations.tiny import language_model

    language_model().save_pretrained(tmp_path / "model")
    options = {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 4, "save_steps": 2}
    whole, resumed = (reinforced(tmp_path, model=lambda: os.fspath(tmp_path / "model"), **options) for _ in range(2))
    RankedTrial(tmp_path / "trial", None).run(fit_trl, whole).run(fit_trl, resumed, start=2)
    assert weights(resumed.ref_model) == weights(whole.ref_model)


def test_a_programs_own_name_is_not_hidden_by_the_scores_of_rollouts(tmp_path):
    trial, trainer = RankedTrial(tmp_path / "t1", None, command=True), reinforced(tmp_path, max_steps=1, **EACH_STEP)
    trainer.add_callback(calling("on_evaluate", lambda *_: trial.logged.update({"val/accuracy": 7})))
    [row] = trial.run(fit_trl, trainer).rows
    assert row["val/accuracy"] == 7 and "accuracy" not in row["val"] and "pass_k" in row["val"]
