"""The compute that each method needs to come within 2, 1 and 0.25 points of the regret of running everything.

A peer's grace period and reduction factor are tuned on one set of seeds, over all scenarios together. On other seeds,
its trial count and finalists then trace a frontier of compute against regret, and each regret is read off that.
raytrack is not tuned here: its frontier is what plan_sweep does with each budget.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks import replays, simulation
from benchmarks.common import table
from benchmarks.simulation import STEPS, TRIALS, Table, World
from raytrack.policy.budget import spend

SHARES, REGRETS = (0.1, 0.5), (2, 1, 0.25)
RUNGS = list(product((1, 2, 3, 4, 6, 10), (2, 3, 4)))
COUNTS = (8, 12, 16, 20, 24, 32, 40, 48, 64)
BUDGETS = (4, 5, 6, 7, 8, 10, 12, 14, 16, 19, 22, 26, 30, 35)
OURS, BARE, CADENCE, ASHA, TPE = (
    "raytrack",
    "Bare ASHA",
    "Bare ASHA, cadence tuned",
    "ASHA, equal aids",
    "TPE, equal aids",
)
PLAN, PAUSING = "ASHA with the plan", "Halving with pauses"
# Each peer's rule, and its choices of finalists and of cadence. None is the validation plan.
PEERS = {
    BARE: (replays.asha, [0], [1]),
    CADENCE: (replays.asha, [0], [1, 2, 4]),
    PLAN: (replays.asha, [0], [None]),
    ASHA: (replays.asha, [0, 2, 4, 6], [None]),
    TPE: (replays.tpe, [0, 2, 4, 6], [None]),
}
PARTS = {PAUSING: False, OURS: True}  # Whether each has the searcher.
TPE_EVERY = 6  # It takes far longer to replay, so it gets every sixth sweep, and ASHA's tuned rungs to choose from.
_scenarios = {}


def replay(rungs, spendings, job):
    """For each method, an array of its settings by steps, validations and regret above that of running everything."""
    name, seed = job
    world, found = _scenarios[name](seed), {}
    for method, shapes in rungs.items():
        rule, finalists, cadences = PEERS[method]
        if method != TPE or seed[-1] % TPE_EVERY == 0:
            dials = product(shapes, COUNTS, finalists, cadences)
            found[method] = [replays.stopping(world, rule, *shape, *rest) for shape, *rest in dials]
    for method, searcher in PARTS.items() if spendings else ():
        found[method] = [replays.planned(world, spending, searcher) for spending in spendings]
    everything = replays.everything(world)
    return {method: np.array([*runs, everything]) - [0, 0, everything[2]] for method, runs in found.items()}


def needed(means, share):
    """The compute at each of REGRETS, on the lower convex hull. The last setting runs everything, and reaches all."""
    compute, regret = means[:, 0] + means[:, 1] * share / (1 - share), means[:, 2]
    hull = []
    for at in np.lexsort((regret, compute)):
        if hull and regret[at] >= regret[hull[-1]]:
            continue
        while len(hull) > 1:
            (x0, x1, x2), (y0, y1, y2) = compute[[*hull[-2:], at]], regret[[*hull[-2:], at]]
            if (y1 - y0) * (x2 - x0) < (y2 - y0) * (x1 - x0):
                break
            hull.pop()
        hull.append(at)
    return np.interp(REGRETS, regret[hull[::-1]], compute[hull[::-1]])


def tuned(runs, method, shapes, keep):
    """For each regret, the ``keep`` shapes that get there for least. The rest make up the number, best first."""
    means = np.mean([run[method] for run in runs if method in run], axis=0)
    each = [np.vstack([part, means[-1:]]) for part in np.split(means[:-1], len(shapes))]
    costs = np.array([sum(needed(part, share) for share in SHARES) for part in each])
    order = [*np.argsort(costs, axis=0, kind="stable")[:keep].ravel(), *np.argsort(costs.sum(1))]
    return [shapes[at] for at in list(dict.fromkeys(order))[: keep * len(REGRETS)]]


class Results:
    def __init__(self, names, runs, spendings):
        self._names, self._runs, self._spendings = np.array(names), runs, spendings

    def arrays(self, methods, share, scenario=None):
        """Of the sweeps that all ``methods`` ran."""
        chosen = [
            run
            for name, run in zip(self._names, self._runs, strict=True)
            if run.keys() >= {*methods} and scenario in (None, name)
        ]
        own = [one.validation_share == share for one in self._spendings] + [True]
        return [np.array([run[one][own] if one in PARTS else run[one] for run in chosen]) for one in methods]

    def compute(self, method, share):
        return needed(self.arrays([method], share)[0].mean(0), share)

    def saved(self, method, peer, share, scenario=None, resamples=200):
        """Summed over the regrets, with a 90% interval from resampling the sweeps."""
        ours, theirs = self.arrays([method, peer], share, scenario)
        drawn = np.random.default_rng(0).multinomial(len(ours), np.ones(len(ours)) / len(ours), resamples)
        savings = [
            1 - np.divide(*(needed(np.tensordot(weights / len(ours), one, 1), share).sum() for one in (ours, theirs)))
            for weights in (np.ones(len(ours)), *drawn)
        ]
        return float(savings[0]), *np.percentile(savings[1:] or savings, [5, 95]).tolist()


def load_scenarios(args):
    if args.curves or args.prompts:
        if args.tables:
            raise ValueError("--tables has its own curves and prompts, and cannot be combined with them")
        kinds = ("slow starters", "crossings", "collapses")
        curves = {kind: simulation.generate_curves(kind) for kind in kinds if not args.curves}
        curves |= {path.stem: simulation.read_curves(path) for path in _files(args.curves, ".csv")}
        prompts = simulation.read_difficulties(args.prompts) if args.prompts else simulation.generate_difficulties()
        pairs = product(curves.items(), (128, 512))
        return {f"{name}, {n} prompts": partial(World.from_curves, one, prompts, n) for (name, one), n in pairs}
    tables = {path.stem: Table.read(path) for path in _files(args.tables, ".npz")}
    if not tables:
        from benchmarks.grpo_tables import make

        tables = {"a small table of the demo's task": Table(make("sort", configs=48, steps=60), "sort")}
    return {
        f"{name}, {kind}": partial(World.from_table, one, kind) for name, one in tables.items() for kind in one.chances
    }


def _files(folder, suffix):
    found = sorted(Path(folder).glob(f"[!.]*{suffix}")) if folder else []
    if folder and not found:
        raise ValueError(f"{folder} holds no {suffix} file")
    return found


def measure(scenarios, sweeps):
    seeds = max(4, sweeps // len(scenarios))
    spendings = [
        one for one in map(spend, *zip(*product(BUDGETS, [STEPS], SHARES), strict=True)) if one.trials <= TRIALS
    ]

    def jobs(phase, count):
        return [(name, (phase, at, seed)) for at, name in enumerate(scenarios) for seed in range(count)]

    # A fork can inherit a lock that one of torch's or Ray's threads holds, and then hangs.
    with ProcessPoolExecutor(mp_context=get_context("spawn"), initializer=_use, initargs=[scenarios]) as pool:
        tuning = jobs(0, seeds // 4)
        runs = list(pool.map(partial(replay, dict.fromkeys(PEERS.keys() - {TPE}, RUNGS), []), tuning))
        rungs = {method: tuned(runs, method, RUNGS, 2) for method in PEERS.keys() - {TPE}}
        runs = list(pool.map(partial(replay, {TPE: rungs[ASHA]}, []), [j for j in tuning if j[1][-1] % TPE_EVERY == 0]))
        rungs[TPE] = tuned(runs, TPE, rungs[ASHA], 1)
        scoring = jobs(1, seeds)
        runs = list(pool.map(partial(replay, rungs, spendings), scoring))
    return Results([name for name, _ in scoring], runs, spendings)


def _use(scenarios):
    _scenarios.update(scenarios)


def shown(saved):
    return "{:.0%} ({:.0%} to {:.0%})".format(*saved)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", help="a folder of .npz tables of real GRPO runs; by default a small one is made")
    parser.add_argument("--curves", help="a folder of CSV files: run_id, seed, then a column for each step count")
    parser.add_argument("--prompts", help="a CSV file with a row for each model: n, and the passes c0, c1, ...")
    parser.add_argument("--sweeps", type=int, default=720, help="for scoring; a quarter as many are for tuning")
    parser.add_argument("--json", action="store_true", help="end with a line of JSON")
    args = parser.parse_args(arguments)
    try:
        scenarios = load_scenarios(args)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Replayed: {'; '.join(scenarios)}. Compute is in twentieths of a training.\n", flush=True)
    results = measure(scenarios, args.sweeps)

    saved = {(peer, share): results.saved(OURS, peer, share) for peer in PEERS for share in SHARES}
    rows = [
        [
            f"{share:.0%}",
            one,
            *results.compute(one, share).round().astype(int),
            shown(saved[one, share]) if one != OURS else "",
        ]
        for share, one in product(SHARES, [BARE, CADENCE, ASHA, TPE, OURS])
    ]
    table(rows, ["validation", "method", *(f"regret +{one}" for one in REGRETS), "raytrack saves (90% interval)"])

    parts = [
        ("The validation plan", PLAN, BARE),
        ("Finalists", ASHA, PLAN),
        ("Pausing, at the plan's rungs", PAUSING, ASHA),
        ("The searcher", OURS, PAUSING),
    ]
    rows = [[part, *(shown(results.saved(after, before, share)) for share in SHARES)] for part, after, before in parts]
    table(rows, ["each part, added to those above", *(f"saves at {share:.0%}" for share in SHARES)])

    each = {
        (peer, share): {name: results.saved(OURS, peer, share, name, 0)[0] for name in scenarios}
        for peer in (ASHA, BARE)
        for share in SHARES
    }
    rows = [[name, *(f"{each[ASHA, share][name]:.0%}" for share in SHARES)] for name in scenarios]
    table(rows, ["scenario", *(f"saved against ASHA with equal aids at {share:.0%}" for share in SHARES)])

    if args.json:
        keys = {"asha": BARE, "cadence_tuned_asha": CADENCE, "equal_asha": ASHA, "equal_tpe": TPE}
        summary = {
            f"saved_vs_{key}": {str(s): round(saved[peer, s][0], 3) for s in SHARES} for key, peer in keys.items()
        }
        summary["intervals"] = {
            key: {str(s): np.round(saved[peer, s][1:], 3).tolist() for s in SHARES} for key, peer in keys.items()
        }
        worst = {share: min(each[BARE, share].items(), key=lambda pair: pair[1]) for share in SHARES}
        summary["worst_scenario"] = {
            str(s): {"name": name, "saved_vs_asha": round(one, 3)} for s, (name, one) in worst.items()
        }
        print(json.dumps(summary | {"generated_curves": bool(args.prompts and not args.curves)}))


if __name__ == "__main__":
    main()
