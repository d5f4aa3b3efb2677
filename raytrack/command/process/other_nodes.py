"""Run a command on the nodes of its trial beyond the first.

Each has a ``Follower``, which ``trainable.py`` makes an actor in the trial's placement group. ``OtherNodes`` directs
them from the trial's own process, on node 0. A follower's keeper ends its processes if the follower dies, and Ray ends
the followers if the trial's process does.
"""

import socket
import threading
import time
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from raytrack._threads import in_background
from raytrack.command.process import endings
from raytrack.command.process.node import Launch, Node, Unfit, scratch_folder
from raytrack.command.process.output import Tail
from raytrack.engine.mailbox import Note
from raytrack.inside import notes
from raytrack.inside.placement import Placement
from raytrack.session.links import Link, check_shared
from raytrack.session.remote import Address, Ended, RemoteLink, Server

_START_SECONDS = 600.0  # A new node may first have to install the job's runtime environment.
_ANSWER_SECONDS = 60.0  # Ray has found a node dead by then.
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Order:
    """How a node is to end the command: see ``Node.end``."""

    grace_seconds: float
    with_stacks: bool = False


@dataclass(frozen=True)
class Outcome:
    """How the command ended on a node. Being ended by an order is no ``failure``."""

    time: float
    failure: str | None = None
    refusal: str | None = None  # Why no trial can run there.
    tail: Tail | None = None  # None if the node was lost.


class Follower:
    """Runs the command on one node. Each method returns soon, so a call with no answer shows a stuck node."""

    def __init__(self, address: str, gpus: list[Any]) -> None:
        self._address = address
        self._gpus = gpus
        self._order: Order | None = None
        self._running: Future[Outcome] | None = None

    def address(self) -> str:
        return self._address

    def start(self, launch: Launch, place: Placement, trial: Address, began: str) -> None:
        if self._running is None:  # Ray repeats a call whose answer was lost.
            self._running = in_background(self._run, launch, place, trial, began)

    def look(self, order: Order | None) -> Outcome | None:
        """Take the order to end, if there is one. Returns the outcome once no process of the command is left."""
        assert self._running is not None
        self._order = order
        if futures.wait([self._running], _POLL_SECONDS).done:
            return self._running.result()
        return None

    def _run(self, launch: Launch, place: Placement, trial: Address, began: str) -> Outcome:
        try:
            link = RemoteLink(trial)
            check_shared(link, f"Node {place.node} of the trial, on {socket.gethostname()},")
        except Ended as error:
            return Outcome(time.time(), failure=f"Node {place.node} could not start the program: {error}.")
        except RuntimeError as error:
            return Outcome(time.time(), refusal=str(error))
        try:
            with scratch_folder(launch.folder) as scratch:
                return self._supervise(Node(launch, scratch, place, began), scratch, place, trial)
        except Unfit as unfit:
            return Outcome(time.time(), refusal=str(unfit))

    def _supervise(self, node: Node, scratch: Path, place: Placement, trial: Address) -> Outcome:
        reader = notes.Reader(scratch)
        node.start(trial, self._gpus)
        while node.code is None and self._order is None and node.refusal() is None:
            node.output.store_if_due()
            time.sleep(_POLL_SECONDS)
        ended_at = time.time()
        has_ended_by_itself = node.code is not None
        order = self._order or Order(0)
        code = node.end(order.grace_seconds, order.with_stacks)
        node.output.store()

        failure = None
        if has_ended_by_itself and code:
            failure = f"The program {endings.how_it_exited(code)} on node {place.node}."
        elif has_ended_by_itself:
            members = [endings.Member(note) for note in reader.new_notes() if isinstance(note, notes.Joined)]
            if hidden := endings.hidden_failure(members, scratch):
                failure = f"On node {place.node}, {hidden}"
        return Outcome(ended_at, failure, node.refusal(), node.output.tail())


class Line(Protocol):
    """The way to one ``Follower``."""

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        """Call its method. Raises ``OSError`` if it is gone, or has not answered in so many seconds."""


class _FollowersLink:
    """The trial's link as other nodes get it. Only rank 0 delivers reports, and that rank is on node 0."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.has_reported = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    def deliver(self, metrics: dict[str, Any], note: Note) -> None:
        self.has_reported = True


class OtherNodes:
    """The trial's other nodes during one attempt. A trial of one node has none. ``address`` is node 0's."""

    def __init__(self, address: str = "127.0.0.1", lines: Sequence[Line] = ()) -> None:
        self._address = address
        self._lines = lines
        self._order: Order | None = None
        self._runs: list[Future[Outcome]] = []
        self._link: _FollowersLink | None = None
        self._server: Server | None = None

    def addresses(self, over: threading.Event) -> tuple[str, ...] | None:
        """Wait for the followers, and list all nodes' addresses. Gives ``None`` if the attempt is ``over`` first."""
        asking = [in_background(line.call, _START_SECONDS, "address") for line in self._lines]
        while futures.wait(asking, _POLL_SECONDS).not_done:
            if over.is_set():
                return None
        return (self._address, *(answer.result() for answer in asking))

    def start(self, launch: Launch, place: Placement, link: Link, began: str) -> None:
        """Start the command on each. ``place`` is node 0's, and ``began`` is its output's."""
        if not self._lines:
            return
        self._link = _FollowersLink(link)
        self._server = Server(self._link, self._address)
        for node, line in enumerate(self._lines, 1):
            arguments = (launch, replace(place, node=node), self._server.address, began)
            self._runs.append(in_background(self._follow, node, line, arguments))

    @property
    def are_running(self) -> bool:
        return not all(run.done() for run in self._runs)

    @property
    def outcomes(self) -> list[Outcome]:
        """Those of the nodes that have ended so far."""
        return [run.result() for run in self._runs if run.done()]

    @property
    def refusal(self) -> str | None:
        if self._link is not None and self._link.has_reported:
            return (
                "The command runs on each of the trial's nodes, and they form no group, so each would train alone. "
                "Start it with torchrun, accelerate launch or deepspeed, or leave --nodes out."
            )
        return next((outcome.refusal for outcome in self.outcomes if outcome.refusal), None)

    @property
    def have_failed(self) -> bool:
        return self.refusal is not None or any(outcome.failure for outcome in self.outcomes)

    def tell_to_end(self, order: Order) -> None:
        self._order = self._order or order
        if not order.with_stacks:  # Those must show where a process was stuck, and not how it then failed.
            self._close_server()

    def wait(self) -> None:
        """Wait until each node has obeyed the order to end, or is lost."""
        futures.wait(self._runs)
        self._close_server()

    def _close_server(self) -> None:
        if self._server is not None:
            self._server.close()

    def _follow(self, node: int, line: Line, arguments: tuple[Any, ...]) -> Outcome:
        deadline = None
        try:
            line.call(_ANSWER_SECONDS, "start", *arguments)
            while deadline is None or time.monotonic() < deadline:
                if self._order is not None and deadline is None:
                    deadline = time.monotonic() + _ANSWER_SECONDS
                outcome: Outcome | None = line.call(_ANSWER_SECONDS, "look", self._order)
                if outcome is not None:
                    return outcome
            problem = f"it has not ended the program in {_ANSWER_SECONDS:g} s"
        except OSError as error:
            problem = str(error)
        return Outcome(time.time(), failure=f"Node {node} of the trial was lost: {problem}.")


def first_failure(outcomes: Sequence[Outcome]) -> str | None:
    """Choose the failure that the others follow from: a lost node, which is noticed late, or else the earliest."""
    failed = [outcome for outcome in outcomes if outcome.failure]
    if not failed:
        return None
    return min(failed, key=lambda outcome: (outcome.tail is not None, outcome.time)).failure
