"""Which reports show a divergence, and what becomes of the checkpoints that were saved meanwhile."""

from math import inf, nan
from unittest.mock import Mock

import numpy as np
import pytest

from raytrack.engine.driver import Driver
from raytrack.engine.events import Decided
from raytrack.policy.divergence import Streak, observe
from raytrack.scheduling.judge import Judge
from tests.engine.audit import Audit
from tests.engine.lone import Books
from tests.engine.simulation import World
from tests.engine.test_decisions import reached, states, sweep
from tests.store.sweeps import steps_on_disk


def stopped_at(rows):
    streak = Streak()
    for step, row in enumerate(rows, 1):
        streak = observe(streak, row, step)
        if streak.verdict:
            return step
    return None


@pytest.mark.parametrize(
    "name",
    [
        "loss",
        "Loss",
        "train/loss",
        "train_loss",
        "train_loss_step",
        "Loss/train",
        "total_loss",
        "actor/pg_loss",
        "losses/policy_loss",
        "loss/policy_avg",
        "train/loss_epoch",
    ],
)
@pytest.mark.parametrize("bad", [nan, inf, np.float32(nan), [nan]])
def test_a_training_loss_that_stays_non_finite_stops_the_trial(name, bad):
    assert stopped_at([{name: 0.5}] * 2 + [{name: bad}] * 9) == 7


@pytest.mark.parametrize(
    ("rows", "step"),
    [
        ([{"train": {"loss": 1}}] + [{"train": {"loss": nan}}] * 9, 6),
        ([{"loss": 1}] + [{"loss": nan}, {"val/accuracy": 0.0}] * 9, 10),
        ([{"loss": 1}] + [{"train_loss_step": nan, "train_loss_epoch": 1.0}] * 9, 6),
        ([{"loss": nan, "grad_norm": nan}] * 9, 5),
        ([{"loss": nan}] * 99, 25),
        ([{"loss": 2.1, "grad_norm": 1.0}] + [{"loss": 0.0, "grad_norm": nan}] * 9, 6),
        ([{"train/loss": 0.0, "train/grad_norm": nan}] * 99, 25),
        ([{"loss": 2.1}] + [{"loss": 2.1, "grad_norm": nan}] * 99, 26),
        ([{"loss": 0.0, "weights_finite": False}], 1),
    ],
)
def test_other_signs_stop_it_too(rows, step):
    assert stopped_at(rows) == step


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param([{"loss": 0.0, "grad_norm": inf}] * 99, id="fp16 skips"),
        pytest.param([{"loss": 1 / step, "grad_norm": nan} for step in range(1, 99)], id="fp16 skips with NaN"),
        pytest.param([{"loss": 0.0, "grad_norm": nan}] * 16 + [{"loss": 0.0, "grad_norm": 1}] * 99, id="GRPO in fp16"),
        pytest.param([{"loss": 0.0, "grad_norm": nan, "weights_finite": True}] * 99, id="sound weights"),
        pytest.param(([{"loss": 1.0}] + [{"loss": nan}] * 4) * 20, id="it recovers"),
        pytest.param([{"loss": nan}] * 20 + [{"loss": 1.0}] * 20, id="a buffer fills"),
        pytest.param([{"loss": 1.0, "kl": nan, "kl_loss": nan, "reward_std": nan}] * 99, id="other metrics"),
        pytest.param([{"val/loss": nan, "eval_loss": nan, "val": {"loss": nan}}] * 99, id="validation's"),
        pytest.param([{"loss": None}, {"loss": "nan"}, {"loss": [1, nan]}, {"loss": 10**400, 3: nan}] * 30, id="odd"),
    ],
)
def test_a_healthy_trial_goes_on(rows):
    assert stopped_at(rows) is None


def test_checkpoints_of_a_diverging_trial_displace_none_and_are_not_resumed_from(tmp_path):
    books = Books(tmp_path, keep=2)
    trial = books["t"].start()
    for loss in (1, 1, nan, nan, nan):
        assert trial.report(save=True, loss=loss) is None
    books.crash()
    assert steps_on_disk(tmp_path / "t") == [1, 2, 3, 4, 5]
    assert trial.start().step == 2 and [checkpoint.step for checkpoint in trial.journal.usable] == [1, 2]

    stops = [trial.report(save=True, loss=nan) for _ in range(5)]
    assert stops[3] is None and stops[4].reason == "diverged: loss was nan in 5 reports in a row, from step 3"
    books.engine.record("t", Decided(**vars(stops[4])))
    trial.end()
    books.crash()
    assert steps_on_disk(tmp_path / "t") == [1, 2, 7]
    assert [bool(checkpoint.diverged) for checkpoint in trial.journal.checkpoints.values()] == [False, False, True]


def test_a_checkpoint_counts_again_and_is_evaluated_once_the_loss_is_back(tmp_path):
    books = Books(tmp_path, evaluators=["judge"])
    trial = books["t"].start()
    trial.report(save=True, loss=nan)
    assert trial.journal.latest is None and not books.ledger.evaluations
    trial.report(loss=1.0)
    assert books.ledger.evaluations
    books.crash()
    assert trial.journal.latest.step == 1


def test_a_save_that_finds_its_weights_diverged_stops_the_trial_whatever_the_loss(tmp_path):
    trial = Books(tmp_path, keep=1)["t"].start().train(1, save=True)
    trial.report(save=True, not_finite="model.bias", loss=1.0)
    assert trial.report(loss=1.0).reason == "diverged: the weights in model.bias were not finite at step 2"
    assert trial.journal.latest.step == 1


def test_only_weights_count_in_a_state():
    torch = pytest.importorskip("torch")
    from raytrack.integrations.common.weights import finding
    from raytrack.state.finite import first_not_finite, weights_in
    from raytrack.state.layout import Parts

    def found(state):
        parts = Parts(state)
        return first_not_finite(parts.tensors, weights_in(parts))

    model = torch.nn.Linear(2, 2).bfloat16()
    model.gate = torch.nn.Parameter(torch.tensor([0.0, -inf]))
    model.register_buffer("smallest", torch.tensor([inf, nan]))
    assert found({"model": model, "best": torch.tensor(nan)}) is None
    assert finding(model, {"loss": 1.0}, 20, saves=True) == {}
    assert finding(model, {"loss": 0.0, "grad_norm": nan}, 1, saves=False) == {"weights_finite": True}
    model.gate.data[0] = nan
    assert found({"actor": model}) == "actor.gate"
    assert finding(model, {}, 1, saves=True) == finding(model, {}, 20, saves=False) == {"weights_finite": False}
    model.weight.data[0, 0] = inf
    assert found({"actor": model.state_dict()}) == "actor.weight"


def diverging_sweep(monkeypatch, make_judge, style):
    """Simulate two trials. From step 3 the first one's loss is NaN, and its score is the best of the sweep."""
    answers = Driver.answer
    audits = Audit.check

    def answer(driver, trial, verdict, result):
        result["loss"] = 1.0
        if trial.id == "t0" and result["training_iteration"] >= 3:
            result["loss"] = nan
        return answers(driver, trial, verdict, result)

    def check(audit):
        audit.excused |= {save for save in audit.saves.values() if save.trial == "t0" and save.step >= 3}
        audits(audit)

    monkeypatch.setattr(Driver, "answer", answer)
    monkeypatch.setattr(Audit, "check", check)
    monkeypatch.setattr(World, "check_end", lambda world: None)  # It would have the NaN checkpoints among the best.
    return sweep(make_judge, [[0.1, 0.2] + [0.9] * 10, 0.5], 12, style=style, keep=3, overall=False)


@pytest.mark.parametrize("style", ["plain", "checked", "background"])
@pytest.mark.parametrize("make_judge", [lambda: None, lambda: Judge("score")])
def test_the_driver_stops_a_diverged_trial_with_or_without_a_scheduler(monkeypatch, make_judge, style):
    world = diverging_sweep(monkeypatch, make_judge, style)
    diverged, _ = states(world)
    assert reached(world) == [7, 12] and (diverged.stop.cause, diverged.spoilt_from) == ("diverged", 3)
    assert [checkpoint.step for checkpoint in diverged.usable] == [1, 2]


def test_a_nan_loss_that_is_logged_as_0_reaches_no_target():
    judge = Judge("loss", mode="min", target=0.1)
    driver = Mock(stops={})
    judge.join(driver)
    judge.judge(Mock(state="running"), {"training_iteration": 1, "loss": 0.0, "grad_norm": nan})
    assert not driver.decide.called
    judge.judge(Mock(state="running"), {"training_iteration": 2, "loss": 0.0, "grad_norm": 0.1})
    assert driver.decide.called
