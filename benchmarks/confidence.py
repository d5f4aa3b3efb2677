"""How often ``confidence=0.95`` stops a model that is exactly at the target, and one 2 points above it.

A run is 20 validations of pass@4 from 8 rollouts of fixed prompts, whose difficulties are Beta(0.4, 0.6).
A loop that follows the plan draws 32 rollouts after a validation that came close.
"""

import numpy as np

from benchmarks.common import table
from raytrack import score_rollouts
from raytrack.policy.plan import ValidationPlan
from raytrack.policy.stop_rule import Progress, StopRule


def stop_rate(prompts, above, follows_plan, runs, confidence=0.95):
    rng, stops = np.random.default_rng(0), 0
    for _ in range(runs):
        chances = rng.beta(0.4, 0.6, (prompts, 1))
        target = float(np.mean(1 - (1 - chances) ** 4)) - above
        rule, plan = StopRule(target=target, confidence=confidence), ValidationPlan(confirm=(target, 1))
        progress, close = Progress(), False
        for step in range(1, 21):
            scores = score_rollouts(rng.random((prompts, plan.rollouts(step, 8, close=close))) < chances, k=4)
            close = follows_plan and plan.is_close(scores["pass_k"], scores["pass_k_se"])
            progress, decision = rule.observe(progress, scores["pass_k"], scores["pass_k_se"])
            if decision:
                stops += 1
                break
    return stops / runs


def main(runs=400):
    rows = [
        [
            prompts,
            "follows the plan" if follows else "always 8 rollouts",
            f"{stop_rate(prompts, 0, follows, runs):.1%}",
            f"{stop_rate(prompts, 0.02, follows, runs):.1%}",
            f"{stop_rate(prompts, -0.01, False, runs, None):.1%}",
        ]
        for prompts in (500, 30)
        for follows in (False, True)
    ]
    table(rows, ["prompts", "loop", "stops at the target", "stops 2 points above", "plain threshold, 1 point short"])


if __name__ == "__main__":
    main()
