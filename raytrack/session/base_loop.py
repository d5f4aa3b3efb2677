"""What one run of a training loop remembers between its calls, outside Ray and in a plain Ray trainer."""

import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Protocol

from raytrack import _ranks
from raytrack._log import Once
from raytrack._ranks import Ranks
from raytrack.engine.mailbox import Brief, Note
from raytrack.engine.ports import Clock
from raytrack.engine.rows import BEFORE_TRAINING, GLOBAL_STEP
from raytrack.metrics.later import waited_for
from raytrack.passk.outcomes import take_outcomes
from raytrack.reduce import combine
from raytrack.session import checkpoints
from raytrack.session.backlog import Backlog, HeldReport, Part
from raytrack.session.checkpoints import Save
from raytrack.session.prompts import SavePrompts
from raytrack.session.validation import Validations
from raytrack.store.folder import Folder
from raytrack.timing.reporting import Reporter
from raytrack.timing.timer import Timer
from raytrack.timing.timings import summarize

_once = Once()


class Loop:
    """Outside Ray. It merges the ranks' reports, and sends them nowhere."""

    in_ray = False
    has_ranks = True
    brief: Brief | None = None
    command_trial: str | None = None  # The trial's id, in a program that is the trial of a command.

    def __init__(self, plan: Any = None, news: Callable[[], Brief | None] | None = None, clock: Clock = time) -> None:
        self.plan, self.clock = plan, clock
        self.prompts, self.validations = SavePrompts(plan, self.brief, news, clock), Validations(plan, clock)
        self.backlog = Backlog(self)
        self.looked = self._is_last = False
        self._lock = threading.RLock()

    def checkpoint(self) -> Any:
        return None

    def ranks(self, timeout: float | None = None) -> Ranks | None:
        """The others that report with this one, if there are any."""
        return _ranks.current(timeout or _ranks.DEFAULT_TIMEOUT) if self.has_ranks else None

    def last_step(self) -> None:
        """The next report is the loop's last. If that stops the trial, the script still runs on to its end."""
        self._is_last = True

    def refuse(self, reason: str) -> None:
        """No trial of this sweep can have a result. A tracked sweep is stopped, and stays ready to resume."""
        raise ValueError(reason)

    def trainer_begins(self) -> None:
        """From now on a trainer makes the rows, and what the program gives ``wandb.log`` waits in ``take_logged``."""

    def take_logged(self) -> dict[str, Any]:
        """What a command's program has given ``wandb.log`` since the last call. Only rank 0 has any."""
        return {}

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """The trainer really has these settings. A command's sweep ends if they show that a swept value was lost."""

    def was_signalled(self) -> bool:
        """Whether a signal has asked a command's program to end, so that a trainer which stops now is not done."""
        return False

    def serve(self) -> Any:
        """Where a handle finds this loop's trial."""
        if self.in_ray:
            raise ValueError("session.handle() is for a Tune function. Train's workers call session.report themselves.")

    def report(
        self,
        metrics: Mapping[str, Any],
        step: int | None,
        save: Save | None,
        timer: Timer | None = None,
        urgent: bool = True,
        timeout: float | None = None,
    ) -> dict[str, Any] | None:
        """Returns the metrics of the last report that went."""
        if save and save.scored_later and self.in_ray and not self.brief:
            raise ValueError("scored_later needs TrackingCallback, and a Tune function or raytrack.as_trainable")
        reporter = None if timer is None else Reporter(timer, step)
        with self._lock:
            note = Note(validating=self.validations.take_seconds(), step=step, last=self._is_last)
            held, self._is_last = HeldReport(metrics, note, save, reporter), False
            self.prompts.count_report(step, metrics, save)
            if save and self.in_ray and (save.move or save.state is not None):
                with timer.wait("save") if timer else nullcontext():
                    began = self.clock.monotonic()
                    self._prepare(save)
                    save.seconds = self.clock.monotonic() - began
            if waited_for and not urgent:
                _once.warn(
                    "device",
                    f"Reading a tensor on {min(waited_for)} waits for it; wait=False avoids that only on CUDA.",
                )
            urgent = urgent or save is not None or not self._can_hold_back()
            if reporter:
                if reporter.wants_state and (resumed := checkpoints.estimator_in(self.checkpoint())):
                    reporter.restore(resumed)
                reporter.cut()
            with reporter.blocking() if reporter else nullcontext():
                sent = self.backlog.add(held, self.ranks(timeout), urgent)
                self._after_report(urgent)
        return sent

    def send(self, held: HeldReport, parts: list[Part], ranks: Ranks | None) -> dict[str, Any]:
        """Merge every rank's part of a report, and hand the result over. Every rank calls this, in order."""
        steps = {part.step: at for at, part in reversed(list(enumerate(parts))) if part.step is not None}
        if len(steps) > 1:
            told = " and ".join(f"rank {at} reports step {step}" for step, at in sorted(steps.items()))
            raise _ranks.RanksApart(f"{told} at the same time. Every rank must report the same steps.")
        if len({part.saves == "state" for part in parts}) > 1:
            raise ValueError("every rank must pass state= in the same reports, as each stores a part of it")
        step, reporter = next(iter(steps), None), held.reporter
        merged = combine([part.metrics for part in parts])
        if timed := {at: part.timings for at, part in enumerate(parts) if part.timings}:
            merged = (reporter.summary(timed) if reporter else summarize(timed)) | merged
        if step is not None:
            merged = {GLOBAL_STEP: step} | ({} if step else {BEFORE_TRAINING: True}) | merged
        savers = [at for at, part in enumerate(parts) if part.saves]
        first = savers[:1] == [ranks.rank if ranks else 0]
        if held.save and first and self.in_ray and reporter and (state := reporter.state()):
            checkpoints.store_estimator(held.save, state)
        self.validations.note_score(merged)
        self.prompts.reported(merged)
        if self.in_ray and not self.brief and take_outcomes(merged):
            _once.warn(
                "outcomes",
                "keep_outcomes=True needs TrackingCallback, and a Tune function or raytrack.as_trainable. These "
                "outcomes are not kept.",
            )
        began, save = self.clock.monotonic(), held.save or (Save() if savers else None)
        later = any(part.scored_later for part in parts)
        note = Note(
            validating=held.note.validating,
            step=step,
            scored_later=later,
            last=held.note.last,
            looked=self.looked,
            may_save=self.looked or self.prompts.was_asked,
        )
        write_seconds = self.hand_over(merged, note, save, ranks)
        if save:
            self.prompts.saved(save.seconds + self.clock.monotonic() - began, save.is_state, write_seconds or 0.0)
        return merged

    def hand_over(self, metrics: dict[str, Any], note: Note, save: Save | None, ranks: Ranks | None) -> float | None:
        """Returns how long a save in the background takes, if that is known."""
        ray = sys.modules.get("ray")
        if ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
            _once.warn(
                "actor",
                "session.report reaches no trial from this actor or task. Call session.handle() in the trial's "
                "function, pass the handle here, and call handle.report.",
            )
        elif save is not None:
            _once.warn("no ray", "Outside Ray, session.report stores no checkpoint or state, and tracks nothing.")
        return None

    def is_stopped(self) -> bool:
        return False

    def end(self) -> None:
        """Unwind the loop of an attempt that ``is_stopped``."""

    def _prepare(self, save: Save) -> None:
        if save.state is not None:
            save.staged, save.state = checkpoints.stager().stage(save.state), None

    def _can_hold_back(self) -> bool:
        """A report may be held back only where it is sure to go when the loop ends, or has nowhere to go."""
        if self.in_ray:
            _once.warn(
                "hold back",
                "session.report waits here in spite of wait=False, as its last reports would be lost when the loop "
                "ends. wait=False works on the thread of a Tune function, or of a loop under raytrack.as_trainable.",
            )
        return not self.in_ray

    def _after_report(self, urgent: bool) -> None:
        pass


class Trainer(Protocol):
    plan: Any

    def checkpoint(self) -> Any: ...

    def send(self, metrics: dict[str, Any], checkpoint: Any) -> None: ...


class TrainerLoop(Loop):
    """A worker of a plain Ray trainer. That takes only folders, and the loop waits for its upload."""

    in_ray = True

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.plan)
        self._trainer = trainer

    def checkpoint(self) -> Any:
        return self._trainer.checkpoint()

    def hand_over(self, metrics: dict[str, Any], note: Note, save: Save | None, ranks: Ranks | None) -> None:
        if save is None or save.staged is None:
            return self._trainer.send(metrics, save and save.checkpoint)
        _once.warn(
            "foreground", "In a plain trainer the loop waits for a state's upload. Under as_trainable it does not."
        )
        with tempfile.TemporaryDirectory() as folder:
            checkpoint, job = checkpoints.local_checkpoint(folder), checkpoints.StateJob(save)
            try:
                job.write(Folder(checkpoint.filesystem, checkpoint.path), ranks)
            finally:
                job.finish(stored=True)
            self._trainer.send(metrics, checkpoint)

    def _prepare(self, save: Save) -> None:
        if save.move:
            raise ValueError(
                "move=True needs a Tune function or raytrack.as_trainable. A plain trainer's upload is not checked, so "
                "the only copy could be lost."
            )
        super()._prepare(save)
