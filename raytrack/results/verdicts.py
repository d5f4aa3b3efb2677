"""A rung's verdicts, told against all who have reached it.

A verdict comes as soon as it is certain, so each was stored with the standing of its own moment.
"""

import math
from collections import defaultdict
from dataclasses import replace

from raytrack.engine.events import Decided
from raytrack.engine.trial import TrialState
from raytrack.metrics.lookup import score
from raytrack.policy.objective import rank
from raytrack.results.stored_sweep import StoredSweep
from raytrack.scheduling.ladder import scored_as

_WENT_ON = ("promote", "continue")  # A trial that cannot pause continues without a verdict.


class Verdicts:
    def __init__(self, sweep: StoredSweep) -> None:
        self._rungs: dict[float, dict[str, Decided]] = defaultdict(dict)
        for trial in sweep.trials:
            for decision in trial.state.decisions:
                if decision.cause == "rung" and decision.rung is not None:
                    self._rungs[decision.rung][trial.state.trial_id] = decision
        self._max_t = sweep.session.scheduler.get("max_t")
        self._time_attr = sweep.session.scheduler.get("time_attr", "training_iteration")
        self._unit = "validation" if "validation_rungs" in sweep.session.scheduler else "rung"
        mode = sweep.session.scheduler.get("mode") or "max"
        self._orders = {rung: _best_first(entrants, mode) for rung, entrants in self._rungs.items()}

    def of(self, trial: TrialState) -> list[Decided]:
        return [replace(one, reason=self.reason(trial, one)) for one in trial.decisions]

    def stopped_early(self, trial: TrialState) -> bool:
        """Ray's schedulers stop a trial at ``max_t`` just as they do at a rung."""
        reached = score(self._time_attr, trial.last_row or {}) or 0
        return trial.stop is not None and trial.stop.cause != "max_t" and reached < (self._max_t or math.inf)

    def reason(self, trial: TrialState, decision: Decided) -> str:
        if decision is trial.stop and decision.cause == "scheduler" and not self.stopped_early(trial):
            return f"reached max_t={self._max_t:g}"
        if decision.cause != "rung" or decision.rung is None or decision.action not in ("stop", "promote"):
            return decision.reason
        entrants, order = self._rungs[decision.rung], self._orders[decision.rung]
        promoted = sum(entrant.action in _WENT_ON for entrant in entrants.values())
        waiting = sum(entrant.action not in ("stop", *_WENT_ON) for entrant in entrants.values())
        place = order.index(trial.trial_id)
        reason = (
            f"{scored_as(decision.score, decision.allowance)} ranks {place + 1} of {len(order)} at {self._unit} "
            f"{decision.rung:g}, where {promoted} went on"
        )
        if waiting:
            reason += f" and {waiting} {'has' if waiting == 1 else 'have'} no verdict"
        opposite = {"stop": "promote", "promote": "stop"}[decision.action]
        alike = opposite, decision.score, decision.allowance
        tied = [key for key in order if (entrants[key].action, entrants[key].score, entrants[key].allowance) == alike]
        if decision.action == "stop" and any(entrants[key].action == "promote" for key in order[place:]):
            reason += ". Lower ones had gone on before it arrived, and taken the places"
        elif decision.action == "stop" and any(entrants[key].action == "continue" for key in order[place:]):
            reason += ". Lower ones had trained on before that was certain"
        elif decision.action == "promote" and any(entrants[key].action == "stop" for key in order[:place]):
            reason += ". Higher ones had been stopped, and left it a place"
        elif tied:
            reason += (
                f". It tied with {', '.join(tied[:3])}{', ...' * (len(tied) > 3)}, and the tie-break is the lower id"
            )
        return reason


def _best_first(entrants: dict[str, Decided], mode: str) -> list[str]:
    def merit(key: str) -> tuple[bool, float]:
        scored, own, _ = rank(entrants[key].score, mode)
        return scored, own + (entrants[key].allowance or 0)

    return sorted(sorted(entrants), key=merit, reverse=True)
