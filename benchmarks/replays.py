"""Replay a sweep through each method's real decision code.

A replay gives the steps that were trained, the validations that were made, and the regret. A step is a twentieth of a
training, a resume costs a quarter of a step, and a validation is the usual rollouts of every prompt.
"""

import heapq
from itertools import count
from types import SimpleNamespace

import numpy as np
import optuna
from ray.tune.schedulers import ASHAScheduler

from benchmarks.simulation import ROLLOUTS, STEPS, K
from raytrack.policy import search
from raytrack.policy.finalists import ranking, second_round
from raytrack.policy.ladder import Ladder, rungs_of
from raytrack.policy.plan import late_schedule

WORKERS, RESUME = 4, 0.25
_STEPS = np.arange(1, STEPS + 1)
optuna.logging.set_verbosity(optuna.logging.ERROR)


def validated(rungs, every=None):
    """Which steps validate: the rungs and raytrack's plan, or the rungs and every so-manieth."""
    return np.isin(_STEPS, late_schedule(rungs, STEPS).at if every is None else [*rungs, *_STEPS[every - 1 :: every]])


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
    return ends.sum() + RESUME * resumes, made.sum() + fresh, world.regret(winner)


def everything(world):
    return outcome(world, np.arange(world.size), np.full(world.size, STEPS), validated([], 1), 6)


def _proposed(world, propose):
    """Rows in the order in which they are tried. ``propose`` sees the rows whose first score would have arrived."""
    rows = []
    for _ in range(world.size):
        rows.append(world.nearest(propose(rows[: max(0, len(rows) - WORKERS + 1)]), rows))
    return np.array(rows)


def random_rows(world):
    if "random" not in world.memo:
        rng = np.random.default_rng([*world.seed, 1])
        world.memo["random"] = _proposed(world, lambda scored: search.draw(world.levels, None, rng))
    return world.memo["random"]


def searched_rows(world, rung):
    if ("searched", rung) not in world.memo:
        rng = np.random.default_rng([*world.seed, 1])

        def propose(scored):
            ready = world.levels and len(scored) >= search.RANDOM_START
            model = search.fit(world.levels, world.points[scored], world.scores[scored, rung - 1]) if ready else None
            return search.draw(world.levels, model, rng)

        world.memo["searched", rung] = _proposed(world, propose)
    return world.memo["searched", rung]


class _Trial:
    def __init__(self, trial_id):
        self.trial_id = trial_id


def asha(world, grace, factor):
    """The rows, and the step at which each ends. Trials reach a rung in the order in which they began, so running them
    one by one changes no verdict, and a sweep of fewer trials is the start of this one.
    """
    if (key := ("asha", grace, factor)) not in world.memo:
        scheduler = ASHAScheduler(metric="score", mode="max", max_t=STEPS, grace_period=grace, reduction_factor=factor)
        controller, rows, ends = SimpleNamespace(get_live_trials=list), random_rows(world), []
        scores = {t: world.scores[:, t - 1] for t in rungs_of(STEPS, grace, factor)}
        for row in rows:
            scheduler.on_trial_add(controller, trial := _Trial(str(row)))
            results = ({"training_iteration": t, "score": scores[t][row]} for t in scores)
            stops = (one for one in results if scheduler.on_trial_result(controller, trial, one) == scheduler.STOP)
            ends.append(next(stops, {"training_iteration": STEPS})["training_iteration"])
        world.memo[key] = rows, np.array(ends)
    return world.memo[key]


class _ServedTPE(optuna.samplers.TPESampler):
    """Each proposal becomes the row that serves it, so that TPE learns from what was really run."""

    def __init__(self, world):
        self._world, self._draws, self.rows = world, np.random.default_rng([*world.seed, 1]), []
        super().__init__(n_startup_trials=search.RANDOM_START, seed=world.seed[-1], multivariate=True)
        kinds = optuna.distributions
        self.space = {
            str(at): kinds.CategoricalDistribution(list(range(n))) if n else kinds.FloatDistribution(0, 1)
            for at, n in enumerate(world.levels)
        }

    def infer_relative_search_space(self, study, trial):
        return self.space

    def sample_relative(self, study, trial, search_space):
        world, proposed = self._world, super().sample_relative(study, trial, search_space)
        point = [proposed[name] for name in self.space] if proposed else search.draw(world.levels, None, self._draws)
        self.rows.append(world.nearest(np.array(point), self.rows))
        values = zip(self.space, world.levels, world.points[self.rows[-1]], strict=True)
        return {name: int(value) if n else float(value) for name, n, value in values}


def tpe(world, grace, factor):
    """Optuna's TPE with its successive halving, on ``WORKERS`` workers."""
    if (key := ("tpe", grace, factor)) not in world.memo:
        sampler, rungs = _ServedTPE(world), [*rungs_of(STEPS, grace, factor), STEPS]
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
        world.memo[key] = np.array(rows), ends
    return world.memo[key]


def stopping(world, rule, grace, factor, trials, finalists=0, every=None):
    """A method that only stops trials."""
    rows, ends = rule(world, grace, factor)
    if (key := ("validated", grace, factor, every)) not in world.memo:
        world.memo[key] = validated(rungs_of(STEPS, grace, factor), every)
    return outcome(world, rows[:trials], ends[:trials], world.memo[key], finalists)


def planned(world, spending, searcher=True):
    """What ``plan_sweep`` does with a budget. Every promotion is charged a resume."""
    rungs = list(spending.rungs)
    rows = (searched_rows(world, rungs[0]) if searcher else random_rows(world))[: spending.trials]
    ladder, alive = Ladder(rungs, spending.reduction_factor), list(range(len(rows)))
    ends, resumes = np.full(len(rows), STEPS), 0
    for rung in rungs:
        for one in alive:
            ladder.record(str(one), rung, world.scores[rows[one], rung - 1])
        verdicts = ladder.decide(list(map(str, alive)))
        ends[[one for one in alive if verdicts[str(one)][0].action == "stop"]] = rung
        alive = [one for one in alive if ends[one] == STEPS]
        resumes += len(alive)
    return outcome(world, rows, ends, validated(rungs), spending.finalists, resumes)
