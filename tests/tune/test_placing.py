"""Which nodes Tune's placement groups are kept off, with Ray's own requests and no cluster."""

import pickle
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.tune import PlacementGroupFactory

from raytrack._ray import placing

pytestmark = pytest.mark.skipif(not placing.is_supported(), reason="this Ray cannot keep a group off a node")
ONE_GPU = PlacementGroupFactory([{"GPU": 1}])
CLUSTER = {"bad": {"GPU": 1}, "good": {"GPU": 1}, "head": {"CPU": 4}}


@pytest.fixture
def groups(monkeypatch):
    """The label selector of each group that waits, and the ``Placing`` that makes them."""
    waiting = []

    def make(bundles, strategy, bundle_label_selector=None):
        waiting.append(bundle_label_selector)

    def request(resources):
        if "to_placement_group" in vars(resources):
            with monkeypatch.context() as patch:
                patch.setattr("ray.util.placement_group", make)
                resources.to_placement_group()
        else:
            waiting.append(None)

    manager = Mock(request_resources=request, cancel_resource_request=lambda resources: waiting.pop())
    return waiting, placing.Placing(SimpleNamespace(_actor_manager=SimpleNamespace(_resource_manager=manager)))


def test_waiting_groups_leave_a_bad_node_and_return_once_it_is_the_only_one(groups):
    waiting, wrapper = groups
    wrapper.request_resources(ONE_GPU)
    wrapper.request_resources(ONE_GPU)
    wrapper.avoid({"bad"}, CLUSTER)
    assert waiting == [[{"ray.io/node-id": "!in(bad)"}]] * 2
    wrapper.avoid({"bad"}, {"bad": CLUSTER["bad"], "head": CLUSTER["head"]})
    assert waiting == [None, None]


def test_a_trial_that_needs_every_node_gets_the_bad_one_too(groups):
    waiting, wrapper = groups
    wrapper.avoid({"bad"}, CLUSTER)
    wrapper.request_resources(PlacementGroupFactory([{"GPU": 0.5}] * 2, "STRICT_SPREAD"))
    assert waiting == [None]


def test_one_trials_own_exclusion_is_shared_with_no_other_and_is_in_no_snapshot(groups):
    waiting, wrapper = groups
    elsewhere = placing.Elsewhere(ONE_GPU, ["good"])
    wrapper.avoid((), CLUSTER)
    wrapper.request_resources(elsewhere)
    assert waiting == [[{"ray.io/node-id": "!in(good)"}]]
    assert len({ONE_GPU, elsewhere}) == 2 and elsewhere != ONE_GPU
    assert b"raytrack" not in pickle.dumps(elsewhere) and pickle.loads(pickle.dumps(elsewhere)) == ONE_GPU
