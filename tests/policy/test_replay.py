import json

import numpy as np
import pytest

from benchmarks import scheduling


def test_a_frontier_is_read_off_its_lower_hull():
    # Steps, validations and regret. The second setting lies above the line between its neighbours.
    settings = np.array([[10, 0, 3], [20, 0, 2.5], [30, 0, 1], [50, 20, 0]])
    assert scheduling.needed(settings, 0.5).tolist() == [20, 30, 60]


def test_tables_are_replayed_to_a_line_of_json(tmp_path, capsys):
    rng = np.random.default_rng(0)
    lr = rng.random(36)
    chances = lr[:, None, None] * np.linspace(0.1, 1, 21)[:, None] * rng.random(16)
    np.savez(tmp_path / "task.npz", usual=(255 * np.sqrt(chances)).astype(np.uint8), config_lr=lr)
    scheduling.main(["--tables", str(tmp_path), "--sweeps", "4", "--json"])
    output = capsys.readouterr().out
    found = json.loads(output.splitlines()[-1])
    # The first table has each method's compute at each regret, rounded, and what raytrack saves of it.
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("| 10%")
    ]
    compute = {row[1]: sum(map(int, row[2:-1])) for row in rows[:5]}
    saved = 1 - compute[scheduling.OURS] / compute[scheduling.ASHA]
    assert found["saved_vs_equal_asha"]["0.1"] == pytest.approx(saved, abs=0.02)
    shown = {row[1]: float(row[-1].partition("%")[0]) / 100 for row in rows[:4]}
    assert found["saved_vs_equal_tpe"]["0.1"] == pytest.approx(shown[scheduling.TPE], abs=0.006)
    assert [list(found["intervals"][peer]) for peer in ("equal_asha", "equal_tpe")] == [["0.1", "0.5"]] * 2


def test_a_file_that_is_no_table_is_named(tmp_path, capsys):
    (tmp_path / "notes.npz").write_text("notes")
    with pytest.raises(SystemExit):
        scheduling.main(["--tables", str(tmp_path)])
    assert "notes.npz is not an .npz file" in capsys.readouterr().err
