"""The scores at each rung of successive halving, and a verdict on each as soon as it is certain.

This is plain data and arithmetic. ``halving.py`` feeds it, and acts on what it decides.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

from raytrack.policy.objective import rank
from raytrack.policy.stop_rule import Decision
from raytrack.scheduling.pausing import chance_of_promotion

NO_END = 10**12  # The ``max_t`` of a sweep whose trials end by themselves.
_PEERS_SHOWN = 32
_LEAST_PLACES = 2


def rungs_of(max_t: float, grace_period: float, reduction_factor: float) -> list[float]:
    """Check the settings, and list ``grace_period`` times each power of ``reduction_factor``, below ``max_t``."""
    for name, value in (("max_t", max_t), ("grace_period", grace_period), ("reduction_factor", reduction_factor)):
        if not (isinstance(value, Real) and 0 < value < math.inf):
            raise ValueError(f"{name} must be a positive number, got {value!r}")
    if reduction_factor < 1.1:
        raise ValueError(f"reduction_factor must be at least 1.1, got {reduction_factor!r}")
    if grace_period > max_t:
        raise ValueError(f"grace_period={grace_period!r} is past max_t={max_t!r}")
    rungs: list[float] = []
    while True:
        rung = grace_period * reduction_factor ** len(rungs)
        if rung >= max_t:
            return rungs
        rungs.append(rung)


def rungs_from(least: int, factor: float, below: float = NO_END) -> list[int]:
    """List W&B's rungs for ``min_iter``: it times each power of ``factor``, rounded down."""
    rungs = set()
    rung = float(least)
    while rung < below:
        rungs.add(int(rung))
        rung *= factor
    return sorted(rungs)


def rungs_under(most: int, factor: float, count: int) -> list[int]:
    """List W&B's rungs for ``max_iter``: it divided by the first ``count`` powers of ``factor``, rounded down."""
    rungs = set()
    rung = float(most)
    for _ in range(count):
        rung /= factor
        if rung < 1:
            break
        rungs.add(int(rung))
    return sorted(rungs)


def quota(entrants: int, reduction_factor: float, least: int = _LEAST_PLACES) -> int:
    """Count how many of a rung's entrants go on."""
    return min(entrants, max(least, math.ceil(entrants / reduction_factor)))


def least_places(places: Sequence[int], index: int) -> int:
    """Return the fewest that go on from the rung at ``index``, where a plan has ``places`` for its first rungs."""
    if index < len(places):
        return places[index]
    return _LEAST_PLACES


class _Entry(NamedTuple):
    """A trial's score at a rung. It sorts best first, and equal scores by trial id, which a restore does not change."""

    unscored: bool
    shortfall: float  # Lower is better in either mode. It includes the allowance.
    trial: str
    score: float | None
    allowance: float


def scored_as(score: float | None, allowance: float | None = None) -> str:
    """Put a score into the words of a reason."""
    if score is None:
        return "no score"
    if allowance:
        return f"{score:.4g}, with an allowance of {allowance:+.2g},"
    return f"{score:.4g}"


class Ladder:
    """The scores and verdicts at each rung.

    A trial is promoted once no outcome of the trials still to come could push it out of the quota, and
    stopped once none could bring it in. So verdicts do not depend on the order in which scores arrive.
    A ladder with a budget has ``places``, the least quotas of its first rungs. It also counts against a quota those
    that it promoted before the sweep was extended. Its ``guests`` are ranked against everyone, and take no one's place.
    Trials are known by their ids.
    """

    def __init__(
        self,
        rungs: list[float],
        reduction_factor: float,
        mode: str = "max",
        places: Sequence[int] | None = None,
        unit: str = "rung",
    ) -> None:
        self.rungs = rungs
        self._unit = unit  # The word before a rung's number, in a reason.
        self._budgeted = places is not None
        self._places = places or ()
        self._factor = reduction_factor
        self._mode = mode
        self._entries: dict[float, dict[str, _Entry]] = {rung: {} for rung in rungs}
        self._judged: dict[float, list[_Entry]] = {rung: [] for rung in rungs}  # Kept sorted.
        self._waiting: dict[str, list[float]] = {}  # The rungs at which each trial has a score and no verdict.
        self._reached: dict[str, float] = {}  # The highest rung that each trial has entered.
        self._cut: dict[str, float] = {}  # The rung at which each trial was stopped.
        self._outlasted: dict[tuple[float, str], set[str]] = {}  # By rung and trial: those cut while it was there.
        self._allowances: Mapping[str, float] = {}
        self._largest_allowance = 0.0
        self.guests: set[str] = set()

    @property
    def waiting(self) -> Collection[str]:
        return self._waiting.keys()

    def admit(self, trial: str, t: float) -> None:
        """Admit a trial from outside the search, which begins at ``t``. It enters only the rungs after that."""
        if self._budgeted:
            self.guests.add(trial)
        passed = bisect_right(self.rungs, t)
        if passed:
            self._reached[trial] = self.rungs[passed - 1]

    def allow(self, allowances: Mapping[str, float]) -> None:
        """Rank trials as if their scores were better by so much. Any other trial gets the largest allowance.

        Allowances change with each score at the first rung, so it is judged only once it is complete. A trial that has
        been cut gets the smallest, and never counts against the trials that it lost to, or its place would go unused.
        """
        self._allowances = {**allowances, **dict.fromkeys(self._cut, min(allowances.values()))}
        self._largest_allowance = max(allowances.values())
        for rung, entries in self._entries.items():
            entries.update({trial: self._entry(trial, entry.score) for trial, entry in entries.items()})
            self._judged[rung] = sorted(entries[entry.trial] for entry in self._judged[rung])

    def record(self, trial: str, t: float, score: float | None) -> bool:
        """Enter a validation at the highest rung that it has passed. False if that rung has one already."""
        passed = bisect_right(self.rungs, t)
        if not passed or trial in self._cut:
            return False
        rung = self.rungs[passed - 1]
        if self.reached(trial) >= rung:
            return False
        self._reached[trial] = rung
        self._entries[rung][trial] = self._entry(trial, score)
        self._waiting.setdefault(trial, []).append(rung)
        return True

    def waits_at(self, trial: str) -> float | None:
        """Return the lowest rung at which ``trial`` has a score but no verdict."""
        if trial in self._waiting:
            return self._waiting[trial][0]
        return None

    def settle(self, trial: str, decision: Decision) -> None:
        """Accept a verdict, from ``decide`` or from the journal."""
        rung = decision.rung
        if rung not in self._entries:
            return
        entries = self._entries[rung]
        judged = self._judged[rung]
        if trial in entries and rung not in self._waiting.get(trial, ()):  # The journal may hold a verdict twice.
            judged[:] = [entry for entry in judged if entry.trial != trial]
        entries[trial] = self._entry(trial, decision.score)
        insort(judged, entries[trial])
        self._reached[trial] = max(rung, self._reached.get(trial, 0))
        later = [other for other in self._waiting.pop(trial, []) if other > rung]
        if decision.action == "stop":
            self._cut[trial] = rung
            if self._budgeted and trial not in self.guests:
                for peer in decision.peers:
                    self._outlasted.setdefault((rung, peer), set()).add(trial)
        elif later:
            self._waiting[trial] = later

    def decide(
        self, alive: Collection[str], unmade: int = 0, failed: Collection[str] = ()
    ) -> dict[str, list[Decision]]:
        """Give every verdict that is certain.

        ``alive`` can still report, ``unmade`` are yet to be made, and ``failed`` take no place from the others.
        """
        verdicts: dict[str, list[Decision]] = {}
        for index in range(len(self.rungs)):
            for for_guests in (False, True):
                for trial, decision in self._decide_rung(index, for_guests, alive, unmade, failed).items():
                    verdicts.setdefault(trial, []).append(decision)
        return verdicts

    def _decide_rung(
        self, index: int, for_guests: bool, alive: Collection[str], unmade: int, failed: Collection[str]
    ) -> dict[str, Decision]:
        """Settle the certain verdicts at one rung: those of the guests, or of the others, who do not see the guests."""
        rung = self.rungs[index]
        entries = self._entries[rung]
        unseen: Collection[str] = self.guests
        if for_guests:
            unseen = ()
        unjudged = [
            entries[trial]
            for trial, rungs in self._waiting.items()
            if rungs[0] == rung and trial not in failed and trial not in unseen
        ]
        to_judge = sorted(entry for entry in unjudged if (entry.trial in self.guests) == for_guests)
        if not to_judge:
            return {}
        to_come = unmade + sum(self._may_enter(trial, rung) for trial in alive if trial not in unseen)
        if to_come and index == 0 and self._allowances:  # Each score that is to come changes the allowances.
            return {}

        judged = [entry for entry in self._judged[rung] if entry.trial not in unseen]
        ranked = sorted(judged + unjudged)
        places = quota(len(ranked) + to_come, self._factor, least_places(self._places, index))
        promoted = []  # Under a budget these keep their places, even from a better trial that came later.
        if self._budgeted and not for_guests:
            promoted = [entry for entry in judged if self._cut.get(entry.trial) != rung]

        verdicts = {}
        for entry in to_judge:
            place = bisect_left(ranked, entry)
            worse_but_promoted = len(promoted) - bisect_left(promoted, entry)
            better_but_cut = sum(entries[cut] < entry for cut in self._outlasted.get((rung, entry.trial), ()))
            ahead = place + worse_but_promoted - better_but_cut
            surely_out = ahead >= places
            surely_in = ahead + to_come < places
            if surely_in or surely_out:
                decision = _verdict(self._unit, rung, ranked, place, places, goes_on=not surely_out, to_come=to_come)
                self.settle(entry.trial, decision)
                verdicts[entry.trial] = decision
        return verdicts

    def outclassed(self, trial: str, alive: Collection[str], unmade: int, failed: Collection[str]) -> Decision | None:
        """Return the stop of a trial that has passed several rungs without a verdict, if one of them must cut it.

        A rival that leads it at each of those rungs goes on wherever it does. So it is out once such rivals fill the
        most places that a rung can have. Nothing is settled, as it still counts at the lower rungs.
        """
        held = self._waiting.get(trial, [])
        if len(held) < 2:
            return None
        entered = self._entries[held[0]]
        rivals = [rival for rival in entered if rival not in failed and (self.waits_at(rival) or math.inf) >= held[0]]
        places = len(entered) + unmade + sum(self._may_enter(other, held[0]) for other in alive)
        for rung in held:
            entries = self._entries[rung]
            places = quota(places + len(entries.keys() - entered.keys()), self._factor)
            rivals = [rival for rival in rivals if rival in entries and self._cut.get(rival, math.inf) >= rung]
            rivals = [rival for rival in rivals if entries[rival] < entries[trial]]
            if rung > held[0] and len(rivals) >= places:
                ranked = sorted(entries[name] for name in (*rivals, trial))
                return _verdict(self._unit, rung, ranked, len(rivals), places, goes_on=False, to_come=1)
            entered = entries
        return None

    def trains_on(self, trial: str, why: str) -> Decision:
        """Describe a trial that passes the rung that it has just ``reached``, without a verdict."""
        rung = self._reached[trial]
        score = self._entries[rung][trial].score
        reason = f"{scored_as(score)} has no verdict yet at {self._unit} {rung:g}; {why}"
        return Decision("continue", "rung", reason, score, rung)

    def has_entrants(self) -> bool:
        return any(self._entries.values())

    def cut_at(self, trial: str) -> float | None:
        return self._cut.get(trial)

    def has_entered(self, trial: str) -> bool:
        return trial in self._reached

    def reached(self, trial: str) -> float:
        """Return the highest rung at which the trial has a score."""
        return self._reached.get(trial, 0)

    def may_reach(self, trial: str, max_t: float) -> float:
        """Return the first rung from which the trial has not been promoted."""
        held_at = self.waits_at(trial) or self._cut.get(trial)
        for rung in self.rungs:
            if rung == held_at or trial not in self._entries[rung]:
                return rung
        return max_t

    def standing(self, trial: str) -> tuple[float, bool, bool, float]:
        """Make a sort key that puts the leader last: by rung, then by promotion from it, then by the score there."""
        rung = self._reached.get(trial)
        if rung is None:
            return 0, False, False, 0.0
        entry = self._entries[rung][trial]
        return rung, trial not in self._waiting, not entry.unscored, -entry.shortfall

    def chance(self, trial: str) -> float:
        """Estimate the chance that a trial which ``waits_at`` a rung will be promoted from it."""
        ranked, place = self._place(trial)
        return chance_of_promotion(place, len(ranked), self._factor)

    def undecided(self, trial: str, action: str, why: str) -> Decision:
        """Describe what a trial that ``waits_at`` a rung does meanwhile."""
        ranked, place = self._place(trial)
        rung = self._waiting[trial][0]
        reason = f"waiting at {self._unit} {rung:g} for the trials still to come; {why}"
        return Decision(action, "rung", reason, ranked[place].score, rung, peers=_peers(ranked, place))

    def _place(self, trial: str) -> tuple[list[_Entry], int]:
        """Rank the rung at which the trial waits, and find the trial in that ranking."""
        rung = self._waiting[trial][0]
        entries = self._entries[rung]
        unjudged = [entries[other] for other, rungs in self._waiting.items() if rung in rungs]
        ranked = sorted(self._judged[rung] + unjudged)
        return ranked, bisect_left(ranked, entries[trial])

    def _entry(self, trial: str, score: float | None) -> _Entry:
        scored, merit, _ = rank(score, self._mode)
        allowance = 0.0
        if scored:
            allowance = self._allowances.get(trial, self._largest_allowance)
        return _Entry(not scored, -merit - allowance, trial, score, allowance)

    def _may_enter(self, trial: str, rung: float) -> bool:
        """Tell whether the trial may yet come up for a verdict at this rung."""
        if trial in self._cut:
            return False
        held_below = trial in self._entries[rung] and (self.waits_at(trial) or rung) < rung
        return held_below or self._reached.get(trial, 0) < rung


def _verdict(
    unit: str, rung: float, ranked: list[_Entry], place: int, places: int, goes_on: bool, to_come: int
) -> Decision:
    """Word the verdict on the entry at ``place``."""
    entry = ranked[place]
    cutoff = ranked[min(places, len(ranked)) - 1].score
    among = str(len(ranked))
    if to_come:
        among += " so far"
    scored = scored_as(entry.score, entry.allowance)
    reason = f"{scored} ranks {place + 1} of {among} at {unit} {rung:g}, where {places} go on"
    if not goes_on and place < places:
        reason += ", and others had been given those places before it could be judged"
    elif goes_on and place >= places:
        reason += ", and takes the place of a trial that had been stopped already"
    action = "stop"
    if goes_on:
        action = "promote"
    return Decision(action, "rung", reason, entry.score, rung, cutoff, _peers(ranked, place), entry.allowance or None)


def _peers(ranked: list[_Entry], place: int) -> dict[str, float | None]:
    """Return the other entrants' scores; in a large rung, of those ranked nearest."""
    first = max(0, min(place - _PEERS_SHOWN // 2, len(ranked) - _PEERS_SHOWN - 1))
    nearest = ranked[first : first + _PEERS_SHOWN + 1]
    return {entry.trial: entry.score for entry in nearest if entry is not ranked[place]}
