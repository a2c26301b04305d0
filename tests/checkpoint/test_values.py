"""Python values through JSON and back."""

import collections
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import runner
from runner.checkpoint import values

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
nested = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.sets(scalars) | st.dictionaries(scalars | st.just("$"), inner)
    ),
    max_leaves=12,
)


@given(nested)
def test_values_survive_json(value):
    packed = json.loads(json.dumps(values.pack(value, "state", {}), allow_nan=False))
    assert values.unpack(packed, None, torch.device("cpu")) == value


def test_tensors_arrays_and_counters_survive_and_objects_are_refused():
    tensors = {}
    state = {"t": torch.arange(3), "a": np.arange(4, dtype=np.uint32), "c": collections.Counter([3, 3]), "n": math.nan}
    back = values.unpack(json.loads(json.dumps(values.pack(state, "state", tensors))), tensors.get, torch.device("cpu"))
    assert torch.equal(back["t"], state["t"]) and back["a"].dtype == np.uint32 and math.isnan(back["n"])
    assert (back["c"][3], back["c"][4]) == (2, 0)
    with pytest.raises(runner.InputError, match="state/x holds a object"):
        values.pack({"x": object()}, "state", {})
