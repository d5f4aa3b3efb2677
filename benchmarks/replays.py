"""Replay a sweep through each method's real decision code.

A replay gives what was spent, in whole trainings, and the winner's regret. A step is a twentieth of a training, a
resume costs a quarter of a step, and a validation, which is the usual rollouts of every prompt, costs a ninth.
"""

import heapq
from functools import cache, lru_cache
from itertools import count
from types import SimpleNamespace

import numpy as np
import optuna
from ray.tune.schedulers import ASHAScheduler

from benchmarks.simulation import ROLLOUTS, STEPS, K
from raytrack.policy.finalists import ranking, second_round
from raytrack.policy.plan import late_schedule
from raytrack.scheduling import surrogate
from raytrack.scheduling.budget import spend
from raytrack.scheduling.ladder import Ladder, rungs_of

WORKERS, RESUME, VALIDATION, FINALISTS = 4, 1 / 4, 1 / 9, 6
_STEPS = np.arange(1, STEPS + 1)
EVERY_STEP = _STEPS > 0
optuna.logging.set_verbosity(optuna.logging.ERROR)


def validated(rungs):
    """The steps at which raytrack's validation plan validates."""
    return np.isin(_STEPS, late_schedule(list(rungs), STEPS).at)


def outcome(world, rows, ends, validates, finalists, resumes=0):
    """Without ``finalists``, the best validation wins."""
    made = validates & (ends[:, None] >= _STEPS)
    seen = np.where(made, world.scores[rows], -1).ravel()
    best = np.argpartition(-seen, finalists)[: max(1, finalists)]
    entrants = [(int(rows[at // STEPS]), int(at % STEPS)) for at in best if seen[at] >= 0]
    rounds = count(1)

    def play(chosen):
        round_ = next(rounds)
        return [world.fresh_score(entrants[one], round_) for one in chosen]

    winner = entrants[ranking(len(entrants), play)[0] if finalists else 0]
    fresh = (finalists + second_round(finalists)) * 8 * K / ROLLOUTS
    return (ends.sum() + RESUME * resumes + VALIDATION * (made.sum() + fresh)) / STEPS, world.regret(winner)


def by_count(world, rows, ends, rungs, aided):
    """The outcome for each number of trials. A sweep of fewer trials is the start of a larger one."""
    aids = (validated(rungs), FINALISTS) if aided else (EVERY_STEP, 0)
    return np.array([outcome(world, rows[:n], ends[:n], *aids) for n in range(1, len(rows) + 1)])


def _random_points(world):
    points = np.random.default_rng([*world.seed, 1]).random(world.points.shape)
    return np.where(world.levels, np.floor(points * world.levels), points)


@lru_cache(1)
def random_rows(world):
    """Random configs are served as a searcher's are, which blunts all methods alike."""
    rows = []
    for point in _random_points(world):
        rows.append(world.nearest(point, rows))
    return np.array(rows)


def to_the_end(world):
    return random_rows(world), np.full(world.size, STEPS)


class _Trial:
    def __init__(self, trial_id):
        self.trial_id = trial_id


def asha(world, grace, factor, served=True):
    """The rows, and the step at which each ends. Trials reach a rung in the order in which they began, so running them
    one by one changes no verdict.
    """
    scheduler = ASHAScheduler(metric="score", mode="max", max_t=STEPS, grace_period=grace, reduction_factor=factor)
    controller, ends = SimpleNamespace(get_live_trials=list), []
    rows = random_rows(world) if served else np.arange(world.size)
    scores = {t: world.scores[:, t - 1] for t in rungs_of(STEPS, grace, factor)}
    for row in rows:
        scheduler.on_trial_add(controller, trial := _Trial(str(row)))
        results = ({"training_iteration": t, "score": scores[t][row]} for t in scores)
        stops = (one for one in results if scheduler.on_trial_result(controller, trial, one) == scheduler.STOP)
        ends.append(next(stops, {"training_iteration": STEPS})["training_iteration"])
    return rows, np.array(ends)


class ServedTPE(optuna.samplers.TPESampler):
    """Each proposal becomes the row that serves it, so that TPE learns from what was really run."""

    def __init__(self, world):
        self._world, self.rows = world, []
        super().__init__(n_startup_trials=surrogate.RANDOM_START, seed=world.seed[-1], multivariate=True)
        kinds = optuna.distributions
        self.space = {
            str(at): kinds.CategoricalDistribution(list(range(n))) if n else kinds.FloatDistribution(0, 1)
            for at, n in enumerate(world.levels)
        }

    def infer_relative_search_space(self, study, trial):
        return self.space

    def sample_relative(self, study, trial, search_space):
        world, proposed = self._world, super().sample_relative(study, trial, search_space)
        point = [proposed[name] for name in self.space] if proposed else _random_points(world)[len(self.rows)]
        self.rows.append(world.nearest(np.array(point), self.rows))
        values = zip(self.space, world.levels, world.points[self.rows[-1]], strict=True)
        return {name: int(value) if n else float(value) for name, n, value in values}


def tpe(world, grace, factor):
    """Optuna's TPE with its successive halving, on ``WORKERS`` workers."""
    sampler, rungs = ServedTPE(world), [*rungs_of(STEPS, grace, factor), STEPS]
    pruner = optuna.pruners.SuccessiveHalvingPruner(grace, factor)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    rows = sampler.rows if world.levels else random_rows(world)
    ends, running, now, begun = np.zeros(world.size, int), [], 0, 0
    while running or begun < world.size:
        while len(running) < WORKERS and begun < world.size:
            heapq.heappush(running, (now + grace, begun, 0, study.ask(sampler.space)))
            begun += 1
        now, number, level, trial = heapq.heappop(running)
        scores, ends[number] = world.scores[rows[number]], rungs[level]
        if ends[number] == STEPS:
            study.tell(trial, scores[validated(rungs[:-1])].max())
            continue
        trial.report(scores[rungs[level] - 1], rungs[level])
        if trial.should_prune():
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            heapq.heappush(running, (now + rungs[level + 1] - rungs[level], number, level + 1, trial))
    return np.array(rows), ends


def searched_rows(world, rung, trials):
    """The searcher sees the scores that would have arrived while ``WORKERS`` trials run."""
    rows, rng = [], np.random.default_rng([*world.seed, 1])
    spread = surrogate.draws(world.levels, None, rng)
    while len(rows) < min(trials, world.size):
        scored, points = rows[: max(0, len(rows) - WORKERS + 1)], spread
        if world.levels and len(scored) >= surrogate.RANDOM_START:
            target = surrogate.gains(world.scores[scored, rung - 1], world.error(scored, rung))
            points = surrogate.draws(world.levels, surrogate.fit(world.levels, world.points[scored], target), rng)
        rows.append(world.nearest(next(points), rows))
    return np.array(rows)


@cache
def plan_within(budget):
    """``plan_sweep`` does not count resumes, so it is given as much less as they cost."""
    plans = (spend(budget - cut / 100, STEPS) for cut in count())
    return next(one for one in plans if one.cost + RESUME * sum(s.trials for s in one.stages[1:]) / STEPS <= budget)


def planned(world, spending, rows, allowances=True):
    """What ``plan_sweep`` does with a budget, and the configs in ``rows``. Every promotion is charged a resume."""
    rungs, rows = list(spending.rungs), rows[: spending.trials]
    ladder, alive = Ladder(rungs, spending.reduction_factor, places=spending.places), list(range(len(rows)))
    if allowances and world.levels:
        scores, error = world.scores[rows, rungs[0] - 1], world.error(rows, rungs[0])
        allowed = surrogate.allowances(world.levels, world.points[rows], scores, error)
        ladder.allow(dict(zip(map(str, alive), allowed, strict=True)))
    ends, resumes = np.full(len(rows), STEPS), 0
    for rung in rungs:
        for one in alive:
            ladder.record(str(one), rung, world.scores[rows[one], rung - 1])
        verdicts = ladder.decide(list(map(str, alive)))
        ends[[one for one in alive if verdicts[str(one)][0].action == "stop"]] = rung
        alive = [one for one in alive if ends[one] == STEPS]
        resumes += len(alive)
    return outcome(world, rows, ends, validated(rungs), spending.finalists, resumes)
