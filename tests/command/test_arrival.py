"""Trials that should differ must do so."""

from pathlib import Path

import pytest

from raytrack.command.process import arrival
from raytrack.command.process.program import Unfit
from tests.command.trial import Trial

REPORTS = "session.report({'score': 1})"
THROUGH_A_SHELL = ["sh", "run.sh", "${args}"]


def run(root, trial_id, config, command=THROUGH_A_SHELL):
    return Trial(root, metric="score", trial_id=trial_id).run(REPORTS, command, config)


def test_a_script_that_ignores_its_arguments_is_refused_before_its_first_score(tmp_path):
    trial = Trial(tmp_path, metric="score").write("run.sh", '# It should have "$@".\npython train.py')
    with pytest.raises(Unfit, match=r"run\.sh does not use its arguments, so the program never gets lr"):
        trial.run(REPORTS, THROUGH_A_SHELL, {"lr": 1})
    assert trial.rows == [] and not (tmp_path / "raytrack" / arrival.VOID).exists()


def test_a_command_that_passes_nothing_is_refused(tmp_path):
    with pytest.raises(Unfit, match=r"has no \$\{args\}.* never gets lr"):
        run(tmp_path, "a", {"lr": 1}, ["${interpreter}", "train.py"])


def test_a_parameter_that_a_script_drops_is_named_and_voids_the_sweep(tmp_path):
    (tmp_path / "run.sh").write_text('python train.py "$1"')
    run(tmp_path, "a", {"lr": 1, "beta": 1})
    run(tmp_path, "b", {"lr": 2, "beta": 1})
    with pytest.raises(Unfit, match="value of beta does not reach"):
        run(tmp_path, "added_aaaaaa", {"lr": 1, "beta": 2})
    assert not (tmp_path / "raytrack" / arrival.VOID).exists()
    with pytest.raises(Unfit, match="value of beta does not reach the training: trial b"):
        run(tmp_path, "c", {"lr": 2, "beta": 2})
    assert "beta" in (tmp_path / "raytrack" / arrival.VOID).read_text()


@pytest.mark.parametrize("script", ['RATE="${1#*=}0" python train.py', 'echo "$1" > settings.yaml; python train.py'])
def test_a_script_may_pass_a_value_on_in_its_own_way(script, tmp_path):
    (tmp_path / "run.sh").write_text(script)
    assert run(tmp_path, "a", {"lr": 1}) and run(tmp_path, "b", {"lr": 2})


@pytest.mark.parametrize(
    ("second_config", "second_settings", "lost"),
    [
        ({"lr": 2}, {"lr": 2.0}, []),
        ({"lr": 2}, {"lr": 20}, []),  # It is scaled.
        ({"lr": 2}, {}, ["lr"]),  # The script overrules it.
        ({"lr": 2, "batch": 8}, {"batch": 8}, ["lr"]),
        ({"batch": 8}, {"accumulation": 2}, []),  # Another setting is derived from it.
        ({"mix": "b"}, {}, []),  # The trainer has no such setting.
        ({"seed": 2}, {}, []),
    ],
)
def test_a_trainers_settings_show_which_value_was_lost(second_config, second_settings, lost):
    config, settings = {"lr": 1, "batch": 4, "mix": "a", "seed": 1}, {"lr": 1, "batch": 4, "accumulation": 1, "seed": 0}
    first = arrival.of_trial("a", config, settings, inputs=1)
    second = arrival.of_trial("b", config | second_config, settings | second_settings, inputs=2)
    assert arrival.lost_between(second, first) == lost


@pytest.mark.parametrize(
    ("words", "text", "ignores"),
    [
        (["bash", "run.sh", "--lr=1"], "python train.py ${LR:-1}", True),
        (["/usr/bin/env", "./run", "--lr=1"], "#!/bin/bash\npython train.py", True),
        (["sh", "-c", "python train.py", "--lr=1"], "", True),
        (["bash", "run.sh", "--lr=1"], 'python train.py "${@:1}"', False),
        (["bash", "run.sh", "--lr=1"], "for word; do echo $word; done", False),
        (["python", "train.py", "--hook", "run.sh", "--lr=1"], "echo done", False),
    ],
)
def test_only_a_shell_script_without_a_use_of_its_arguments_is_sure_to_lose_them(words, text, ignores, tmp_path):
    for name in ("run.sh", "run", "train.py"):
        Path(tmp_path, name).write_text(text)
    assert bool(arrival.script_that_ignores_arguments(words, str(tmp_path))) == ignores
