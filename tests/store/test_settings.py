"""What a sweep's own journals say of its finalists."""

from raytrack.engine.events import Committed, Named, Revalidated, Started
from raytrack.engine.trial import TrialState
from raytrack.store import settings

CHECKPOINT = "checkpoint_000000"


def trial(trial_id):
    saved = Committed(CHECKPOINT, {"training_iteration": 1}, 2.0)
    return TrialState([Named(trial_id, trial_id), Started(0, {}, 1.0), saved])


def finalist(number, metric, trial_id):
    return Revalidated(number, metric, trial_id, 1, 3.0, 1, 0.8, 0.7, 0.9, 64, False)


def test_a_later_round_takes_the_win_on_its_own_metric_only():
    trials = {f"folder_{trial_id}": trial(trial_id) for trial_id in "abc"}
    first = [finalist(1, "score", "a"), finalist(1, "score", "b")]
    other = [finalist(2, "other", "c")]
    again = [finalist(3, "score", "b"), finalist(3, "score", "a")]

    winners = settings.winners([first, other, again], trials)

    assert winners == {again[0]: ("folder_b", CHECKPOINT), other[0]: ("folder_c", CHECKPOINT)}
