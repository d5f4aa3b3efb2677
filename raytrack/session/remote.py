"""Serve a trial's link to other processes: Train's workers, an actor with a handle, or a child process.

Ray gives a trial's actor no calls while its function runs, so this is a socket. A caller proves that it has the key
before anything is unpickled.
"""

import os
import pickle
import secrets
import socket
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

from raytrack.engine.mailbox import Brief, Letter, Note
from raytrack.session.links import Link, in_a_thread
from raytrack.store.folder import Folder

WINDOW = 512  # Reports that a caller may be ahead of Tune.
ENDED = "the trial of this handle has been stopped or paused, or its function has returned"
_CONNECT_SECONDS = 60.0
_NEWS_SECONDS = 0.5  # Asking stops the loop for some milliseconds, as the answer comes through two other processes.


class Address(NamedTuple):
    host: str
    port: int
    key: bytes


class Server:
    """Runs in the trial's process, and passes each caller's calls to the link, on a thread for each connection."""

    def __init__(self, link: Link, host: str) -> None:
        self._link = link
        family = socket.AF_INET
        if ":" in host:
            family = socket.AF_INET6
        self._listener = socket.create_server((host, 0), family=family)
        self._sockets = {self._listener}
        self._closed = False
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        in_a_thread(self._accept)

    def close(self) -> None:
        """Stop serving. Each caller then finds that the attempt has ended."""
        self._closed = True
        for open_socket in list(self._sockets):
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                caller = self._listener.accept()[0]
                self._sockets.add(caller)
                threading.Thread(target=self._serve, args=(caller,), name="raytrack-link", daemon=True).start()

    def _serve(self, caller: socket.socket) -> None:
        link = self._link
        with caller, _connection(caller) as connection, suppress(OSError, EOFError, AuthenticationError):
            deliver_challenge(connection, self.address.key)
            answer_challenge(connection, self.address.key)
            _send(connection, (link.folder, link.plan, link.brief))
            while not self._closed:
                request = connection.recv_bytes()
                try:
                    method, arguments = pickle.loads(request)
                    answer = getattr(link, method)(*arguments)
                    if method == "deliver":
                        answer = link.goes_on(None)
                except Exception as error:  # It is raised in the caller.
                    answer = error
                _send(connection, answer)
        self._sockets.discard(caller)


class RemoteLink:
    """A ``Link`` in another process than the trial's, which calls a ``Server``.

    Reports have a connection of their own, so that no letter waits behind one that Tune holds.
    """

    folder: Folder
    plan: dict[str, Any] | None
    brief: Brief | None

    def __init__(self, address: Address) -> None:
        self._reports = self._connect(address)
        self._calls = self._connect(address)
        self._calling = threading.Lock()
        self._unanswered = 0  # Reports whose answers have not been read.
        self._ended = False
        self._news = self.brief
        self._read_at = -_NEWS_SECONDS

    def checkpoint(self) -> Any:
        return self._call("checkpoint")

    def reserve(self) -> str:
        return str(self._call("reserve"))

    def stored(self, name: str) -> None:
        with suppress(Ended):
            self._call("stored", name)

    def post(self, letter: Letter) -> None:
        with suppress(Ended):
            self._call("post", letter)

    def release(self) -> None:
        with suppress(Ended):
            self._call("release")

    def flush(self) -> None:
        with suppress(Ended):
            self._call("flush")

    def sign(self, rank: int, doing: str) -> None:
        with suppress(Ended):
            self._call("sign", rank, doing)

    def claim_vllm_server(self, url: str) -> bool:
        """Ask a command's trial to take this server for the attempt. Returns False if another trial has it."""
        return bool(self._call("claim_vllm_server", url))

    def news(self) -> Brief | None:
        if self.brief and time.monotonic() - self._read_at >= _NEWS_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._news = self._call("news")
            except Ended:
                self._news = None
        return self._news

    def deliver(self, metrics: dict[str, Any], note: Note) -> None:
        self._take_answers(leaving=WINDOW - 1, timeout=None)
        with suppress(OSError):  # The next answer shows it.
            self._unanswered += 1
            _send(self._reports, ("deliver", (metrics, note)))

    def goes_on(self, timeout: float | None) -> bool | None:
        self._take_answers(leaving=0, timeout=timeout)
        if self._ended:
            return False
        if self._unanswered:
            return None
        return True

    def _take_answers(self, leaving: int, timeout: float | None) -> None:
        """Read Tune's answers until only ``leaving`` reports lack one, the attempt has ended or the time is up."""
        deadline = None
        if timeout is not None:
            deadline = time.monotonic() + timeout
        with suppress(Ended):
            while self._unanswered > leaving and not self._ended:
                if deadline is not None and not self._reports.poll(max(0.0, deadline - time.monotonic())):
                    return
                self._unanswered -= 1
                self._ended = not self._receive(self._reports)

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._calling:
            with suppress(OSError):
                _send(self._calls, (method, arguments))
            return self._receive(self._calls)

    def _receive(self, connection: Connection) -> Any:
        try:
            answer = pickle.loads(connection.recv_bytes())
        except (OSError, EOFError) as error:
            self._ended = True
            raise Ended(ENDED) from error
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _connect(self, address: Address) -> Connection:
        """Open a connection, and take the trial's folder, plan and brief from the server's greeting."""
        try:
            with socket.create_connection((address.host, address.port), _CONNECT_SECONDS) as tcp:
                tcp.settimeout(None)
                connection = _connection(tcp)
            answer_challenge(connection, address.key)
            deliver_challenge(connection, address.key)
        except (OSError, EOFError, AuthenticationError) as error:
            raise Ended(f"{ENDED}, or this node cannot reach it at {address.host}:{address.port} ({error})") from error
        self.folder, self.plan, self.brief = self._receive(connection)
        return connection


class Ended(RuntimeError):
    """The attempt is over."""


def _connection(tcp: socket.socket) -> Connection:
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return Connection(os.dup(tcp.fileno()))


def _send(connection: Connection, message: Any) -> None:
    connection.send_bytes(pickled(message))


def pickled(message: Any) -> bytes:
    """Pickle a message, by cloudpickle where Ray runs: there it may hold objects of a script's own classes."""
    pickler = sys.modules.get("ray.cloudpickle", pickle)
    return bytes(pickler.dumps(message))
