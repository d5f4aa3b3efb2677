"""Settle how a trial goes on after a resume, where Tune's stale snapshot and the journal may disagree.

A stop whose save was cut short is void, so the trial gets to make that checkpoint again.
"""

from dataclasses import dataclass

from raytrack.engine.driver import Driver
from raytrack.engine.ports import Trial, is_over
from raytrack.engine.rows import Row
from raytrack.engine.trial import ENDED
from raytrack.scheduling.judge import Judge


@dataclass(frozen=True)
class Resume:
    reruns_finished: bool = False
    continues_halted: bool = True  # False if what halted the sweep would halt it again.
    ran_without_us: bool = False  # Plain Ray has run the sweep since the journals were written.


def restore(driver: Driver, judge: Judge | None, trial: Trial, rows: list[Row], how: Resume, crashed_at: float) -> None:
    """``crashed_at`` is when the attempt that the journal has as running ended with its driver."""
    ledger = driver.ledger
    assert ledger is not None
    state = ledger[trial]
    # An extended trial ended at a limit that has since been raised.
    extended = judge is not None and state.latest is not None and judge.outgrows(state) and trial.state != "failed"
    # A last report whose save was cut short no longer counts as the last.
    ended = not extended and (state.state == "finished" or (state.done and state.state == "running"))
    # Tune's snapshot can also be ahead, if storage lost the journal's last records and the checkpoint with them.
    lost_its_end = bool(state.started_at) and not (ended or state.damage or state.state in ENDED)
    halted = trial.state == "finished" and (state.state == "halted" or lost_its_end) and not how.ran_without_us
    if extended or (halted and how.continues_halted):
        trial.put_in("queued")
    elif ended and not is_over(trial) and not how.reruns_finished:
        trial.put_in("finished")

    if trial.state == "finished":
        after = "finished" if ended or how.ran_without_us else state.state
    elif trial.state == "failed" or (state.state in ("queued", "paused") and not extended):
        after = state.state
    else:
        after = "queued"
    if state.stop and state.stop.cause == "user" and not how.reruns_finished:
        driver.will_stop(trial, "user")
    for checkpoint in list(state.checkpoints.values()):
        ledger.evaluations.add(trial.key, checkpoint)
    if judge is not None:
        judge.replay(trial, state, rows, how.reruns_finished)
    if state.state == "running":
        ledger.engine.set_state(trial.key, "queued" if after == "running" else after, crashed_at)
    else:
        ledger.set_state(trial, after)
    ledger.prepare(trial)
