"""Tell from the reported numbers whether a resumed loop goes on as one that was never stopped."""

import math
import re
from collections.abc import Sequence

from raytrack.engine.rows import Row
from raytrack.metrics.lookup import as_score
from raytrack.metrics.shape import flatten

# Ray's own names, and those of times, speeds and sizes, which no resume repeats.
_NOT_STATE = re.compile(
    r"^(config/|wait/|throughput/|pid$|done$|should_checkpoint$|training_iteration$|iterations_since_restore$)"
    r"|(^|[/_])(time|timing|timestamp|runtime|elapsed|seconds?|secs?|s|memory|mem)($|[/_])"
)
_SAME, _NOISY = 1e-6, 1e-2  # As parts of a metric's size.


def gaps(ones: Sequence[Row], others: Sequence[Row]) -> dict[str, float]:
    """By metric, the largest difference between rows of the same place, as a part of that metric's size."""
    found: dict[str, tuple[float, float]] = {}
    for one, other in zip(map(_numbers, ones), map(_numbers, others), strict=False):
        for name in one.keys() & other.keys():
            gap, size = found.get(name, (0.0, 1e-12))
            found[name] = max(gap, abs(one[name] - other[name])), max(size, abs(one[name]), abs(other[name]))
    return {name: gap / size for name, (gap, size) in sorted(found.items())}


def compare(
    fresh: Sequence[Row], went_on: Sequence[Row], resumes: Sequence[Sequence[Row]], looked: bool | None
) -> tuple[str | None, str]:
    """A problem if there is one, and else how well the resumes agree. ``fresh`` are the first steps of all."""
    off, noise = gaps(resumes[0], went_on), gaps(*resumes)
    differing = [name for name, gap in off.items() if gap > _SAME]
    # What both resumes get wrong alike is missing state. The rest is a GPU's or a sampler's noise.
    wrong = [name for name in differing if off[name] > 10 * noise.get(name, math.inf)]
    again = gaps(resumes[0], fresh)
    # A loop can also find its checkpoint through Ray, so not having looked counts only beside the numbers.
    nearer_the_start = sum(again.get(name, math.inf) for name in differing) < sum(map(off.__getitem__, differing))
    if differing and (
        (looked is False and nearer_the_start) or (wrong and all(again.get(name, math.inf) <= _SAME for name in wrong))
    ):
        return (
            "The loop never loads its checkpoint: after a resume it began again. Call session.load_state or "
            "session.get_checkpoint before the first step.",
            "",
        )
    if wrong:
        name = max(wrong, key=off.__getitem__)
        at_once = gaps(resumes[0][:1], went_on[:1]).get(name, 0) > _SAME
        suspects = (
            "the model, the optimizer, a generator or the place in the data"
            if at_once
            else "the optimizer or its scheduler"
        )
        return (
            f"After a resume, {name!r} differs by {off[name]:.2g} of its size from a run that went on, while two "
            f"resumes differ by {noise[name]:.2g}. The checkpoint leaves some state out, such as {suspects}.",
            "",
        )
    if not off:
        return None, "not checked, as the loop reports no number that follows from its state"
    if not differing:
        return None, f"exact in {len(off)} metrics"
    name = max(differing, key=off.__getitem__)
    doubt = ", which is too much noise to rule out missing state" * (noise.get(name, 0) > _NOISY)
    return (
        None,
        f"{name!r} differs by {off[name]:.2g} of its size, and by {noise.get(name, 0):.2g} between two resumes{doubt}",
    )


def _numbers(row: Row) -> dict[str, float]:
    scores = {name: as_score(value) for name, value in flatten(row).items() if not _NOT_STATE.search(name)}
    return {name: value for name, value in scores.items() if value is not None and math.isfinite(value)}
