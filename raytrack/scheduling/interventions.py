"""Carry out a user's requests to stop, add and fork trials. Tune's hooks run this, and so does the simulation.

Requests stay in storage, and each run of the sweep is given all of them. An addition names its trial, so one that has
been carried out is known by that trial.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from raytrack._log import logger
from raytrack.engine.driver import Driver
from raytrack.engine.events import Added, Committed, StateChanged
from raytrack.engine.ledger import Ledger
from raytrack.engine.pins import FORKED, Place, needs_origin, place_of
from raytrack.engine.ports import Trial
from raytrack.engine.rows import Row
from raytrack.scheduling.judge import Judge

ORIGIN_GONE = "the checkpoint that it was to start from is deleted or damaged"


class Requests(Protocol):
    stops: list[str]
    additions: list[Added]

    def refuse(self, trial_id: str, reason: str) -> None: ...


class Steering:
    """``make`` gives Tune the trial that a request asks for, and returns it, or why it cannot be made."""

    def __init__(
        self,
        driver: Driver,
        ledger: Ledger,
        judge: Judge | None,
        requests: Requests,
        make: Callable[[Added], Trial | str],
    ) -> None:
        self._driver, self._ledger, self._judge, self._requests, self._make = driver, ledger, judge, requests, make
        self._engine = ledger.engine
        self._taken: set[str] = set()
        self._forks: dict[str, Place] = {}  # By each fork's folder.

    def step(self) -> None:
        """A restore calls it before anything is evicted, as a fork that no driver has seen yet pins a checkpoint."""
        for request in self._requests.additions:
            if request.trial_id not in self._taken:
                self._taken.add(request.trial_id)
                self._add(request)
        for trial in filter(None, map(self._driver.trials.get, self._requests.stops)):
            self._driver.request_stop(trial, "`raytrack stop` asked for it")

    def restored(self, trial: Trial) -> None:
        """Its journal has been read."""
        if (added := self._ledger[trial].added) and added.source:
            self._forks[trial.key] = place_of(added.source)

    def origins(self) -> dict[Place, str]:
        """The checkpoints that forks start from, or would again after a crash now."""
        engine = self._engine
        return {
            place: FORKED
            for key, place in self._forks.items()
            if needs_origin(engine[key])
            or any(isinstance(one, Committed | StateChanged) for one in engine.unstored(key))
            if self._origin(key)
        }

    def starting_point(self, trial: Trial) -> Row | None:
        """For a fork that has no checkpoint of its own, the one that it is to start from, if that is whole."""
        if trial.key not in self._forks or self._ledger[trial].latest:
            return None
        if self._origin(trial.key):
            key, name = self._forks[trial.key]
            self._engine.check(key, name)
            self._ledger.storage.flush(key)
        return self._origin(trial.key)

    def stop_if_stranded(self, trial: Trial) -> None:
        """A fork must never start from nothing."""
        if trial.key in self._forks and not (self._ledger[trial].latest or self._origin(trial.key)):
            self._driver.request_stop(trial, ORIGIN_GONE)

    def _origin(self, fork: str) -> Row | None:
        key, name = self._forks[fork]
        found = self._engine[key].checkpoints.get(name) if key in self._engine else None
        return {"trial": key, "name": name, "metrics": found.metrics} if found and found.usable else None

    def _add(self, request: Added) -> None:
        known = (trial for trial in self._driver.trials.values() if trial.request == request.trial_id)
        if isinstance(trial := next(known, None) or self._make(request), str):
            logger.error(f"Trial {request.trial_id} cannot be added: {trial}.")
            return self._requests.refuse(request.trial_id, trial)
        if self._ledger[trial].added is None:
            logger.info(f"Adding trial {trial.id}, as `raytrack add` asked.")
            added = replace(request, t=self._time_of(request.source))
            self._engine.record(trial.key, added)
            self.restored(trial)
            if self._judge:
                self._judge.admit(trial, added)
        self.stop_if_stranded(trial)

    def _time_of(self, source: Row | None) -> float | None:
        if self._judge is None or source is None:
            return None
        parent = next((one for one in self._driver.trials.values() if one.key == source["trial"]), None)
        return self._judge.place_of(parent, source["metrics"]) if parent else None
