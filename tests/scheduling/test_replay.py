import json

import numpy as np
import pytest

from benchmarks import replays, scheduling
from benchmarks.simulation import World, generate_curves, generate_difficulties


def test_a_budget_mixes_two_numbers_of_trials_and_is_not_read_past_the_last():
    assert scheduling.at_budgets(np.array([[2, 12], [6, 8], [8, 5]])).tolist() == [10, 5, 5]


@pytest.mark.parametrize("budget", scheduling.BUDGETS)
def test_the_plan_pays_for_its_resumes_within_the_budget(budget):
    world = World.from_curves(generate_curves("crossings", 64), generate_difficulties(), 16, (0,))
    cost, _ = replays.planned(world, replays.plan_within(budget), replays.random_rows(world))
    assert 0.97 * budget < cost <= budget


def test_tables_are_replayed_to_a_line_of_json(tmp_path, capsys):
    rng = np.random.default_rng(0)
    lr = rng.random(36)
    chances = lr[:, None, None] * np.linspace(0.1, 1, 21)[:, None] * rng.random(16)
    np.savez(tmp_path / "task.npz", usual=(255 * np.sqrt(chances)).astype(np.uint8), config_lr=lr)
    scheduling.main(["--tables", str(tmp_path), "--sweeps", "4", "--json"])
    output = capsys.readouterr().out
    found = json.loads(output.splitlines()[-1])
    assert found["regret"].keys() >= {"raytrack", "stock_asha", "equal_asha", "tpe"}
    for method, regrets in found["regret"].items():
        (row,) = [line.split("|") for line in output.splitlines()[:14] if f"| {scheduling.METHODS[method]} |" in line]
        assert list(regrets) == ["4", "8", "16"] and min(regrets.values()) >= 0
        assert list(map(float, row[2:5])) == pytest.approx(list(regrets.values()), abs=0.051)
    assert found["regret"]["raytrack"]["4"] < found["regret"]["random"]["4"]


def test_a_file_that_is_no_table_is_named(tmp_path, capsys):
    (tmp_path / "notes.npz").write_text("notes")
    with pytest.raises(SystemExit):
        scheduling.main(["--tables", str(tmp_path)])
    assert "notes.npz is not an .npz file" in capsys.readouterr().err
