"""Error in the remaining time, as a mean percentage of the run's total, beside Composer's rule and tqdm's.

Composer's rule: the mean step time so far, evaluations left out, for each step left, plus the mean evaluation time
for each evaluation inferred to be left. tqdm's: its moving average of the time a step. Neither saves any state.
A step counts only where all three give an estimate.
"""

import argparse
import json
import math

import numpy as np
from tqdm.std import EMA

import raytrack
from benchmarks.common import table

STEPS = 300


def generate(kind, rng):
    """Seconds of work, periodic phases, their periods, and the step after which the run was restored."""
    at = np.arange(STEPS)
    work, resumed_at = rng.lognormal(0, 0.05, STEPS), None
    every = {} if kind in ("steady", "warm-up") else {"evaluate": 25, "save": 50}
    slow_start = np.array([rng.uniform(10, 30), rng.uniform(2, 5), rng.uniform(1, 2)])
    if kind.startswith("warm-up"):
        work[:3] *= slow_start
    elif kind == "drift":
        work *= 1 + rng.uniform(1, 3) * at / STEPS
    elif kind == "drift that levels off":
        work *= 1 + rng.uniform(1, 3) * (1 - np.exp(-4 * at / STEPS))
    elif kind == "stalls":
        work += (rng.random(STEPS) < 0.02) * rng.uniform(5, 30, STEPS)
    elif kind == "resume":
        resumed_at = int(rng.choice([100, 150, 200]))
        work[resumed_at : resumed_at + 3] *= slow_start
    cost = {"evaluate": 10, "save": 4}
    phases = [{n: cost[n] * rng.lognormal(0, 0.05) for n in every if step % every[n] == 0} for step in at + 1]
    return work, phases, every, resumed_at


def recorded(path):
    """The traces of the demo's trials that ran to the end. A pause shows as a slow step, where it was one."""
    rows = raytrack.load(path).history().to_pylist()
    for trial in {row["trial_id"] for row in rows if row["training_iteration"] == STEPS}:
        own = [row for row in rows if row["trial_id"] == trial]
        phases = [{n: row[f"timing/{n}/max"] for n in ("evaluate", "save") if row[f"timing/{n}/max"]} for row in own]
        elapsed = [row["timing/policy/update/mean"] / row["timing/policy/update/share"] for row in own]
        work = np.array([max(0, total - sum(phase.values())) for total, phase in zip(elapsed, phases, strict=True)])
        yield work, phases, {"evaluate": 30, "save": 30}, None


def ours(work, phases, every, resumed_at):
    estimator = raytrack.RuntimeEstimator(STEPS, every)
    for done in range(STEPS):
        if done == resumed_at:
            state, estimator = json.dumps(estimator.state_dict()), raytrack.RuntimeEstimator(STEPS, every)
            estimator.load_state_dict(json.loads(state))
        estimator.update(done + 1, work[done], phases[done])
        yield estimator.remaining()


def composer(work, phases, every, resumed_at):
    for done in range(STEPS):
        if done in (0, resumed_at):
            start, spent, evaluations = done, 0.0, []  # It skips the first batch.
            yield None
            continue
        spent += work[done] + phases[done].get("save", 0)
        evaluations += [(done, phases[done]["evaluate"])] if "evaluate" in phases[done] else []
        left = STEPS - done - 1
        estimate = spent / (done - start) * left
        if evaluations:
            period = (evaluations[-1][0] - start + 1) / len(evaluations)
            estimate += np.mean([seconds for _, seconds in evaluations]) * math.floor(
                (STEPS - 1 - evaluations[-1][0]) / period
            )
        yield estimate


def tqdm(work, phases, every, resumed_at):
    for done in range(STEPS):
        if done in (0, resumed_at):
            average = EMA(0.3)
        yield average(work[done] + sum(phases[done].values())) * (STEPS - done - 1)


def errors(trace):
    work, phases, _, resumed_at = trace
    seconds = work + [sum(phase.values()) for phase in phases]
    estimates = np.array([list(rule(*trace)) for rule in (ours, composer, tqdm)], float)
    wrong = abs(estimates - (seconds.sum() - seconds.cumsum()))[:, resumed_at:]
    return 100 * wrong[:, np.isfinite(wrong).all(axis=0)].mean(axis=1) / seconds.sum()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", nargs="*", default=[], help="folders of `raytrack demo` runs, for recorded traces")
    demos, rng = parser.parse_args(arguments).demo, np.random.default_rng(0)
    kinds = [
        "steady",
        "evaluations and saves",
        "warm-up",
        "warm-up, evaluations and saves",
        "drift",
        "drift that levels off",
        "stalls",
        "resume",
    ]
    traces = {kind: [generate(kind, rng) for _ in range(30)] for kind in kinds}
    if found := [trace for path in demos for trace in recorded(path)]:
        traces[f"recorded from the demo ({len(found)} trials)"] = found
    rows = [
        [kind, *(f"{value:.1f}%" for value in np.mean(list(map(errors, group)), axis=0))]
        for kind, group in traces.items()
    ]
    table(rows, ["trace", "raytrack", "Composer's rule", "tqdm's"])


if __name__ == "__main__":
    main()
