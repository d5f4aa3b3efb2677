"""A rung's checkpoint and the score that follows it become one report. No Ray."""

from raytrack.engine.mailbox import Note
from raytrack.session.rungs import RungReport


def test_a_late_score_keeps_the_timers_of_its_step_and_adds_its_own():
    step = {"timing/train/max": 9.0, "wait/report/max": 1.0, "throughput/tokens_per_second": 50.0, "loss": 2.0, 7: "a"}
    late = dict.fromkeys(step, 0.0) | {"timing/evaluate/max": 3.0, "score": 0.5}
    joined = RungReport(step, Note("checkpoint_000000", scored_later=True)).with_score(late, Note())
    assert joined.metrics == step | {"loss": 0.0, 7: 0.0, "timing/evaluate/max": 3.0, "score": 0.5}
    assert not joined.note.scored_later
