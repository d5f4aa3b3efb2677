"""Run a program once, for one attempt of a trial."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from raytrack._log import logger, printable
from raytrack.command import takeover
from raytrack.command.words import Command, as_json
from raytrack.engine.mailbox import Note, Refusal
from raytrack.session.links import Link
from raytrack.session.program import TRIAL_ID, as_variables
from raytrack.session.remote import Server
from raytrack.store.folder import Folder

_GRACE_SECONDS = 3.0  # For a program to end by itself, at its next report.
_KEEPER_SECONDS = 25.0
_UPLOAD_SECONDS = 10.0
_LAST_LINES, _LAST_BYTES = 60, 16_000  # torchrun puts 30 lines of its own after a rank's error.
# Those of the job that started Ray would make the program take itself for one rank of several.
_NOT_INHERITED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "PET_NNODES")
_WAYS_TO_REPORT = (
    "Give --trainer (trainer= in as_command) if it trains with TRL, verl, transformers or Lightning, or else call "
    "raytrack.session.report in its loop."
)
_UNSEEN = (
    "raytrack saw no trainer of {} in it. It needs the PYTHONPATH that it sets, so a command may add to that, but not "
    "replace it. A loop of your own calls raytrack.session.report."
)


class ProgramFailed(RuntimeError):
    """It exited with an error."""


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
        watched: Any = _Watched(link)
        server, resumes = Server(watched, "127.0.0.1"), link.checkpoint() is not None
        # A Ray that the program starts has its sockets in there, and their paths must be short.
        with tempfile.TemporaryDirectory(prefix="raytrack-", dir=os.environ.get("RAY_TMPDIR") or None) as scratch:
            log = _Log(link.folder, scratch)
            try:
                words, variables = self._prepare(config, Path(scratch))
                variables |= as_variables(server.address, gpus) | {TRIAL_ID: trial_id}
                with log.path.open("ab") as output:
                    keeper = subprocess.Popen(
                        [sys.executable, Path(__file__).with_name("keeper.py"), *words],
                        cwd=self.folder,
                        env=variables,
                        stdin=subprocess.PIPE,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                    )
                code = _wait(keeper, server, over, log)
            finally:
                server.close()
            log.store()
            ending = log.ending()
        if over.is_set():
            return
        if code:
            failure = f"{ending}The program {_exit_of(code)}.{_cause_in(ending)}"
            if not watched.has_reported:
                link.post(Refusal(failure, after_trials=5))
                link.flush()
            raise ProgramFailed(failure)
        if not (watched.has_reported or resumes):
            advice = _UNSEEN.format(self.takeover["trainer"]) if self.takeover else _WAYS_TO_REPORT
            raise Unfit(f"{ending}The program ended without a report. {advice}")

    def _prepare(self, config: dict[str, Any], scratch: Path) -> tuple[list[str], dict[str, str]]:
        import yaml

        with socket.create_server(("", 0)) as free:
            port = str(free.getsockname()[1])
        (scratch / "config.json").write_text(text := as_json(config))
        for_wandb = {name: {"value": value} for name, value in json.loads(text).items()}
        (scratch / "config.yaml").write_text(yaml.safe_dump(for_wandb))
        words = self.command.words(config, str(scratch / "config.json"))
        # accelerate takes a port from its arguments alone. One that the user gives comes later, and so counts.
        if at := next((at for at in range(1, len(words)) if _is_accelerate(words[at - 1], words[at])), None):
            words.insert(at + 1, f"--main_process_port={port}")
        variables = {"PYTHONUNBUFFERED": "1"} | {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
        variables |= {
            "PWD": self.folder,
            "PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "PET_MASTER_PORT": port,  # torchrun's.
            "WANDB_SWEEP_PARAM_PATH": str(scratch / "config.yaml"),  # It fills ``wandb.config``.
        }
        return words, variables | (takeover.variables(self.takeover, str(scratch)) if self.takeover else {})


class _Watched:
    """A link that notes whether it has carried a report."""

    def __init__(self, link: Link) -> None:
        self._link, self.has_reported = link, False

    def deliver(self, metrics: dict[str, Any], note: Note) -> None:
        self.has_reported = True
        self._link.deliver(metrics, note)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)


class _Log:
    """A bucket's file cannot grow, so there the log is written locally and sent again now and then."""

    def __init__(self, folder: Folder, scratch: str) -> None:
        self._folder, self._name = folder, f"output_{datetime.now(timezone.utc):%Y-%m-%d_%H-%M-%S.%f}.log"
        self.path = Path(folder.path if folder.is_local else scratch, self._name)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.due, self._stored = time.monotonic() + _UPLOAD_SECONDS, 0

    def store(self) -> None:
        began = time.monotonic()
        if not self._folder.is_local and (size := self.path.stat().st_size) > self._stored:
            try:
                with self.path.open("rb") as file:
                    self._folder.create()
                    self._folder.write(self._name, file)
                self._stored = size
            except OSError as error:
                logger.warning(f"The program's log could not be stored in {self._folder.path}: {error}")
        self.due = time.monotonic() + max(_UPLOAD_SECONDS, 50 * (time.monotonic() - began))

    def ending(self) -> str:
        with self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - _LAST_BYTES))
            lines = re.sub(r"\x1b\[[\d;]*m", "", file.read().decode(errors="replace")).split("\n")  # Without colours.
        # Of a progress bar, only its last state.
        shown = [printable(line.rstrip().rpartition("\r")[2]) for line in lines if line.strip()][-_LAST_LINES:]
        if not shown:
            return ""
        return "".join([f"{self._folder.path}/{self._name} ends with:\n", *(f"    {line}\n" for line in shown)])


def _wait(keeper: "subprocess.Popen[bytes]", server: Server, over: threading.Event, log: _Log) -> int:
    assert keeper.stdin is not None
    with keeper.stdin:
        while keeper.poll() is None and not over.wait(0.05):
            if time.monotonic() >= log.due:
                log.store()
        server.close()
        with suppress(subprocess.TimeoutExpired):
            keeper.wait(_GRACE_SECONDS)
    return keeper.wait(_KEEPER_SECONDS)


def _is_accelerate(word: str, following: str) -> bool:
    launcher = os.path.basename(word)
    return (launcher, following) == ("accelerate", "launch") or following == "accelerate.commands.launch"


def _cause_in(ending: str) -> str:
    """The program's own last error. A launcher follows it with one that says only that a child has failed."""
    errors = re.findall(r"^ +(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", ending, re.MULTILINE)
    own = [one for one in errors if not re.match(r"[\w.]*(ChildFailed|CalledProcess)Error", one)]
    return f" {own[-1]}" if own else ""


def _exit_of(code: int) -> str:
    names = {128 + one.value: one.name for one in signal.Signals}
    return f"was ended by {names[code]}" if code in names else f"exited with code {code}"
