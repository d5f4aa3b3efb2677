"""``Loop``: what one run of a training loop remembers between its calls to ``session``.

``loop.current`` chooses the kind of loop. They differ in where ``hand_over`` takes a report:

    Loop          outside Ray                                    nowhere
    TrainerLoop   a worker of a plain Ray trainer                to Ray Train
    TrialLoop     a Tune function, or a process working for one  over the trial's link
    ProgramLoop   a command's program                            over the trial's link, from the program

A report takes three steps. ``report`` copies it and puts it in the backlog. Once every rank's part has come, the
backlog calls ``send``, which merges the parts and calls ``hand_over``.
"""

import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pyarrow.fs import LocalFileSystem

from raytrack import _ranks
from raytrack._log import Once
from raytrack._ranks import Ranks
from raytrack.engine.mailbox import Brief, Note
from raytrack.engine.ports import Clock
from raytrack.engine.rows import BEFORE_TRAINING, GLOBAL_STEP
from raytrack.inside import signs
from raytrack.metrics.later import waited_for
from raytrack.passk.outcomes import take_outcomes
from raytrack.reduce import combine
from raytrack.session import checkpoints
from raytrack.session.backlog import Backlog, HeldReport, Part
from raytrack.session.checkpoints import Save
from raytrack.session.lazy_checkpoint import LazyCheckpoint
from raytrack.session.prompts import SavePrompts
from raytrack.session.validation import Validations
from raytrack.timing.reporting import Reporter
from raytrack.timing.timer import Timer
from raytrack.timing.timings import Timings, summarize

_once = Once()


class Loop:
    """A loop outside Ray, and the base of the others. It merges the ranks' reports, and sends them nowhere."""

    in_ray = False
    has_ranks = True  # Whether it reports together with the other ranks of ``torch.distributed``.
    brief: Brief | None = None  # Only a trial under ``TrackingCallback`` has one.
    command_trial: str | None = None  # The trial's id, in a program that is the trial of a command.

    def __init__(
        self, plan: dict[str, Any] | None = None, news: Callable[[], Brief | None] | None = None, clock: Clock = time
    ) -> None:
        self.plan = plan
        self.clock = clock
        self.prompts = SavePrompts(plan, self.brief, news, clock)
        self.validations = Validations(plan, clock)
        self.backlog = Backlog(self)
        self.looked = False  # Whether the loop has asked for the checkpoint to resume from.
        self._next_is_last = False
        self._lock = threading.RLock()

    def checkpoint(self) -> Any:
        """Return Ray's ``Checkpoint`` to resume from, if there is one."""
        return None

    def checkpoint_at(self, folder: str) -> Any:
        """Return the checkpoint that stands for a local folder in a report."""
        return LazyCheckpoint(folder, LocalFileSystem())

    def ranks(self, timeout: float | None = None) -> Ranks | None:
        """Return the ranks that report together, or ``None`` if this loop reports alone."""
        if not self.has_ranks:
            return None
        return _ranks.current(timeout or _ranks.DEFAULT_TIMEOUT)

    def last_step(self) -> None:
        """Mark the next report as the last. If that one stops the trial, the script still runs on to its end."""
        self._next_is_last = True

    def refuse(self, reason: str) -> None:
        """Raise, as no trial of this sweep can have a result. A tracked sweep is stopped, ready to be resumed."""
        raise ValueError(reason)

    def trainer_begins(self) -> None:
        """Note that a trainer makes the rows from now on. What ``wandb.log`` is given waits for ``take_logged``."""

    def take_logged(self) -> dict[str, Any]:
        """Return what a command's program has given ``wandb.log`` since the last call. Only rank 0 has any."""
        return {}

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Pass on the settings that the trainer really has. A command's sweep ends if they lack a swept value."""

    def was_signalled(self) -> bool:
        """Say whether a signal has asked a command's program to end, so that a trainer which stops now is not done."""
        return False

    def serve(self) -> Any:
        """Return the address at which a handle finds this loop's trial, or ``None`` outside Ray."""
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
        """Take one report, and return the metrics of the last report that went.

        One that is not ``urgent`` may be held back until the GPU has finished it.
        """
        if save and save.scored_later and self.in_ray and not self.brief:
            raise ValueError("scored_later needs TrackingCallback, and a Tune function or raytrack.as_trainable")
        signs.give()  # The report itself may be held back.
        reporter = None
        if timer is not None:
            reporter = Reporter(timer, step)
        with self._lock:
            note = Note(validating=self.validations.take_seconds(), step=step, last=self._next_is_last)
            held = HeldReport(metrics, note, save, reporter)
            self._next_is_last = False
            self.prompts.count_report(step, metrics, save)
            if save and self.in_ray and (save.move or save.state is not None):
                self._prepare_and_time(save, timer)
            if waited_for and not urgent:
                _once.warn(
                    "device",
                    f"Reading a tensor on {min(waited_for)} waits for it; wait=False avoids that only on CUDA.",
                )
            urgent = urgent or save is not None or not self._can_hold_back()
            if reporter is None:
                return self._add_to_backlog(held, urgent, timeout)
            if reporter.wants_state:
                self._resume_estimate(reporter)
            reporter.cut()
            with reporter.blocking():
                return self._add_to_backlog(held, urgent, timeout)

    def send(self, held: HeldReport, parts: list[Part], ranks: Ranks | None) -> dict[str, Any]:
        """Merge every rank's part of a report, and hand the result over. Every rank calls this, in order."""
        step = _common_step(parts)
        if len({part.saves_state for part in parts}) > 1:
            raise ValueError("every rank must pass state= in the same reports, as each stores a part of it")
        metrics = _merge(parts, step, held.reporter)
        saving_ranks = [rank for rank, part in enumerate(parts) if part.saves]
        if held.save and held.reporter and self.in_ray and saving_ranks[0] == _ranks.rank_of(ranks):
            estimate = held.reporter.state()
            if estimate:
                checkpoints.store_estimator(held.save, estimate)
        self.validations.note_score(metrics)
        self.prompts.reported(metrics)
        if self.in_ray and not self.brief and take_outcomes(metrics):
            _once.warn(
                "outcomes",
                "keep_outcomes=True needs TrackingCallback, and a Tune function or raytrack.as_trainable. These "
                "outcomes are not kept.",
            )

        began = self.clock.monotonic()
        save = held.save
        if save is None and saving_ranks:
            save = Save()  # This rank has no files, but must join the exchanges of those that have.
        note = Note(
            validating=held.note.validating,
            step=step,
            scored_later=any(part.scored_later for part in parts),
            last=held.note.last,
            looked=self.looked,
            may_save=self.looked or self.prompts.was_asked,
        )
        if save:
            signs.begin(self, signs.SAVE)
        try:
            write_seconds = self.hand_over(metrics, note, save, ranks)
        finally:
            signs.end(self)
        if save:
            stalled = save.seconds + self.clock.monotonic() - began
            self.prompts.saved(stalled, save.is_state, write_seconds or 0.0)
        return metrics

    def hand_over(self, metrics: dict[str, Any], note: Note, save: Save | None, ranks: Ranks | None) -> float | None:
        """Store the checkpoint and deliver the report. Return how long a save in the background takes, if known."""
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
        """Say whether Tune has stopped or paused the trial. It does not wait."""
        return False

    def end(self) -> None:
        """Unwind the loop of an attempt that ``is_stopped``."""

    def _add_to_backlog(self, held: HeldReport, urgent: bool, timeout: float | None) -> dict[str, Any] | None:
        sent = self.backlog.add(held, self.ranks(timeout), urgent)
        self._after_report(urgent)
        return sent

    def _resume_estimate(self, reporter: Reporter) -> None:
        estimate = checkpoints.estimator_in(self.checkpoint())
        if estimate:
            reporter.restore(estimate)

    def _prepare_and_time(self, save: Save, timer: Timer | None) -> None:
        timing: AbstractContextManager[None] = nullcontext()
        if timer:
            timing = timer.wait("save")
        with timing:
            began = self.clock.monotonic()
            self._prepare(save)
            save.seconds = self.clock.monotonic() - began

    def _prepare(self, save: Save) -> None:
        """Do the part of a save that cannot wait for the other ranks: copy a state to host memory."""
        if save.state is not None:
            save.staged = checkpoints.stage(save.state)
            save.state = None

    def _can_hold_back(self) -> bool:
        """Say whether a report may wait. It may only where it is sure to go at the loop's end, or has nowhere to go."""
        if self.in_ray:
            _once.warn(
                "hold back",
                "session.report waits here in spite of wait=False, as its last reports would be lost when the loop "
                "ends. wait=False works on the thread of a Tune function, or of a loop under raytrack.as_trainable.",
            )
        return not self.in_ray

    def _after_report(self, urgent: bool) -> None:
        """Learn whether the trial goes on, where there is one."""


def _common_step(parts: list[Part]) -> int | None:
    """Return the step that the ranks report, and raise if they differ. A rank may leave it out."""
    lowest_ranks: dict[int, int] = {}  # By step.
    for rank, part in enumerate(parts):
        if part.step is not None:
            lowest_ranks.setdefault(part.step, rank)
    if len(lowest_ranks) > 1:
        told = " and ".join(f"rank {rank} reports step {step}" for step, rank in sorted(lowest_ranks.items()))
        raise _ranks.RanksApart(f"{told} at the same time. Every rank must report the same steps.")
    return next(iter(lowest_ranks), None)


def _merge(parts: list[Part], step: int | None, reporter: Reporter | None) -> dict[str, Any]:
    """Make one row of the step, the ranks' timings and their metrics. Where names clash, the loop's metric wins."""
    metrics = combine([part.metrics for part in parts])
    timings: dict[int, Timings] = {rank: part.timings for rank, part in enumerate(parts) if part.timings}
    if timings and reporter:
        metrics = reporter.summary(timings) | metrics
    elif timings:
        metrics = summarize(timings) | metrics
    if step is None:
        return metrics
    if step == 0:
        return {GLOBAL_STEP: step, BEFORE_TRAINING: True} | metrics
    return {GLOBAL_STEP: step} | metrics
