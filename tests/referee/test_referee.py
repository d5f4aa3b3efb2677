"""A few of the referee's mixtures, and checks of the referee itself."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from tests.referee import mixtures, processes, runs, verdict
from tests.referee.evidence import Ending, Evidence
from tests.referee.mixtures import EVAL_STEPS, STEPS, Mixture, draw
from tests.referee.truth import Truth, Validation
from tests.stacks import launchers

FIXED = [
    Mixture("grpo", configs=(1, 0)),
    Mixture("wandb", "tee", "exception", fault_step=5),
    Mixture("wandb", "shell", "driver-killed", fault_step=5, reads="config", logs="step"),
    Mixture("lightning", "direct", "sigterm", configs=(0, 1), saving="epoch"),
]
ON_STACKS = [
    Mixture("transformers", "torchrun-2", "sigkill", fault_step=5, configs=(0, 1), stack="zero3_sharded"),
    Mixture("grpo", "torchrun-2", configs=(1, 0), stack="fsdp2"),
]


def name_of(mixture):
    return f"{mixture.script}-{mixture.stack or mixture.launcher}-{mixture.fault}"


def on_its_stack(mixture):
    lacks_it = launchers.needs_deepspeed(mixture.stack) and not launchers.has_deepspeed()
    skip = pytest.mark.skipif(lacks_it, reason="`make deepspeed` installs DeepSpeed for this test")
    return pytest.param(mixture, marks=[pytest.mark.slow, pytest.mark.stacks, skip])


@pytest.mark.parametrize("mixture", [*FIXED, *map(on_its_stack, ON_STACKS)], ids=name_of)
def test_a_sweep_names_the_winner_of_the_bare_trainings(cluster, tmp_path, mixture):
    import ray

    variables = processes.local_environment(tmp_path / "home")
    variables["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    assert runs.referee(mixture, tmp_path, variables) == []


def test_a_hundred_seeds_meet_every_choice_several_times():
    choices = {
        "script": mixtures.RATES,
        "launcher": mixtures.LAUNCHERS,
        "fault": mixtures.FAULTS,
        "halving": mixtures.HALVINGS,
        "saving": mixtures.SAVINGS,
        "metric_source": mixtures.METRIC_SOURCES,
        "logs": mixtures.LOG_STYLES,
        "reads": ["argparse", "config"],
        "storage": ["local", "s3"],
        "concurrent": [1, 2],
    }
    for name in ("own_ray", "resumes", "saves_model", "reports_to_wandb", "loses_its_values"):
        choices[name] = [False, True]
    for name, values in choices.items():
        counts = Counter(getattr(draw(seed), name) for seed in range(100))
        assert [value for value in values if counts[value] < 3] == [], name


MIXTURE = Mixture("lightning", configs=(1, 0))
WORSE, BETTER = MIXTURE.rates


def curve(offset):
    """The loss is lowest at step 6, and the weight tells the config and the step."""
    steps = range(EVAL_STEPS, STEPS + 1, EVAL_STEPS)
    return [Validation(step, offset + abs(step - 6), {"weight": [offset + step / 100]}) for step in steps]


TRUTH = Truth({WORSE: curve(2), BETTER: curve(1)}, higher_is_better=False, tolerance=1e-5, folder=Path())


def sweep_won_by(winner, step):
    """The evidence of a sweep that is at one with itself on this winner."""
    [validation] = [validation for validation in TRUTH.curves[winner] if validation.step == step]
    point = {"global_step": step, "score": validation.score}
    trials = []
    histories = {}
    for rate in sorted(MIXTURE.rates, key=lambda rate: rate != winner):
        trials.append({"trial_id": f"id{rate}", "state": "finished", "config": {"learning_rate": rate}, "best": point})
        scores = {validation.step: validation.score for validation in TRUTH.curves[rate]}
        histories[f"id{rate}"] = [{"global_step": at, "val_loss": scores.get(at)} for at in range(1, STEPS + 1)]
    return Evidence(
        Ending(0, f"Winner: trial id{winner}, at step {step}. learning_rate={winner}\n"),
        status={"trials": trials},
        best={"trial_id": f"id{winner}", **point},
        best_weights=validation.weights,
        histories=histories,
    )


def problems_of(found, mixture=MIXTURE):
    return "\n".join(verdict.problems(mixture, TRUTH, found))


def test_the_verdict_accepts_only_the_true_winner_at_its_best_step():
    assert problems_of(sweep_won_by(BETTER, 6)) == ""
    assert "the true winner has" in problems_of(sweep_won_by(WORSE, 6))
    assert "the true best at step 6" in problems_of(sweep_won_by(BETTER, STEPS))


def test_the_verdict_rejects_weights_of_another_step_or_config():
    right = sweep_won_by(BETTER, 6)
    for weights in (sweep_won_by(BETTER, 8).best_weights, sweep_won_by(WORSE, 6).best_weights, {}):
        assert "lacks the bare run's weights" in problems_of(replace(right, best_weights=weights))


def test_the_verdict_rejects_outputs_that_disagree():
    assert "best has" in problems_of(replace(sweep_won_by(BETTER, 6), best=sweep_won_by(WORSE, 6).best))
    assert "status leads with" in problems_of(replace(sweep_won_by(BETTER, 6), status=sweep_won_by(WORSE, 6).status))


def test_the_verdict_rejects_a_history_that_repeats_a_step_or_ends_early():
    found = sweep_won_by(BETTER, 6)
    rows = found.histories[f"id{WORSE}"]
    found.histories[f"id{WORSE}"] = rows[:3] + rows
    assert "each step once" in problems_of(found)
    found.histories[f"id{WORSE}"] = rows[:3]
    assert "ended at step 3" in problems_of(found)


def test_the_verdict_wants_a_refusal_with_its_cause_and_no_other_refusal():
    forgetful = replace(MIXTURE, launcher="forgetful")
    refusal = Evidence(Ending(1, "Error: learning_rate does not reach the trainer."))
    assert problems_of(refusal, forgetful) == ""
    assert "exited with 1" in problems_of(refusal)
    assert "exited with 0" in problems_of(sweep_won_by(BETTER, 6), forgetful)
    assert "does not name" in problems_of(Evidence(Ending(1, "trial  learning_rate\nError: no winner.")), forgetful)
