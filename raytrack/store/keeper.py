"""Apply the retention rule to the ledgers of a sweep."""

from collections.abc import Callable, Collection, Container

from raytrack.policy.retention import Retention
from raytrack.store.ledger import Ledger


class Keeper:
    """``pins`` gives the paths that are in use. ``unreported`` holds the metrics that no report has had yet:
    such a name may be misspelt, so nothing is deleted by it."""

    def __init__(self, pins: Callable[[], Collection[str]] = tuple, unreported: Container[object] = ()) -> None:
        self._pins = pins
        self._unreported = unreported
        self._rules: dict[Ledger, Retention] = {}
        self._contenders: set[Ledger] = set()  # Under one budget for the sweep: those that may hold one of its best.
        self.unsettled: set[Ledger] = set()  # Those to prune again when a pin, a score or storage allows.

    def watch(self, ledger: Ledger, retention: Retention) -> None:
        self._rules[ledger] = retention
        if retention.overall and ledger.log.saved:
            self._contenders.add(ledger)

    def prune(self, ledger: Ledger) -> None:
        """Commit ``ledger``, then evict what no longer has a reason to stay."""
        retention = self._rules[ledger]
        stored = ledger.commit()
        if not stored or (retention.limited and retention.metric in self._unreported):
            self.unsettled.add(ledger)
            return
        self.unsettled.discard(ledger)
        if not retention.limited:
            return
        ledgers = [ledger]
        if retention.overall:
            self._contenders.add(ledger)
            # A checkpoint that could still be lost in a crash must not push out one that is safe.
            ledgers = [other for other in self._contenders if not (other in self.unsettled and other.pending)]
        candidates = {other: other.log.candidates(retention) for other in ledgers}
        kept = retention.keep(candidate for group in candidates.values() for candidate in group)
        best = set(retention.ranked(kept)[: retention.overall]) if retention.overall else set()
        pins = self._pins()
        for other, group in candidates.items():
            losers = [one.name for one in group if one not in kept]
            free = [name for name in losers if (other.folder / name).path not in pins]
            other.evict(free)
            if (free and not other.commit()) or free != losers:
                self.unsettled.add(other)
            # It holds only a resume point or pins, and a ranking without them can never delete more.
            if best.isdisjoint(group):
                self._contenders.discard(other)
