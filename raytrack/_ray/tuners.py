"""Read what a ``Tuner`` was given, which it has no public way to tell. For ``fit_or_resume`` and ``rehearse``."""

from typing import Any

from ray.tune import RunConfig, TuneConfig, Tuner


class TunerParts:
    """These are the tuner's own objects, so a change to one changes the tuner."""

    def __init__(self, tuner: Tuner) -> None:
        self._inner = tuner._local_tuner

    @property
    def trainable(self) -> Any:
        return self._inner.trainable

    @property
    def param_space(self) -> Any:
        return self._inner.param_space

    @property
    def tune_config(self) -> TuneConfig:
        return self._inner._tune_config

    @property
    def run_config(self) -> RunConfig:
        return self._inner.get_run_config()

    @property
    def run_arguments(self) -> dict[str, Any]:
        """The further arguments that it gives ``tune.run``."""
        return self._inner._tuner_kwargs
