"""Replay a simulated sweep through each method's real decision code.

Each returns compute, regret and wall time. Compute is in training steps. A validation with the usual rollouts
costs ``share / (1 - share)`` of a step, and a resume a quarter.
"""

import heapq
from itertools import count
from types import SimpleNamespace

import numpy as np
import optuna
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule

from benchmarks.simulation import ROLLOUTS, STEPS, TRIALS, K
from raytrack.policy.finalists import play_off
from raytrack.policy.ladder import Ladder, rungs_of
from raytrack.policy.plan import halving_schedule

WORKERS, RESUME, FINALISTS = 4, 0.25, 6
optuna.logging.set_verbosity(optuna.logging.ERROR)


def makespan(jobs):
    workers = [0.0] * WORKERS
    for job in jobs:
        heapq.heapreplace(workers, workers[0] + job)
    return max(workers)


def rollout_cost(share):
    return share / (1 - share) / ROLLOUTS


def _through_ray(scheduler, scores, steps):
    """The step at which each trial ends. Trials go one after another, so each sees all that came before it."""
    controller = SimpleNamespace(get_live_trials=list)
    for number in range(TRIALS):
        trial = _Trial(str(number))
        scheduler.on_trial_add(controller, trial)
        for step in steps:
            result = {"training_iteration": step, "score": scores[number, step - 1]}
            if scheduler.on_trial_result(controller, trial, result) == scheduler.STOP:
                break
        yield step


class _Trial:
    def __init__(self, trial_id):
        self.trial_id = trial_id


def _asha(scores, grace, factor):
    scheduler = ASHAScheduler(metric="score", mode="max", max_t=STEPS, grace_period=grace, reduction_factor=factor)
    return _through_ray(scheduler, scores, [*rungs_of(STEPS, grace, factor), STEPS])


def _median(scores, grace, _):
    scheduler = MedianStoppingRule("training_iteration", "score", "max", grace_period=grace)
    return _through_ray(scheduler, scores, range(1, STEPS + 1))


def _hyperband(scores, grace, factor):
    pruner = optuna.pruners.HyperbandPruner(grace, STEPS, factor)
    study = optuna.create_study(
        study_name="s", direction="maximize", pruner=pruner, sampler=optuna.samplers.RandomSampler(0)
    )
    rungs = rungs_of(STEPS, grace, factor)
    for number in range(TRIALS):
        trial, end = study.ask(), STEPS
        for step in rungs:
            trial.report(scores[number, step - 1], step)
            if trial.should_prune():
                end = step
                break
        study.tell(trial, *([scores[number, -1]] if end == STEPS else [None, optuna.trial.TrialState.PRUNED]))
        yield end


_STOPPERS = {"asha": _asha, "median": _median, "hyperband": _hyperband, "none": lambda *_: [STEPS] * TRIALS}


def stopping(world, share, rule, trials, grace, factor, every=1, rollouts=ROLLOUTS):
    """A method that only stops trials, and picks the best validation that it saw."""
    scores, key = world.scores(rollouts), (rule, grace, factor, rollouts)
    if key not in world.memo:
        world.memo[key] = np.array(list(_STOPPERS[rule](scores, grace, factor)))
    ends, steps = world.memo[key][:trials], np.arange(1, STEPS + 1)
    validates = steps % every == 0
    validates[[rung - 1 for rung in rungs_of(STEPS, grace, factor)]] = True
    seen = np.where(validates & (steps <= ends[:, None]), scores[:trials], -1)
    costs = (1 + validates * rollouts * rollout_cost(share)).cumsum()[ends - 1]
    return costs.sum(), world.regret(divmod(seen.argmax(), STEPS)), makespan(costs.tolist())


def halving(world, share, trials, grace, factor):
    """raytrack with its default plan and finalists. Wall time is as if every rung were a full barrier."""
    rungs = rungs_of(STEPS, grace, factor)
    plan, ladder = halving_schedule(rungs, STEPS, share), Ladder(rungs, factor)
    rollouts = np.array([plan.rollouts(step, ROLLOUTS, K) for step in range(1, STEPS + 1)])
    scores = np.array([world.scores(n)[:trials, at] if n else np.full(trials, -1.0) for at, n in enumerate(rollouts)]).T
    step_costs = 1 + rollouts * rollout_cost(share)

    alive, ends, compute, wall = list(range(trials)), np.zeros(trials, int), 0.0, 0.0
    for start, end in zip([0, *rungs], [*rungs, STEPS], strict=True):
        cost = step_costs[start:end].sum() + RESUME * (start > 0)
        compute, wall, ends[alive] = compute + cost * len(alive), wall + makespan([cost] * len(alive)), end
        if end < STEPS:
            for trial in alive:
                ladder.record(str(trial), end, scores[trial, end - 1])
            verdicts = ladder.decide([str(trial) for trial in alive])
            alive = [trial for trial in alive if verdicts[str(trial)][0].action == "promote"]

    seen = np.where(np.arange(1, STEPS + 1) <= ends[:, None], scores, -1)
    entrants = tuple(sorted(divmod(int(at), STEPS) for at in np.argsort(-seen, axis=None)[:FINALISTS]))
    if entrants not in world.memo:
        rounds, drawn = count(), []

        def draw(chosen, n):
            drawn.append([n] * len(chosen))
            round_ = next(rounds)
            return [world.fresh_passes(entrants[one], n, round_) for one in chosen]

        world.memo[entrants] = entrants[play_off(FINALISTS, draw, K, 8 * K)[0].entrant], drawn
    winner, drawn = world.memo[entrants]
    for tasks in drawn:
        costs = [n * rollout_cost(share) for n in tasks]
        compute, wall = compute + sum(costs), wall + makespan(costs)
    return compute, world.regret(winner), wall
