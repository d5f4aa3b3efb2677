import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrack import unflattened_lookup
from raytrack.metrics.lookup import as_score, find
from raytrack.metrics.shape import flatten


@pytest.mark.parametrize(
    ("name", "metrics"),
    [
        ("val/math/pass@4", {"val": {"math/pass@4": 0.5}}),
        ("val/math/pass@4", {"val/math/pass@4": 0.5}),
        ("val/math/pass@4", {"val": {"math": {"pass@4": 0.5}}}),
        ("val/math/pass@4", {"val/math": {"other": 1}, "val": {"math": {"pass@4": 0.5}}}),
        ("by_k/1", {"by_k": [0.1, 0.5]}),
        ("by_k/1", {"by_k": np.array([0.1, 0.5])}),
        ("by_k/-1", {"by_k": (0.1, 0.5)}),
        ("by_k/1", {"by_k": {1: 0.5}}),
        ("at/0.8/x", {"at": {0.8: {"x": 0.5}}}),
        ("0/a", [{"a": 0.5}]),
    ],
)
def test_any_mix_of_nesting_and_slashes_resolves(name, metrics):
    assert unflattened_lookup(name, metrics) == 0.5


def test_the_longest_literal_key_wins_with_one_warning_that_names_both():
    with pytest.warns(UserWarning, match=r"\['a/b'\] and \['a'\]\['b'\]") as warned:
        assert unflattened_lookup("a/b", {"a/b": 1, "a": {"b": 2}}) == 1
    assert len(warned) == 1


def test_a_miss_names_the_nearest_keys():
    with pytest.raises(KeyError, match="val/pass_k"):
        unflattened_lookup("val/passk", {"val": {"pass_k": 1, "k": 8}, "loss": 2})


@pytest.mark.parametrize("name", ["a/5", "a/x", "text/0", "n/0", "made/up", "a/²"])
def test_a_miss_gives_the_default_and_changes_nothing(name):
    metrics = {"a": [1], "text": "abc", "n": 3, "made": defaultdict(int)}
    assert unflattened_lookup(name, metrics, default=None) is None
    assert not metrics["made"]


def test_another_delimiter():
    assert unflattened_lookup("a::b", {"a": {"b": 1}}, "::") == 1


def test_a_dict_that_contains_itself_ends_in_a_miss():
    loop = {}
    loop.update({"a": loop, "a/a": loop})
    with pytest.raises(KeyError):
        unflattened_lookup("a/" * 80 + "b", loop)


@pytest.mark.parametrize("value", [None, "0.5", math.nan, np.zeros(5), [0.5, 0.5], {}, 1j])
def test_only_one_real_number_is_a_score(value):
    assert as_score(value) is None


KEYS = st.sampled_from(["a", "b", "a/b", "b/a", "a/b/a"])


@given(st.dictionaries(KEYS, st.recursive(st.integers(), lambda inner: st.dictionaries(KEYS, inner), max_leaves=8)))
def test_flat_names_agree_with_the_lookup_and_lose_no_value(metrics):
    def leaves(node):
        return [leaf for item in node.values() for leaf in leaves(item)] if isinstance(node, dict) else [node]

    flat = flatten(metrics)
    assert sorted(flat.values()) == sorted(leaves(metrics))
    for name, value in flat.items():
        assert name.endswith("#") or isinstance(find(name, metrics), dict) or find(name, metrics) == value
