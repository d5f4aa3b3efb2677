"""A resume from every step, of each setup in grid.py."""

import pytest

from tests.integrations.tiny import OneTrial, weights

grid = pytest.importorskip("tests.integrations.grid")
pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = [("transformers", "Qwen3-MoE")]
CELLS = [
    pytest.param(trainer, cell, marks=[] if (trainer, cell) in QUICK else pytest.mark.slow)
    for trainer, cells in grid.CELLS.items()
    for cell in cells
]


@pytest.mark.parametrize(("trainer", "cell"), CELLS)
def test_a_resume_from_every_step_ends_with_the_weights_of_a_run_outside_the_sweep(tmp_path, said, trainer, cell):
    make, trial = grid.CELLS[trainer][cell], OneTrial(tmp_path / "trial")
    straight, fit = make(tmp_path / "alone")
    before = weights(straight)
    fit()
    assert weights(straight) != before

    def attempt(start):
        model, fit = make(tmp_path / "output")
        with trial.attempt_from(start):
            fit(save_every=0)
        assert weights(model) == weights(straight), start
        return trial.steps_with("global_step")

    steps = attempt(None)
    assert list(trial.saves) == steps == list(range(1, len(steps) + 1))
    for start in steps:
        assert attempt(start) == steps[start:]
    assert not said("will differ")
