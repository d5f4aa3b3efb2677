"""What one run of a loop remembers between its calls, and how its finished reports go to Ray."""

import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raytrack._log import Once
from raytrack._ranks import Ranks
from raytrack.passk.outcomes import take_outcomes
from raytrack.session import destinations
from raytrack.session.prompts import SavePrompts

if TYPE_CHECKING:
    from raytrack.session.saves import Saves

_once = Once()


@dataclass
class Save:
    """This rank's part in a report's checkpoint: Ray's ``checkpoint``, or a ``staged`` state."""

    checkpoint: Any = None
    move: bool = False
    is_state: bool = False
    scored_later: bool = False
    staged: Any = None
    metadata: dict[str, Any] | None = None
    seconds: float = 0.0  # That the loop has stood still for it so far.


class Attempt:
    def __init__(self, trial: destinations.Trial | None) -> None:
        self.prompts = SavePrompts(trial)
        self.saves: Saves | None = None
        self.close_to_target = False
        self.extra_rollouts: int | None = None  # What the plan last asked for, if that was more than usual.
        self.validating_since: float | None = None
        self._trial = trial
        if trial is not None:
            from raytrack.session import saves

            self.saves = saves.Saves(trial)

    def take_validating(self) -> float:
        since, self.validating_since = self.validating_since, None
        return 0.0 if since is None else time.monotonic() - since

    def hand_over(
        self,
        destination: Any,
        metrics: dict[str, Any],
        step: int | None,
        save: Save | None,
        ranks: Ranks | None,
        validating: float,
    ) -> None:
        """Every rank calls this once for each report, in order. ``save`` is ``None`` if no rank saves."""
        began = time.monotonic()
        self.prompts.reported(metrics)
        if destination and not getattr(destination, "brief", None) and take_outcomes(metrics):
            _once.warn(
                "outcomes",
                "keep_outcomes=True needs TrackingCallback, and a Tune function or raytrack.as_trainable. These "
                "outcomes are not kept.",
            )
        if self.saves is not None:
            self.saves.send(metrics, step, save, ranks, validating)
        elif destination is not None:
            _send_to_trainer(destination, metrics, save or Save(), ranks)
        elif _in_worker():
            _once.warn(
                "actor",
                "session.report reaches no trial from this actor or task. Call session.handle() in the trial's "
                "function, pass the handle here, and call handle.report.",
            )
        elif save is not None:
            _once.warn("no ray", "Outside Ray, session.report stores no checkpoint or state, and tracks nothing.")
        if save is not None:
            self.prompts.saved_steps.add(step)
            stalled = save.seconds + time.monotonic() - began
            self.prompts.saved(stalled, save.is_state, self.saves.write_seconds if self.saves else 0.0)


def _in_worker() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def _send_to_trainer(trainer: destinations.Trainer, metrics: dict[str, Any], save: Save, ranks: Ranks | None) -> None:
    """A plain trainer takes only folders, and the loop waits for its upload."""
    if save.staged is None:
        return trainer.send(metrics, save.checkpoint)
    from raytrack._ray.context import local_checkpoint
    from raytrack.session.saves import StateJob
    from raytrack.store.folder import Folder

    _once.warn("foreground", "In a plain trainer the loop waits for a state's upload. Under as_trainable it does not.")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, job = local_checkpoint(folder), StateJob(save)
        try:
            job.write(Folder(checkpoint.filesystem, checkpoint.path), ranks)
        finally:
            job.finish(stored=True)
        trainer.send(metrics, checkpoint)


class _Elsewhere(threading.local):
    attempt: Attempt | None = None


_elsewhere = _Elsewhere()


def attempt_of(destination: Any) -> Attempt:
    if not hasattr(destination, "attempt"):
        _elsewhere.attempt = _elsewhere.attempt or Attempt(None)
        return _elsewhere.attempt
    if destination.attempt is None:
        destination.attempt = Attempt(destination)
        if hasattr(destination, "watch_results"):
            from raytrack.session.backlog import send_held_reports

            destination.watch_results(send_held_reports, destination.attempt.saves.wait)
    attempt: Attempt = destination.attempt
    return attempt
