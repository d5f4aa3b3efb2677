"""Tell from the reported numbers whether a resumed loop goes on as one that was never stopped."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from raytrack.engine.rows import Row
from raytrack.metrics.lookup import as_score
from raytrack.metrics.shape import flatten

# Ray's own names, and those of times, speeds and sizes, which no resume repeats.
_NOT_STATE = re.compile(
    r"^(config/|wait/|pid$|done$|should_checkpoint$|training_iteration$|iterations_since_restore$)"
    r"|(^|[/_])(time|timing|timestamp|runtime|elapsed|duration|latency|seconds?|secs?|s|ms|memory|mem)($|[/_])"
    r"|(^|[/_])(perf|profiling|throughput|speed|mfu|tflops|fps)($|[/_])"
)
# verl logs the first, and TRL the second if it uses vLLM. No checkpoint has the generator of such a rollout engine.
_OF_AN_ENGINE = {"training/global_step", "sampling/sampling_logp_difference/mean"}
_NOT_SAMPLED = re.compile(r"(^|/)(global_step|epoch|lr|learning_rate)$")
# As parts of a metric's size.
_SAME = 1e-6
_NOISY = 1e-2


@dataclass(frozen=True)
class Finding:
    figure: str  # How well the resumes agree.
    problem: str | None = None


def gaps(left: Sequence[Row], right: Sequence[Row]) -> dict[str, float]:
    """Give each metric's largest difference between rows of the same place, as a part of that metric's size."""
    largest: dict[str, float] = {}
    sizes: dict[str, float] = {}
    for left_row, right_row in zip(map(_numbers, left), map(_numbers, right), strict=False):
        for name in left_row.keys() & right_row.keys():
            largest[name] = max(largest.get(name, 0.0), abs(left_row[name] - right_row[name]))
            sizes[name] = max(sizes.get(name, 1e-12), abs(left_row[name]), abs(right_row[name]))
    return {name: largest[name] / sizes[name] for name in sorted(largest)}


def compare(
    fresh: Sequence[Row], went_on: Sequence[Row], resumes: Sequence[Sequence[Row]], looked: bool | None
) -> Finding:
    """Compare two resumes with the run that ``went_on`` after the checkpoint, and with its ``fresh`` first steps.

    ``looked`` is whether the loop asked for its checkpoint, where that is known.
    """
    if not any(_OF_AN_ENGINE & flatten(row).keys() for row in went_on):
        return _compare(fresh, went_on, resumes, looked)
    finding = _compare(_unsampled(fresh), _unsampled(went_on), [_unsampled(rows) for rows in resumes], looked)
    figure = f"{finding.figure}. Only the step and the rate are compared, as a rollout engine samples anew"
    return Finding(figure, finding.problem)


def _unsampled(rows: Sequence[Row]) -> list[Row]:
    return [{name: value for name, value in flatten(row).items() if _NOT_SAMPLED.search(name)} for row in rows]


def _compare(
    fresh: Sequence[Row], went_on: Sequence[Row], resumes: Sequence[Sequence[Row]], looked: bool | None
) -> Finding:
    off = gaps(resumes[0], went_on)
    noise = gaps(*resumes)
    off_the_start = gaps(resumes[0], fresh)
    differing = [name for name, gap in off.items() if gap > _SAME]
    if not off:
        return Finding("not checked, as the loop reports no number that follows from its state")
    if not differing:
        return Finding(f"exact in {len(off)} metrics")

    # What both resumes get wrong alike is missing state. The rest is a GPU's or a sampler's noise.
    wrong = [name for name in differing if off[name] > 10 * noise.get(name, math.inf)]
    repeats_the_start = wrong and all(off_the_start.get(name, math.inf) <= _SAME for name in wrong)
    # A loop can also find its checkpoint through Ray, so not having looked counts only beside the numbers.
    nearer_the_start = _total(off_the_start, differing) < _total(off, differing)
    if repeats_the_start or (looked is False and nearer_the_start):
        return Finding(
            "wrong",
            "The loop never loads its checkpoint: after a resume it began again. Call session.load_state or "
            "session.get_checkpoint before the first step.",
        )
    if wrong:
        name = max(wrong, key=off.__getitem__)
        suspects = "the optimizer or its scheduler"
        if gaps(resumes[0][:1], went_on[:1]).get(name, 0) > _SAME:  # The very first step is wrong.
            suspects = "the model, the optimizer, a generator or the place in the data"
        return Finding(
            "wrong",
            f"After a resume, {name!r} differs by {off[name]:.2g} of its size from a run that went on, while two "
            f"resumes differ by {noise[name]:.2g}. The checkpoint leaves some state out, such as {suspects}.",
        )
    name = max(differing, key=off.__getitem__)
    figure = f"{name!r} differs by {off[name]:.2g} of its size, and by {noise.get(name, 0):.2g} between two resumes"
    if noise.get(name, 0) > _NOISY:
        figure += ", which is too much noise to rule out missing state"
    return Finding(figure)


def _total(gap_by_name: dict[str, float], names: list[str]) -> float:
    return sum(gap_by_name.get(name, math.inf) for name in names)


def _numbers(row: Row) -> dict[str, float]:
    scores = {name: as_score(value) for name, value in flatten(row).items() if not _NOT_STATE.search(name)}
    return {name: value for name, value in scores.items() if value is not None and math.isfinite(value)}
