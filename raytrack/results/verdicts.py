"""Explain each rung decision with the trial's final rank. The stored reason has only its rank at that time.

The leaderboard and ``raytrack why`` show these explanations.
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
        self._unit = "rung"
        if "validation_rungs" in sweep.session.scheduler:
            self._unit = "validation"
        mode = sweep.session.scheduler.get("mode") or "max"
        self._orders = {rung: _best_first(entrants, mode) for rung, entrants in self._rungs.items()}

    def of(self, trial: TrialState) -> list[Decided]:
        """List a trial's decisions, each with its final reason and cutoff."""
        return [
            replace(decision, reason=self.reason(trial, decision), cutoff=self._cutoff(decision))
            for decision in trial.decisions
        ]

    def _cutoff(self, decision: Decided) -> float | None:
        """Return the worst score that was promoted from the rung. An early verdict stored that of those so far."""
        if decision.cutoff is None or decision.cause != "rung" or decision.rung is None:
            return decision.cutoff
        entrants = self._rungs[decision.rung]
        for trial_id in reversed(self._orders[decision.rung]):
            if entrants[trial_id].action == "promote":
                return entrants[trial_id].score
        return decision.cutoff

    def stopped_early(self, trial: TrialState) -> bool:
        """Tell whether a trial was stopped short of ``max_t``, where Ray's schedulers stop it as at a rung."""
        reached = score(self._time_attr, trial.last_row or {}) or 0
        return trial.stop is not None and trial.stop.cause != "max_t" and reached < (self._max_t or math.inf)

    def reason(self, trial: TrialState, decision: Decided) -> str:
        if decision is trial.stop and decision.cause == "scheduler" and not self.stopped_early(trial):
            return f"reached max_t={self._max_t:g}"
        if decision.cause != "rung" or decision.rung is None or decision.action not in ("stop", "promote"):
            return decision.reason
        entrants = self._rungs[decision.rung]
        order = self._orders[decision.rung]
        promoted = sum(entrant.action in _WENT_ON for entrant in entrants.values())
        waiting = sum(entrant.action not in ("stop", *_WENT_ON) for entrant in entrants.values())
        place = order.index(trial.trial_id)
        reason = (
            f"{scored_as(decision.score, decision.allowance)} ranks {place + 1} of {len(order)} at {self._unit} "
            f"{decision.rung:g}, where {promoted} went on"
        )
        if waiting == 1:
            reason += " and 1 has no verdict"
        elif waiting:
            reason += f" and {waiting} have no verdict"
        surprise = _explain_surprise(decision, place, order, entrants)
        if surprise:
            reason += f". {surprise}"
        return reason


def _explain_surprise(decision: Decided, place: int, order: list[str], entrants: dict[str, Decided]) -> str | None:
    """Say why a stop or a promotion is not what the trial's rank alone suggests, if it is not."""
    if decision.action == "stop":
        opposite = "promote"
        actions_below = {entrants[trial_id].action for trial_id in order[place:]}
        if "promote" in actions_below:
            return "Lower ones had gone on before it arrived, and taken the places"
        if "continue" in actions_below:
            return "Lower ones had trained on before that was certain"
    else:
        opposite = "stop"
        if any(entrants[trial_id].action == "stop" for trial_id in order[:place]):
            return "Higher ones had been stopped, and left it a place"

    tied = []
    for trial_id in order:
        other = entrants[trial_id]
        if other.action == opposite and (other.score, other.allowance) == (decision.score, decision.allowance):
            tied.append(trial_id)
    if not tied:
        return None
    if len(tied) > 3:
        tied = [*tied[:3], "..."]
    return f"It tied with {', '.join(tied)}, and the tie-break is the lower id"


def _best_first(entrants: dict[str, Decided], mode: str) -> list[str]:
    """Rank the ids of the trials at a rung. Of equal ones, the lower id comes first."""

    def merit(trial_id: str) -> tuple[bool, float]:
        scored, signed_score, _ = rank(entrants[trial_id].score, mode)
        return scored, signed_score + (entrants[trial_id].allowance or 0)

    return sorted(sorted(entrants), key=merit, reverse=True)
