"""Look at a trainer's weights, whose logs do not show a divergence: transformers logs a NaN loss as 0."""

from collections.abc import Mapping
from typing import Any

from raytrack.policy.divergence import WEIGHTS_FINITE, is_suspicious

_STEPS_BETWEEN_LOOKS = 20  # A look reads each trained weight once, and an optimizer's step does so several times.


def finding(model: Any, row: Mapping[str, Any], step: int, saves: bool) -> dict[str, bool]:
    """Return what to add to a step's report. That is nothing while all is well.

    Each rank looks at its own shard, so none waits for another.
    """
    suspicious = is_suspicious(row)
    if model is None or not (suspicious or saves or step % _STEPS_BETWEEN_LOOKS == 0):
        return {}
    from raytrack.state.finite import has_diverged  # It loads torch, which verl's driver may do without.

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    diverged = has_diverged(getattr(weight, "ds_tensor", weight) for weight in trained)  # ZeRO-3 has its shard there.
    if diverged:
        return {WEIGHTS_FINITE: False}
    if suspicious and diverged is not None:
        return {WEIGHTS_FINITE: True}
    return {}
