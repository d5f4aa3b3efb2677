"""Trials that have reached a rung before their verdict is certain."""

import time
from collections import deque
from collections.abc import Callable
from statistics import median

from ray.tune.experiment import Trial

from raytrack._ray import actors, trials
from raytrack._ray.run import TuneRun
from raytrack.engine.rows import Row
from raytrack.metrics.lookup import score
from raytrack.policy.pausing import LONGEST_WAIT

_HANDOVER_SECONDS = 1.0


class Pace:
    """What a step and a restart cost in this sweep."""

    def __init__(self) -> None:
        self._steps: deque[tuple[float, float]] = deque(maxlen=1000)  # Seconds, and the t that they advanced.
        self._starts: deque[float] = deque(maxlen=3)
        self._last_t: dict[str, float] = {}
        self._warm: set[tuple[object, object]] = set()

    def observe(self, trial_id: str, t: float | None, result: Row, held_since: float | None, reused: bool) -> None:
        """Where actors are ``reused``, a restart does not pay for a process's start again."""
        seconds = score("time_this_iter_s", result) or 0.0
        if result.get("iterations_since_restore") == 1:
            cold = reused and (process := (result.get("hostname"), result.get("pid"))) not in self._warm
            if cold:
                self._warm.add(process)
            self._starts.append(time.time() - held_since if held_since and not cold else seconds)
        elif t is not None and trial_id in self._last_t:
            self._steps.append((seconds, max(0.0, t - self._last_t[trial_id])))
        if t is not None:
            self._last_t[trial_id] = t

    def seconds_for(self, t: float) -> float | None:
        advanced = sum(step[1] for step in self._steps)
        return t * sum(step[0] for step in self._steps) / advanced if advanced else None

    @property
    def restart_seconds(self) -> float | None:
        """An attempt's first report ends both its start-up and a step."""
        return median(self._starts) - median(step[0] for step in self._steps) if self._steps and self._starts else None


class Waiting:
    """Those that keep their actor meanwhile. Tune has been told to do nothing after their last result."""

    def __init__(self, run: TuneRun) -> None:
        self._run = run
        self.since: dict[Trial, float] = {}
        self._saved: set[Trial] = set()
        self._released_at = 0.0

    def add(self, trial: Trial) -> None:
        self.since[trial] = time.monotonic()
        self._saved.discard(trial)

    def wanted(self, ready: int) -> bool:
        """Whether anything waits for resources. ``ready`` paused trials have been promoted."""
        run = self._run
        return bool(ready or run.yet_to_make or actors.unplaced(run.controller) or run.has_tasks())

    def poll(self, verdict: Callable[[Trial], str | None], ready: int, on_pause: Callable[[Trial, str], None]) -> None:
        """``verdict`` gives Tune's action for a trial that has one."""
        run, now = self._run, time.monotonic()
        for trial, since in list(self.since.items()):
            if trial.status != Trial.RUNNING:
                del self.since[trial]
            elif trial.is_saving or self._save_class(trial):
                continue
            elif (action := verdict(trial)) == "CONTINUE":
                self._release(trial, action)
            elif run.saves_in_flight(trial):
                continue
            elif action is not None:
                # Ray keeps only one spare actor, so each must have gone to a promoted trial before the next is freed.
                if not (ready and actors.has_idle(run.controller) and now - self._released_at < _HANDOVER_SECONDS):
                    self._release(trial, action)
            elif why := self._why_pause(trial, since, ready):
                if is_saved := trials.is_saved(trial):
                    on_pause(trial, why)
                self._release(trial, "PAUSE" if is_saved else "CONTINUE")

    def _why_pause(self, trial: Trial, since: float, ready: int) -> str | None:
        if time.monotonic() - since > LONGEST_WAIT:
            return f"it has kept its place for {LONGEST_WAIT:g} s"
        # The last trial to give up its place may not have handed it over yet.
        if time.monotonic() - self._released_at > _HANDOVER_SECONDS and self.wanted(ready):
            return "another trial needs its place"
        return self._run.noticed.get(trial.trial_id)

    def _save_class(self, trial: Trial) -> bool:
        """A pause would have saved it."""
        if trials.is_function(trial) or trials.is_saved(trial) or trial in self._saved:
            return False
        self._saved.add(trial)
        actors.save(self._run.controller, trial)
        return True

    def _release(self, trial: Trial, action: str) -> None:
        del self.since[trial]
        self._released_at = self._released_at if action == "CONTINUE" else time.monotonic()
        actors.carry_out(self._run.controller, trial, action)
