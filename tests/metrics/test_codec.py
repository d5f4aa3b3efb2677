from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from raytrack.metrics import codec
from raytrack.metrics.limits import MAX_BYTES, MAX_DEPTH, MAX_VALUES, ReportError
from raytrack.metrics.plain import plain

TEXT = st.text(st.characters()) | st.sampled_from(["$", "v", "\ud800"])
KEYS = TEXT | st.integers() | st.booleans() | st.none() | st.tuples(st.integers())
DTYPES = st.sampled_from(["?", "i1", "u8", "f2", "f4", "f8", "c8"]).map(np.dtype)
LEAVES = (
    KEYS
    | st.floats()
    | st.binary()
    | st.datetimes().map(lambda moment: moment.replace(fold=0))
    | st.dates()
    | st.just(Path("a/b"))
    | st.frozensets(st.integers(), max_size=1)
    | DTYPES.flatmap(arrays.from_dtype)
    | arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner)
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(TEXT, inner).map(OrderedDict)
    ),
    max_leaves=10,
)


def nested(depth):
    value = 1
    for _ in range(depth):
        value = {"k": value}
    return value


@given(VALUES)
def test_values_come_back_with_their_types(value):
    line = codec.dumps(value)
    assert b"\n" not in line
    assert repr(codec.loads(line)) == repr(value)


def test_an_unknown_object_becomes_a_marked_repr():
    assert codec.loads(codec.dumps({"x": range(3)})) == {"x": "<repr range(0, 3)>"}


def test_arrays_of_objects_are_never_built():
    with pytest.raises(ValueError, match="not stored"):
        codec.loads(b'{"$":"numpy","v":["O",[1],"AAAAAAAAAAA="]}')


def test_the_deepest_report_that_is_accepted_can_be_stored():
    event = {"event": "row", "metrics": plain(nested(MAX_DEPTH))}
    assert codec.loads(codec.dumps(event)) == event


@pytest.mark.parametrize("walk", [plain, codec.dumps])
def test_reports_past_a_limit_are_refused_by_key(walk):
    loop, wide = {}, [0]
    loop["again"] = loop
    for _ in range(40):
        wide = [wide, wide]
    for key, value in {"loop": loop, "deep": nested(99), "long": [0] * (MAX_VALUES + 1), "wide": wide}.items():
        with pytest.raises(ReportError, match=key):
            walk({key: value})
    with pytest.raises(ReportError, match="MiB"):
        walk({"text": "x" * (MAX_BYTES + 1)})


def test_tensors_and_numpy_values_become_numbers():
    torch = pytest.importorskip("torch")
    report = {
        "t": torch.tensor(0.5, requires_grad=True),
        "half": torch.tensor([1, 2], dtype=torch.bfloat16),
        "in": {np.int64(1): np.float32(0.25), "ok": np.bool_(True)},
        "inf": np.float64("inf"),
    }
    assert repr(plain(report)) == repr({"t": 0.5, "half": [1.0, 2.0], "in": {1: 0.25, "ok": True}, "inf": np.inf})


@pytest.mark.parametrize("report", [{("a", 1): 0}, {"val": {("a", 1): 0}}])
def test_a_tuple_key_is_named(report):
    with pytest.raises(ValueError, match=r"\('a', 1\)"):
        plain(report)
