"""Settle how a trial goes on after a resume, where Tune's stale snapshot and the journal may disagree.

A stop whose save was cut short is void, so the trial gets to make that checkpoint again.
``tune/resume`` calls ``restore`` for each trial, and so does the simulation.
"""

from dataclasses import dataclass

from raytrack.engine.driver import Driver
from raytrack.engine.ports import Trial, is_over
from raytrack.engine.rows import Row
from raytrack.engine.trial import ENDED, TrialState
from raytrack.policy.divergence import DIVERGED
from raytrack.scheduling.judge import Judge


@dataclass(frozen=True)
class Resume:
    """How the sweep is being resumed."""

    reruns_finished: bool = False
    continues_halted: bool = True  # False if what halted the sweep would halt it again.
    ran_without_us: bool = False  # Plain Ray has run the sweep since the journals were written.
    reruns_failed: bool = True


def restore(driver: Driver, judge: Judge | None, trial: Trial, rows: list[Row], how: Resume, crashed_at: float) -> None:
    """Bring Tune's trial, its journal, the evaluators and the judge into agreement.

    ``trial.state`` is what Tune's snapshot says. ``crashed_at`` is when the attempt that the journal has as running
    ended with its driver.
    """
    ledger = driver.ledger
    assert ledger is not None
    journal = ledger[trial]
    extended = _is_extended(judge, trial, journal)
    ended = not extended and _has_ended(journal)

    if extended or _goes_on_after_halt(trial, journal, ended, how):
        trial.put_in("queued")
    elif ended and not is_over(trial) and not how.reruns_finished:
        trial.put_in("finished")
    elif journal.state == "failed" and not (is_over(trial) or how.reruns_failed or how.ran_without_us):
        trial.put_in("failed")
    # Before the replay, which may put the trial in line as paused.
    new_state = _state_to_journal(trial, journal, ended, extended, how)

    if journal.stop and journal.stop.cause in ("user", DIVERGED) and not how.reruns_finished:
        driver.will_stop(trial, journal.stop.cause)
    for checkpoint in list(journal.checkpoints.values()):
        ledger.evaluations.add(trial.key, checkpoint)
    if judge is not None:
        judge.replay(trial, journal, rows, how.reruns_finished)

    if journal.state == "running":
        if new_state == "running":
            new_state = "queued"
        ledger.engine.set_state(trial.key, new_state, crashed_at)
    else:
        ledger.set_state(trial, new_state)
    ledger.prepare(trial)


def _is_extended(judge: Judge | None, trial: Trial, journal: TrialState) -> bool:
    """Tell whether the trial ended at a limit that has since been raised, and can go on from there."""
    if judge is None or journal.latest is None:
        return False
    return judge.outgrows(journal) and trial.state != "failed"


def _has_ended(journal: TrialState) -> bool:
    """Tell whether the journal has the trial's end. A last report whose save was cut short no longer counts."""
    return journal.state == "finished" or (journal.done and journal.state == "running")


def _goes_on_after_halt(trial: Trial, journal: TrialState, ended: bool, how: Resume) -> bool:
    """Tell whether a trial that Tune has as finished was only cut short, and is to go on."""
    if trial.state != "finished" or how.ran_without_us or not how.continues_halted:
        return False
    if journal.state == "halted":
        return True
    # Tune's snapshot can also be ahead, if storage lost the journal's last records and the checkpoint with them.
    return bool(journal.started_at) and not (ended or journal.damage or journal.state in ENDED)


def _state_to_journal(trial: Trial, journal: TrialState, ended: bool, extended: bool, how: Resume) -> str:
    if trial.state == "finished":
        if ended or how.ran_without_us:
            return "finished"
        return journal.state
    if trial.state == "failed":
        return journal.state
    if journal.state in ("queued", "paused") and not extended:
        return journal.state
    return "queued"
