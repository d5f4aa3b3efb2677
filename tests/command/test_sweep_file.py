"""``raytrack sweep --dry-run``, which starts no Ray."""

import json
import math
import pickle
import statistics
import sys
from dataclasses import dataclass

import pytest
from click.testing import CliRunner

import raytrack
from raytrack.cli import main
from raytrack.cli.commands.sweep import sweep as sweep_command
from raytrack.command.sweep_file import entries, reading, search
from raytrack.command.sweep_file.flags import Flags
from raytrack.command.sweep_file.parameters import Parameter
from raytrack.command.sweep_file.schedule import Schedule
from raytrack.command.tuner import Sweep
from raytrack.scheduling.ladder import NO_END
from tests.conftest import ROOT
from tests.examples.test_manual import blocks

GRID = "program: train.py\nmethod: grid\nparameters:\n  lr:\n    values: [1e-5, 0.1]\n"
RANDOM = "program: train.py\nmethod: random\nparameters:\n  x: "
HUGE_GRID = GRID + "".join(f"  p{at}: {{min: 1, max: 1000}}\n" for at in range(3)) + "  z: {min: 1, max: 1000000000}\n"
ALIASES = "  a0: {value: &a0 x}\n" + "".join(f"  a{n + 1}: {{value: &a{n + 1} [{f'*a{n},' * 9}]}}\n" for n in range(10))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(text, *flags):
    with open("sweep.yaml", "wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode())
    return CliRunner().invoke(main, ["sweep", "sweep.yaml", "--dry-run", *flags])


def commands(text, *flags):
    result = invoke(text, "--json", *flags)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def described(text, first_rules=False, **flags):
    with open("sweep.yaml", "w") as file:
        file.write(text)
    return reading.read(entries.read("sweep.yaml"), Flags(**flags), first_rules)


def test_a_grid_gives_each_command_once():
    text = GRID + "  n: {min: 1, max: 2}\n  p: {distribution: q_uniform, min: 0.3, max: 0.35, q: 0.1}\n"
    start = ["/usr/bin/env", sys.executable, "train.py"]
    whole = [[*start, f"--lr={lr}", f"--n={n}", "--p=0.3"] for lr in ("1e-05", "0.1") for n in (1, 2)]
    assert commands(text) == whole and commands(text + "run_cap: 3") == whole[:3]


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("args", ["--a.b=x y", "--on=True", "--off=False"]),
        ("args_no_equals", ["--a.b", "x y", "--on", "True", "--off", "False"]),
        ("args_no_hyphens", ["a.b=x y", "on=True", "off=False"]),
        ("args_no_boolean_flags", ["--a.b=x y", "--on"]),
        ("args_append_hydra", ["+a.b=x y", "+on=True", "+off=False"]),
        ("args_override_hydra", ["++a.b=x y", "++on=True", "++off=False"]),
        ("args_json", ['{"a": {"b": "x y"}, "on": true, "off": false}']),
        ("envvar:WHERE", ["a place"]),
    ],
)
def test_a_macro_gives_its_words(macro, words, monkeypatch):
    monkeypatch.setenv("WHERE", "a place")
    parameters = "{a: {parameters: {b: {value: x y}}}, on: {value: true}, off: {value: false}}"
    assert commands(f"method: grid\nparameters: {parameters}\ncommand:\n- run\n- ${{{macro}}}") == [["run", *words]]


def test_verl_is_the_program_unless_another_is_given_and_gets_hydras_spelling():
    text = "method: grid\nparameters: {a.b: {value: null}, +c: {value: {d: [x y, null, 1e-6]}}, e: {value: '[f]'}}\n"
    words = ["a.b=null", "+c={d:['x y',null,1e-06]}", "e=[f]"]
    assert commands(text, "--trainer", "verl") == [[sys.executable, "-m", "verl.trainer.main_ppo", *words]]
    assert commands(text + "program: main.py", "--trainer", "verl") == [[sys.executable, "main.py", *words]]
    refused = invoke(text + "command: [python, -m, verl.trainer.main_ppo, '${args}']").output
    assert "line 3" in refused and "Use ${args_no_hyphens}" in refused


@pytest.mark.parametrize("text", ['{min: "1", max: "9"}\nrun_cap: "3"', '{min: "1e-3", max: "0.5"}'])
def test_a_number_in_quotes_is_a_number_where_nothing_else_can_stand(text):
    assert commands(RANDOM + text) == commands(RANDOM + text.replace('"', ""))


def test_what_was_typed_keeps_its_meaning():
    text = (
        "method: grid\ncommand: [run, no, 3.10, 'out=${dir}/x', '${args}']\nparameters:\n"
        "  a: &one {value: [010, '1e-5', 1:30, 2025-01-31, 2E3]}\n  b: {<<: *one, value: {c: 1}}\n"
    )
    words = ["run", "no", "3.10", "out=${dir}/x", "--a=['010', '1e-5', '1:30', '2025-01-31', 2000.0]", "--b={'c': 1}"]
    for saved in (text, text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")):
        assert commands(saved) == [words]


@pytest.mark.parametrize(
    ("parameter", "kind", "low", "median", "high"),
    [
        ("min: 1, max: 3", int, 1, 2, 3),
        ("min: 1, max: 3.0", float, 1, 2, 3),
        ("distribution: q_uniform, min: 0, max: 16, q: 8", int, 0, 8, 16),
        ("distribution: log_uniform, min: -4, max: 0", float, math.exp(-4), math.exp(-2), 1),
        ("distribution: log_uniform_values, min: 1e-6, max: 1e-4", float, 1e-6, 1e-5, 1e-4),
        ("distribution: q_log_uniform, min: 2, max: 4", int, 7, 20, 55),
        ("distribution: q_log_uniform_values, min: 32, max: 512, q: 8", int, 32, 128, 512),
        ("distribution: inv_log_uniform, min: 0, max: 4", float, math.exp(-4), math.exp(-2), 1),
        ("distribution: inv_log_uniform_values, min: 0.01, max: 1", float, 0.01, 0.1, 1),
        ("distribution: normal, mu: 10, sigma: 0.1", float, 9.5, 10, 10.5),
        ("distribution: q_normal, mu: 10, q: 0.5", float, 5, 10, 15),
        ("distribution: log_normal, mu: 1", float, 0, math.e, 500),
        ("distribution: q_log_normal, mu: 3", int, 0, 20, 5000),
        ("distribution: beta, a: 9, b: 1", float, 0, 0.93, 1),
        ("distribution: q_beta, a: 5, b: 5, q: 0.25", float, 0, 0.5, 1),
        ("values: [1, 2, 3], probabilities: [0.8, 0.2, 0]", int, 1, 1, 2),
    ],
)
def test_a_distribution_is_wandbs(parameter, kind, low, median, high):
    drawn = [json.loads(words[-1][4:]) for words in commands(f"{RANDOM}{{{parameter}}}\nrun_cap: 999")]
    assert {type(one) for one in drawn} == {kind} and low <= min(drawn) < max(drawn) <= high
    assert statistics.median(drawn) == pytest.approx(median, rel=0.2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GRID + "controller: {type: local}", "line 6: controller is not a key"),
        (GRID + "metrics: {name: a}", "Did you mean metric?"),
        (GRID + "metric:\n  name: a\n  impute: best", "line 8: metric.impute is not a key"),
        (GRID + "metric: {name: accuracy}", "line 6: metric needs a goal"),
        (GRID + "  lr: {value: 1}", "line 6: parameters.lr is given twice"),
        (GRID + "  b: 3", "line 6: parameters.b must have keys"),
        (GRID + "  b: {min: 0.1, max: 1}", "line 6: parameters.b has no end of values"),
        (GRID + "  b: {values: []}", "line 6: parameters.b.values must be a list"),
        (GRID + "  b: {value: {eval: '1'}}", "line 6: parameters.b has a value with the key"),
        (GRID + "    probabilities: [0.5, 0.5]", "line 6: parameters.lr.probabilities can be honoured only"),
        (GRID + "\tb: 3", "line 6: this is not valid YAML"),
        (GRID + "command:\n- python\n- ${arg}", "line 8: command cannot be used: ${arg} is not one of the macros"),
        (GRID + "command:\n- python a.py ${args}", "line 7: command cannot be used: ${args} must be a word"),
        (GRID + "command: [a, '${envvar:NOT_SET}']", "NOT_SET is not set"),
        (GRID + "command: [torchrun, --nnodes, 2]", "one node"),
        (GRID + "early_terminate: {type: hyperband}", "line 6: early_terminate needs min_iter"),
        (GRID + "raytrack:\n  keep: 0", "line 7: raytrack.keep cannot be used"),
        (GRID + "raytrack: {trainer: skyrl}", "must be trl, verl"),
        (GRID.replace("1e-5, ", "1e-5,\xa0"), "line 5: this is not valid YAML: it has a non-breaking space"),
        (GRID.replace("method: ", "method:\xa0"), "line 2: this is not valid YAML: it has a non-breaking space"),
        (GRID.replace("0.1", "\u201cadam\u201d"), "curly quotes"),
        (GRID.replace("  lr", "\tlr"), "Indent with spaces"),
        (f"```yaml\n{GRID}```", "Remove the lines with Markdown's"),
        (GRID + "raytrack: {k: 4}", "needs the trainer trl"),
        (GRID + "raytrack: {budget: 4}", "needs --max-steps"),
        (GRID.replace("program", "name"), "needs program"),
        (RANDOM + "{min: 2, max: 1}", "line 4: parameters.x.min is above max"),
        (RANDOM + "{min: 1, max: 2, q: 1}", "line 4: parameters.x.q is not a key"),
        (RANDOM + "{distribution: log_uniform, min: 1e-5, max: 0.1}", "use log_uniform_values"),
        (RANDOM + "{distribution: log_uniform_values, min: 0, max: 1}", "min must be a number above 0"),
        (RANDOM + "{distribution: log_uniform, min: 1e-7, max: 1}", "use log_uniform_values"),
        (GRID + "early_terminate: {type: hyperband, max_iter: 2, s: 1}", "line 6: early_terminate has no rung"),
        (GRID + "raytrack: {first-rung: 9, max-steps: 9}", "must be below --max-steps"),
        ("method: bayes\ncommand: [trl, sft]\nparameters: {x: {min: 1, max: 9}}", "needs a metric for method: bayes"),
        (RANDOM + "{min: 1, max: 9}\nrun_cap: 1e9", "lists at most 100,000 trials"),
        (GRID + "  b: &b {parameters: {c: *b}}", "line 6: the alias *b is inside what it names"),
        pytest.param(HUGE_GRID, "The limit is 100,000", id="a huge grid"),
        pytest.param(GRID + ALIASES, "at most 1 MiB, with its aliases written out", id="aliases"),
        pytest.param(GRID + "  b: " + "[" * 5000, "at most 32 levels", id="deep nesting"),
        pytest.param(GRID + "#" * 2**20, "at most 1 MiB", id="a huge file"),
        ("", "line 1: the file must have keys"),
    ],
)
def test_what_cannot_be_honoured_is_named(text, message):
    result = invoke(text)
    assert result.exit_code == 1 and message in result.stderr


def test_a_flag_overrules_the_file_and_a_budget_sets_the_trials():
    text = RANDOM + "{min: 0.0, max: 1.0}\nraytrack: {budget: 4, max-steps: 100}"
    for budget, flags in ((4, []), (8, ["--budget", "8"])):
        assert len(commands(text, *flags)) == raytrack.plan_sweep(budget, 100, finalists=0).num_samples


@pytest.mark.parametrize(
    ("keys", "flags", "rungs"),
    [
        ("min_iter: 3, eta: 2", {"max_steps": 20}, [3, 6, 12]),
        ("max_iter: 27, s: 2", {}, [3, 9]),
        ("max_iter: 10, s: 5", {}, [1, 3]),
        ("min_iter: 1, max_iter: 6, eta: 1.5", {}, [1, 2, 3, 5]),
    ],
)
def test_early_terminate_has_wandbs_brackets(keys, flags, rungs):
    shape = shape_of(described(GRID + f"early_terminate: {{type: hyperband, {keys}}}", **flags))
    assert shape["rungs"] == rungs and "validation_rungs" in shape
    assert shape["max_t"] == flags.get("max_steps", NO_END)


def shape_of(file):
    return Schedule(file).scheduler.shape()


def test_first_rung_counts_steps_with_the_files_eta():
    file = described(GRID + "early_terminate: {type: hyperband, min_iter: 3, eta: 2}", first_rung=10, max_steps=50)
    assert shape_of(file)["rungs"] == [10, 20, 40] and "validation_rungs" not in shape_of(file)
    assert any("in place of those of early_terminate" in remark for remark in file.remarks)


def test_a_sweep_of_the_first_release_is_read_as_it_was():
    text = (
        GRID + "  q: {distribution: q_uniform, min: 1, max: 10, q: 4}\n  n: {value: [a]}\nmetric: {name: eval/loss}\n"
    )
    text += "early_terminate: {type: hyperband, max_iter: 27, s: 2}"
    old, new = described(text, first_rules=True, trainer="trl"), described(text, trainer="trl")
    assert (old.parameters[1].values, new.parameters[1].values) == ([4, 8], [1, 5, 9])
    assert (old.objective.metric, new.objective.metric) == ("eval_loss", "eval/loss")
    assert (old.max_steps, new.max_steps) == (27, None)
    assert shape_of(old)["rungs"] == [3, 9] and "validation_rungs" not in shape_of(old)
    assert old.command.words({"n": ["a"]}, "")[-1] == "--n=['a']"
    assert described(RANDOM + "{distribution: log_uniform, min: 1e-7, max: 1}", first_rules=True).parameters


@pytest.mark.parametrize(
    ("text", "flags", "is_ranked"),
    [
        (GRID, {}, False),
        (GRID, {"trainer": "transformers"}, False),
        (GRID + "command: [trl, sft, '${args}']", {"trainer": "trl"}, False),
        (GRID, {"trainer": "trl"}, True),
        (GRID, {"first_rung": 3}, True),
        (GRID.replace("grid", "bayes"), {}, True),
    ],
)
def test_a_file_with_no_metric_needs_a_winner_only_if_something_ranks(text, flags, is_ranked):
    file = described(text, **flags)
    assert file.needs_winner == is_ranked and file.objective.metric == "val/pass_k"
    assert (Schedule(file).scheduler.plan().metric is not None) == is_ranked


def test_a_huge_grid_runs_within_its_run_cap():
    assert [words[-1] for words in commands(HUGE_GRID + "run_cap: 2")] == ["--z=1", "--z=2"]


def test_hugging_faces_parser_reads_back_what_was_swept():
    from transformers import HfArgumentParser

    @dataclass
    class Settings:
        modules: list[str] | None = None
        weights: list[float] | None = None
        model_kwargs: dict | str | None = None
        dtype: str | None = None

    swept = {"modules": ["q_proj", "v_proj"], "weights": [1.0, -1e-5], "model_kwargs": {"a": None}, "dtype": None}
    parameters = {name: {"value": value} for name, value in swept.items()}
    file = json.dumps({"method": "grid", "command": ["trl", "sft", "${args}"], "parameters": parameters})
    assert "only with --trainer trl" in invoke(file).output
    (words,) = commands(file, "--trainer", "trl")
    (read,) = HfArgumentParser(Settings).parse_args_into_dataclasses(words[2:], look_for_args_file=False)
    assert vars(read) | {"model_kwargs": json.loads(read.model_kwargs)} == swept


@pytest.mark.parametrize(
    ("macro", "flags", "words"),
    [
        ("args", ["--trainer", "lightning"], ["--a=null", '--b=["x", null]', '--c={"d": true}']),
        ("args_no_hyphens", [], ["a=null", "b=['x',null]", "c={d:True}"]),
        ("args", [], ["--a=None", "--b=['x', None]", "--c={'d': True}"]),
    ],
)
def test_null_a_list_and_a_dict_are_spelt_for_the_parser(macro, flags, words):
    text = "method: grid\nparameters: {a: {value: null}, b: {value: [x, null]}, c: {value: {d: true}}}\n"
    assert commands(f"{text}command: [run, '${{{macro}}}']", *flags) == [["run", *words]]


def test_the_next_random_config_takes_one_draw_however_many_came_before(monkeypatch):
    searcher, tried = (
        search.FileSearcher(described(RANDOM + "{min: 1, max: 9}").parameters, "random", 0, "a", "min"),
        {},
    )
    draws, draw = [], Parameter.draw
    monkeypatch.setattr(Parameter, "draw", lambda *given: draws.append(1) or draw(*given))
    for key in range(200):
        tried[key] = searcher.next_after(tried)
    assert len(draws) == 200
    assert pickle.loads(pickle.dumps(searcher)).next_after(tried) == searcher.next_after(tried)


def test_strict_is_said_to_change_nothing():
    assert (
        "strict changes nothing"
        in invoke(GRID + "early_terminate: {type: hyperband, min_iter: 3, strict: true}").output
    )
    assert "strict" not in invoke(GRID + "early_terminate: {type: hyperband, min_iter: 3, strict: false}").output


def test_the_flags_for_preemption_reach_the_callback(monkeypatch):
    monkeypatch.setattr(Sweep, "_resources", lambda self: {"cpu": 1})  # It would start Ray.
    tuner = Sweep(described(GRID, notices="aws", grace_seconds=110)).tuner()
    assert tuner._local_tuner.get_run_config().callbacks[0].options()[2:] == (110, "aws")


def test_each_flag_has_an_option_and_each_option_a_flag():
    options = {option.name for option in sweep_command.params}
    assert options - {"file", "forget", "as_json"} == set(vars(Flags()))


@pytest.mark.parametrize("method", ["grid", "random", "bayes"])
def test_the_searcher_follows_the_dry_run_and_makes_a_lost_trial_again(method):
    file = described(GRID.replace("grid", method) + "  b: {values: [1, 2, 3]}\nrun_cap: 5")
    sweep, tried = Sweep(file), {}
    for key in "abcde":
        tried[key] = sweep.schedule.tune_arguments["search_alg"].next_after(tried)
    assert [file.command.words(config, "") for config in tried.values()] == sweep.commands()
    lost = tried.pop("b")
    assert sweep.schedule.tune_arguments["search_alg"].next_after(tried) == lost


def test_bayes_learns_from_scores_that_outlast_a_restore():
    parameters, tried = described(RANDOM + "{min: 0.0, max: 1.0}").parameters, {}
    for key in map(str, range(24)):
        searcher = search.FileSearcher(parameters, "bayes", 0, "loss", "min")
        if tried:
            searcher.restore("scores")
        tried[key] = searcher.next_after(tried)
        searcher.on_trial_complete(key, {"loss": abs(tried[key]["x"] - 0.8)})
        searcher.save("scores")
    assert statistics.median(abs(config["x"] - 0.8) for config in [*tried.values()][12:]) < 0.12


@pytest.mark.parametrize("page", ["commands.md", "tutorial.md"])
def test_the_manuals_sweep_file_and_command_are_accepted(page):
    (file,), (command, *_) = (blocks(ROOT / "docs" / page, language) for language in ("yaml", "sh"))
    assert commands(file, *command.split()[3:])[0][:2] == ["trl", "grpo"]


def test_the_sweep_file_of_the_page_on_verl_is_accepted():
    (file,), (command,) = (blocks(ROOT / "docs/verl.md", language) for language in ("yaml", "sh"))
    assert commands(file, *command.split()[3:])[0][-1] == "actor_rollout_ref.rollout.val_kwargs.temperature=1.0"


def test_a_k_of_1_is_refused_before_any_training():
    file = json.dumps({"method": "grid", "program": "train.py", "parameters": {"x": {"values": [1, 2]}}})
    assert "name val/accuracy as the metric" in invoke(file, "--trainer", "trl", "--k", "1").output
