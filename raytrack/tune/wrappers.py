"""Wrappers that sit between Tune's controller and the stopper, scheduler and searcher that the user gave it.

Ray ends the experiment on any report that lacks a named metric, and its schedulers and searchers fail on
such reports. These show Ray no metric to check, and pass on only the reports that have it.
"""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, SearchGenerator

from raytrack._ray import search
from raytrack._ray.post import NOTE
from raytrack._ray.search import metrics_of_stopper, stoppers_in
from raytrack.metrics.lookup import MISSING, as_score, find
from raytrack.policy.divergence import DIVERGED

if TYPE_CHECKING:
    from raytrack.tune.run import TuneRun

Result = dict[str, Any]


def innermost(owner: Any) -> Any:
    """Return the searcher inside Ray's wrappers, which never hear of a metric that it has from the sweep."""
    while isinstance(owner, SearchGenerator | ConcurrencyLimiter | Repeater):
        owner = owner.searcher
    return owner


def metrics_of(owner: Any) -> list[str]:
    """Return the metrics that a scheduler or a searcher goes by."""
    names = innermost(owner).metric
    if not isinstance(names, list):
        names = [names]
    return [name for name in names if name and name != DEFAULT_METRIC]


class _Wrapper:
    metric = None

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)


class StopperWrapper(_Wrapper):
    """The stopper is the first to see each result, and the only one before the scheduler to see it nested."""

    def __init__(self, inner: Any, on_result: Callable[[str, Result], None], on_step: Callable[[bool], bool]) -> None:
        super().__init__(inner)
        self._on_result = on_result
        self._on_step = on_step

    def __call__(self, trial_id: str, result: Result) -> bool:
        self._on_result(trial_id, result)
        for stopper in stoppers_in(self.inner):
            names = metrics_of_stopper(stopper)
            shown: Result | None = result
            if names:
                shown = _resolved(names, result, result)
            if shown is not None and stopper(trial_id, shown):
                return True
        return False

    def stop_all(self) -> bool:
        return self._on_step(bool(self.inner.stop_all()))

    def __reduce__(self) -> tuple[Any, ...]:
        # The stopper is in Ray's snapshot, which must open without raytrack.
        return copy.copy, (self.inner,)


def _resolved(names: list[str], flat: Result, nested: Result) -> Result | None:
    """Copy ``flat`` with each name as a literal key. Returns ``None`` if the report does not have them all."""
    values = {name: find(name, nested) for name in names}
    if any(value is MISSING or value is None for value in values.values()):
        return None
    resolved = dict(flat)
    for name, value in values.items():
        score = as_score(value)
        if score is None:
            score = float("nan")
        resolved[name] = score
    return resolved


class SchedulerWrapper(_Wrapper):
    def __init__(self, inner: Any, run: "TuneRun") -> None:
        super().__init__(inner)
        self.run = run
        self._names = metrics_of(inner)

    def on_trial_add(self, controller: Any, trial: Trial) -> None:
        self.run.trial_added(trial)
        self.inner.on_trial_add(controller, trial)

    def choose_trial_to_run(self, controller: Any) -> Any:
        run = self.run
        if run.judge:
            run.judge.review()
        run.driver.stop_idle()
        if run.driver.winding_down:
            return None
        run.search.make_room()
        chosen = self.inner.choose_trial_to_run(controller)
        if chosen in run.search.waiting:
            return None
        return chosen

    def on_trial_result(self, controller: Any, trial: Trial, result: Result) -> str:
        result.pop(NOTE, None)
        action = self._ask(controller, trial, result)
        return self.run.answer(trial.trial_id, action)

    def _ask(self, controller: Any, trial: Trial, result: Result) -> str:
        resolved = _resolved(self._names, result, self.run.result)
        if resolved is None:
            return str(TrialScheduler.CONTINUE)
        action: str = self.inner.on_trial_result(controller, trial, resolved)
        # A scheduler may leave word for its searcher in the result, as BOHB's does.
        result.update({key: value for key, value in resolved.items() if key not in self._names})
        return action


class SearchWrapper(_Wrapper):
    """The searcher hears only of the trials that it ``made``, and not of those that a user ``added``."""

    def __init__(self, inner: Any, run: "TuneRun") -> None:
        super().__init__(inner)
        self._run = run
        self._names = metrics_of(inner)
        self._last_scored: dict[str, Result] = {}
        self.restored: set[str] = set()
        self.made: dict[str, Trial] = {}
        self.added: dict[str, Trial] = {}
        self.waiting: list[Trial] = []  # Added, and paused until ``max_concurrent_trials`` has room for them.

    @property
    def limiter(self) -> Any:
        """Whatever enforces ``max_concurrent_trials``."""
        owner = self.inner
        while owner is not None and not isinstance(owner, BasicVariantGenerator | ConcurrencyLimiter):
            owner = getattr(owner, "searcher", None)
        if owner is None or not owner.max_concurrent:
            return None
        return owner

    def make_room(self) -> None:
        """Queue the next added trial, if there is room. The searcher makes none while one waits."""
        self.waiting = [trial for trial in self.waiting if trial.status == Trial.PAUSED]
        if self.waiting:
            controller = self._run.controller
            busy = sum(trial.status in (Trial.PENDING, Trial.RUNNING) for trial in controller.tune.get_live_trials())
            if busy < self.limiter.max_concurrent:
                controller.set_status(self.waiting.pop(0), Trial.PENDING)

    def is_finished(self) -> bool:
        """Call the search unfinished while a paused trial could reuse an actor.

        Once a search is over, Ray drops every actor that falls idle.
        """
        driver = self._run.driver
        if not self.inner.is_finished():
            return False
        if not (driver.rungs and driver.tune.reuses_actors):
            return True
        if driver.ledger and driver.ledger.evaluations:
            return True
        return not (driver.rungs.parked() or driver.rungs.promoted())

    def catch_up(self) -> None:
        """Tell a restored searcher how many trials it has made, and which have ended.

        Ray stores its trials and its searcher in separate files, and a crash can leave one behind the other.
        """
        self.restored = set(self.made)
        search.set_made(self.inner, len(self.made))
        limiter = self.limiter
        if not limiter:
            return
        live = search.counted_by(limiter)
        for trial_id in list(live):
            trial = self.made.get(trial_id)
            if trial is not None and not trial.is_finished():
                continue
            self.restored.add(trial_id)
            self.on_trial_complete(trial_id, error=trial is None or trial.status == Trial.ERROR)
            if not self._batched(trial_id):
                live.discard(trial_id)

    def _batched(self, trial_id: str) -> bool:
        """Whether the limiter holds this trial's result for the end of a batch. It would count it a second time."""
        return trial_id in getattr(self.limiter, "cached_results", ())

    def _if_known(self, trial_id: str) -> AbstractContextManager[None]:
        """Excuse a searcher that has never heard of the trial, as it was restored from before the trial began."""
        if trial_id in self.restored:
            return suppress(KeyError)
        return nullcontext()

    def next_trial(self) -> Trial | None:
        if self.inner.is_finished():
            return None
        limiter = self.limiter
        if not limiter:
            return self._next_new_trial()
        extra = self._extra_places()
        if extra and limiter.max_concurrent + extra <= 0:  # For Ray, a limit of 0 is none.
            return None
        limiter.max_concurrent += extra
        try:
            return self._next_new_trial()
        finally:
            limiter.max_concurrent -= extra

    def _extra_places(self) -> int:
        """Count how far the limiter's limit is to be raised. Added trials lower it, as it does not know of them.

        Ray counts paused trials against the limit, so a rung larger than the limit could never fill.
        """
        rungs = self._run.driver.rungs
        parked = 0
        if rungs:
            parked = rungs.parked()
        return parked - sum(not trial.is_finished() for trial in self.added.values())

    def _next_new_trial(self) -> Trial | None:
        """Skip the trials that exist. A generator that was stored before its last trials makes them again."""
        trial = self.inner.next_trial()
        while trial is not None and trial.trial_id in self._run.trials:
            if self._run.trials[trial.trial_id].is_finished():
                self.inner.on_trial_complete(trial.trial_id)
            trial = self.inner.next_trial()
        return trial

    def remember(self, trial_id: str, flat: Result, nested: Result) -> Result | None:
        """Keep a trial's newest scores for its end. Returns the result as the searcher should see it, if at all."""
        resolved = _resolved(self._names, flat, nested)
        if resolved is not None and self._names:
            self._last_scored[trial_id] = {name: resolved[name] for name in self._names}
        return resolved

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        if trial_id in self.added:
            return
        resolved = self.remember(trial_id, result, self._run.result)
        if resolved is not None:
            with self._if_known(trial_id):
                self.inner.on_trial_result(trial_id, resolved)

    def on_trial_complete(self, trial_id: str, result: Result | None = None, error: bool = False) -> None:
        """A trial counts with its last validation, wherever it ended. One that diverged counts as failed."""
        if self._run.driver.stops.get(trial_id) == DIVERGED:
            result = None
            error = True
        if result is not None:
            self.remember(trial_id, result, self._run.trials[trial_id].last_result)
        scores = self._last_scored.pop(trial_id, None)
        if scores and not error:
            result = (result or {}) | scores
        if not (self._batched(trial_id) or trial_id in self.added):
            with self._if_known(trial_id):
                self.inner.on_trial_complete(trial_id, result=result, error=error)
