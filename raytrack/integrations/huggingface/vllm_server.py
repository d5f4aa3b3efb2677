"""Keep two TRL trials from sending their weights to the same vLLM server."""

import time
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlparse

import ray

_CLAIM_SECONDS = 10.0  # For Ray to notice that an attempt which had the server is gone.


class _Claim:
    """Ray gives a name to one actor at a time, and frees it when the process that made the actor ends."""


def server_of(args: Any) -> str | None:
    """Return the address of the trainer's server, spelt the same on every node, or None if it uses none."""
    if not getattr(args, "use_vllm", False) or args.vllm_mode != "server":
        return None
    url = urlparse(args.vllm_server_base_url or f"//{args.vllm_server_host}:{args.vllm_server_port}")
    host = url.hostname
    if host in ("0.0.0.0", "127.0.0.1", "localhost", "::1"):
        host = ray.util.get_node_ip_address()
    return f"{host}:{url.port}"


def claim(server: str, undo: ExitStack) -> bool:
    """Take the server until ``undo`` closes. Returns False if another trial has it."""
    options = {"name": f"vllm {server}", "namespace": "raytrack", "num_cpus": 0, "scheduling_strategy": "DEFAULT"}
    deadline = time.monotonic() + _CLAIM_SECONDS
    while time.monotonic() < deadline:
        try:
            undo.callback(ray.kill, ray.remote(_Claim).options(**options).remote())
            return True
        except ValueError:
            time.sleep(0.2)
    return False
