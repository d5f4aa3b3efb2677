"""Carries calls from an actor that a trial has started to the trial's own process, which takes none while it trains."""

import asyncio
import threading
from typing import Any

import ray

from raytrack._ray import channel
from raytrack._ray.channel import Note
from raytrack._ray.context import FunctionDestination
from raytrack._ray.workers import on_this_node
from raytrack.store.folder import Folder

_ENDED = "the trial of this handle has been stopped or paused, or its function has returned"


class Relay:
    """An async actor. The trial answers one call at a time."""

    def __init__(self) -> None:
        self._calls: asyncio.Queue[Any] = asyncio.Queue()
        self._answer: Any = None

    async def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        answer = asyncio.get_running_loop().create_future()
        self._calls.put_nowait((method, arguments, answer))
        return await answer

    async def next_call(self, answer: Any) -> tuple[str, tuple[Any, ...]] | None:
        """Answer the last call, and wait a moment for another."""
        if self._answer is not None:
            self._answer.set_result(answer)
            self._answer = None
        try:
            method, arguments, self._answer = await asyncio.wait_for(self._calls.get(), 1)
        except asyncio.TimeoutError:
            return None
        return method, arguments


class RemoteDestination:
    """A Tune function's destination, as another process has it."""

    has_ranks = False
    leads = True
    loop_thread = None

    def __init__(self, trial: FunctionDestination) -> None:
        self.plan, self.folder, self.brief = trial.plan, trial.folder, trial.brief
        self.attempt: Any = None
        if self.brief:
            channel.post(channel.groups(self.folder), [])
        self._relay = ray.remote(num_cpus=0, scheduling_strategy=on_this_node())(Relay).remote()
        threading.Thread(target=_serve, args=(self._relay, trial), name="raytrack-handle", daemon=True).start()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"attempt": None}

    def checkpoint(self) -> Any:
        return self._call("checkpoint")

    def next_folder(self) -> Folder:
        folder, brief = self.folder, self.brief
        if brief and not folder.is_bucket and not folder.filesystem.get_file_info(brief.claim).is_file:
            raise channel.not_shared(folder, "The node of an actor that uses session.handle()")
        return folder / self._call("next_folder").name

    def stored(self, folder: Folder) -> None:
        self._call("stored", folder)

    def deliver(self, metrics: dict[str, Any], note: Note | None) -> None:
        self._call("deliver", metrics, note)

    def own(self, group: Any) -> None:
        self._call("own", group)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            answer = ray.get(self._relay.call.remote(method, arguments))
        except ray.exceptions.RayActorError as error:
            raise RuntimeError(_ENDED) from error
        if isinstance(answer, Exception):
            raise answer
        return answer


def _serve(relay: Any, trial: FunctionDestination) -> None:
    answer = None
    try:
        while (call := ray.get(relay.next_call.remote(answer))) or trial.loop_thread.is_alive():
            if not trial.loop_thread.is_alive():
                return  # A reused actor's session now belongs to another trial.
            try:
                answer = call and getattr(trial, call[0])(*call[1])
            except Exception as error:  # It is raised where the handle was used.
                answer = error
    except SystemExit:  # As Ray ends the report of a stopped trial.
        return
    finally:
        ray.kill(relay)
