"""Runs ``raytrack sweep`` on one mixture, makes the faults that hit the driver, and gathers the evidence."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow.fs

from tests.referee import evidence, processes, projects, verdict
from tests.referee.evidence import Ending, Evidence
from tests.referee.mixtures import DRIVER_FAULTS, Mixture
from tests.referee.truth import Truth, truth_of
from tests.referee.weights import read_weights

DEADLINE_SECONDS = 300
_LEFTOVER_SECONDS = 20


class Overdue(Exception):
    """The run has passed its deadline."""


def referee(mixture: Mixture, folder: Path, variables: dict[str, str], seconds: float = DEADLINE_SECONDS) -> list[str]:
    """Run a mixture in a new folder, on the Ray at the variables' ``RAY_ADDRESS`` if any. Returns what was wrong."""
    truth = truth_of(mixture, variables)
    variables = projects.with_its_stack(mixture, variables)  # The export joins ZeRO-3's shards with DeepSpeed.
    with _storage(mixture, folder) as storage:
        run = Run(mixture, truth, folder.resolve(), storage, variables, time.monotonic() + seconds)
        try:
            found = run.play()
        except Overdue as overdue:
            return [f"{overdue} within {seconds:g} s"]
        finally:
            processes.end_leftovers(run.project, patience=0)
    return verdict.problems(mixture, truth, found)


@contextlib.contextmanager
def _storage(mixture: Mixture, folder: Path) -> Iterator[str]:
    if mixture.storage == "local":
        yield str(folder.resolve() / "storage")
        return
    from tests.store import servers

    with servers.s3() as server:
        yield server.uri.format("runs")


class Run:
    """In ``folder`` it makes ``project/``, ``marks/`` for the faults, ``storage/`` and a log of each command."""

    def __init__(
        self, mixture: Mixture, truth: Truth, folder: Path, storage: str, variables: dict[str, str], deadline: float
    ) -> None:
        self.mixture = mixture
        self.truth = truth
        self.folder = folder
        self.project = folder / "project"
        self.marks = folder / "marks"
        self.storage = storage
        # Sweeps of one name that start on one Ray in the same second would share Ray's staging folder.
        self.sweep_name = folder.name
        self.variables = variables
        self.deadline = deadline

    def play(self) -> Evidence:
        mixture = self.mixture
        self._write_project()
        first_try = None
        if mixture.fault == "misspelt-metric":
            projects.write_sweep_file(mixture, self.project, projects.misspelt_metric(mixture))
            first_try = self._sweep("first-try")
        projects.write_sweep_file(mixture, self.project, projects.metric(mixture))
        if mixture.fault in DRIVER_FAULTS:
            first_try = self._interrupted_sweep()

        found = Evidence(self._sweep("sweep"), first_try)
        found.leftovers = processes.end_leftovers(self.project, _LEFTOVER_SECONDS)
        found.fault_struck = (self.marks / "struck").exists()
        if found.sweep.code == 0:
            self._read_results(found)
        return found

    def _write_project(self) -> None:
        mixture = self.mixture
        projects.write_script(mixture, self.project)
        for name in ("model", "data"):
            if (self.truth.folder / name).exists():
                shutil.copytree(self.truth.folder / name, self.project / name)
        best_rate, _ = self.truth.winner()
        fault = {
            "kind": mixture.fault,
            "step": mixture.fault_step,
            "learning_rate": mixture.silent_rate or best_rate,
            "message": projects.FAULT_MESSAGE,
        }
        self.marks.mkdir()
        (self.marks / "fault.json").write_text(json.dumps(fault))

    def _sweep(self, name: str) -> Ending:
        with self._sweeping(name) as driver:
            return self._ending(driver, name)

    def _interrupted_sweep(self) -> Ending:
        """Signal the driver while the best config holds at the fault's step."""
        with self._sweeping("first-try") as driver:
            while driver.poll() is None and not (self.marks / "struck").exists():
                if time.monotonic() > self.deadline:
                    raise Overdue("the best config did not reach the fault's step")
                time.sleep(0.05)
            if driver.poll() is None and self.mixture.fault == "driver-killed":
                driver.kill()  # The trial is never released, so only raytrack can end it.
            elif driver.poll() is None:
                os.killpg(driver.pid, signal.SIGINT)  # A terminal signals the whole group.
                (self.marks / "released").touch()
            return self._ending(driver, "first-try")

    def _sweeping(self, name: str) -> contextlib.AbstractContextManager[subprocess.Popen]:
        words = ["sweep", "sweep.yaml", "--storage", self.storage, "--name", self.sweep_name]
        words += projects.flags(self.mixture)
        return self._started(name, words, errors=subprocess.STDOUT)

    @contextlib.contextmanager
    def _started(self, name: str, words: list[str], errors: int) -> Iterator[subprocess.Popen]:
        with (self.folder / "commands.txt").open("a") as commands:
            print(shlex.join(["raytrack", *words]), file=commands)
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "raytrack", *words],
                cwd=self.project,
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=errors,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            processes.end_with_descendants(process)

    def _ending(self, process: subprocess.Popen, name: str) -> Ending:
        try:
            code = process.wait(max(0, self.deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise Overdue(f"the command of {name}.log did not end") from None
        return Ending(code, (self.folder / f"{name}.log").read_text(errors="replace"))

    def _ask(self, command: str, *options: str) -> Ending:
        root, mark, query = self.storage.partition("?")
        words = [command, f"{root}/{self.sweep_name}{mark}{query}", *options]
        with (
            (self.folder / f"{command}.errors.log").open("w") as errors,
            self._started(command, words, errors.fileno()) as process,
        ):
            return self._ending(process, command)

    def _read_results(self, found: Evidence) -> None:
        found.status = evidence.parsed(self._ask("status", "--json"))
        found.best = evidence.parsed(self._ask("best", "--json"))
        if self.mixture.storage != "local":
            self._download()
        experiment = self.folder / "storage" / self.sweep_name
        found.histories = evidence.histories(experiment)
        if self.mixture.saves_shards:
            self._ask("export", str(self.folder / "exported"))
            found.best_weights = read_weights(self.folder / "exported")
        elif found.best and found.best.get("path"):
            found.best_weights = evidence.checkpoint_weights(found.best["path"], experiment)
        if self.mixture.saves_model:
            found.final_models = evidence.final_models(self.folder)

    def _download(self) -> None:
        bucket, root = pyarrow.fs.FileSystem.from_uri(self.storage)
        for info in bucket.get_file_info(pyarrow.fs.FileSelector(root, recursive=True)):
            if info.is_file:
                path = self.folder / "storage" / Path(info.path).relative_to(root)
                path.parent.mkdir(parents=True, exist_ok=True)
                with bucket.open_input_file(info.path) as file:
                    path.write_bytes(file.read())
