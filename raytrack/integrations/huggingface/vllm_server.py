"""Keep two TRL trials from sending their weights to the same vLLM server.

A claim is a name in the sweep's Ray. A command's program is not in that Ray, so it asks its trial to make the claim.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlparse

from raytrack.session import loop
from raytrack.session.program import ProgramLoop
from raytrack.session.remote import RemoteLink

_CLAIM_SECONDS = 10.0  # For Ray to notice that an attempt which had the server is gone.
_THIS_NODE = ("0.0.0.0", "127.0.0.1", "localhost", "::1")


class _Claim:
    """Ray gives a name to one actor at a time, and frees it when the process that made the actor ends."""


class Claims:
    """The servers that one attempt has. It lives in a process of the sweep's Ray."""

    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}

    def take(self, url: str) -> bool:
        """Take the server until ``release``. Returns False if another trial has it."""
        import ray

        address = urlparse(url)
        host = address.hostname
        if host in _THIS_NODE:
            host = ray.util.get_node_ip_address()
        name = f"vllm {host}:{address.port}"
        options = {"name": name, "namespace": "raytrack", "num_cpus": 0, "scheduling_strategy": "DEFAULT"}
        deadline = time.monotonic() + _CLAIM_SECONDS
        while name not in self._actors and time.monotonic() < deadline:
            try:
                self._actors[name] = ray.remote(_Claim).options(**options).remote()
            except ValueError:
                time.sleep(0.2)
        return name in self._actors

    def release(self) -> None:
        while self._actors:
            import ray

            _, actor = self._actors.popitem()
            ray.kill(actor)


def server_of(args: Any) -> str | None:
    """Return the URL of the trainer's server, or None if it uses none."""
    if not getattr(args, "use_vllm", False) or args.vllm_mode != "server":
        return None
    return args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"


def claim(url: str, undo: ExitStack) -> bool:
    """Take the server until ``undo`` closes, or a program's attempt ends. Returns False if another trial has it."""
    current = loop.current()
    if isinstance(current, ProgramLoop):
        assert isinstance(current.link, RemoteLink)
        return current.link.claim_vllm_server(url)
    claims = Claims()
    undo.callback(claims.release)
    return claims.take(url)


def connect(init_communicator: Callable[..., Any], client: Any, *arguments: Any, **options: Any) -> Any:
    """Claim the server before a program's trainer joins it, which would cut off the trial that has it."""
    if not claim(client.base_url, ExitStack()):
        refuse(client.base_url)
    return init_communicator(client, *arguments, **options)


def refuse(url: str) -> None:
    current = loop.current()
    one_at_a_time = "max_concurrent_trials=1"
    if isinstance(current, ProgramLoop):
        one_at_a_time = "--concurrent 1"
    address = urlparse(url)
    current.refuse(
        f"two trials would send their weights to the one vLLM server at {address.hostname}:{address.port}, and sample "
        f'from each other\'s. Use vllm_mode="colocate", a server for each trial, or {one_at_a_time}.'
    )
