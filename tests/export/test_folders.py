"""Which checkpoint is exported, and what becomes of the folder when something goes wrong."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from raytrack.cli.exporting_advice import export_command, export_lines
from raytrack.export import layouts, source
from raytrack.results.experiment import open_sweep
from tests.conftest import ROOT, slow
from tests.export.rig import commit, export, files, names, refusal, sweep_of, trial
from tests.store.sweeps import by, describe


@pytest.fixture
def two_trials(tmp_path):
    describe(tmp_path / "runs", by("score"))
    for name, scores in (("t_1", [3, 9, 4]), ("t_2", [5, 1])):
        loop = trial(name=name)
        for score in scores:
            commit(loop, files("saved", weights=f"{name} {score}"), score)
        loop.finish()


@pytest.fixture
def while_copying(monkeypatch):
    """Call a function before the export's first block is read."""

    def plan(action):
        blocks = source._blocks

        def interrupted(stream):
            monkeypatch.setattr(source, "_blocks", blocks)
            action()
            return blocks(stream)

        monkeypatch.setattr(source, "_blocks", interrupted)

    return plan


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ([], "t_1 9"),
        (["--mode", "min"], "t_2 1"),
        (["--from", "2"], "t_2 5"),
        (["--from", "t_1/checkpoint_000002"], "t_1 4"),
        (["--from", "runs/t_2/checkpoint_000001/"], "t_2 1"),
    ],
)
def test_it_exports_the_winner_or_what_is_named(two_trials, options, weights):
    output = export(*options, folder="deep/in/out")
    assert Path("deep/in/out/weights").read_text() == weights
    assert "Copying" in output and f"score {weights[-1]} at step" in output


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--from", "t_9"], "--from takes TRIAL"),
        (["--from", "t_1/checkpoint_000000"], "It keeps: checkpoint_000001"),
        (["--from", "t_1/2"], "trial t_1 has no 2"),
        (["--metric", "scor"], "no scored checkpoint"),
        (["--adapter"], "this one has none"),
        (["--base", "saved"], "--base has no use"),
        (["--base", "/nowhere"], "neither a folder nor a name"),
    ],
)
def test_what_cannot_be_done_is_refused(two_trials, options, problem):
    assert problem in refusal(*options)


def test_a_trial_without_scores_gives_its_newest_checkpoint(tmp_path):
    describe(tmp_path / "runs", by("other"))
    commit(commit(trial(), files("saved", weights="old"), 2), files("saved", weights="new"), 1)
    export("--from", "t_1")
    assert Path("out/weights").read_text() == "new"


def test_any_other_folder_is_copied_whole_with_its_own_readme():
    files("saved/part", **{"optimizer.pt": "state"})
    sweep_of(files("saved", **{"README.md": "mine", ".metadata.json": "{}"}))
    export()
    assert names() == ["README.checkpoint.md", "README.md", "part/optimizer.pt"]
    assert Path("out/README.checkpoint.md").read_text() == "mine"


def test_a_folder_that_has_files_is_left_alone(two_trials):
    files("full", **{".hidden": "mine"})
    assert "is not empty" in export(folder="full", code=1) and names("full") == [".hidden"]
    assert "is a file" in export(folder="full/.hidden/out", code=1)
    output = export(folder="s3://key:secret@bucket/model", code=1)
    assert "not a local folder" in output and "secret" not in output


def test_the_shells_own_empty_folder_is_filled_and_not_replaced(two_trials, monkeypatch):
    monkeypatch.chdir(files("empty"))
    export(experiment="../runs", folder=".")
    assert sorted(os.listdir(".")) == ["README.md", "weights"]


def test_a_folder_that_gains_files_meanwhile_is_left_alone(two_trials, while_copying):
    while_copying(lambda: files("out", weights="another export's"))
    assert "is not empty" in export(code=1)
    assert Path("out/weights").read_text() == "another export's"


def _fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("fault", "code", "said"),
    [
        (_fill_the_disk, 1, "No space left to export"),
        (lambda: signal.raise_signal(signal.SIGINT), 1, "Aborted"),
        (lambda: signal.raise_signal(signal.SIGTERM), 143, ""),
    ],
)
def test_an_export_that_is_cut_short_leaves_nothing(two_trials, while_copying, fault, code, said, exists):
    if exists:
        files("new/out")
    before = sorted(Path().rglob("*"))
    while_copying(fault)
    assert said in export(folder="new/out", code=code)
    assert sorted(Path().rglob("*")) == before


def test_what_a_killed_export_left_is_removed_but_not_what_a_living_one_has(two_trials, while_copying):
    files("out/.raytrack-export-dead", lock="")
    while_copying(lambda: export(code=1))
    export()
    assert sorted(os.listdir("out")) == ["README.md", "weights"]


def test_a_copy_that_differs_from_the_checkpoint_is_caught(two_trials, monkeypatch):
    copy = source.Source._copy

    def onto_a_bad_disk(self, name, target, advance):
        digest = copy(self, name, target, advance)
        target.write_text("t_1 0")
        return digest

    monkeypatch.setattr(source.Source, "_copy", onto_a_bad_disk)
    assert "differs from the checkpoint's" in refusal()


@pytest.mark.parametrize("named", [False, True])
def test_a_checkpoint_that_the_running_sweep_deletes_gives_way_to_the_new_leader(tmp_path, while_copying, named):
    describe(tmp_path / "runs", by("score", per_trial=1), finished=False)
    loop = commit(trial(keep=1), files("saved", first="old", second="old"), 1)
    while_copying(lambda: commit(loop, files("saved", first="new", second="new"), 2))
    if named:
        assert "has no checkpoint_000000" in refusal("--from", "t_1/checkpoint_000000")
        return
    assert "has not finished" in export()
    assert [Path("out", name).read_text() for name in ("first", "second")] == ["new", "new"]


@pytest.mark.parametrize("fixture", ["format1", "format2", "format3"])
def test_a_sweep_of_an_earlier_release_exports(fixture):
    export(experiment=ROOT / "tests/store/fixtures" / fixture)
    assert len(names()) > 1 and "won a sweep" in Path("out/README.md").read_text().replace("led an unfinished", "won a")


def test_a_whole_model_needs_neither_ray_nor_torch_and_the_advised_command_works(tmp_path):
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    files("saved", **{"config.json": "{}", "tokenizer.json": "{}"})
    Path("saved/model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"x")
    sweep_of("saved", "it's $runs")
    (line,) = export_lines(open_sweep("it's $runs"), "")
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(line.partition(": ")[2], shell=True, env=os.environ | variables, capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "safetensors" in imported and imported.isdisjoint({"ray", "torch", "wandb"})
    assert names("it's $runs-model") == ["README.md", "config.json", "model.safetensors", "tokenizer.json"]


def test_the_advice_says_that_it_has_left_out_the_key():
    files("saved", **{"config.json": "{}"})
    sweep_of("saved", "runs")
    advice = "\n".join(export_lines(open_sweep("runs"), "s3://key:hush@bucket/runs"))
    assert "leaves out the key" in advice and "hush" not in advice


def test_a_name_after_the_query_of_a_uri_is_said_to_be_misplaced():
    with pytest.raises(ValueError, match=r"In s3://bucket/runs\?region=us-east-1/sweep, .* before the '\?'"):
        open_sweep("s3://key:hush@bucket/runs?region=us-east-1/sweep")


def test_no_command_is_advised_without_a_checkpoint(tmp_path):
    describe(tmp_path / "runs", by("score"))
    trial().report({"score": 1}, save=False).finish()
    assert export_lines(open_sweep("runs"), "") == []
    assert export_command(open_sweep("runs"), metric="loss", mode="min").endswith("--metric loss --mode min")


@pytest.mark.parametrize("store", ["gcs", *slow("s3")])
def test_from_a_bucket_only_the_model_is_fetched(server, store, monkeypatch):
    from tests.export.rig import assert_same_weights, llama, loaded

    model = llama("saved")
    files("saved", **{"optimizer.pt": "moments", "trainer_state.json": "{}"})
    bucket = server(store)
    sweep_of("saved", bucket.bucket / "exported")
    fetched = []
    copy = source.Source._copy
    monkeypatch.setattr(
        source.Source, "_copy", lambda self, name, *rest: fetched.append(name) or copy(self, name, *rest)
    )
    uri = bucket.uri.format("exported")
    export(experiment=uri)
    assert_same_weights(loaded().state_dict(), model.state_dict())
    assert "model.safetensors" in fetched and "optimizer.pt" not in fetched
    advised = export_command(open_sweep(uri), bucket.uri.format(""))
    assert "bucket/exported?" in advised and "secret" not in advised + Path("out/README.md").read_text()


def test_gathered_weights_are_preferred_to_shards_and_the_reference_adapter_is_passed_over():
    shards = ["config.json", "global_step4/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "latest"]
    assert layouts.layout_of(shards).kind is layouts.Kind.ZERO
    assert layouts.layout_of([*shards, "model.safetensors"]).weights == ["model.safetensors"]
    adapter = ["adapter_config.json", "adapter_model.safetensors"]
    both = [*adapter, *(f"ref/{name}" for name in adapter), "tokenizer.json", "rng_state_0.pth", *shards[1:]]
    assert layouts.layout_of(both).root == "" and layouts.beside_the_weights(both) == ["tokenizer.json"]
    assert layouts.layout_of([f"mine/{name}" for name in adapter], "mine").root == "mine"
