"""Validate a sweep's best checkpoints again, to pick the winner on rollouts that did not select it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from raytrack._log import logger
from raytrack.engine.events import Revalidated
from raytrack.metrics.checks import whole_number
from raytrack.metrics.lookup import sibling
from raytrack.metrics.plain import is_tensor, to_numpy
from raytrack.passk.grouping import group
from raytrack.passk.outcomes import storable_ids
from raytrack.policy.finalists import Standing, play_off
from raytrack.results.checkpoint import TrackedCheckpoint
from raytrack.results.experiment import open_sweep
from raytrack.results.winner import top_scores
from raytrack.store import outcomes
from raytrack.store.settings import store_round
from raytrack.tune import tasks


@dataclass(frozen=True)
class Finalist:
    """A checkpoint on fresh rollouts.

    Attributes:
        checkpoint: Its ``TrackedCheckpoint``.
        score: Its pass@k.
        low: The lower end of the 95% interval, for unseen prompts.
        high: The upper end.
        rollouts_per_prompt: Over all its rounds.
    """

    checkpoint: TrackedCheckpoint
    score: float
    low: float
    high: float
    rollouts_per_prompt: int


@dataclass(frozen=True)
class Winner(Finalist):
    """The best ``Finalist``, which is what ``revalidate`` returns.

    Attributes:
        others: The other finalists, best first.
        tied_with: Those of them that these rollouts do not tell from the winner.
    """

    others: tuple[Finalist, ...]
    tied_with: tuple[Finalist, ...]

    def __str__(self) -> str:
        ties = "no tie"
        if self.tied_with:
            ties = "a tie with " + ", ".join(map(_label, self.tied_with))
        return f"{_label(self)}: {self.score:.3f} (95% interval {self.low:.3f} to {self.high:.3f}), {ties}"


def revalidate(
    experiment: Any,
    rollout: Callable[[TrackedCheckpoint, int], Any],
    metric: str = "val/pass_k",
    *,
    mode: str | None = None,
    k: int | None = None,
    finalists: int = 6,
    rollouts: int | None = None,
    resources: Mapping[str, float] | None = None,
    prompt_ids: Sequence[Any] | None = None,
) -> Winner:
    """Draw fresh rollouts for the best checkpoints by ``metric``, as Ray tasks, and return the winner.

    A finalist within 1.96 standard errors of the winner, on these prompts, is tied with it. Neither ``prune`` nor a
    resume deletes the winner, but a sweep that is still running does not learn of it. No completions are kept.

    Args:
        experiment: Anything that ``raytrack.load`` takes.
        rollout: ``rollout(checkpoint, n)`` samples ``n`` new rollouts of every validation prompt, and returns
            whether each passed, with a row for each prompt. It must not reuse a seed.
        metric: The score that picks the finalists.
        mode: How ``metric`` picks the finalists; by default as the sweep ranks it, else ``"max"``.
        k: Defaults to the ``k`` that was reported beside ``metric``.
        finalists: How many checkpoints take part. The better half gets a second round. With 0, nothing is drawn
            or stored, and the winner is the best validation.
        rollouts: For each prompt in each round; ``8 * k`` by default.
        resources: For each task, by Ray's names; one CPU by default.
        prompt_ids: One for each row, for the outcomes that are kept as ``"revalidate"``; the row's number by default.
    """
    sweep = open_sweep(experiment)
    objective = sweep.objectives.choose(metric, mode)
    entrants = top_scores(sweep, objective, max(1, whole_number("finalists", finalists, least=0)))
    if not finalists:
        return _winner_as_validated(entrants[0], metric)
    if k is None:
        k = _reported_k(entrants[0], metric)
    if rollouts is None:
        rollouts = 8 * k
    rollouts = whole_number("rollouts", rollouts, least=whole_number("k", k))
    needs = {"CPU": 1, **(resources or {})}
    tasks.check_resources(needs)
    if not ray.is_initialized():
        ray.init()
    tasks.check_feasible("revalidate", needs)

    draws = _Draws(entrants, rollout, needs, _checked_ids(prompt_ids))
    standings = play_off(len(entrants), draws.draw, k, rollouts)
    events = [_event(standing, entrants[standing.entrant], metric, objective.mode, k) for standing in standings]
    tables = [draws.outcomes_of(standing) for standing in standings]
    try:
        store_round(sweep.folder, events, outcomes.join(tables))
    except Exception as error:  # The rollouts are paid for, so the caller gets their result.
        logger.warning(f"The winner could not be stored, so `best` and `prune` do not know of it: {error}")
    return _winner(standings, entrants)


class _Draws:
    """Draws rollouts for ``play_off``, which knows an entrant by its index, and adds up each entrant's passes."""

    def __init__(
        self,
        entrants: Sequence[TrackedCheckpoint],
        rollout: Callable[[TrackedCheckpoint, int], Any],
        resources: Mapping[str, float],
        prompt_ids: Sequence[Any] | None,
    ) -> None:
        self._entrants = entrants
        self._rollout = rollout
        self._resources = resources
        self._prompt_ids = prompt_ids
        self._passes: dict[int, Any] = defaultdict(int)  # By entrant: an array, with a count for each prompt.
        self._row_counts: set[int] = set()  # More than one is the user's mistake.
        if prompt_ids is not None:
            self._row_counts.add(len(prompt_ids))

    def draw(self, chosen: list[int], n: int) -> list[np.ndarray]:
        function = partial(_passes, self._rollout)
        pending = [tasks.submit(function, self._resources, self._entrants[index], n) for index in chosen]
        drawn = [passes for _began, passes in ray.get(pending)]
        self._row_counts.update(map(len, drawn))
        self._check_row_counts()
        for index, passes in zip(chosen, drawn, strict=True):
            self._passes[index] += passes
        return drawn

    def outcomes_of(self, standing: Standing) -> pa.Table:
        entrant = self._entrants[standing.entrant]
        ids = self._prompt_ids
        if ids is None:
            ids = range(max(self._row_counts))
        n = np.full(len(ids), standing.rollouts_per_prompt)
        return outcomes.of(entrant.trial_id, entrant.step, pa.array(ids), n, self._passes[standing.entrant])

    def _check_row_counts(self) -> None:
        if len(self._row_counts) <= 1:
            return
        asked = "use the same prompts each time"
        if self._prompt_ids is not None:
            asked = f"give a row for each of {len(self._prompt_ids)} prompt_ids"
        returned = self._row_counts - {len(self._prompt_ids or ())}
        raise ValueError(f"rollout must {asked}, but returned {sorted(returned)} rows")


def _label(finalist: Finalist) -> str:
    return f"{finalist.checkpoint.trial_id} step {finalist.checkpoint.step}"


def _winner_as_validated(best: TrackedCheckpoint, metric: str) -> Winner:
    """Make a winner of the best validation, with the interval that was reported beside it."""
    low = best.score(sibling(metric, "pass_k_low"))
    high = best.score(sibling(metric, "pass_k_high"))
    if low is None:
        low = math.nan
    if high is None:
        high = math.nan
    return Winner(best, best.score(metric) or 0.0, low, high, 0, (), ())


def _reported_k(checkpoint: TrackedCheckpoint, metric: str) -> int:
    name = sibling(metric, "k")
    k = int(checkpoint.score(name) or 0)
    if not k:
        raise ValueError(f"no {name!r} was reported beside {metric!r}; give k")
    return k


def _checked_ids(prompt_ids: Any) -> Sequence[Any] | None:
    if prompt_ids is None:
        return None
    if is_tensor(prompt_ids):
        prompt_ids = to_numpy(prompt_ids)
    ids = storable_ids(list(prompt_ids))
    if len(set(ids)) < len(ids):
        raise ValueError("prompt_ids has an id twice; give each row its own")
    return ids


def _event(standing: Standing, entrant: TrackedCheckpoint, metric: str, mode: str, k: int) -> Revalidated:
    name = entrant.path.rpartition("/")[2]
    fields = {**asdict(standing), "mode": mode, "name": name, "k": k}
    return Revalidated(0, metric, entrant.trial_id, entrant.step, time.time(), **fields)


def _winner(standings: Sequence[Standing], entrants: Sequence[TrackedCheckpoint]) -> Winner:
    def finalist(standing: Standing) -> Finalist:
        checkpoint = entrants[standing.entrant]
        return Finalist(checkpoint, standing.score, standing.low, standing.high, standing.rollouts_per_prompt)

    first, *others = map(finalist, standings)
    tied = [other for other, standing in zip(others, standings[1:], strict=True) if standing.tied]
    return Winner(**vars(first), others=tuple(others), tied_with=tuple(tied))


def _passes(rollout: Callable[[TrackedCheckpoint, int], Any], checkpoint: TrackedCheckpoint, n: int) -> np.ndarray:
    """Count each prompt's passes in ``n`` new rollouts. It runs as a Ray task."""
    passed = to_numpy(rollout(checkpoint, n))
    if not np.isin(passed, (-1, 0, 1)).all():
        raise ValueError("rollout must return whether each rollout passed, such as rewards >= 0.8")
    return group(passed, None, n, None, None, None).c
