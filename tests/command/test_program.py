"""Real child processes, which report to a stand-in for Tune."""

import json
import os
import random
import sys
import time
from dataclasses import replace

import psutil
import pytest
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

from raytrack.command.process.program import ProgramFailed, Unfit
from raytrack.engine.mailbox import Receipt
from raytrack.store.folder import Folder
from tests.command.trial import Trial, in_a_bucket, installed

# Its child has a session of its own and no parent, and ignores SIGTERM.
WITH_A_STRAY = """
    import os, signal, time
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.write(writing, str(os.getpid()).encode())
            time.sleep(600)
        os._exit(0)
    pids = [os.getpid(), int(os.read(reading, 20))]
    open("pids.tmp", "w").write(str(pids))
    os.rename("pids.tmp", "pids")
    session.report({"a": 1})
"""


def alive(root):
    return [pid for pid in json.loads((root / "pids").read_text()) if psutil.pid_exists(pid)]


def test_a_program_gets_its_words_folder_gpus_and_port_and_loads_no_ray(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    script = """
        import json, os, sys
        names = ["CUDA_VISIBLE_DEVICES", "MASTER_PORT", "PET_MASTER_PORT", "RANK"]
        session.report({"words": sys.argv[2:], "file": json.load(open(sys.argv[1])), "folder": os.getcwd()})
        session.report({name: os.environ.get(name) for name in names}, wait=False)
        session.report({"loaded": sorted({"ray", "torch"} & set(sys.modules))}, wait=False)
    """
    config = {"note": "a b; $(touch x) '", "optimizer": {"lr": 1e-5}}
    command = ["${interpreter}", "train.py", "${args_json_file}", "${args}"]
    first, variables, last = Trial(tmp_path).run(script, command, config, gpus=[2, 5])
    assert first == {
        "words": ["--note=a b; $(touch x) '", "--optimizer.lr=1e-05"],
        "file": config,
        "folder": str(tmp_path),
    }
    assert variables["CUDA_VISIBLE_DEVICES"] == "2,5" and variables["RANK"] is None
    assert variables["MASTER_PORT"] == variables["PET_MASTER_PORT"] != "29500" and last == {"loaded": []}


SAVING = {
    "state": """
        state = {"step": 0, "generator": random.Random(0)}
        session.load_state(state)
        state["step"] += 1
        drawn = state["generator"].random()
        session.report({"step": state["step"], "drawn": drawn}, state=state)
    """,
    "folder": """
        step = 1
        if checkpoint := session.get_checkpoint():
            with checkpoint.as_directory() as folder:
                step += int(open(f"{folder}/step").read())
        os.mkdir("save")
        open("save/step", "w").write(str(step))
        session.report({"step": step}, checkpoint="save", move=True, timer=raytrack.Timer())
    """,
}


@pytest.mark.parametrize("saving", SAVING)
def test_a_program_without_tensors_saves_and_resumes_without_importing_ray_or_torch(tmp_path, saving):
    script = f"""
        import os, random, raytrack, sys
        {SAVING[saving]}
        session.report({{"loaded": sorted({{"ray", "torch"}} & set(sys.modules))}})
    """
    trial = Trial(tmp_path)
    trial.run(script)
    first, first_imports, second, second_imports = trial.run(script)
    assert (first["step"], second["step"]) == (1, 2)
    assert first_imports == second_imports == {"loaded": []}
    if saving == "state":
        generator = random.Random(0)
        assert [first["drawn"], second["drawn"]] == [generator.random(), generator.random()]


def test_a_programs_checkpoint_has_the_methods_of_rays_on_other_storage_too(tmp_path):
    script = """
        import os
        checkpoint = session.get_checkpoint()
        if checkpoint is None:
            os.mkdir("save")
            open("save/weights", "w").write("w")
            session.report({}, checkpoint="save")
        else:
            checkpoint.update_metadata({"seen": True})
            with checkpoint.as_directory() as folder:
                session.report({"read": open(f"{folder}/weights").read(), **checkpoint.get_metadata()})
            session.report({"left": os.path.exists(folder), "copy": os.listdir(checkpoint.to_directory("copy"))})
    """
    trial = in_a_bucket(Trial(tmp_path))
    trial.run(script)
    _, downloaded, afterwards = trial.run(script)
    assert downloaded == {"read": "w", "seen": True}
    assert not afterwards["left"] and "weights" in afterwards["copy"]
    assert trial.checkpoint().get_metadata() == {"seen": True}


def test_a_failure_shows_the_end_of_a_log_that_reaches_other_storage(tmp_path):
    trial = Trial(tmp_path, Folder(SubTreeFileSystem(str(tmp_path), LocalFileSystem()), "bucket/trial"))
    with pytest.raises(ProgramFailed, match=r"exited with code 1\. ZeroDivisionError: division by zero$") as caught:
        trial.run("print(*range(100), sep='\\n'); print('10%\\r\\x1b[2J100%'); 1 / 0")
    shown = str(caught.value).split()
    assert "\\x1b[2J100%" in shown and "10%" not in shown and "5" not in shown
    (log,) = tmp_path.glob("bucket/trial/output_*.log")
    assert log.read_text().startswith("0\n1\n") and [letter.after_trials for letter in trial.letters] == [5]


def test_a_failure_names_the_error_of_the_rank_that_failed_first(tmp_path):
    script = """
        print("[rank0]: FileNotFoundError: no data", *["  a frame"] * 100, sep="\\n")
        raise RuntimeError("Connection closed by peer")
    """
    with pytest.raises(ProgramFailed, match=r"exited with code 1\. FileNotFoundError: no data$"):
        Trial(tmp_path).run(script)


def test_a_secret_that_the_program_echoes_reaches_neither_its_log_nor_its_error(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghijklmnop")
    with pytest.raises(ProgramFailed, match="--hub_token=") as caught:
        Trial(tmp_path).run(command=["sh", "-c", 'echo "$0"; exit 1', "--hub_token=${envvar:HF_TOKEN}"])
    (log,) = tmp_path.glob("trial/output_*.log")
    assert "--hub_token=" in log.read_text() and "abcdef" not in log.read_text() + str(caught.value)


def test_a_program_that_is_missing_or_killed_says_so(tmp_path):
    with pytest.raises(ProgramFailed, match="'no-such-program' could not be started"):
        Trial(tmp_path).run(command=["no-such-program"])
    with pytest.raises(ProgramFailed, match="was ended by SIGKILL"):
        Trial(tmp_path).run(command=["sh", "-c", "kill -9 $$"])
    with pytest.raises(Unfit, match="does not have"):
        Trial(tmp_path / "gone").run(command=["true"])


def test_a_rank_that_reports_outside_its_group_stops_the_sweep(tmp_path):
    trial = Trial(tmp_path)
    with pytest.raises(ProgramFailed):
        trial.run("session.report({'a': 1})", ["${env}", "RANK=1", "${interpreter}", "train.py"])
    assert trial.rows == [] and "outside a process group" in trial.letters[0].reason


def test_a_forked_child_has_a_link_of_its_own(tmp_path):
    script = """
        import multiprocessing
        session.report({"by": "parent"}, wait=False)
        session.get_checkpoint()
        child = multiprocessing.get_context("fork").Process(target=session.report, args=({"by": "child"},))
        child.start()
        child.join()
        session.report({"by": "parent"})
    """
    assert sorted(row["by"] for row in Trial(tmp_path).run(script)) == ["child", "parent", "parent"]


def test_no_process_outlives_an_attempt_that_is_over(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrack.command.process.program._GRACE_SECONDS", 0)
    Trial(tmp_path, stop_at=1).run(WITH_A_STRAY + "    time.sleep(600)")
    assert alive(tmp_path) == []


@pytest.mark.slow
def test_no_process_outlives_the_program(tmp_path):
    Trial(tmp_path).run(WITH_A_STRAY)
    assert alive(tmp_path) == []


def test_no_process_outlives_a_worker_that_is_killed_with_its_children(tmp_path):
    code = "import pathlib, sys, tests.command.trial as t; t.Trial(pathlib.Path(sys.argv[1])).run(sys.argv[2])"
    worker = psutil.Popen([sys.executable, "-c", code, tmp_path, WITH_A_STRAY + "    time.sleep(600)"])
    while not (tmp_path / "pids").exists():
        assert worker.poll() is None
        time.sleep(0.05)
    started = [psutil.Process(pid) for pid in alive(tmp_path)]
    for process in [*worker.children(), worker]:
        process.kill()
    assert len(started) == 2 and psutil.wait_procs(started, 60)[1] == []


@pytest.mark.slow
def test_a_save_in_flight_arrives_though_the_program_ends_and_is_resumed_from(tmp_path):
    script = """
        import os, pathlib
        if checkpoint := session.get_checkpoint():
            with checkpoint.as_directory() as folder:
                session.report({"files": len(os.listdir(folder))})
        else:
            os.mkdir("save")
            for at in range(200):
                pathlib.Path("save", str(at)).write_text("weights")
            session.report({}, "save", move=True)
    """
    trial = Trial(tmp_path, Folder(SubTreeFileSystem(str(tmp_path), LocalFileSystem()), "bucket/trial"))
    trial.run(script)
    assert trial.letters == [Receipt("checkpoint_000000", {str(at): 7 for at in range(200)})]
    assert trial.run()[-1] == {"files": 200}


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        [installed("torchrun"), "--nproc-per-node=2"],
        [installed("accelerate"), "launch", "--multi_gpu", "--num_processes=2"],  # It starts ranks through torchrun.
    ],
    ids=["torchrun", "accelerate"],
)
def test_ranks_report_as_one_and_save_at_a_notice(launcher, tmp_path):
    script = """
        import os, torch, torch.distributed as dist, raytrack
        dist.init_process_group("gloo")
        state = {"step": 0, "weights": torch.zeros(2)}
        session.load_state(state)
        for state["step"] in range(state["step"] + 1, 3):
            ours = os.environ["MASTER_PORT"] == os.environ["PET_MASTER_PORT"]
            metrics = {"ranks": raytrack.reduce.sum(1), "port": ours}
            session.report(metrics, state=state if session.should_save() else None, step=state["step"])
        dist.destroy_process_group()
    """
    trial = Trial(tmp_path)
    trial.brief = replace(trial.brief, notice=True)
    rows = trial.run(script, [*launcher, "train.py"])
    assert rows == [{"global_step": step, "ranks": 2, "port": True} for step in (1, 2)]
    assert [bool(letter.manifest) for letter in trial.letters] == [True, True]


def test_the_start_up_hook_leaves_the_installations_own_in_force(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.customized = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    script = "import sys; session.report({'own': sys.customized, 'torch': 'torch' in sys.modules})"
    assert Trial(tmp_path).run(script, trainer="trl") == [{"own": True, "torch": False}]


@pytest.mark.parametrize(("trainer", "downloads_itself"), [("transformers", False), (None, True)])
def test_a_trainers_checkpoint_is_downloaded_for_it(trainer, downloads_itself, tmp_path):
    script = """
        import pathlib, sys
        with session.get_checkpoint().as_directory() as folder:
            session.report({"weights": pathlib.Path(folder, "weights").read_text(), "ray": "ray" in sys.modules})
    """
    trial = in_a_bucket(Trial(tmp_path))
    trial.latest = trial.reserve()
    (trial.folder / trial.latest).create()
    (trial.folder / trial.latest).write("weights", b"saved")
    assert trial.run(script, trainer=trainer) == [{"weights": "saved", "ray": downloads_itself}]
