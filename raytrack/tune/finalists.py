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
from raytrack.policy.finalists import play_off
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
        ties = ", ".join(f"{one.checkpoint.trial_id} step {one.checkpoint.step}" for one in self.tied_with)
        return (
            f"{self.checkpoint.trial_id} step {self.checkpoint.step}: {self.score:.3f} "
            f"(95% interval {self.low:.3f} to {self.high:.3f}), " + (f"a tie with {ties}" if ties else "no tie")
        )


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
        best, names = entrants[0], (sibling(metric, "pass_k_low"), sibling(metric, "pass_k_high"))
        low, high = (math.nan if (value := best.score(name)) is None else value for name in names)
        return Winner(best, best.score(metric) or 0.0, low, high, 0, (), ())
    if k is None and not (k := int(entrants[0].score(sibling(metric, "k")) or 0)):
        raise ValueError(f"no {sibling(metric, 'k')!r} was reported beside {metric!r}; give k")
    rollouts = whole_number("rollouts", 8 * k if rollouts is None else rollouts, least=whole_number("k", k))
    needs = {"CPU": 1, **(resources or {})}
    tasks.check_resources(needs)
    if not ray.is_initialized():
        ray.init()
    tasks.check_feasible("revalidate", needs)
    given = to_numpy(prompt_ids) if is_tensor(prompt_ids) else prompt_ids
    ids = None if given is None else storable_ids(list(given))
    if ids is not None and len(set(ids)) < len(ids):
        raise ValueError("prompt_ids has an id twice; give each row its own")
    prompts: set[int] = set() if ids is None else {len(ids)}
    totals: dict[int, Any] = defaultdict(int)

    def draw(chosen: list[int], n: int) -> list[np.ndarray]:
        results = ray.get([tasks.submit(partial(_passes, rollout), needs, entrants[one], n) for one in chosen])
        prompts.update(len(passes) for _, passes in results)
        if len(prompts) > 1:
            asked = "use the same prompts each time" if ids is None else f"give a row for each of {len(ids)} prompt_ids"
            raise ValueError(f"rollout must {asked}, but returned {sorted(prompts - {len(ids or ())})} rows")
        for one, (_, passes) in zip(chosen, results, strict=True):
            totals[one] += passes
        return [passes for _, passes in results]

    standings = play_off(len(entrants), draw, k, rollouts)
    events, tables, named = [], [], pa.array(range(max(prompts)) if ids is None else ids)
    for standing in standings:
        entrant = entrants[standing.entrant]
        where = entrant.trial_id, entrant.step, time.time()
        name = entrant.path.rpartition("/")[2]
        fields = {**asdict(standing), "mode": objective.mode, "name": name, "k": k}
        events.append(Revalidated(0, metric, *where, **fields))
        n = np.full(len(named), standing.rollouts_per_prompt)
        tables.append(outcomes.of(entrant.trial_id, entrant.step, named, n, totals[standing.entrant]))
    try:
        store_round(sweep.folder, events, outcomes.join(tables))
    except Exception as error:  # The rollouts are paid for, so the caller gets their result.
        logger.warning(f"The winner could not be stored, so `best` and `prune` do not know of it: {error}")
    first, *others = [Finalist(entrants[s.entrant], s.score, s.low, s.high, s.rollouts_per_prompt) for s in standings]
    tied = [one for one, standing in zip(others, standings[1:], strict=True) if standing.tied]
    return Winner(**vars(first), others=tuple(others), tied_with=tuple(tied))


def _passes(rollout: Callable[[TrackedCheckpoint, int], Any], checkpoint: TrackedCheckpoint, n: int) -> np.ndarray:
    passed = to_numpy(rollout(checkpoint, n))
    if not np.isin(passed, (-1, 0, 1)).all():
        raise ValueError("rollout must return whether each rollout passed, such as rewards >= 0.8")
    return group(passed, None, n, None, None, None).c
