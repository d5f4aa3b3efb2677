"""The winner's regret at budgets of 4, 8 and 16 trainings, where validation is a tenth of a trial's cost.

A peer's grace period and reduction factor are tuned for each budget, on other seeds. In each scenario it then gets the
number of trials that spends the budget on average. raytrack is plan_sweep with its defaults, and never overspends.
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
from benchmarks.simulation import STEPS, Table, World
from raytrack.passk.paired import students_t
from raytrack.scheduling.ladder import rungs_of

BUDGETS = (4, 8, 16)
SHAPES = list(product((1, 2, 3, 4, 6), (2, 3, 4)))
METHODS = {
    "random": "Random configs, trained to the end",
    "stock_asha": "Stock ASHA",
    "unserved_asha": "Stock ASHA, on the table's rows as they come",
    "equal_asha": "ASHA with our aids",
    "stock_tpe": "Optuna's TPE",
    "tpe": "Optuna's TPE with our aids",
    "halving": "The plan's halving, of random configs",
    "searcher": "The same, with the searcher",
    "raytrack": "plan_sweep, which adds allowances",
}
# For each rule, its methods without our aids and with them.
RULES = {
    replays.asha: ("stock_asha", "equal_asha"),
    partial(replays.asha, served=False): ("unserved_asha",),
    replays.tpe: ("stock_tpe", "tpe"),
}
_scenarios = {}


def replay(shapes, ours, job):
    """By method and shape, pairs of cost and regret: a peer's for each number of trials, and ours for each budget."""
    name, seed = job
    world, found = _scenarios[name](seed), {}
    for rule, methods in RULES.items():
        for shape in {one for method in methods for one in shapes.get(method, ())}:
            rows, ends = rule(world, *shape)
            for aided, method in enumerate(methods):
                found[method, shape] = replays.by_count(world, rows, ends, rungs_of(STEPS, *shape), aided)
    if ours:
        plans = list(map(replays.plan_within, BUDGETS))
        drawn, searched = replays.random_rows(world), replays.searched_rows(world, plans[0].rungs[0], plans[-1].trials)
        found["random", None] = replays.by_count(world, *replays.to_the_end(world), [], False)
        for method, rows in {"halving": drawn, "searcher": searched, "raytrack": searched}.items():
            found[method, "plan"] = np.array([replays.planned(world, one, rows, method == "raytrack") for one in plans])
    return found


def at_budgets(means):
    """A budget between two numbers of trials gets a mixture of both. One past the last gets that one's regret."""
    return np.interp(BUDGETS, *means.T)


def regrets(pool, scenarios, shapes, phase, seeds):
    """By method and shape, the mean regret for each scenario and budget."""
    found = {}
    for at, name in enumerate(scenarios):
        jobs = [(name, (phase, at, seed)) for seed in range(seeds)]
        runs = list(pool.map(partial(replay, shapes, phase == 1), jobs))
        for key in runs[0]:
            means = np.mean([run[key] for run in runs], axis=0)
            found.setdefault(key, []).append(means[:, 1] if key[1] == "plan" else at_budgets(means))
    return {key: np.array(rows) for key, rows in found.items()}


def best_shapes(found, method):
    """For each budget."""
    own = {shape: rows.mean(0) for (name, shape), rows in found.items() if name == method}
    return [min(sorted(own), key=lambda shape: own[shape][at]) for at in range(len(BUDGETS))]


def measure(scenarios, sweeps):
    """By method, the regret for each scenario and budget; and the peers' shapes."""
    seeds = max(4, sweeps // len(scenarios))
    # A fork can inherit a lock that one of torch's or Ray's threads holds, and then hangs.
    with ProcessPoolExecutor(mp_context=get_context("spawn"), initializer=_use, initargs=[scenarios]) as pool:
        tuning = regrets(pool, scenarios, {"stock_asha": SHAPES}, 0, seeds // 4)
        shapes = {method: best_shapes(tuning, method) for method in RULES[replays.asha]}
        # TPE is slow to replay, so it chooses among the shapes that were best for ASHA.
        tuning = regrets(pool, scenarios, {"tpe": shapes["equal_asha"]}, 0, seeds // 4)
        shapes |= dict.fromkeys(RULES[replays.tpe], best_shapes(tuning, "tpe"))
        shapes["unserved_asha"] = shapes["stock_asha"]
        found = regrets(pool, scenarios, shapes, 1, seeds)
    chosen = {method: shapes.get(method, [None if method == "random" else "plan"] * len(BUDGETS)) for method in METHODS}
    return {
        method: np.transpose([found[method, shape][:, at] for at, shape in enumerate(own)])
        for method, own in chosen.items()
    }, shapes


def ratio(ours, theirs):
    """Of the sums over tasks, and half its 95% interval over them, if there are several."""
    share = ours.sum() / theirs.sum() if theirs.sum() else 1.0
    if len(ours) < 2 or not theirs.sum():
        return share, None
    return share, students_t(len(ours) - 1) * np.std(ours - share * theirs, ddof=1) / theirs.mean() / len(ours) ** 0.5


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


def _use(scenarios):
    _scenarios.update(scenarios)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", help="a folder of .npz tables of real GRPO runs; by default a small one is made")
    parser.add_argument("--curves", help="a folder of CSV files: run_id, seed, then a column for each step count")
    parser.add_argument("--prompts", help="a CSV file with a row for each model: n, and the passes c0, c1, ...")
    parser.add_argument("--sweeps", type=int, default=480, help="for scoring; a quarter as many are for tuning")
    parser.add_argument("--json", action="store_true", help="end with a line of JSON")
    args = parser.parse_args(arguments)
    try:
        scenarios = load_scenarios(args)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Replayed: {'; '.join(scenarios)}. Regret is in points of pass@4.\n", flush=True)
    found, shapes = measure(scenarios, args.sweeps)

    task_of = np.array([name.rpartition(", ")[0] for name in scenarios])
    tasks = list(dict.fromkeys(task_of.tolist()))
    sums = {method: np.array([rows[task_of == task].mean(0).sum() for task in tasks]) for method, rows in found.items()}
    ratios = {method: ratio(sums["raytrack"], sums[method]) for method in METHODS}
    rows = [
        [
            METHODS[method],
            *found[method].mean(0).round(1),
            sums[method].mean().round(1),
            f"{share:.2f}" + ("" if half is None or method == "raytrack" else f" ± {half:.2f}"),
        ]
        for method, (share, half) in ratios.items()
    ]
    table(rows, ["method", *BUDGETS, "sum", "plan_sweep's over it (95% interval over tasks)"])
    shown = ["raytrack", "stock_asha", "equal_asha", "tpe"]
    table([[task, *(sums[one][at].round(1) for one in shown)] for at, task in enumerate(tasks)], ["task", *shown])
    table([[METHODS[method], *own] for method, own in shapes.items()], ["grace period and factor", *BUDGETS])

    if args.json:
        by_budget = {method: dict(zip(BUDGETS, rows.mean(0).round(3), strict=True)) for method, rows in found.items()}
        by_task = {method: dict(zip(tasks, own.round(3), strict=True)) for method, own in sums.items()}
        generated = bool(args.prompts and not args.curves)
        print(json.dumps({"regret": by_budget, "by_task": by_task, "ratios": ratios, "generated_curves": generated}))


if __name__ == "__main__":
    main()
