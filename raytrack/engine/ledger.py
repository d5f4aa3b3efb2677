"""Enter what attempts do in the engine, and have storage follow.

The driver calls the ledger. A sweep has one only with ``TrackingCallback``.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from raytrack._log import logger
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.counting import record_outcomes
from raytrack.engine.evaluations import Evaluations
from raytrack.engine.events import OWN_LOOP, Reported, Scored, Started
from raytrack.engine.late_scores import without_repeated_timers
from raytrack.engine.mailbox import Brief, LateScore, Note, Post, Receipt
from raytrack.engine.ports import Clock, Storage, Trial, is_over
from raytrack.engine.rows import CHECKPOINT_NAME, GLOBAL_STEP, Row, global_step_of, index_of, without_config
from raytrack.engine.trial import Checkpoint, TrialState
from raytrack.metrics.shape import merged
from raytrack.passk.outcomes import Outcomes, take_outcomes
from raytrack.policy.retention import Keeping


@dataclass(frozen=True)
class JoinedScore:
    """A score that came after its checkpoint. ``metrics`` are all those of that step, with the score."""

    trial_key: str
    scored: Scored
    metrics: Row


class Ledger:
    """The driver's way to the engine, storage, the evaluators and the post. Every brief starts from ``terms``."""

    def __init__(
        self, engine: Engine, storage: Storage, evaluations: Evaluations, post: Post, terms: Brief, clock: Clock
    ) -> None:
        self.engine = engine
        self.storage = storage
        self.evaluations = evaluations
        self.post = post
        self._terms = terms
        self._clock = clock
        self._attempts_started = 0

    def __getitem__(self, trial: Trial) -> TrialState:
        return self.engine[trial.key]

    def check_resume_point(self, trial: Trial) -> None:
        """Make sure that the checkpoint which the trial would resume from is whole, or go back to one that is."""
        if self[trial].latest is not None:
            self.engine.check_resume_point(trial.key)
            self.storage.flush(trial.key)

    def started(self, trial: Trial, start: Started, t: float | None) -> Brief:
        """Store the start of an attempt, and return its first brief."""
        self.engine.record(trial.key, start)
        self.storage.flush(trial.key)
        self._attempts_started += 1

        resumed = None
        save_seconds = None
        checkpoint = self._resumed_from(trial, start)
        if checkpoint is not None:
            save_seconds = self[trial].save_seconds
            step = global_step_of(checkpoint.metrics)
            if step is not None:
                resumed = (step, checkpoint.name)
        return replace(
            self._terms,
            keeping=self._keeping(trial),
            stamp=f"{self._terms.stamp}-{self._attempts_started}",
            t=t,
            resumed=resumed,
            save_seconds=save_seconds,
            seconds_held=sum(state.seconds_held for state in self.engine.states),
            interruptions=sum(state.interruptions for state in self.engine.states),
        )

    def reported(self, trial: Trial, result: Row, note: Note, outcomes: Mapping[str, Outcomes]) -> Checkpoint | None:
        """Record a report, and return the save that it began, if any."""
        trial_key = trial.key
        now = self._clock.time()
        self.engine.record(
            trial_key, Reported(without_config(result), now, note.saving or None, note.validating or None)
        )
        record_outcomes(self.engine, trial_key, outcomes)

        name = self._name_of_new_save(trial, result, note)
        if name is None:
            return None
        self.engine.save_began(trial_key, name, now, note.in_flight, note.scored_later)
        began = self[trial].saving[name]
        if not note.in_flight:
            self.received(trial, note.receipt or Receipt(name))
        trial.number_saves(self[trial].last_index)
        return began

    def received(self, trial: Trial, receipt: Receipt) -> None:
        """Tell the engine that a save has ended."""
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

    def join(self, trial: Trial, late: LateScore, step: float) -> JoinedScore:
        """Record metrics that the loop reported after their checkpoint. ``step`` is Ray's, for that checkpoint."""
        checkpoint = self[trial].checkpoints.get(late.name)
        if checkpoint is not None:
            earlier = checkpoint.metrics
        else:
            earlier = {"training_iteration": step}
            if late.name not in self[trial].abandoned:
                logger.warning(
                    f"Metrics for step {late.metrics.get(GLOBAL_STEP)} of trial {trial.id} came after its checkpoint "
                    "was deleted. Report the checkpoint with scored_later=True, and it waits for them."
                )
        scored = Scored(late.name, OWN_LOOP, without_repeated_timers(late.metrics, earlier))
        self._record_score(trial.key, scored)
        return JoinedScore(trial.key, scored, merged(earlier, scored.metrics))

    def evaluated(self, timeout: float) -> list[JoinedScore]:
        """Record what the evaluators have finished, and return it."""
        scores = []
        for trial_key, scored in self.evaluations.poll(timeout):
            checkpoint = self.engine[trial_key].checkpoints.get(scored.name)
            self._record_score(trial_key, scored)
            if checkpoint is None:
                scores.append(JoinedScore(trial_key, scored, scored.metrics))
            else:
                scores.append(JoinedScore(trial_key, scored, checkpoint.metrics))
        return scores

    def set_state(self, trial: Trial, state: str) -> None:
        self.engine.set_state(trial.key, state, self._clock.time())

    def ended(self, trial: Trial, halted: bool) -> None:
        """Record that the trial's attempt writes nothing more. It is ``halted`` if the whole sweep was cut short."""
        if halted:
            if trial.is_class:
                self._look_for_dropped_saves(trial)
            self.set_state(trial, "halted")
        else:
            self.set_state(trial, trial.state)
        self.engine.attempt_ended(trial.key)
        if trial.state in ("queued", "failed"):
            self.engine.attempt_failed(trial.key)
        self.prepare(trial)

    def prepare(self, trial: Trial) -> None:
        """Store the trial's events, and settle the name of its next attempt's first checkpoint."""
        self.storage.flush(trial.key)
        if not is_over(trial):
            self.engine.attempt_is_near(trial.key)
        trial.number_saves(self[trial].last_index)

    def warn_of_owed_scores(self, trial: Trial) -> None:
        state = self[trial]
        if state.state != "finished":
            return
        unscored = [checkpoint for checkpoint in state.checkpoints.values() if checkpoint.awaits_its_loop]
        if unscored:
            logger.warning(
                f"Trial {trial.id} ended without the later score of step {unscored[0].metrics.get(GLOBAL_STEP)}. "
                f"The {len(unscored)} checkpoints that lack theirs are kept."
            )

    def _resumed_from(self, trial: Trial, start: Started) -> Checkpoint | None:
        """Return the trial's own checkpoint that this attempt begins from. A clone or a fork begins from none."""
        if start.source is None and start.step:
            return self[trial].latest
        return None

    def _name_of_new_save(self, trial: Trial, result: Row, note: Note) -> str | None:
        # Plain ``tune.report`` has uploaded its checkpoint, and sends no note. A class saves afterwards.
        name = note.name
        if not name and result.get("should_checkpoint"):
            name = result.get("checkpoint_dir_name")
        if not (isinstance(name, str) and CHECKPOINT_NAME.fullmatch(name)):
            return None
        if not note.name and index_of(name) <= self[trial].last_index:
            return None
        return name

    def _look_for_dropped_saves(self, trial: Trial) -> None:
        """Have the engine list a class's last saves. Tune drops them when it halts a sweep, but they may be whole."""
        state = self[trial]
        if state.unsaved:
            self.engine.save_began(trial.key, state.next_name, self._clock.time())
        for name in state.saving:
            self.engine.save_uploaded(trial.key, name, None, finished=False)

    def _keeping(self, trial: Trial) -> Keeping:
        keeping = self._terms.keeping
        for checkpoint in self[trial].usable:
            keeping = keeping.after_saving(checkpoint.metrics)
        return keeping

    def _record_score(self, trial_key: str, scored: Scored) -> None:
        """Record a score. Per-prompt outcomes are taken out of its metrics, and become events of their own."""
        record_outcomes(self.engine, trial_key, take_outcomes(scored.metrics), scored.name)
        self.engine.record(trial_key, scored)
