"""How a TRL trainer samples its validations, and the vLLM server that it may sample from."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from numbers import Real
from typing import Any
from urllib.parse import urlparse

import ray

from raytrack.integrations.common.validation_terms import described

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_CLAIM_SECONDS = 10.0  # For Ray to notice that an attempt which had the server is gone.


class Sampling:
    """``fixed`` replaces the trainer's own settings during a validation, and so do those that it adopts."""

    def __init__(self, trainer: Any, fixed: Mapping[str, float] | None) -> None:
        given = {} if fixed is None else fixed
        if not isinstance(given, Mapping) or not all(
            name in _SAMPLING and isinstance(given[name], Real) for name in given
        ):
            raise ValueError(f"validation_sampling must be a dict of numbers for {', '.join(_SAMPLING)}; got {fixed!r}")
        self._trainer = trainer
        self._fixed: dict[str, Any] = {name: int(one) if name == "top_k" else float(one) for name, one in given.items()}

    def _homes(self) -> list[dict[str, Any]]:
        """Each place where TRL keeps them. A later one overrules an earlier one."""
        homes = []
        for sampler in (self._trainer, getattr(self._trainer, "vllm_generation", None)):
            config = getattr(sampler, "generation_config", sampler)
            homes += [getattr(config, "__dict__", {}), getattr(sampler, "generation_kwargs", None) or {}]
        return homes

    def settings(self) -> dict[str, Any]:
        """What a validation samples with."""
        configured = {name: home[name] for home in self._homes() for name in _SAMPLING if name in home}
        settings = configured | self._fixed
        return {name: settings[name] for name in _SAMPLING if name in settings}

    def adopt(self, agreed: Mapping[str, Any]) -> None:
        """Take the sweep's settings, apart from those that the user has fixed."""
        self._fixed = {**agreed, **self._fixed}

    def described(self) -> str:
        return described(self.settings())

    def validate(self, evaluate: Any, *arguments: Any, **options: Any) -> Any:
        with ExitStack() as undo:
            for home in self._homes():
                for name in self._fixed.keys() & home.keys():
                    undo.callback(home.__setitem__, name, home[name])
                    home[name] = self._fixed[name]
            return evaluate(*arguments, **options)


class _Claim:
    """Ray gives a name to one actor at a time, and frees it when the process that made the actor ends."""


def server_of(args: Any) -> str | None:
    if not (getattr(args, "use_vllm", False) and args.vllm_mode == "server"):
        return None
    url = urlparse(args.vllm_server_base_url or f"//{args.vllm_server_host}:{args.vllm_server_port}")
    is_local = url.hostname in ("0.0.0.0", "127.0.0.1", "localhost", "::1")
    return f"{ray.util.get_node_ip_address() if is_local else url.hostname}:{url.port}"


def claim(server: str, undo: ExitStack) -> bool:
    """Whether no other trial is using the server. It is then this one's until ``undo`` closes."""
    options = {"name": f"vllm {server}", "namespace": "raytrack", "num_cpus": 0, "scheduling_strategy": "DEFAULT"}
    deadline = time.monotonic() + _CLAIM_SECONDS
    while time.monotonic() < deadline:
        try:
            undo.callback(ray.kill, ray.remote(_Claim).options(**options).remote())
            return True
        except ValueError:
            time.sleep(0.2)
    return False
