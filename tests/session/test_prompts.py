from types import SimpleNamespace

import pytest

from raytrack import session
from raytrack.session.prompts import SavePrompts


@pytest.fixture
def clock():
    return [0.0]


def saves_at(clock, every, cost):
    asking, times = SavePrompts(None, None, None, SimpleNamespace(monotonic=lambda: clock[0])), []
    while clock[0] < 1000:
        clock[0] += 1
        if asking.ask(every, None):
            times.append(clock[0])
            clock[0] += cost
            asking.saved(0, False, 0)
    return times


def test_every_counts_from_the_end_of_the_last_save(clock):
    assert saves_at(clock, 300, cost=50) == [300, 650, 1000]


def test_auto_measures_a_save_and_says_what_it_chose(clock, said):
    assert saves_at(clock, "auto", cost=8) == [1, 484, 967]
    assert len(said("every 474.7 s", "for 8 s")) == 1


@pytest.mark.parametrize("every", [-1, float("nan"), "often", True])
def test_a_bad_period_is_named(every):
    with pytest.raises(ValueError, match="every must be"):
        session.should_save(every)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"state": [1]}, "dict"), ({"state": {}, "checkpoint": "."}, "not both"), ({"move": 1}, "True")],
)
def test_bad_save_arguments_are_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        session.report({}, **options)


def test_outside_ray_there_is_no_state_to_load():
    assert session.load_state({"step": 0}) is False
