"""The sampling settings that a TRL trainer validates with. ``trl.fit`` puts them in force around each evaluation."""

from collections.abc import Mapping
from contextlib import ExitStack
from numbers import Real
from typing import Any

from raytrack.integrations.common.validation_terms import described

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Sampling:
    """Replaces the trainer's own settings during a validation, with the ``fixed`` ones and those that it adopts."""

    def __init__(self, trainer: Any, fixed: Mapping[str, float] | None) -> None:
        if fixed is None:
            fixed = {}
        if not _is_sampling(fixed):
            raise ValueError(f"validation_sampling must be a dict of numbers for {', '.join(_SAMPLING)}; got {fixed!r}")
        self._trainer = trainer
        self._fixed: dict[str, Any] = {name: float(value) for name, value in fixed.items()}
        if "top_k" in fixed:
            self._fixed["top_k"] = int(fixed["top_k"])

    def _homes(self) -> list[dict[str, Any]]:
        """List the dicts in which TRL keeps the settings. A later one overrules an earlier one."""
        homes = []
        for sampler in (self._trainer, getattr(self._trainer, "vllm_generation", None)):
            config = getattr(sampler, "generation_config", sampler)
            homes.append(getattr(config, "__dict__", {}))
            homes.append(getattr(sampler, "generation_kwargs", None) or {})
        return homes

    def settings(self) -> dict[str, Any]:
        """Return what a validation samples with."""
        settings: dict[str, Any] = {}
        for home in self._homes():
            settings.update(home)
        settings.update(self._fixed)
        return {name: settings[name] for name in _SAMPLING if name in settings}

    def differs_from(self, agreed: Mapping[str, Any]) -> bool:
        return any(value != agreed.get(name, value) for name, value in self.settings().items())

    def adopt(self, agreed: Mapping[str, Any]) -> None:
        """Take the sweep's settings, apart from those that the user has fixed."""
        self._fixed = {**agreed, **self._fixed}

    def described(self) -> str:
        return described(self.settings())

    def validate(self, evaluate: Any, *arguments: Any, **options: Any) -> Any:
        """Call the trainer's ``evaluate`` with these settings in force."""
        with ExitStack() as undo:
            for home in self._homes():
                for name in self._fixed.keys() & home.keys():
                    undo.callback(home.__setitem__, name, home[name])
                    home[name] = self._fixed[name]
            return evaluate(*arguments, **options)


def _is_sampling(settings: object) -> bool:
    if not isinstance(settings, Mapping):
        return False
    return all(name in _SAMPLING and isinstance(value, Real) for name, value in settings.items())
