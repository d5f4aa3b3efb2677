"""What a resume may change, asked of the rules themselves. Ray is not started."""

from pathlib import Path

import pytest
from ray import tune
from ray.tune.stopper import NoopStopper, TimeoutStopper

from raytrack.metrics import codec
from raytrack.tune.resume import rules

pytestmark = pytest.mark.ray

UNSET = dict.fromkeys((*rules.FIXED, *rules.REPLACED)) | {"max_failures": 0}


def test_no_retries_count_only_when_the_same_script_runs_again():
    old = UNSET | {"max_failures": 3, "stop": {"training_iteration": 5}}
    assert rules.replacements(old, UNSET, is_restart=False) == {}
    assert rules.replacements(old, UNSET, is_restart=True) == {"max_failures": 0}
    assert rules.replacements(old, UNSET | {"max_failures": 1}, is_restart=False) == {"max_failures": 1}


def test_the_checkpoint_that_trials_start_from_cannot_change():
    with pytest.raises(ValueError, match="cannot change restore from a to b"):
        rules.replacements(UNSET | {"restore": "a"}, UNSET | {"restore": "b"}, is_restart=True)


def test_a_changed_distribution_is_named_before_a_changed_constant():
    old = {"note": "old", "lr": tune.uniform(0, 1)}
    with pytest.raises(ValueError, match="the search space of 'lr'"):
        rules.space(old, {"note": "new", "lr": tune.uniform(0, 2)})
    assert rules.space(old, {}) == old


def test_an_object_that_pbt_has_mutated_is_no_constant():
    first, mutated = (codec.loads(codec.dumps({"data": Path(name)})) for name in "ab")
    rules.check_objects(["data"], first, mutated, {"data": Path("c")})
    with pytest.raises(ValueError, match="the config's 'data'"):
        rules.check_objects(["data"], first, first, {"data": Path("c")})


def test_a_time_budget_from_before_raytrack_keeps_what_it_has_spent_unless_it_changes():
    assert not rules.replaces_stopper(TimeoutStopper(60), TimeoutStopper(60), previous=None)
    assert rules.replaces_stopper(TimeoutStopper(60), TimeoutStopper(90), previous=None)
    assert rules.replaces_stopper(NoopStopper(), TimeoutStopper(60), previous=None)
