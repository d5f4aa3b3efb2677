"""Run a program once, for one attempt of a trial."""

import math
import os
import threading
import time
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrack._log import logger
from raytrack._threads import in_background
from raytrack.command.process import arrival, endings
from raytrack.command.process.node import Launch, Node, Unfit, scratch_folder
from raytrack.command.process.other_nodes import Order, OtherNodes, Outcome, first_failure
from raytrack.command.process.progress import Progress
from raytrack.command.process.witness import Witness
from raytrack.command.process.words import Command
from raytrack.engine.mailbox import Refusal
from raytrack.inside import notes
from raytrack.inside.placement import Placement, free_port
from raytrack.integrations.wandb.program_run import ProgramRun
from raytrack.session.links import Link
from raytrack.session.remote import Server
from raytrack.store.folder import Folder
from raytrack.store.location import SHARED_OUTPUT, SWEEP
from raytrack.store.requests import ADDED_ID, Requests

_GRACE_SECONDS = 3.0  # For a program to end by itself, at its next report.
_LINGER_SECONDS = 30.0  # For the other nodes, once the program has ended well on node 0. One may only be a server.
_POLL_SECONDS = 0.05
# One trial that fails before its first report may have a bad config. This many, with no report from any trial, point to
# the program. So does one that ran for this long and ended well, as that was a whole training.
_FAILED_TRIALS, _TRAINING_SECONDS = 5, 120.0
_WAYS_TO_REPORT = (
    "Give --trainer if it trains with TRL, verl, transformers or Lightning. Otherwise it must call wandb.log or "
    "raytrack.session.report."
)
_PYTHONPATH = "If it did train, see that no script replaces PYTHONPATH, through which raytrack sees the program."


class ProgramFailed(RuntimeError):
    """It did not end well, so the trial is retried."""


@dataclass(frozen=True)
class Program:
    command: Command
    folder: str
    takeover: dict[str, Any] | None = None
    wandb: dict[str, str] | None = None  # The sweep file's project and entity.

    def run(
        self,
        trial_id: str,
        config: dict[str, Any],
        link: Link,
        gpus: list[Any],
        over: threading.Event,
        others: OtherNodes | None = None,
    ) -> None:
        """Returns once all its processes have ended, on all nodes. They are ended when the attempt is ``over``."""
        others = others or OtherNodes()
        checkpoint = link.checkpoint()
        if checkpoint is not None:
            checkpoint = Folder(checkpoint.filesystem, checkpoint.path)
        launch = Launch(self.command, self.folder, self.takeover, self.wandb, trial_id, config, link.folder, checkpoint)
        with scratch_folder(self.folder) as scratch:
            addresses = others.addresses(over)
            if addresses is not None:
                place = Placement(free_port(), addresses=addresses)
                _Run(launch, place, link, scratch, over, others).run(gpus)


class _Run:
    def __init__(
        self, launch: Launch, place: Placement, link: Link, scratch: Path, over: threading.Event, others: OtherNodes
    ) -> None:
        self._launch = launch
        self._place = place
        self._link = link
        self._scratch = scratch
        self._over = over
        self._others = others
        self._trial_id = launch.trial_id
        self._config = launch.config
        self._experiment = link.folder.parent
        self._witness = Witness(link, scratch, self._check_arrival, self._store_note)
        self._progress = Progress(link, self._witness, scratch)
        self._node = Node(launch, scratch, place)
        self._output = self._node.output
        self._exited_at = math.inf  # When the command ended by itself on this node.

    def run(self, gpus: list[Any]) -> None:
        began = time.monotonic()
        exited = threading.Event()
        following = in_background(self._witness.follow, exited)
        try:
            code = self._run_processes(gpus, following)
        finally:
            exited.set()
            self._witness.vllm_servers.release()
        self._output.store()
        self._wait_for(following)
        failure = self._failure(code)
        if failure is None and self._refusal() is None:
            self._wait_for(in_background(self._witness.conclude))
        if self._over.is_set():
            return
        if refusal := self._refusal():
            raise Unfit(refusal)
        # After a stall the next attempt has longer, and a lost node says nothing of the program.
        lost_a_node = any(outcome.tail is None for outcome in self._others.outcomes)
        if failure is not None and (self._progress.stall or lost_a_node):
            raise ProgramFailed(self._explain(failure))
        if failure is not None:
            self._fail(failure, _FAILED_TRIALS)
        if script := endings.idle_second_run(list(self._witness.members.values()), self._scratch):
            raise Unfit(
                f"The command runs {script} twice. The second run resumed from the checkpoint of the first, and "
                "trained nothing. A trial is one training, so make what differs between the two a parameter."
            )
        if not (self._witness.has_reported or (self._launch.resumes and self._witness.members)):
            was_a_training = time.monotonic() - began > _TRAINING_SECONDS and not self._output.last_error()
            self._fail(f"The program ended without a report. {self._advice()}", 1 if was_a_training else _FAILED_TRIALS)

    def _run_processes(self, gpus: list[Any], following: "Future[None]") -> int:
        """Returns the command's exit code on this node."""
        server = Server(self._witness, "127.0.0.1")
        order = Order(_GRACE_SECONDS)
        with ExitStack() as ending:
            ending.callback(server.close)
            self._node.start(server.address, gpus)
            ending.callback(self._others.wait)
            try:
                self._others.start(self._launch, self._place, self._witness, self._output.began)
                self._supervise(following)
            finally:
                if self._progress.stall:
                    order = Order(0, with_stacks=True)
                else:
                    self._node.wind_down()
                    server.close()
                self._others.tell_to_end(order)
                code = self._node.end(order.grace_seconds, order.with_stacks)
        return code

    def _supervise(self, following: "Future[None]") -> None:
        """Wait until the command has ended, or must be ended."""
        while self._node.code is None:
            if self._must_end() or self._progress.stall:
                return
            self._output.store_if_due()
            if following.done():
                following.result()
            self._progress.look()
        self._exited_at = time.time()
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._node.code == 0 and self._others.are_running and time.monotonic() < deadline:
            if self._must_end():
                return

    def _must_end(self) -> bool:
        """Wait a moment, and tell whether anything but the command's own end here ends the attempt."""
        return self._over.wait(_POLL_SECONDS) or self._others.have_failed or self._refusal() is not None

    def _refusal(self) -> str | None:
        return self._witness.problem or self._node.refusal() or self._others.refusal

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
            failure: str | None = f"The program {endings.how_it_exited(code)}."
        else:
            failure = endings.hidden_failure(list(self._witness.members.values()), self._scratch)
        own = Outcome(self._exited_at, failure, tail=self._output.tail())
        return first_failure([own, *self._others.outcomes])

    def _explain(self, problem: str) -> str:
        outcomes = [Outcome(self._exited_at, tail=self._output.tail()), *self._others.outcomes]
        outcomes.sort(key=lambda outcome: outcome.time)
        return self._output.explain(problem, [outcome.tail for outcome in outcomes if outcome.tail is not None])

    def _fail(self, problem: str, hopeless_after: int) -> None:
        explained = self._explain(problem)
        if not self._witness.has_reported:
            self._link.post(Refusal(explained, after_trials=hopeless_after))
            self._link.flush()
        raise ProgramFailed(explained)

    def _advice(self) -> str:
        if self._output.last_error():  # A shell has hidden that error's exit code.
            return ""
        if self._launch.takeover:
            return f"raytrack saw no trainer of {self._launch.takeover['trainer']} in it. {_PYTHONPATH}"
        return f"{_WAYS_TO_REPORT} {_PYTHONPATH}"

    def _check_arrival(self, witness: Witness) -> str | None:
        """Say which swept values did not reach the program, if any."""
        if not self._config or not witness.members:
            return None
        inputs = None
        if not witness.reads_wandb_config:
            if problem := self._sure_loss():
                return problem
            inputs = arrival.inputs_of(next(iter(witness.members.values())).joined, self._node.variables, self._scratch)
        try:
            return self._compare_arrivals(arrival.of_trial(self._trial_id, self._config, witness.settings, inputs))
        except OSError as error:
            logger.warning(f"Trial {self._trial_id} could not compare its settings with the other trials': {error}")
            return None

    def _sure_loss(self) -> str | None:
        """For a program that does not read ``wandb.config``: say why no value can have reached it, if that is plain."""
        lost = f"so the program never gets {', '.join(self._config)}, and every trial would train the same"
        if not self._launch.command.passes_config:
            return f"The command has no ${{args}} and the program does not read wandb.config, {lost}. Add ${{args}}."
        if script := arrival.script_that_ignores_arguments(self._node.words, self._launch.folder):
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
