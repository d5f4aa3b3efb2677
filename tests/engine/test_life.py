from contextlib import nullcontext

import pytest

from raytrack.engine.events import (
    Abandoned,
    Committed,
    Decided,
    Deleted,
    Evicted,
    FoundDamaged,
    Reported,
    SaveBegan,
    Started,
)
from raytrack.engine.life import IllegalMove, Life
from raytrack.engine.trial import TrialState

NAME = "checkpoint_000000"
EVENTS = [
    SaveBegan(NAME, 1),
    Committed(NAME, {}, 1),
    Abandoned(NAME, "why"),
    Evicted(NAME),
    Deleted(NAME),
    FoundDamaged(NAME, "how"),
]
began, committed, abandoned, evicted = EVENTS[:4]
WAYS = {
    Life.GONE: [],
    Life.SAVING: [began],
    Life.COMMITTED: [began, committed],
    Life.ABANDONED: [began, abandoned],
    Life.EVICTED: [began, committed, evicted],
}


# A row for each life, and a column for each of EVENTS. A dash is a move that is refused.
AFTER = {
    Life.GONE: "saving committed abandoned evicted - -",
    Life.SAVING: "- committed abandoned - - -",
    Life.COMMITTED: "- committed - evicted gone committed",
    Life.ABANDONED: "- committed abandoned - gone -",
    Life.EVICTED: "- committed - - gone -",
}


@pytest.mark.parametrize("life", Life)
def test_a_checkpoint_makes_these_moves_and_no_others(life):
    for event, expected in zip(EVENTS, AFTER[life].split(), strict=True):
        state = TrialState(WAYS[life])
        with pytest.raises(IllegalMove, match=life.value) if expected == "-" else nullcontext():
            state.apply(event)
        assert state.life_of(NAME).value == (life.value if expected == "-" else expected)


def test_a_stop_is_void_if_its_save_is_cut_short_and_stands_if_the_save_only_failed():
    stopping = [Started(0, {}, 0), Decided("stop", "target", "won"), Reported({"done": True}), began]
    cut_short, failed = (TrialState([*stopping, Abandoned(NAME, "why", cut)]) for cut in (True, False))
    assert (cut_short.stop, cut_short.done, cut_short.decisions) == (None, False, [])
    assert failed.stop.cause == "target" and failed.done


def test_a_save_that_arrives_after_the_trial_went_back_is_no_resume_point():
    step = {"training_iteration": 1}
    state = TrialState([Started(0, {}, 0), Reported(step), began, Started(0, {}, 2), Committed(NAME, step, 1)])
    assert state.checkpoints[NAME].usable and state.latest is None
