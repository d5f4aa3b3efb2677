"""The compute that each method needs to come within 0.25 points of the regret of running every trial to the end.

Every method is tuned on one set of seeds, over all scenarios together: the settings on its convex frontier of
compute and regret go on. Those are scored on other seeds, and the compute at the allowed regret is read off
between the two settings on either side of it.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from benchmarks import replays, simulation
from benchmarks.common import table

SHARES, PROMPTS, SLACK = (0.1, 0.5), (128, 512), 0.25
COUNTS, GRACES, FACTORS = (12, 16, 24, 32, 48, 64), (1, 2, 3, 4, 6, 10), (2, 3, 4)
EVERYTHING = ("none", 64, 20, 2)
GRIDS = {
    "raytrack": list(product(["halving"], COUNTS, GRACES, FACTORS)),
    "ASHA": list(product(["asha"], COUNTS, GRACES, FACTORS)),
    "ASHA, cadence tuned": list(product(["asha"], COUNTS, GRACES, FACTORS, (1, 2, 4), (4, 8, 16))),
    "Optuna Hyperband": list(product(["hyperband"], COUNTS, (1, 2, 4), (2, 3))),
    "Ray median rule": list(product(["median"], COUNTS, (1, 4), (2,))),
}
# The last two take far longer to replay, so they are given every so-manieth seed.
STRIDES = {"Optuna Hyperband": 3, "Ray median rule": 8}


def replay(scenario, settings, seed):
    """For each method and share, an array of settings by compute, regret and wall time; the last is EVERYTHING."""
    world = simulation.World(*scenario, seed)

    def run(share, rule, *rest):
        return (
            replays.halving(world, share, *rest) if rule == "halving" else replays.stopping(world, share, rule, *rest)
        )

    return {
        (method, share): np.array([run(share, *one) for one in (*grid, EVERYTHING)])
        for (method, share), grid in settings.items()
        if seed[-1] % STRIDES.get(method, 1) == 0
    }


def replay_all(pool, scenarios, settings, phase, seeds):
    """By scenario, then by method and share: an array of seeds by settings by measures."""
    results = {}
    for number, (name, scenario) in enumerate(scenarios.items()):
        runs = list(
            pool.map(partial(replay, scenario, settings), [(phase, number, s) for s in range(seeds)], chunksize=4)
        )
        results[name] = {key: np.array([run[key] for run in runs if key in run]) for key in settings}
    return results


def pooled(results, key):
    return np.concatenate([by_key[key] for by_key in results.values()])


def frontier(means):
    """The settings on the lower convex hull of regret against compute, cheapest first."""
    hull = []
    for at in np.lexsort((means[:, 1], means[:, 0])):
        if hull and means[at, 1] >= means[hull[-1], 1]:
            continue
        while len(hull) > 1:
            (x0, y0), (x1, y1), (x2, y2) = means[[*hull[-2:], at], :2]
            if (y1 - y0) * (x2 - x0) < (y2 - y0) * (x1 - x0):
                break
            hull.pop()
        hull.append(at)
    return hull


def at_allowed_regret(runs):
    """Compute, regret and wall time where the frontier first gets there, and the first setting that does."""
    means = runs.mean(axis=0)
    allowed = means[-1, 1] + SLACK
    if means[0, 1] <= allowed:
        return means[0], 0
    for at, (before, after) in enumerate(pairwise(means), 1):
        if after[1] <= allowed:
            return before + (after - before) * (before[1] - allowed) / (before[1] - after[1]), at


def saved(results, share, peer, rows=slice(None)):
    ours, theirs = (at_allowed_regret(pooled(results, (method, share))[rows])[0] for method in ("raytrack", peer))
    return float(1 - ours[0] / theirs[0])


def load_scenarios(curves, prompts):
    if curves is None:
        families = {kind: simulation.generate_curves(kind) for kind in ("slow starters", "crossings", "collapses")}
    else:
        families = {path.stem: simulation.read_curves(path) for path in sorted(Path(curves).glob("*.csv"))}
        if not families:
            raise ValueError(f"{curves} holds no .csv file")
    difficulties = simulation.read_difficulties(prompts) if prompts else simulation.generate_difficulties()
    print(f"Curves: {', '.join(families)} ({'from files' if curves else 'generated'}).", end=" ")
    print(f"Prompt difficulties: {'from a file' if prompts else 'generated'}.\n")
    return {f"{name}, {n} prompts": (family, difficulties, n) for name, family in families.items() for n in PROMPTS}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", help="a folder of CSV files: run_id, seed, then a column for each step count")
    parser.add_argument("--prompts", help="a CSV file with a row for each model: n, and the passes c0, c1, ...")
    parser.add_argument("--sweeps", type=int, default=720, help="for scoring; a quarter as many are for tuning")
    parser.add_argument("--json", action="store_true", help="end with a line of JSON")
    args = parser.parse_args(arguments)
    try:
        scenarios = load_scenarios(args.curves, args.prompts)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    seeds = max(4, args.sweeps // len(scenarios))

    grids = {(method, share): grid for method, grid in GRIDS.items() for share in SHARES}
    with ProcessPoolExecutor() as pool:
        tuning = replay_all(pool, scenarios, grids, 0, seeds // 4)
        tuned = {
            key: [grid[at] for at in frontier(pooled(tuning, key).mean(axis=0)[:-1])] for key, grid in grids.items()
        }
        results = replay_all(pool, scenarios, tuned, 1, seeds)

    rows = []
    for share, method in product(SHARES, GRIDS):
        runs = pooled(results, (method, share))
        (compute, regret, wall), at = at_allowed_regret(runs)
        setting = [*tuned[method, share], EVERYTHING][at]
        gain = "" if method == "raytrack" else f"{1 - rows[-list(GRIDS).index(method)][2] / compute:.0%}"
        shown = "no stopping" if setting == EVERYTHING else ", ".join(map(str, setting[1:]))
        rows.append([f"{share:.0%}", method, round(compute), round(wall), f"{regret:.2f}", gain, shown, len(runs)])
    table(rows, ["validation", "method", "compute", "wall", "regret", "raytrack saves", "setting", "sweeps"])

    rng, total, rows = np.random.default_rng(0), seeds * len(scenarios), []
    summary = {"saved_vs_asha": {}, "saved_vs_cadence_tuned_asha": {}, "worst_scenario": {}}
    for share, (name, peer) in product(SHARES, zip(summary, ["ASHA", "ASHA, cadence tuned"], strict=False)):
        summary[name][str(share)] = round(saved(results, share, peer), 3)
        low, high = np.percentile(
            [saved(results, share, peer, rng.integers(total, size=total)) for _ in range(200)], [5, 95]
        )
        worst, where = min((saved({one: results[one]}, share, peer), one) for one in scenarios)
        summary["worst_scenario"].setdefault(str(share), {"name": where, "saved_vs_asha": round(worst, 3)})
        rows.append(
            [
                f"{share:.0%}",
                peer,
                f"{summary[name][str(share)]:.0%}",
                f"{low:.0%} to {high:.0%}",
                f"{worst:.0%} ({where})",
            ]
        )
    table(rows, ["validation", "against", "compute saved", "90% interval", "worst scenario"])
    if args.json:
        print(json.dumps(summary | {"generated_curves": args.curves is None}))


if __name__ == "__main__":
    main()
