"""Run a program once, for one attempt of a trial."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from raytrack._log import logger
from raytrack.command.process import arrival, endings, takeover
from raytrack.command.process.output import Output
from raytrack.command.process.progress import Progress
from raytrack.command.process.spelling import as_json
from raytrack.command.process.witness import Witness
from raytrack.command.process.words import Command
from raytrack.engine.mailbox import Refusal
from raytrack.inside import notes
from raytrack.inside.process import checksum
from raytrack.inside.wandb_hooks import Terms
from raytrack.integrations.wandb.program_run import ProgramRun
from raytrack.session.links import Link, in_a_thread
from raytrack.session.program import TRIAL_ID, as_variables
from raytrack.session.remote import Server
from raytrack.store.location import SHARED_OUTPUT, SWEEP
from raytrack.store.requests import ADDED_ID, Requests

_GRACE_SECONDS = 3.0  # For a program to end by itself, at its next report.
_KEEPER_SECONDS = 25.0
_POLL_SECONDS = 0.05
# One trial that fails before its first report may have a bad config. This many, with no report from any trial, point to
# the program. So does one that ran for this long and ended well, as that was a whole training.
_FAILED_TRIALS, _TRAINING_SECONDS = 5, 120.0
# Those of the job that started Ray would make the program take itself for one rank of several.
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "PET_NNODES")
# The driver's W&B service would hold on to the run of a program that has crashed, and refuse it to the next attempt.
_NOT_INHERITED = (*_OF_A_LAUNCHER, "WANDB_SERVICE")
_WAYS_TO_REPORT = (
    "Give --trainer if it trains with TRL, verl, transformers or Lightning. Otherwise it must call wandb.log or "
    "raytrack.session.report."
)
_PYTHONPATH = "If it did train, see that no script replaces PYTHONPATH, through which raytrack sees the program."


class ProgramFailed(RuntimeError):
    """It did not end well, so the trial is retried."""


class Unfit(ValueError):
    """No trial of the sweep can have a result."""


@dataclass(frozen=True)
class Program:
    command: Command
    folder: str
    takeover: dict[str, Any] | None = None
    wandb: dict[str, str] | None = None  # The sweep file's project and entity.

    def run(self, trial_id: str, config: dict[str, Any], link: Link, gpus: list[Any], over: threading.Event) -> None:
        """Returns once all its processes have ended. They are ended when the attempt is ``over``."""
        if not os.path.isdir(self.folder):
            raise Unfit(f"{socket.gethostname()} does not have {self.folder}, the folder that the program runs in.")
        # A Ray that the program starts has its sockets in there, and their paths must be short.
        with tempfile.TemporaryDirectory(prefix="raytrack-", dir=os.environ.get("RAY_TMPDIR") or None) as scratch:
            _Run(self, trial_id, config, link, Path(scratch), over).run(gpus)


class _Run:
    def __init__(
        self, program: Program, trial_id: str, config: dict[str, Any], link: Link, scratch: Path, over: threading.Event
    ) -> None:
        self._program, self._trial_id, self._config = program, trial_id, config
        self._link, self._scratch, self._over = link, scratch, over
        self._experiment = link.folder.parent
        self._resumes = link.checkpoint() is not None
        self._witness = Witness(link, scratch, self._check_arrival, self._store_note)
        self._progress = Progress(link, self._witness, scratch)
        port = _free_port()
        self._words, self._variables = self._make_words(port), self._make_variables(port)
        self._output = Output(link.folder, scratch, program.command.without_secrets)

    def run(self, gpus: list[Any]) -> None:
        began, exited = time.monotonic(), threading.Event()
        following = _in_background(self._witness.follow, exited)
        try:
            code = self._run_processes(gpus, following)
        finally:
            exited.set()
            self._witness.vllm_servers.release()
        self._output.store()
        self._wait_for(following)
        failure = self._failure(code)
        if failure is None:
            self._wait_for(_in_background(self._witness.conclude))
        if self._over.is_set():
            return
        if self._witness.problem:
            raise Unfit(self._witness.problem)
        if failure is not None and self._progress.stall:  # The next attempt has longer, so the sweep is not hopeless.
            raise ProgramFailed(self._output.explain(failure))
        if failure is not None:
            self._fail(failure, _FAILED_TRIALS)
        if script := endings.idle_second_run(list(self._witness.members.values()), self._scratch):
            raise Unfit(
                f"The command runs {script} twice. The second run resumed from the checkpoint of the first, and "
                "trained nothing. A trial is one training, so make what differs between the two a parameter."
            )
        if not (self._witness.has_reported or (self._resumes and self._witness.members)):
            was_a_training = time.monotonic() - began > _TRAINING_SECONDS and not self._output.last_error()
            self._fail(f"The program ended without a report. {self._advice()}", 1 if was_a_training else _FAILED_TRIALS)

    def _run_processes(self, gpus: list[Any], following: "Future[None]") -> int:
        """Returns the command's exit code."""
        server = Server(self._witness, "127.0.0.1")
        self._variables |= as_variables(server.address, gpus)
        try:
            with self._output.path.open("ab") as output:
                keeper = subprocess.Popen(
                    [sys.executable, Path(__file__).with_name("keeper.py"), *self._words],
                    cwd=self._program.folder,
                    env=self._variables,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            assert keeper.stdin is not None
            with keeper.stdin:  # The keeper ends the program when this closes.
                while keeper.poll() is None and not (self._witness.problem or self._over.wait(_POLL_SECONDS)):
                    self._output.store_if_due()
                    if following.done():
                        following.result()
                    self._progress.look()
                    if self._progress.stall:
                        with suppress(BrokenPipeError):
                            os.write(keeper.stdin.fileno(), b"stacks")
                        return keeper.wait(_KEEPER_SECONDS)
                server.close()
                (self._scratch / notes.OVER).touch()
                with suppress(subprocess.TimeoutExpired):
                    keeper.wait(_GRACE_SECONDS)
            return keeper.wait(_KEEPER_SECONDS)
        finally:
            server.close()

    def _wait_for(self, work: "Future[None]") -> None:
        """A report waits for Tune's answer, and the last one of an attempt that is over may never get one."""
        while not self._over.is_set():
            if futures.wait([work], _POLL_SECONDS).done:
                return work.result()

    def _failure(self, code: int) -> str | None:
        if self._progress.had_finished:
            return None
        if code and self._progress.stall:
            return self._progress.stall
        if code:
            return f"The program {endings.how_it_exited(code)}."
        return endings.hidden_failure(list(self._witness.members.values()), self._scratch)

    def _fail(self, problem: str, hopeless_after: int) -> None:
        explained = self._output.explain(problem)
        if not self._witness.has_reported:
            self._link.post(Refusal(explained, after_trials=hopeless_after))
            self._link.flush()
        raise ProgramFailed(explained)

    def _advice(self) -> str:
        if self._output.last_error():  # A shell has hidden that error's exit code.
            return ""
        if self._program.takeover:
            return f"raytrack saw no trainer of {self._program.takeover['trainer']} in it. {_PYTHONPATH}"
        return f"{_WAYS_TO_REPORT} {_PYTHONPATH}"

    def _check_arrival(self, witness: Witness) -> str | None:
        """Say which swept values did not reach the program, if any."""
        if not self._config or not witness.members:
            return None
        inputs = None
        if not witness.reads_wandb_config:
            if problem := self._sure_loss():
                return problem
            inputs = arrival.inputs_of(next(iter(witness.members.values())).joined, self._variables, self._scratch)
        try:
            return self._compare_arrivals(arrival.of_trial(self._trial_id, self._config, witness.settings, inputs))
        except OSError as error:
            logger.warning(f"Trial {self._trial_id} could not compare its settings with the other trials': {error}")
            return None

    def _sure_loss(self) -> str | None:
        """For a program that does not read ``wandb.config``: say why no value can have reached it, if that is plain."""
        lost = f"so the program never gets {', '.join(self._config)}, and every trial would train the same"
        if not self._program.command.passes_config:
            return f"The command has no ${{args}} and the program does not read wandb.config, {lost}. Add ${{args}}."
        if script := arrival.script_that_ignores_arguments(self._words, self._program.folder):
            return f'{script} does not use its arguments, {lost}. Pass them on, as in: python train.py "$@".'
        return None

    def _compare_arrivals(self, this: arrival.Arrival) -> str | None:
        """A user's own addition may be at fault by itself, so it never voids the sweep."""
        arrivals, was_added = arrival.Arrivals(self._experiment), ADDED_ID.fullmatch(self._trial_id)
        if not was_added:
            arrivals.store(this)
        for other in arrivals.others(self._trial_id):
            if lost := arrival.lost_between(this, other):
                problem = (
                    f"The swept value of {', '.join(lost)} does not reach the training: trial {other.trial_id} has "
                    "another, and both got the same settings. Pass it on, and see that nothing overrules it."
                )
                if not was_added:
                    arrivals.void_sweep(problem)
                return problem
        return None

    def _store_note(self, note: notes.RunBegan | notes.StopPressed | notes.SharedOutput) -> None:
        try:
            match note:
                case notes.RunBegan():
                    ProgramRun(**vars(note)).store(self._link.folder)
                case notes.StopPressed():
                    Requests(self._experiment).stop(self._trial_id)
                case notes.SharedOutput():
                    (self._experiment / SWEEP).create()
                    (self._experiment / SWEEP).write(SHARED_OUTPUT, os.fsencode(note.path))
        except OSError as error:
            logger.warning(f"Trial {self._trial_id} could not store {note}: {error}")

    def _make_words(self, port: int) -> list[str]:
        config_file = self._scratch / "config.json"
        config_file.write_text(as_json(self._config))
        words = self._program.command.words(self._config, str(config_file))
        # accelerate takes a port from its arguments alone. One that the user gives comes later, and so counts.
        for at in range(1, len(words)):
            if _is_accelerate(words[at - 1], words[at]):
                words.insert(at + 1, f"--main_process_port={port}")
                break
        return words

    def _make_variables(self, port: int) -> dict[str, str]:
        wandb_config = self._scratch / "config.yaml"
        values = json.loads(as_json(self._config))
        wandb_config.write_text(yaml.safe_dump({name: {"value": value} for name, value in values.items()}))
        # Another sweep may have a trial of this id in the same project, but not in a folder of this name.
        run_id = f"{self._trial_id}-{checksum(self._link.folder.name):08x}"
        has_trainer = self._program.takeover is not None
        terms = Terms(run_id, self._experiment.name, not self._resumes, has_trainer, **self._program.wandb or {})
        unspelt = {name: value for name, value in values.items() if self._program.command.leaves_out(value)}
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        return {
            "PYTHONUNBUFFERED": "1",
            **inherited,
            "PWD": self._program.folder,
            "PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "PET_MASTER_PORT": str(port),  # torchrun's.
            "WANDB_SWEEP_PARAM_PATH": str(wandb_config),  # It fills ``wandb.config``.
            notes.SCRATCH: str(self._scratch),
            TRIAL_ID: self._trial_id,
            **terms.as_variables(),
            **takeover.variables(self._program.takeover, str(self._scratch), unspelt),
        }


def _in_background(work: Any, *arguments: Any) -> "Future[None]":
    """An executor's thread would keep the worker from exiting, if the work waits for an answer that never comes."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(*arguments))
        except Exception as error:  # It is raised on the trial's own thread.
            outcome.set_exception(error)

    in_a_thread(run)
    return outcome


def _free_port() -> int:
    with socket.create_server(("", 0)) as free:
        return int(free.getsockname()[1])


def _is_accelerate(word: str, following: str) -> bool:
    launcher = os.path.basename(word)
    return (launcher, following) == ("accelerate", "launch") or following == "accelerate.commands.launch"
