"""A rung's verdicts, told against all who have reached it.

A verdict comes as soon as it is certain, so each was stored with the standing of its own moment.
"""

from collections import defaultdict
from dataclasses import replace

from raytrack.engine.events import Decided
from raytrack.engine.trial import TrialState
from raytrack.policy.ladder import scored_as
from raytrack.policy.objective import rank
from raytrack.results.stored_sweep import StoredSweep


class Verdicts:
    def __init__(self, sweep: StoredSweep) -> None:
        self._rungs: dict[float, dict[str, Decided]] = defaultdict(dict)
        for trial in sweep.trials:
            for decision in trial.state.decisions:
                if decision.cause == "rung" and decision.rung is not None:
                    self._rungs[decision.rung][trial.state.trial_id] = decision
        mode = sweep.session.scheduler.get("mode") or "max"
        self._orders = {rung: _best_first(entrants, mode) for rung, entrants in self._rungs.items()}

    def of(self, trial: TrialState) -> list[Decided]:
        return [replace(one, reason=self.reason(trial.trial_id, one)) for one in trial.decisions]

    def reason(self, trial_id: str, decision: Decided) -> str:
        if decision.cause != "rung" or decision.rung is None or decision.action not in ("stop", "promote"):
            return decision.reason
        entrants, order = self._rungs[decision.rung], self._orders[decision.rung]
        promoted = sum(one.action == "promote" for one in entrants.values())
        waiting = sum(one.action not in ("stop", "promote") for one in entrants.values())
        place = order.index(trial_id)
        reason = (
            f"{scored_as(decision.score)} ranks {place + 1} of {len(order)} at rung "
            f"{decision.rung:g}, where {promoted} went on{f' and {waiting} have no verdict' if waiting else ''}"
        )
        opposite = {"stop": "promote", "promote": "stop"}[decision.action]
        tied = [key for key in order if entrants[key].action == opposite and entrants[key].score == decision.score]
        if decision.action == "stop" and any(entrants[key].action == "promote" for key in order[place:]):
            reason += ". Lower ones had gone on before it arrived, and taken the places"
        elif tied:
            reason += (
                f". It tied with {', '.join(tied[:3])}{', ...' * (len(tied) > 3)}, and the tie-break is the lower id"
            )
        return reason


def _best_first(entrants: dict[str, Decided], mode: str) -> list[str]:
    return sorted(sorted(entrants), key=lambda key: rank(entrants[key].score, mode), reverse=True)
