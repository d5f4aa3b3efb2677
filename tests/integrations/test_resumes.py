"""What is refused before training, what a resume checks, and what follows a new config."""

from functools import partial
from pathlib import Path

import pytest
import torch

from raytrack import session
from raytrack.state.fingerprints import ResumeError
from tests.integrations.tiny import OneTrial, language_model, weights

grid = pytest.importorskip("tests.integrations.grid")
pytestmark = pytest.mark.filterwarnings("ignore")
MAKERS = {"transformers": grid.supervised, "TRL": grid.reinforced, "Lightning": grid.lit}


def attempt(trial, start, make, change=None, **options):
    """The model and the trainer, after ``fit``."""
    model, fit = make(Path(trial.folder.path).parent / "output", **options)
    if change:
        change(model, fit.args[0])
    with trial.attempt_from(start):
        fit(save_every=0)
    return model, fit.args[0]


@pytest.fixture
def trial(tmp_path):
    return OneTrial(tmp_path / "trial")


@pytest.mark.parametrize("kind", ["transformers", "Lightning"])
def test_a_load_that_loses_weights_fails_before_a_step_and_keeps_the_checkpoint(trial, kind):
    def forget(model, trainer):
        model.register_load_state_dict_post_hook(lambda *_: next(model.parameters()).data.zero_() is None or None)

    attempt(trial, None, MAKERS[kind], max_steps=2)
    with pytest.raises(ResumeError, match=r"did not restore 'model\.(transformer\.wte|layers\.0)\.weight':"):
        attempt(trial, 1, MAKERS[kind], forget, max_steps=2)
    assert not trial.rows and Path(trial.saves[1], "raytrack.pt").exists()


@pytest.mark.slow
def test_an_optimizer_that_the_trainer_silently_leaves_fresh_is_named(trial):
    attempt(trial, None, grid.supervised, max_steps=2)
    Path(trial.saves[1], "scheduler.pt").unlink()
    with pytest.raises(ResumeError, match=r"'optimizer\.state\.0\.exp_avg'"):
        attempt(trial, 1, grid.supervised, max_steps=2)


@pytest.mark.parametrize("kind", ["transformers", "TRL"])
@pytest.mark.slow
def test_a_checkpoint_without_a_fingerprint_resumes_as_before(trial, kind):
    straight, _ = attempt(trial, None, MAKERS[kind], max_steps=5)
    Path(trial.saves[4], "raytrack.pt").unlink()
    assert weights(attempt(trial, 4, MAKERS[kind], max_steps=5)[0]) == weights(straight)


def test_adafactor_resumes_with_weights_in_bf16(trial):
    options = {"model": lambda: language_model().bfloat16(), "optim": "adafactor", "max_steps": 3}
    straight, _ = attempt(trial, None, grid.supervised, **options)
    assert weights(attempt(trial, 2, grid.supervised, **options)[0]) == weights(straight)


def unfrozen_beside_lora():
    model = grid.lora()
    model.get_submodule("base_model.model.model.norm").requires_grad_(True)
    return model


def ignored_on_save():
    model = language_model()
    model._keys_to_ignore_on_save = ["transformer.wpe.weight"]
    return model


def loose_parameter(model, trainer):
    trainer.optimizer = torch.optim.SGD([*model.parameters(), torch.nn.Parameter(torch.ones(1))])


def drops_a_layer(module, trainer):
    type(module).on_save_checkpoint = lambda self, checkpoint: checkpoint["state_dict"].pop("layers.2.bias")


@pytest.mark.parametrize(
    ("make", "change", "words"),
    [
        pytest.param(
            partial(grid.supervised, model=unfrozen_beside_lora),
            None,
            r"leave out '.*norm\.weight'.*modules_to_save",
            marks=pytest.mark.slow,
        ),
        (partial(grid.supervised, model=ignored_on_save), None, r"leave out 'transformer\.wpe\.weight'"),
        (grid.supervised, loose_parameter, "leave out 'parameter 16 of the optimizer'"),
        (grid.lit, drops_a_layer, r"leave out 'layers\.2\.bias'"),
    ],
)
def test_a_setup_that_could_not_be_resumed_is_refused_before_a_step(trial, make, change, words):
    with pytest.raises(ValueError, match=words):
        attempt(trial, None, make, change)
    assert not trial.rows


def no_evaluation(model, trainer):
    trainer.eval_dataset = None


@pytest.mark.parametrize(
    ("metric", "make", "change"),
    [
        ("eval_loss", partial(grid.supervised, eval_strategy="no"), no_evaluation),
        ("val/pass_k", partial(grid.reinforced, eval_strategy="no"), no_evaluation),
        ("val/loss", partial(grid.lit, limit_val_batches=0), None),
    ],
)
@pytest.mark.slow
def test_a_plan_with_nothing_to_validate_on_is_refused_but_not_one_on_a_training_metric(trial, metric, make, change):
    trial.plan = {"metric": metric, "at": (1,)}
    with pytest.raises(ValueError, match=f"'{metric}'.*nothing to validate on"):
        attempt(trial, None, make, change, max_steps=1)
    assert not trial.rows
    trial.plan = {"metric": "loss", "at": (1,)}
    attempt(trial, None, make, change, max_steps=1)
    assert trial.steps_with("loss") == [1]


@pytest.mark.parametrize("kind", ["transformers", "Lightning", "TRL"])
@pytest.mark.slow
def test_a_run_goes_on_when_max_steps_is_raised(trial, kind):
    make = MAKERS[kind] if kind == "Lightning" else partial(MAKERS[kind], lr_scheduler_type="constant")
    attempt(trial, None, make, max_steps=2)
    extended, _ = attempt(trial, 2, make, max_steps=4)
    assert trial.steps_with("global_step") == [3, 4]
    assert weights(extended) == weights(attempt(trial, None, make, max_steps=4)[0])


@pytest.mark.parametrize("kind", ["transformers", "Lightning"])
@pytest.mark.slow
def test_fit_returns_at_max_t_and_goes_on_when_that_is_raised(trial, kind):
    for start, max_t in [(None, 2), (2, 4)]:
        trial.plan = {"metric": "loss", "at": (max_t,), "time_attr": "global_step"}
        extended, _ = attempt(trial, start, MAKERS[kind])
        assert trial.steps_with("global_step") == [max_t - 1, max_t]
    assert weights(extended) == weights(attempt(trial, None, MAKERS[kind])[0])


@pytest.mark.slow
def test_a_resume_follows_the_configs_rate_and_its_longer_schedule(trial):
    attempt(trial, None, grid.supervised, max_steps=2)
    _, trainer = attempt(trial, 2, grid.supervised, max_steps=4, learning_rate=0.04, weight_decay=0.5)
    assert [row["learning_rate"] for row in trial.rows] == [0.02, 0.01]
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.5


def test_a_loop_with_a_state_resumes_at_the_configs_rate(trial):
    for start, rate in [(None, 0.1), (1, 0.3)]:
        model = torch.nn.Linear(1, 1)
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), rate)}
        with trial.attempt_from(start):
            if not session.load_state(state):
                session.report({}, state=state, step=1)
                session.loop.current().saves.wait()
    assert state["optimizer"].param_groups[0]["lr"] == 0.3


def test_lightning_resumes_at_the_configs_rate(trial):
    def faster(module, trainer):
        optimizer = torch.optim.Adam(module.parameters(), 0.2)
        module.configure_optimizers = lambda: ([optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)])

    attempt(trial, None, grid.lit, max_steps=4)
    assert attempt(trial, 4, grid.lit, faster, max_steps=5)[1].optimizers[0].param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize(
    ("make", "metric"),
    [
        (partial(grid.reinforced, eval_strategy="no"), "val/pass_k"),
        (partial(grid.lit, check_val_every_n_epoch=9), "val/loss"),
        (grid.reinforced, "val/pass_k"),
        (
            partial(
                grid.supervised,
                lr_scheduler_type="reduce_lr_on_plateau",
                lr_scheduler_kwargs={"patience": 0, "threshold": 0.99},
                metric_for_best_model="loss",
            ),
            "eval_loss",
        ),
    ],
)
@pytest.mark.slow
def test_the_plans_validations_leave_training_as_it_is_outside_the_sweep(tmp_path, trial, make, metric):
    alone, fit = make(tmp_path / "alone", max_steps=3)
    fit()
    trial.plan = {"metric": metric, "at": (1, 3), "late_factor": 2}
    assert weights(attempt(trial, None, make, max_steps=3)[0]) == weights(alone)
    assert 1 in trial.steps_with("timing/evaluate/mean")


@pytest.mark.slow
def test_a_function_that_an_epochs_hook_swaps_is_warned_of(trial, said):
    def swap(trainer, module):
        module.criterion = lambda: trainer.current_epoch

    attempt(
        trial, None, grid.lit, hooks=lambda: [grid.callbacks.LambdaCallback(on_train_epoch_start=swap)], max_epochs=2
    )
    assert len(said("will differ", "model.criterion")) == 1
