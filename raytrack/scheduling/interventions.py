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
    """All that users have asked of the sweep. ``stops`` are trial ids."""

    stops: list[str]
    additions: list[Added]

    def refuse(self, trial_id: str, reason: str) -> None: ...


class Steering:
    """Carries out a user's requests in a running sweep, and pins the checkpoints that forks start from.

    ``make`` gives Tune the trial that a request asks for, and returns it, or why it cannot be made.
    """

    def __init__(
        self,
        driver: Driver,
        ledger: Ledger,
        judge: Judge | None,
        requests: Requests,
        make: Callable[[Added], Trial | str],
    ) -> None:
        self._driver = driver
        self._ledger = ledger
        self._engine = ledger.engine
        self._judge = judge
        self._requests = requests
        self._make = make
        self._taken: set[str] = set()  # The additions that this run has seen to.
        self._forks: dict[str, Place] = {}  # By each fork's key: the checkpoint that it starts from.

    def step(self) -> None:
        """Carry out the requests that are new.

        A restore calls it before anything is evicted, as a fork that no driver has seen yet pins a checkpoint.
        """
        for request in self._requests.additions:
            if request.trial_id not in self._taken:
                self._taken.add(request.trial_id)
                self._add(request)
        for trial_id in self._requests.stops:
            trial = self._driver.trials.get(trial_id)
            if trial is not None:
                self._driver.request_stop(trial, "`raytrack stop` asked for it")

    def restored(self, trial: Trial) -> None:
        """Note where a trial starts from, if its journal says that it is a fork."""
        added = self._ledger[trial].added
        if added and added.source:
            self._forks[trial.key] = place_of(added.source)

    def origins(self) -> dict[Place, str]:
        """Find the checkpoints that forks start from, or would again after a crash now."""
        return {
            place: FORKED
            for fork_key, place in self._forks.items()
            if self._may_need_origin(fork_key) and self._origin(fork_key)
        }

    def starting_point(self, trial: Trial) -> Row | None:
        """Return the checkpoint that a fork is to start from, if that is whole and the fork has none of its own."""
        if trial.key not in self._forks or self._ledger[trial].latest:
            return None
        if self._origin(trial.key):
            parent_key, name = self._forks[trial.key]
            self._engine.check(parent_key, name)
            self._ledger.storage.flush(parent_key)
        return self._origin(trial.key)  # The check may have found it damaged.

    def stop_if_stranded(self, trial: Trial) -> None:
        """Stop a fork that has no checkpoint to start from, as it must never start from nothing."""
        if trial.key in self._forks and not (self._ledger[trial].latest or self._origin(trial.key)):
            self._driver.request_stop(trial, ORIGIN_GONE)

    def _may_need_origin(self, fork_key: str) -> bool:
        """Tell whether a fork needs its origin, or a crash could still lose the event that freed it of that."""
        if needs_origin(self._engine[fork_key]):
            return True
        return any(isinstance(event, Committed | StateChanged) for event in self._engine.unstored(fork_key))

    def _origin(self, fork_key: str) -> Row | None:
        """Describe the fork's origin as the ``source`` of a ``Started``, if it is still usable."""
        parent_key, name = self._forks[fork_key]
        if parent_key not in self._engine:
            return None
        checkpoint = self._engine[parent_key].checkpoints.get(name)
        if checkpoint is None or not checkpoint.usable:
            return None
        return {"trial": parent_key, "name": name, "metrics": checkpoint.metrics}

    def _add(self, request: Added) -> None:
        trial = self._find_or_make(request)
        if isinstance(trial, str):
            logger.error(f"Trial {request.trial_id} cannot be added: {trial}.")
            self._requests.refuse(request.trial_id, trial)
            return
        if self._ledger[trial].added is None:
            logger.info(f"Adding trial {trial.id}, as `raytrack add` asked.")
            added = replace(request, t=self._time_of(request.source))
            self._engine.record(trial.key, added)
            self.restored(trial)
            if self._judge:
                self._judge.admit(trial, added)
        self.stop_if_stranded(trial)

    def _find_or_make(self, request: Added) -> Trial | str:
        for trial in self._driver.trials.values():
            if trial.request == request.trial_id:
                return trial
        return self._make(request)

    def _time_of(self, source: Row | None) -> float | None:
        """Tell how far into its parent a fork begins, as the scheduler counts."""
        if self._judge is None or source is None:
            return None
        for trial in self._driver.trials.values():
            if trial.key == source["trial"]:
                return self._judge.place_of(trial, source["metrics"])
        return None
