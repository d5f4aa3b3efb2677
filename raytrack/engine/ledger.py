"""Enter what attempts do in the engine, and have storage follow. A sweep has a ledger with ``TrackingCallback``."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from raytrack._log import logger
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.counting import record_outcomes
from raytrack.engine.evaluations import Evaluations
from raytrack.engine.events import OWN_LOOP, Reported, Scored, Started
from raytrack.engine.mailbox import Brief, LateScore, Note, Post, Receipt
from raytrack.engine.ports import Clock, Storage, Trial, is_over
from raytrack.engine.rows import CHECKPOINT_NAME, GLOBAL_STEP, Row, global_step_of, index_of, without_config
from raytrack.engine.trial import Checkpoint, TrialState
from raytrack.metrics.shape import merged
from raytrack.passk.outcomes import Outcomes, take_outcomes
from raytrack.policy.retention import Keeping

_TIMERS = ("timing/", "wait/", "throughput/")


class Ledger:
    """``terms`` is what every brief of this sweep says."""

    def __init__(
        self, engine: Engine, storage: Storage, evaluations: Evaluations, post: Post, terms: Brief, clock: Clock
    ) -> None:
        self.engine, self.storage, self.evaluations, self.post = engine, storage, evaluations, post
        self._terms, self._clock = terms, clock
        self._attempts = 0

    def __getitem__(self, trial: Trial) -> TrialState:
        return self.engine[trial.key]

    def check_resume_point(self, trial: Trial) -> None:
        if self[trial].latest is not None:
            self.engine.check_resume_point(trial.key)
            self.storage.flush(trial.key)

    def started(self, trial: Trial, start: Started, t: float | None) -> Brief:
        self.engine.record(trial.key, start)
        self.storage.flush(trial.key)
        self._attempts += 1
        own = self[trial].latest if start.source is None and start.step else None
        step = global_step_of(own.metrics) if own else None
        return replace(
            self._terms,
            keeping=self._keeping(trial),
            stamp=f"{self._terms.stamp}-{self._attempts}",
            t=t,
            resumed=(step, own.name) if own and step is not None else None,
            save_seconds=self[trial].save_seconds if own else None,
            seconds_held=sum(one.seconds_held for one in self.engine.states),
            interruptions=sum(one.interruptions for one in self.engine.states),
        )

    def reported(self, trial: Trial, result: Row, note: Note, outcomes: Mapping[str, Outcomes]) -> Checkpoint | None:
        """Returns the save that the report began."""
        key, engine, now = trial.key, self.engine, self._clock.time()
        engine.record(key, Reported(without_config(result), now, note.saving or None, note.validating or None))
        record_outcomes(engine, key, outcomes)
        # Plain ``tune.report`` has uploaded its checkpoint, and sends no note. A class saves afterwards.
        name = note.name or (result.get("should_checkpoint") and result.get("checkpoint_dir_name"))
        if not (isinstance(name, str) and CHECKPOINT_NAME.fullmatch(name)):
            return None
        if not note.name and index_of(name) <= self[trial].last_index:
            return None
        engine.save_began(key, name, now, note.in_flight, note.scored_later)
        began = self[trial].saving[name]
        if not note.in_flight:
            self.received(trial, note.receipt or Receipt(name))
        trial.number_saves(self[trial].last_index)
        return began

    def received(self, trial: Trial, receipt: Receipt) -> None:
        if receipt.failure:
            self.engine.save_failed(trial.key, receipt.name, receipt.failure)
        else:
            self.engine.save_uploaded(trial.key, receipt.name, receipt.manifest, at=self._clock.time())

    def came_too_late(self, trial: Trial, late: LateScore) -> bool:
        """Say whether this score would have kept its checkpoint, which has been deleted for want of one."""
        state = self[trial]
        if late.name in state.checkpoints or late.name in state.abandoned:
            return False
        return self._keeping(trial).would_keep(late.metrics)

    def join(self, trial: Trial, late: LateScore, step: int) -> tuple[Scored, Row]:
        """With the whole metrics of its step."""
        checkpoint = self[trial].checkpoints.get(late.name)
        if checkpoint is None and late.name not in self[trial].abandoned:
            logger.warning(
                f"Metrics for step {late.metrics.get(GLOBAL_STEP)} of trial {trial.id} came after its checkpoint was "
                "deleted. Report the checkpoint with scored_later=True, and it waits for them."
            )
        own = checkpoint.metrics if checkpoint else {"training_iteration": step}
        metrics = {
            name: value for name, value in late.metrics.items() if not (name in own and name.startswith(_TIMERS))
        }
        return self._record(trial.key, Scored(late.name, OWN_LOOP, metrics)), merged(own, metrics)

    def evaluated(self, timeout: float) -> Iterator[tuple[str, Scored, Row]]:
        for key, scored in self.evaluations.poll(timeout):
            checkpoint = self.engine[key].checkpoints.get(scored.name)
            yield key, self._record(key, scored), checkpoint.metrics if checkpoint else scored.metrics

    def set_state(self, trial: Trial, state: str) -> None:
        self.engine.set_state(trial.key, state, self._clock.time())

    def ended(self, trial: Trial, halted: bool) -> None:
        """Its attempt writes nothing more. A sweep that is ``halted`` drops the saves of its classes."""
        key, engine, state = trial.key, self.engine, self[trial]
        if halted and trial.is_class:
            if state.unsaved:
                engine.save_began(key, state.next_name, self._clock.time())
            for name in state.saving:
                engine.save_uploaded(key, name, None, finished=False)
        self.set_state(trial, "halted" if halted else trial.state)
        engine.attempt_ended(key)
        if trial.state in ("queued", "failed"):
            engine.attempt_failed(key)
        self.prepare(trial)

    def prepare(self, trial: Trial) -> None:
        """For its next attempt."""
        self.storage.flush(trial.key)
        if not is_over(trial):
            self.engine.attempt_is_near(trial.key)
        trial.number_saves(self[trial].last_index)

    def warn_of_owed_scores(self, trial: Trial) -> None:
        state = self[trial]
        if state.state == "finished" and (owed := [one for one in state.checkpoints.values() if one.awaits_its_loop]):
            logger.warning(
                f"Trial {trial.id} ended without the later score of step {owed[0].metrics.get(GLOBAL_STEP)}. "
                f"The {len(owed)} checkpoints that lack theirs are kept."
            )

    def _keeping(self, trial: Trial) -> Keeping:
        keeping = self._terms.keeping
        for checkpoint in self[trial].usable:
            keeping = keeping.after_saving(checkpoint.metrics)
        return keeping

    def _record(self, key: str, scored: Scored) -> Scored:
        record_outcomes(self.engine, key, take_outcomes(scored.metrics), scored.name)
        self.engine.record(key, scored)
        return scored
