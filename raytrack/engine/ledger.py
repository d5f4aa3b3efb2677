"""Enter what attempts do in the engine, and have storage follow.

The driver calls the ledger. A sweep has one only with ``TrackingCallback``.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from raytrack._log import logger
from raytrack.engine import retrying
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.counting import record_outcomes
from raytrack.engine.evaluations import Evaluations
from raytrack.engine.events import ERROR, OWN_LOOP, REFUSAL, STALL, Diagnosed, Failed, Reported, Scored, Spoilt, Started
from raytrack.engine.late_scores import without_repeated_timers
from raytrack.engine.mailbox import Brief, LateScore, Note, Post, Receipt
from raytrack.engine.ports import Clock, Storage, Trial, is_over
from raytrack.engine.rows import CHECKPOINT_NAME, GLOBAL_STEP, Row, global_step_of, index_of, step_of, without_config
from raytrack.engine.trial import Checkpoint, TrialState
from raytrack.metrics.shape import merged
from raytrack.passk.outcomes import Outcomes, take_outcomes
from raytrack.policy import divergence
from raytrack.policy.divergence import Streak
from raytrack.policy.retention import Keeping
from raytrack.policy.stop_rule import Decision


@dataclass(frozen=True)
class JoinedScore:
    """A score that came after its checkpoint. ``metrics`` are all those of that step, with the score."""

    trial_key: str
    scored: Scored
    metrics: Row


@dataclass
class _Health:
    """What is known of the health of a trial's newest attempt."""

    streak: Streak = field(default_factory=Streak)
    spoilt: list[str] = field(default_factory=list)  # The saves made during that streak.
    stall: Failed | None = None  # The driver is ending it for this.


class Ledger:
    """The driver's way to the engine, storage, the evaluators and the post. Every brief starts from ``terms``."""

    def __init__(
        self, engine: Engine, storage: Storage, evaluations: Evaluations, post: Post, terms: Brief, clock: Clock
    ) -> None:
        self.engine = engine
        self.storage = storage
        self.evaluations = evaluations
        self.post = post
        self.retries = 3  # For a trial's own failures, unless ``failed`` is given another limit.
        self._terms = terms
        self._clock = clock
        self._attempts_started = 0
        self._health: defaultdict[str, _Health] = defaultdict(_Health)  # By trial key.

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
        self._health[trial.key] = _Health(divergence.resumed(self[trial].last_row or {}))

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
        self.save_began(trial, name, note.in_flight, note.scored_later)
        began = self[trial].saving[name]
        if not note.in_flight:
            self.received(trial, note.receipt or Receipt(name))
        trial.number_saves(self[trial].last_index)
        return began

    def received(self, trial: Trial, receipt: Receipt) -> None:
        """Tell the engine that a save has ended."""
        if receipt.failure:
            self.engine.save_failed(trial.key, receipt.name, receipt.failure)
            return
        began = self[trial].saving.get(receipt.name)
        if began and receipt.not_finite:
            problem = f"the weights in {receipt.not_finite} were not finite"
            health = self._health[trial.key]
            if not health.streak.is_certain:
                health.streak = divergence.of_weights(problem, _own_step(began.metrics))
            self.engine.record(trial.key, Diagnosed(receipt.name, problem))
            self._spoil_from(trial, began.step)
        self.engine.save_uploaded(trial.key, receipt.name, receipt.manifest, at=self._clock.time())

    def diverged(self, trial: Trial, result: Row) -> Decision | None:
        """Take each result before it is ``reported``, and return a stop if training has stayed non-finite."""
        health = self._health[trial.key]
        health.streak = divergence.observe(health.streak, result, _own_step(result))
        if health.streak.spoils_saves:
            self._spoil_from(trial, step_of(result))
        elif self[trial].spoilt_from is not None:
            self.engine.record(trial.key, Spoilt(None))
            while health.spoilt:
                self._reinstate(trial, health.spoilt.pop(0))
        return health.streak.verdict

    def save_began(self, trial: Trial, name: str, in_background: bool = False, scored_later: bool = False) -> None:
        """Record that the last report has a save. It is set aside if training is not finite, until that recovers."""
        self.engine.save_began(trial.key, name, self._clock.time(), in_background, scored_later)
        health = self._health[trial.key]
        if health.streak.spoils_saves:
            health.spoilt.append(name)
            self.engine.record(trial.key, Diagnosed(name, health.streak.problem))

    def stalled(self, trial: Trial, silent: float, log: str | None = None) -> None:
        """Hear that the attempt is about to be killed for its silence. The failure that follows is that stall."""
        stall = Failed(f"Stalled: no progress for {silent:.0f} s.", 0.0, kind=STALL, log=log, silent=silent)
        self._health[trial.key].stall = stall

    def failed(self, trial: Trial, failure: Failed, retries: int | None = None, alive: Collection[str] = ()) -> Failed:
        """Journal an attempt's failure, with its place and whether it is ``final``, and return that event.

        ``alive`` has the cluster's nodes. A failure that comes as final stays so.
        """
        if retries is None:
            retries = self.retries
        state = self[trial]
        failure = _placed(self._as_known_here(trial, failure), state)
        if failure.final is None:
            trials = self.engine.states
            may_be_node = retrying.may_be_node(state, failure, trials, alive)
            bad_nodes = retrying.suspects(trials, alive, (state, failure))
            failure = replace(
                failure, final=retrying.why_final(state.failures, failure, retries, bad_nodes, may_be_node)
            )
        self.engine.record(trial.key, failure)
        return failure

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
        self._health.pop(trial.key, None)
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

    def _spoil_from(self, trial: Trial, step: float) -> None:
        earlier = self[trial].spoilt_from
        if earlier is None or step < earlier:
            self.engine.record(trial.key, Spoilt(step))

    def _reinstate(self, trial: Trial, name: str) -> None:
        """Take back a save's diagnosis, as training has recovered. The evaluators passed over its commit."""
        self.engine.record(trial.key, Diagnosed(name, None))
        checkpoint = self[trial].checkpoints.get(name)
        if checkpoint is not None and (trial.key, checkpoint) not in self.engine.commits:
            self.evaluations.add(trial.key, checkpoint)

    def _as_known_here(self, trial: Trial, failure: Failed) -> Failed:
        """Correct the kind of a failure by what its error cannot show."""
        health = self._health[trial.key]
        stall = health.stall
        health.stall = None
        if stall is not None:
            if "no progress" not in failure.error:  # It is only the error of a process that was killed.
                failure = replace(failure, error=stall.error, trace="")
            return replace(failure, kind=STALL, log=stall.log or failure.log, silent=stall.silent)
        state = self[trial]
        # What was refused may be a checkpoint in doubt, and the next attempt would then take an earlier one.
        if failure.kind == REFUSAL and state.latest and state.latest.doubt and state.latest_undoubted:
            return replace(failure, kind=ERROR)
        return failure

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
            self.save_began(trial, state.next_name)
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


def _placed(failure: Failed, state: TrialState) -> Failed:
    """Add to a failure where in the trial it happened, and on which nodes."""
    last_row = state.last_row or {}
    saved = None
    if state.latest is not None:
        saved = _own_step(state.latest.metrics)
    if state.state == "running":
        failure = replace(failure, nodes=state.stays[-1].nodes, reports=state.stays[-1].reports)
    elif state.latest is not None:  # Its actor failed as it was made, so no attempt has begun.
        last_row = state.latest.metrics
    else:
        last_row = {}
    return replace(failure, step=step_of(last_row), global_step=global_step_of(last_row), saved=saved)


def _own_step(metrics: Row) -> float:
    """Return the step as the user counts it, which is Ray's count only if the loop has none."""
    step = global_step_of(metrics)
    if step is None:
        return float(step_of(metrics))
    return step
